"""A year of hourly cycles in one process, against a real server. Prints a JSON line for each month.

PYTHONPATH=tests python benchmarks/year.py [HOURS]

Retraining is checked once a day and runs in a subprocess, as in the agent. It is not timed.
"""

import json
import logging
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
import structlog

from molehill.config import Settings
from molehill.config.models import ElasticsearchSettings
from molehill.console import configure_logging
from molehill.demo.generator import generate_dataset
from molehill.demo.output import index_demo_events
from molehill.elastic.client import Cluster
from molehill.service.cycle import run_cycle
from molehill.service.retraining import is_retraining_due, retrain_if_due
from molehill.storage.data_directory import DataDirectory
from support.isolation import isolate_environment
from support.opensearch import OpenSearch

START, HOUR = datetime(2025, 1, 1, tzinfo=UTC), timedelta(hours=1)
PERSON_COUNT, DAYS_BEFORE = 20, 35


def load_events(url):
    events = generate_dataset(PERSON_COUNT, DAYS_BEFORE + 365, end=START + 365 * 24 * HOUR).events
    with Cluster(ElasticsearchSettings(url=url)) as cluster:
        index_demo_events(cluster, events.with_columns(pl.lit("demo.all").alias("event.dataset")))


def run_retraining(settings):
    configure_logging()
    retrain_if_due(settings, DataDirectory.from_settings(settings))


def run_in_subprocess(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


def time_cycle(settings, now):
    data_directory, wall, cpu = DataDirectory.from_settings(settings), time.perf_counter(), time.process_time()
    with data_directory.acquire_lock():
        run = run_cycle(settings, data_directory, now)
    durations = time.perf_counter() - wall, time.process_time() - cpu
    if now.hour == 0 and is_retraining_due(settings, data_directory, now):
        run_in_subprocess(run_retraining, settings)
    return *durations, run.events_read, run.alerts_raised, len(run.warnings)


def simulate_year(url, data_dir, hours):
    run_in_subprocess(load_events, url)
    retention = {"history_days": 160, "risk_days": 30}
    settings = Settings(elasticsearch={"url": url}, data_dir=data_dir, retention=retention)
    times = (START + hour * HOUR + HOUR / 20 for hour in range(hours))
    for month, cycle_times in groupby(times, lambda now: f"{now:%Y-%m}"):
        wall, cpu, events, alerts, warnings = zip(*(time_cycle(settings, now) for now in cycle_times), strict=True)
        file_sizes = [path.stat().st_size for path in data_dir.rglob("*") if path.is_file()]
        with Cluster(settings.elasticsearch) as cluster:
            indices = cluster.call_api("GET", "/_resolve/index/molehill-risk-*")["indices"]
        yield {
            "month": month,
            "median_wall_s": round(statistics.median(wall), 3),
            "median_cpu_s": round(statistics.median(cpu), 3),
            "mean_cpu_s": round(statistics.mean(cpu), 3),
            "rss_mb": int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) // 1024,
            "disk_mb": round(sum(file_sizes) / 1e6, 1),
            "files": len(file_sizes),
            "risk_indices": len(indices),
            "events": sum(events),
            "alerts": sum(alerts),
            "cycles_with_warnings": sum(map(bool, warnings)),
        }


if __name__ == "__main__":
    isolate_environment()
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    with OpenSearch() as server, TemporaryDirectory() as temp_directory:
        for line in simulate_year(server.url, Path(temp_directory, "data"), int(sys.argv[1]) if sys.argv[1:] else 8760):
            print(json.dumps(line), flush=True)
