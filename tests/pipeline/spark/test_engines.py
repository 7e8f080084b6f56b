"""The Spark and embedded engines give the same results on the same events."""

from contextlib import ExitStack
from unittest.mock import Mock

import polars as pl
import pytest

from molehill.config import Settings
from molehill.demo.output import index_demo_events
from molehill.errors import InputError, MolehillError
from molehill.evaluation.backtest import run_backtest
from molehill.pipeline.backfill import backfill_cluster, backfill_files, partition_paths
from molehill.pipeline.executor import EmbeddedExecutor, create_executor
from molehill.pipeline.spark import get_spark_context, stop_spark_context
from molehill.pipeline.staging import stage_events
from molehill.service import scheduler
from molehill.storage.data_directory import DataDirectory
from support.agent import (
    DAY,
    HOUR,
    LARGE_BUDGET,
    LIVE_FROM,
    Agent,
    generate_organization,
    make_event,
    make_exfiltration,
)
from support.data_directories import assert_same_data_directories, assert_same_rows, read_stored_activity
from support.spark_cluster import read_event_logs


def get_job_descriptions(events_log):
    starts = (entry for entry in read_event_logs(events_log) if entry["Event"] == "SparkListenerJobStart")
    return [entry["Properties"].get("spark.job.description") for entry in starts]


def test_a_backtest_of_files_gives_equal_risk_and_alerts(spark_settings, synthetic_dataset, tmp_path):
    path, people = synthetic_dataset
    embedded = run_backtest([path], LIVE_FROM, tmp_path / "embedded", Settings(people=people, budget=LARGE_BUDGET))
    spark = run_backtest(
        [path], LIVE_FROM, tmp_path / "spark", Settings(people=people, budget=LARGE_BUDGET, **spark_settings)
    )

    assert len(embedded.alerts) >= 2
    assert spark.alerts == embedded.alerts
    assert_same_rows(spark.risk, embedded.risk)
    assert_same_rows(spark.event_counts, embedded.event_counts)


def test_the_hourly_run_gives_equal_signals_risk_and_alerts(
    spark_settings, event_log_directory, cluster, index_events, tmp_path
):
    dataset = generate_organization(20, 30, 3, insiders=False)
    index_demo_events(cluster, dataset.events)
    index_events("logs-extra", make_exfiltration(LIVE_FROM + HOUR, dataset.directory["account"][13]))
    agents = [
        Agent.create(cluster, tmp_path / name, **overrides)
        for name, overrides in {"a": {}, "b": spark_settings}.items()
    ]
    server = agents[1].settings.elasticsearch.model_dump() | {"username": "molehill", "password": "not-for-the-log"}
    agents[1] = Agent.create(cluster, tmp_path / "b", elasticsearch=server, **spark_settings)
    outputs = []
    create_executor(agents[1].settings)
    prior_job_count = len(get_job_descriptions(event_log_directory))
    for agent in agents:
        events_read = [agent.run(now).events_read for now in (LIVE_FROM, LIVE_FROM + 9 * HOUR)]
        outputs.append((events_read, agent.get_alerts(), agent.get_documents("molehill-risk-*")))
        for index in cluster.call_api("GET", "/_resolve/index/molehill-*")["indices"]:
            cluster.call_api("DELETE", f"/{index['name']}")

    assert len(outputs[0][1]) == 1
    assert outputs[1] == outputs[0]
    assert_same_data_directories(
        *(agent.data_directory for agent in agents), ["windows", "visits", "hours", "days", "risk", "state"]
    )
    get_spark_context(spark_settings["spark"]).parallelize([0], 1).count()  # the log is written when a job ends
    assert {"Reading events", "Storing activity", "Rolling up", "Scoring"} <= set(
        get_job_descriptions(event_log_directory)[prior_job_count:]
    )
    assert "not-for-the-log" not in str(read_event_logs(event_log_directory))


def test_the_throttle_limits_the_total_rate_of_all_tasks(cluster, index_events, tmp_path, monkeypatch):
    index_events("logs-a", [make_event(LIVE_FROM + n * HOUR / 3000, "ann", "logon") for n in range(3000)])
    agent = Agent.create(cluster, tmp_path, reading={"backfill_events_per_second": 1000})
    resume_times = []  # the clock stays at 0, so each pause is the time from the start of its task
    monkeypatch.setattr("molehill.sources.cluster.reader.time", Mock(monotonic=lambda: 0, sleep=resume_times.append))
    monkeypatch.setattr(EmbeddedExecutor, "parallelism", 2)

    result = backfill_cluster(agent.settings, agent.data_directory, LIVE_FROM, LIVE_FROM + HOUR, overwrite=False)

    assert result.event_count == 3000
    assert len(resume_times) >= 2
    assert max(resume_times) >= 3


def test_one_high_volume_account_is_split_across_tasks(spark_settings, tmp_path):
    n = pl.int_range(200_000)
    fields = {"user.name": pl.lit("ann"), "url.domain": pl.format("{}.example", n)}
    events = pl.select(**{"@timestamp": LIVE_FROM + pl.duration(milliseconds=n * 72)}, **fields)
    events.write_parquet(tmp_path / "busy.parquet", row_group_size=10_000)
    settings = Settings(**spark_settings)
    engine = create_executor(settings)
    contents = stage_events(
        engine, partition_paths(settings, [tmp_path / "busy.parquet"], engine), tmp_path, LIVE_FROM
    ).manifest

    assert contents.group_by("path").agg(pl.col("rows").sum())["rows"].to_list() == [100_000, 100_000]


def test_an_event_without_an_account_is_attributed_by_a_logon_from_another_task(spark_settings, tmp_path):
    events = [
        make_event(LIVE_FROM - HOUR, "ann", "logon", host_name="pc"),
        make_event(LIVE_FROM + HOUR, None, "device_connect", host_name="pc"),
    ]
    for number, source_event in enumerate(events):
        pl.DataFrame([source_event]).write_ndjson(tmp_path / f"{number}.ndjson")
    data_directory = DataDirectory(tmp_path / "data")
    backfill_files(
        Settings(**spark_settings),
        data_directory,
        [*tmp_path.glob("*.ndjson")],
        LIVE_FROM - DAY,
        LIVE_FROM + DAY,
        overwrite=False,
    )

    assert read_stored_activity(data_directory).sort("time").select("account", "inferred").rows() == [
        ("ann", False),
        ("ann", True),
    ]


def test_batch_results_preserve_input_order(spark_settings):
    assert list(create_executor(Settings(**spark_settings)).imap(abs, iter(range(0, -5, -1)))) == [0, 1, 2, 3, 4]


def test_a_task_has_as_many_threads_as_cores(spark_settings):
    assert create_executor(Settings(**spark_settings)).map(lambda _: pl.thread_pool_size(), [0], "Counting") == [1]


def test_an_unreadable_file_gives_the_same_error_as_on_the_embedded_engine(spark_settings, tmp_path):
    (path := tmp_path / "bad.parquet").write_text("no parquet")
    with pytest.raises(InputError, match=r"bad\.parquet: it cannot be read as Parquet"):
        backfill_files(
            Settings(**spark_settings),
            DataDirectory(tmp_path / "data"),
            [path],
            LIVE_FROM,
            LIVE_FROM + DAY,
            overwrite=False,
        )


def test_a_directory_inaccessible_to_executors_is_named_in_the_error(spark_settings, tmp_path):
    with pytest.raises(InputError, match=f"cannot see {tmp_path}"):
        create_executor(Settings(**spark_settings)).map(str, [0], "Looking", tmp_path / "only-on-the-driver")


def test_after_a_failed_job_the_cause_is_named_and_the_next_one_runs(spark_settings):
    with pytest.raises(MolehillError, match=r"Counting failed on Spark: .*invalid literal for int"):
        create_executor(Settings(**spark_settings)).map(int, ["many"], "Counting")
    assert create_executor(Settings(**spark_settings)).map(int, ["7"], "Counting") == [7]


def test_a_cycle_releases_its_executors(spark_settings, tmp_path, monkeypatch):
    settings, contexts = Settings(data_dir=tmp_path, **spark_settings), []
    monkeypatch.setattr(scheduler, "run_cycle", lambda *_: contexts.append(get_spark_context(settings.spark)) or Mock())
    scheduler.CycleScheduler(settings, Mock()).execute_cycle()
    assert contexts[0]._jsc is None
    assert create_executor(settings).map(abs, [-1], "Starting again") == [1]


def test_a_context_that_was_already_running_survives_a_failure_and_a_release(spark_settings, monkeypatch):
    existing_context = get_spark_context(spark_settings["spark"])
    monkeypatch.setattr("molehill.pipeline.spark._exit_stack", ExitStack())  # as if a notebook had started it
    with pytest.raises(MolehillError, match="failed on Spark"):
        create_executor(Settings(**spark_settings)).map(int, ["not a number"], "Parsing")
    stop_spark_context()
    assert existing_context.parallelize([0], 1).count() == 1
