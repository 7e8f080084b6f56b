"""Time every command and the Python API, each in its own process, on a tiny and a large synthetic organization.

    PYTHONPATH=tests python benchmarks/commands.py [--people N] [--days N] [--seed N]

Each runs once, in a user's typical order, against a dedicated server. CPU time and memory exclude the server.
This process imports no numeric library, because a child inherits its parent's peak memory usage.
"""

import argparse
import compileall
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

import urllib3

from molehill.cli.app import PANEL_BY_COMMAND
from support.isolation import isolate_environment
from support.opensearch import OpenSearch

MOLEHILL = Path(sys.executable).with_name("molehill")
ROOT = Path(__file__).parents[1]
TINY_SIZE = 20, 45  # people and days: the demo's minimum
HOUR, REASON_ARGS = timedelta(hours=1), ("--reason", "Benchmark")
CELL_FORMAT = "{:.1f} | {:.1f} | {:,.0f} |"
PRELUDE = """
import datetime, sys, molehill, pandas
since, config = datetime.datetime.fromisoformat(sys.argv[1]), "molehill.yaml"
"""
API_CALLS = {
    "backtest": "molehill.backtest('events.parquet', train_until=since, out='api', config=config)",
    "score": "molehill.score(pandas.read_parquet('events.parquet'), since=since, config=config)",
    "score, saved bundle": (
        "molehill.score(pandas.read_parquet('events.parquet'), since=since, bundle='api/bundle', config=config)"
    ),
    "add_detector, score": (
        "from my_detectors import PCA; molehill.add_detector('pca', PCA);"
        "molehill.score(pandas.read_parquet('events.parquet'), since=since, config={'detectors': 'pca'})"
    ),
}


@dataclass
class CommandTimer:
    directory: Path
    environment: dict[str, str] = field(default_factory=dict)
    rows: dict[str, tuple[float, float, float]] = field(default_factory=dict)  # wall and CPU seconds, megabytes

    def run(self, label, *command):
        """Run `command`, record its resource usage under `label`, and return the start of its standard output."""
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            start_time, argv = time.perf_counter(), list(map(str, command))
            with subprocess.Popen(
                argv, cwd=self.directory, env=os.environ | self.environment, stdout=stdout, stderr=stderr
            ) as process:
                _, status, usage = os.wait4(process.pid, 0)
            self.rows[label] = time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
            stdout.seek(0), stderr.seek(0)
            if status:
                sys.exit(f"{label} failed:\n{stdout.read(4000)}{stderr.read()[-4000:]}")
            print(label, CELL_FORMAT.format(*self.rows[label]), file=sys.stderr)
            return stdout.read(4000)

    def run_molehill(self, label, *arguments):
        """Run the command that `label` names. Text after a comma in `label` is only a description."""
        return self.run(label, MOLEHILL, *label.partition(",")[0].split(), *arguments)


def time_file_commands(timer, live_from, insiders):
    labels = [f"{person},{live_from},{datetime.now(UTC)}" for person in insiders]
    (timer.directory / "labels.csv").write_text("\n".join(["person,start,end", *labels]))
    detector = re.search(r"# my_detectors.py\n[^`]*", (ROOT / "docs/api.md").read_text())[0]
    (timer.directory / "my_detectors.py").write_text(detector)
    timer.run_molehill("inspect", "events.parquet")
    timer.run_molehill("backtest, a file", "events.parquet", "--train-until", live_from, "--out", "backtest")
    timer.run_molehill(
        "compare", "events.parquet", "--train-until", live_from, "--out", "compare", "--labels", "labels.csv"
    )
    for name, code in API_CALLS.items():
        timer.run(f"API: {name}", sys.executable, "-c", PRELUDE + code, live_from)


def time_agent_commands(timer, live_from, now):
    timer.run_molehill("setup")
    timer.run_molehill("check")
    timer.run_molehill("backfill, two thirds", "--until", live_from)
    timer.run_molehill("train")
    timer.run_molehill("run --once, first start", "--now", live_from)
    timer.run_molehill("run --once, the last third", "--now", now - HOUR)
    timer.run_molehill("run --once, one hour", "--now", now)
    for label in ("status", "held", "release --all", "drill", "train --force", "rollback"):
        timer.run_molehill(label)


def time_analyst_commands(timer, url):
    urllib3.request("POST", f"{url}/molehill-alerts/_refresh")
    alerts = urllib3.request("GET", f"{url}/molehill-alerts/_search?size=1").json()["hits"]["hits"]
    if not alerts:
        sys.exit("The run raised no alert for the analyst commands; choose another --seed.")
    alert, person = alerts[0]["_source"]["event"]["id"], alerts[0]["_source"]["molehill"]["person"]
    timer.run_molehill("explain", alert)
    timer.run_molehill("explain --export", "case", alert)
    timer.run_molehill("verdict", alert, "true-positive", *REASON_ARGS)
    timer.run_molehill("suppress", person, *REASON_ARGS)
    decision = timer.run_molehill("watch", person, *REASON_ARGS).split()[0]
    timer.run_molehill("decisions")
    timer.run_molehill("undo", decision, *REASON_ARGS)
    timer.run_molehill("hold", person, *REASON_ARGS)
    timer.run_molehill("hold --lift", person, *REASON_ARGS)
    timer.run_molehill("forget", person, "--yes", *REASON_ARGS)


def time_pseudonym_commands(timer, url, person):
    urllib3.request("DELETE", f"{url}/molehill-*")  # Molehill refuses to mix pseudonyms with real names
    overrides = {"DATA_DIR": "pseudonymized", "PRIVACY__PSEUDONYMS": "true", "PRIVACY__KEY": secrets.token_hex(32)}
    timer.environment |= {f"MOLEHILL_{key}": value for key, value in overrides.items()}
    timer.run_molehill("backfill, a file with pseudonyms", "events.parquet")
    timer.run_molehill("unmask", person, *REASON_ARGS)


def time_all_commands(people, days, seed):
    """Return a heading and the measurements by label."""
    with tempfile.TemporaryDirectory(prefix="molehill-commands-") as temp_directory, OpenSearch("2g") as server:
        timer, size_args = CommandTimer(Path(temp_directory)), ("--people", people, "--days", days, "--seed", seed)
        timer.run_molehill("--help")
        timer.run_molehill("demo", *size_args)
        output = timer.run_molehill("demo --load", server.url, "--out", ".", *size_args)
        live_from = datetime.fromisoformat(re.search(r"--now (\S+)", output)[1])
        insiders = re.search(r"insiders are (.*)\.", output)[1].split(", ")
        timer.environment["MOLEHILL_CONFIG"] = "molehill.yaml"
        time_file_commands(timer, live_from, insiders)
        time_agent_commands(timer, live_from, live_from + timedelta(days - days * 2 // 3))
        time_analyst_commands(timer, server.url)
        time_pseudonym_commands(timer, server.url, insiders[0])
    event_count = re.search(r"Loaded (\S+) events", output)[1]
    return f"{people:,} people, {days} days, {event_count} events", timer.rows


if __name__ == "__main__":
    isolate_environment()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--people", type=int, default=250, help="in the large company")
    parser.add_argument("--days", type=int, default=75)
    parser.add_argument("--seed", type=int, default=7)
    args = parser.parse_args()
    compileall.compile_dir(ROOT / "agent", quiet=1)  # as pip does; Python may be set not to keep bytecode
    (tiny_heading, tiny) = time_all_commands(*TINY_SIZE, args.seed)
    (large_heading, large) = time_all_commands(args.people, args.days, args.seed)
    print(f"Tiny: {tiny_heading}. Large: {large_heading}. Seed {args.seed}.\n")
    print("| work | tiny: wall s | CPU s | MB | large: wall s | CPU s | MB |\n|---|" + "--:|" * 6)
    for label in tiny:
        print(f"| {label} |", *(CELL_FORMAT.format(*rows[label]) for rows in (tiny, large)))
    if untimed := set(PANEL_BY_COMMAND) - {re.split("[ ,]", label)[0] for label in tiny}:
        sys.exit(f"Not timed: {', '.join(sorted(untimed))}")
