"""Molehill's commands versus the plain pandas pipeline, each in its own process, on a dedicated server.

    PYTHONPATH=tests python benchmarks/speed.py [cycle] [people] [tenfold] [--cert DIRECTORY]

Prints one JSON line for each measurement: the median time and the peak memory of the repeats.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from loads import HOUR, load_hour, store_history

from molehill.config.models import ElasticsearchSettings
from molehill.elastic.client import Cluster
from molehill.elastic.search import scroll_hits
from support.isolation import isolate_environment
from support.opensearch import OpenSearch

YARDSTICK = [sys.executable, Path(__file__).with_name("yardstick.py")]
MOLEHILL = [Path(sys.executable).with_name("molehill")]
REPEATS = 3


def time_command(command):
    """Return seconds and peak megabytes. Uses a new launcher process, since a child inherits its parent's peak."""
    launcher = (
        "import resource, subprocess, sys, time; began = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"
    )
    result = subprocess.run([sys.executable, "-c", launcher, *command], capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stderr)
    return tuple(map(float, result.stdout.split()))


def print_measurement(label, runs):
    seconds, megabytes = zip(*runs, strict=True)
    line = {"work": label, "seconds": round(statistics.median(seconds), 1), "megabytes": round(max(megabytes))}
    print(json.dumps(line | {"each": [round(duration, 1) for duration in seconds]}), flush=True)


@dataclass
class Deployment:
    """A data directory that has been scored up to `hour`. Each cycle starts from a copy of it."""

    cluster: Cluster
    directory: Path
    hour: datetime

    def prepare(self, index, person_count, days, views_per_hour):
        store_history(self.directory / "ready", person_count, days, self.hour, views_per_hour)
        print_measurement(f"first start: {person_count:,} people, {days} days", [self.run("ready", index, self.hour)])
        return self

    def run(self, data_directory_name, index, now, **overrides):
        config = {
            "elasticsearch": {"url": self.cluster.url},
            "indices": [index],
            "data_dir": str(self.directory / data_directory_name),
        }
        (self.directory / "molehill.yaml").write_text(json.dumps(config | overrides))
        return time_command(
            [*MOLEHILL, "--config", self.directory / "molehill.yaml", "run", "--once", "--now", now.isoformat()]
        )

    def cycle(self, index, **overrides):
        shutil.rmtree(self.directory / "data", ignore_errors=True)
        shutil.copytree(self.directory / "ready", self.directory / "data")
        os.sync()
        return self.run("data", index, self.hour + HOUR, **overrides)

    def get_risk(self):
        self.cluster.call_api("POST", "/molehill-risk-*/_refresh")
        query = {"query": {"term": {"@timestamp": (self.hour + HOUR).isoformat()}}}
        return {
            hit["_id"]: hit["_source"] for page in scroll_hits(self.cluster, "molehill-risk-*", query) for hit in page
        }


def load_yardstick_events(cluster, index, run_length):
    """Index one million events into `index`, and return the hour that they are in."""
    hour = datetime.fromtimestamp((time.time() // 3600 - 1) * 3600, UTC)
    time_command([*YARDSTICK, "load", cluster.url, index, "1000000", str(run_length)])
    return hour


def benchmark_cycle(cluster, directory):
    deployment = None
    for index, run_length in (("logs-runs", 20), ("logs-single", 1)):
        hour = load_yardstick_events(cluster, index, run_length)
        if not deployment or deployment.hour != hour:
            deployment = Deployment(cluster, directory / index, hour).prepare(index, 10_000, 30, views_per_hour=5)
        print_measurement(f"{index}: yardstick server", [time_command([*YARDSTICK, "server", cluster.url, index])])
        print_measurement(
            f"{index}: yardstick fetch", [time_command([*YARDSTICK, "fetch", cluster.url, index]) for _ in range(2)]
        )
        print_measurement(f"{index}: cycle", [deployment.cycle(index) for _ in range(REPEATS)])
        if run_length > 1:
            risk = deployment.get_risk()
            unaggregated = [deployment.cycle(index, reading={"aggregate": False}) for _ in range(REPEATS)]
            print_measurement(f"{index}: cycle without aggregation", unaggregated)
            assert len(risk) > 9000 and deployment.get_risk() == risk


def benchmark_people(cluster, directory):
    hour = datetime(2026, 10, 21, 15, tzinfo=UTC)
    load_hour(cluster, "logs-50k", 50_000, hour, 1_000_000)
    deployment = Deployment(cluster, directory / "50k", hour).prepare("logs-50k", 50_000, 150, views_per_hour=1)
    print_measurement("logs-50k: cycle", [deployment.cycle("logs-50k") for _ in range(2)])
    # The first cycle of a week recomputes the baselines.
    monday = hour + HOUR * 24 * 5
    load_hour(cluster, "logs-monday", 50_000, monday, 1_000_000)
    print_measurement("logs-50k: first cycle of a week", [deployment.run("data", "logs-monday", monday + HOUR)])


def benchmark_tenfold(cluster, directory):
    hour, event_counts = datetime(2026, 10, 21, 15, tzinfo=UTC), {"logs-1m": 1_000_000, "logs-10m": 10_000_000}
    for index, event_count in event_counts.items():
        load_hour(cluster, index, 10_000, hour, event_count)
    deployment = Deployment(cluster, directory / "10k", hour).prepare("logs-1m", 10_000, 30, views_per_hour=5)
    for index in event_counts:
        print_measurement(f"{index}: cycle", [deployment.cycle(index) for _ in range(REPEATS)])


def benchmark_backtest(cert, directory):
    yardstick_command = [*YARDSTICK, "files", cert, directory / "alerts.ndjson"]
    (config := directory / "default.yaml").write_text("{}")  # in place of ./molehill.yaml
    molehill_command = [
        *MOLEHILL,
        "--config",
        config,
        "backtest",
        cert,
        "--train-until",
        "2010-06-01",
        "--out",
        directory / "backtest",
    ]
    pairs = [(time_command(yardstick_command), time_command(molehill_command)) for _ in range(5)]
    print_measurement("yardstick files", [pair[0] for pair in pairs])
    print_measurement("backtest", [pair[1] for pair in pairs])


if __name__ == "__main__":
    isolate_environment()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="cycle|people|tenfold")
    parser.add_argument("--cert", type=Path, help="a CERT directory of .csv.zst files, to time a backtest of")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="molehill-speed-") as temp_directory:
        if args.cert:
            benchmark_backtest(args.cert, Path(temp_directory))
        for part in args.parts:
            with OpenSearch("4g") as server, Cluster(ElasticsearchSettings(url=server.url)) as cluster:
                {"cycle": benchmark_cycle, "people": benchmark_people, "tenfold": benchmark_tenfold}[part](
                    cluster, Path(temp_directory)
                )
