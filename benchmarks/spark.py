"""Molehill versus plain Spark SQL, aggregating the same ECS events on a standalone master with two one-core workers.

python benchmarks/spark.py [--events N] [--repeats N] [--scratch DIR]
"""

import json
import os
import sys
import time
from argparse import ArgumentParser
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread

import numpy as np
import polars as pl

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.isolation import isolate_environment
from support.spark_cluster import StandaloneCluster, list_process_tree, submit_job

START = datetime(2026, 9, 1, tzinfo=UTC)
PERSON_COUNT, EVENTS_PER_HOUR, EVENTS_PER_FILE = 10_000, 1_000_000, 1_000_000
WINDOW_KEYS, VISIT_KEYS = ["person", "hour", "host", "activity"], ["person", "hour", "signal", "place"]

# Hand-written SQL equivalent of Molehill's `windows` and `visits` tables for these three sources.
ACTIVITY_SQL = r"""
SELECT lower(user.name) AS person, date_trunc('hour', `@timestamp`) AS hour, lower(host.name) AS host,
       CASE WHEN array_contains(event.category, 'web') THEN 'web'
            WHEN array_contains(event.category, 'file') AND array_contains(event.type, 'access') THEN 'file_access'
            WHEN array_contains(event.category, 'authentication') THEN 'logon' END AS activity,
       coalesce(http.request.bytes, file.size, 0) AS bytes, lower(url.domain) AS site,
       regexp_extract(file.path, '^(.*)[/\\\\]') AS folder
FROM events WHERE event.outcome = 'success' AND user.name IS NOT NULL
"""
WINDOWS_SQL = "SELECT person, hour, host, activity, count(*) AS count, sum(bytes) AS bytes FROM activities GROUP BY ALL"
VISITS_SQL = """
SELECT DISTINCT person, hour,
       CASE activity WHEN 'web' THEN 'new_sites' WHEN 'logon' THEN 'new_machines' ELSE 'new_folders' END AS signal,
       CASE activity WHEN 'web' THEN site WHEN 'logon' THEN host ELSE folder END AS place
FROM activities
"""


def generate_events(directory: Path, event_count: int, repeats: int) -> int:
    """Write web, file and logon events in runs of `repeats` to one site or share. Return their in-memory size."""
    directory.mkdir()
    total_bytes = 0
    for first in range(0, event_count, EVENTS_PER_FILE):
        rng, n = np.random.default_rng(first), np.arange(first, min(first + EVENTS_PER_FILE, event_count))
        run = n // repeats - first // repeats
        count = run[-1] + 1
        samples = {
            "person_index": rng.integers(PERSON_COUNT, size=count),
            "site": rng.zipf(1.3, count) % 5000,
            "kind": rng.choice(3, count, p=[0.8, 0.15, 0.05]),
        }
        rows = pl.DataFrame({"n": n, **{name: values[run] for name, values in samples.items()}}).select(
            **build_ecs_columns()
        )
        rows.write_parquet(directory / f"{first:012}.parquet", compression="snappy", row_group_size=250_000)
        total_bytes += int(rows.estimated_size())
    return total_bytes


def build_ecs_columns() -> dict[str, pl.Expr]:
    n, kind = pl.col("n"), pl.col("kind")
    web, file = pl.when(kind == 0), pl.when(kind == 1)

    def by_kind(*values: str) -> pl.Expr:
        return kind.replace_strict(dict(enumerate(values)))

    return {
        "@timestamp": START + pl.duration(microseconds=n * (3_600_000_000 // EVENTS_PER_HOUR)),
        "event": pl.struct(
            kind=pl.lit("event"),
            dataset=by_kind("proxy.log", "files.audit", "sso.log"),
            category=pl.concat_list(by_kind("web", "file", "authentication")),
            type=pl.concat_list(by_kind("access", "access", "start")),
            outcome=pl.lit("success"),
        ),
        "user": pl.struct(name=pl.format("person{}", "person_index")),
        "host": pl.struct(name=pl.format("pc{}", "person_index")),
        "url": pl.struct(domain=web.then(pl.format("site{}.example", "site")), path=web.then(pl.format("/{}.js", n))),
        "http": pl.struct(request=pl.struct(bytes=web.then(300 + n % 900))),
        "file": pl.struct(path=file.then(pl.format("/share/{}/{}.docx", "site", n % 97)), size=file.then(n % 90_000)),
        "message": pl.format("person{} request {} was allowed by the default policy", "person_index", n),
    }


def run_sql(directory: Path) -> None:
    from pyspark.sql import SparkSession

    spark_conf = {"spark.sql.session.timeZone": "UTC", "spark.sql.shuffle.partitions": "16"}
    spark = SparkSession.builder.config(map=spark_conf).getOrCreate()
    spark.read.parquet(str(directory / "events")).createOrReplaceTempView("events")
    spark.sql(ACTIVITY_SQL).createOrReplaceTempView("activities")
    for table, query in {"windows": WINDOWS_SQL, "visits": VISITS_SQL}.items():
        spark.sql(query).write.mode("overwrite").parquet(str(directory / "sql" / table))


def run_molehill(directory: Path) -> None:
    """Run the equivalent of the backfill job and the features job."""
    from molehill.config import Settings
    from molehill.pipeline.backfill import backfill_files
    from molehill.pipeline.incremental import aggregate_store
    from molehill.storage.data_directory import DataDirectory

    settings, data_directory = Settings(engine="spark"), DataDirectory(directory / "data")
    backfill_files(
        settings, data_directory, [directory / "events"], START, START + timedelta(days=100), overwrite=False
    )
    aggregate_store(settings, data_directory)


def measure_job(side: str, directory: Path, cluster: StandaloneCluster) -> dict[str, float]:
    """Measure one spark-submit until it exits. CPU time and memory are summed over all processes, from /proc."""
    start_time, job = time.monotonic(), submit_job(__file__, "--side", side, "--scratch", directory, master=cluster.url)
    roots, finished = [job.pid, *(process.pid for process in cluster.processes)], Event()
    initial_ticks, ticks, memory = {pid: read_process_usage(pid)[0] for pid in roots[1:]}, dict[int, int](), [0]

    def sample_usage() -> None:
        while not finished.wait(0.5):
            usage_by_pid = {pid: read_process_usage(pid) for pid in list_process_tree(os.getpid())[1:]}
            ticks.update({pid: max(cpu_ticks, ticks.get(pid, 0)) for pid, (cpu_ticks, _) in usage_by_pid.items()})
            memory.append(sum(pages for _, pages in usage_by_pid.values()))

    (sampler := Thread(target=sample_usage)).start()
    output = job.communicate()[0]
    seconds = time.monotonic() - start_time
    finished.set()
    sampler.join()
    if job.returncode:
        sys.exit(output)
    return {
        "seconds": round(seconds, 1),
        "cpu_seconds": round((sum(ticks.values()) - sum(initial_ticks.values())) / os.sysconf("SC_CLK_TCK"), 1),
        "peak_gb": round(max(memory) * os.sysconf("SC_PAGE_SIZE") / 1e9, 2),
    }


def read_process_usage(pid: int) -> tuple[int, int]:
    """Return the CPU ticks and resident pages of `pid`, or zeros if it has exited."""
    with suppress(OSError):
        stat = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return int(stat[11]) + int(stat[12]), int(stat[21])
    return 0, 0


def verify_tables(directory: Path) -> dict[str, int]:
    """Exit unless both implementations produced the same rows. Return the row count of each table."""
    from molehill.storage.data_directory import DataDirectory

    derived_store, row_counts = DataDirectory(directory / "data").derived_store, {}
    for table, columns in {"windows": [*WINDOW_KEYS, "count", "bytes"], "visits": VISIT_KEYS}.items():
        hour = pl.col("hour").dt.epoch("s")
        row = pl.struct(hour if name == "hour" else pl.col(name).cast(pl.String) for name in columns).hash()
        actual = (
            pl.concat(derived_store.get(table, day).select(row) for day in derived_store.list_days(table))
            .to_series()
            .sort()
        )
        expected = pl.scan_parquet(directory / "sql" / table / "*.parquet").select(row).collect().to_series().sort()
        if not actual.equals(expected):
            sys.exit(f"The {table} differ: Molehill has {len(actual):,} and Spark SQL {len(expected):,}.")
        row_counts[table] = len(actual)
    return row_counts


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100_000_000)
    parser.add_argument("--repeats", type=int, default=20, help="events in a row from one person to one place")
    parser.add_argument("--scratch", type=Path, help="where the events and results go")
    parser.add_argument("--side", choices=["sql", "molehill"], help="be the driver of one side")
    args = parser.parse_args()
    if args.side:
        return (run_sql if args.side == "sql" else run_molehill)(args.scratch)
    with TemporaryDirectory(dir=args.scratch) as temp_directory:
        directory = Path(temp_directory).resolve()
        size = generate_events(directory / "events", args.events, args.repeats)
        with StandaloneCluster(directory / "spark") as cluster:
            sides = {side: measure_job(side, directory, cluster) for side in ("molehill", "sql")}
        input_stats = {
            "events": args.events,
            "gb_in_memory": round(size / 1e9, 2),
            "gb_as_parquet": round(sum(path.stat().st_size for path in (directory / "events").iterdir()) / 1e9, 2),
        }
        ratio = round(sides["sql"]["seconds"] / sides["molehill"]["seconds"], 2)
        return print(json.dumps({**input_stats, **sides, "rows": verify_tables(directory), "times_faster": ratio}))


if __name__ == "__main__":
    isolate_environment()
    main()
