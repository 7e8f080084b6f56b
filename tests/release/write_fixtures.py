"""Have a released `molehill` write the fixtures that later releases must open. It uses only the command line.

    PYTHONPATH=tests python tests/release/write_fixtures.py PATH_OF_RELEASED_MOLEHILL EMPTY_SERVER_URL

The fixtures of a release are written once, and never changed.
"""

import json
import os
import random
import subprocess
import sys
import tarfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from molehill.config.models import ElasticsearchSettings
from molehill.elastic.client import Cluster
from molehill.elastic.search import scroll_hits
from support.agent import DAY, HOUR, make_event, make_exfiltration
from support.cluster_resources import cleanup_cluster, index_events

FIRST_RUN = datetime(2026, 10, 20, tzinfo=UTC)
LAST_RUN = FIRST_RUN + 2 * DAY + HOUR
PEOPLE = ["cleared", "held", "suppressed", "erased", "watched", *(f"clerk{number}" for number in range(7))]
KEY = "an invented key that protects only invented people"
VARIANTS = {"clear": {}, "pseudonyms": {"privacy": {"pseudonyms": True, "key": KEY}}}


def generate_ordinary_events(first_day, end_day):
    """Yield the weekday-morning events of PEOPLE from `first_day` up to `end_day`, counted from FIRST_RUN."""
    for day in range(first_day, end_day):
        rng, morning = random.Random(day), FIRST_RUN + day * DAY + 9 * HOUR
        for person in PEOPLE if morning.weekday() < 5 else ():
            for action in ["logon", *["file_access"] * rng.randint(2, 5), *["print"] * rng.randint(0, 2)]:
                time = morning + timedelta(minutes=rng.randrange(60))
                yield make_event(
                    time, person, action, time, host_name=f"PC-{PEOPLE.index(person)}", file_path="/team/a.odt"
                )


def dump_cluster(cluster):
    cluster.call_api("POST", "/molehill-*/_refresh")
    hits = [hit for page in scroll_hits(cluster, "molehill-*", {}) for hit in page]
    return {
        "pipelines": cluster.call_api("GET", "/_ingest/pipeline/molehill*"),
        "templates": cluster.call_api("GET", "/_index_template/molehill-*")["index_templates"],
        "indices": sorted(cluster.call_api("GET", "/molehill-*/_mapping")),
        "documents": [{key: hit[key] for key in ("_index", "_id", "_source")} for hit in hits],
    }


def write_fixture(program, cluster, config, directory):
    def run_command(*arguments):
        environment = {"PATH": os.environ["PATH"], "LOGNAME": "operator"}
        return subprocess.check_output([program, *map(str, arguments)], cwd=directory, env=environment, text=True)

    def get_subject(name):
        return run_command("unmask", name, "--reason", "Case 7").split()[0] if config else name

    night, decided_at = FIRST_RUN + DAY + HOUR, (FIRST_RUN + 2 * DAY).isoformat()
    exfiltration_events = [
        attack_event
        for person in ("cleared", "held", "erased")
        for attack_event in make_exfiltration(night, person, night)
    ]
    index_events(cluster, "logs-office", events := [*generate_ordinary_events(-35, 2), *exfiltration_events])
    (directory / "molehill.yaml").write_text(json.dumps({"elasticsearch": {"url": cluster.url}, **config}))
    run_command("setup")
    run_command("run", "--once", "--now", FIRST_RUN.isoformat())
    run_command("run", "--once", "--now", decided_at)
    run_command("verdict", get_subject("cleared"), "false-positive", "--reason", "Laptop swap", "--now", decided_at)
    run_command("suppress", get_subject("suppressed"), "--reason", "Archiving the lab", "--now", decided_at)
    run_command("watch", get_subject("watched"), "--reason", "Resigned", "--leaving", "2026-10-21", "--now", decided_at)
    run_command("hold", get_subject("held"), "--reason", "Claim 14")
    run_command("forget", "erased", "--reason", "Request", "--yes")
    run_command("run", "--once", "--now", LAST_RUN.isoformat())
    (directory / "events.json").write_text(json.dumps(events))
    (directory / "cluster.json").write_text(json.dumps(dump_cluster(cluster)))
    (directory / "decisions.json").write_text(run_command("decisions", "--all", "--json", "--now", decided_at))
    (directory / "molehill.yaml").unlink()


def main(program, url):
    version = subprocess.check_output([program, "--version"], text=True).split()[-1]
    for variant, config in VARIANTS.items():
        with (
            Cluster(ElasticsearchSettings(url=url)) as cluster,
            cleanup_cluster(cluster),
            TemporaryDirectory() as directory,
        ):
            write_fixture(program, cluster, config, Path(directory))
            with tarfile.open(Path(__file__).with_name(f"{version}-{variant}.tar.xz"), "x:xz") as archive:
                archive.add(directory, ".")


if __name__ == "__main__":
    main(*sys.argv[1:])
