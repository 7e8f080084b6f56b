"""The spark-submit jobs, as an operator runs them."""

import time
from pathlib import Path

import pytest
import yaml

from molehill.config import Settings
from molehill.pipeline.backfill import backfill_files
from molehill.pipeline.incremental import aggregate_store, score_store
from molehill.service.retraining import train_on_store
from molehill.storage.data_directory import DataDirectory
from support.agent import DAY, LARGE_BUDGET, LIVE_FROM
from support.data_directories import assert_same_data_directories, assert_same_rows
from support.spark_cluster import (
    FAST_START_JAVA_OPTIONS,
    StandaloneCluster,
    configure_event_log,
    read_event_logs,
    submit_job,
)

JOBS_DIRECTORY = Path(__file__).parents[3] / "spark_jobs"
SINCE, UNTIL = LIVE_FROM - 40 * DAY, LIVE_FROM + 5 * DAY
FAST_START_CONF = {
    "spark.driver.extraJavaOptions": FAST_START_JAVA_OPTIONS,
    "spark.executor.extraJavaOptions": FAST_START_JAVA_OPTIONS,
}


@pytest.fixture
def embedded(synthetic_dataset, tmp_path):
    """Return settings and a data directory backfilled without Spark. The jobs' config has a relative `data_dir`."""
    path, people = synthetic_dataset
    (tmp_path / "molehill.yaml").write_text(
        yaml.safe_dump({"people": people, "budget": LARGE_BUDGET, "data_dir": "data"})
    )
    settings, data_directory = Settings(people=people, budget=LARGE_BUDGET), DataDirectory(tmp_path / "embedded")
    backfill_files(settings, data_directory, [path], SINCE, UNTIL, overwrite=False)
    return settings, data_directory


def start_job(job, working_directory, *arguments, conf=None, **options):
    arguments = "--config", "molehill.yaml", *arguments
    return submit_job(
        JOBS_DIRECTORY / f"{job}.py", *arguments, cwd=working_directory, conf=FAST_START_CONF | (conf or {}), **options
    )


def wait_for_job(job):
    output = job.communicate(timeout=300)[0]
    assert job.returncode == 0, output
    return output


def test_backfill_gives_the_same_output_after_a_worker_is_killed(embedded, synthetic_dataset, tmp_path):
    range_args = "--since", SINCE.isoformat(), "--until", UNTIL.isoformat()
    with StandaloneCluster(tmp_path / "spark") as cluster:
        conf = configure_event_log(tmp_path / "log") | {
            "spark.scheduler.minRegisteredResourcesRatio": 1,
            "spark.cores.max": 2,
        }
        job = start_job("backfill", tmp_path, synthetic_dataset[0], *range_args, master=cluster.url, conf=conf)
        # Each worker stores half of the days, so a gap in the stored days means that both are running.
        while job.poll() is None and not has_gap(DataDirectory(tmp_path / "data").activity_store.list_days()):
            time.sleep(0.02)
        cluster.kill(cluster.workers[0])
        wait_for_job(job)

    end_reasons = [
        entry["Task End Reason"]["Reason"] for entry in read_event_logs(tmp_path / "log") if "Task End Reason" in entry
    ]
    assert set(end_reasons) - {"Success"}, "the worker was killed between tasks"
    data_directory = DataDirectory(tmp_path / "data")
    assert_same_data_directories(data_directory, embedded[1], tables=[])
    assert_same_rows(data_directory.ingest_counts.get_since(SINCE), embedded[1].ingest_counts.get_since(SINCE))


def has_gap(days):
    return bool(days) and (days[-1] - days[0]).days > len(days) + 5


def test_the_features_and_scoring_jobs_match_the_embedded_engine(embedded, synthetic_dataset, tmp_path):
    (settings, embedded_directory), spark_directory = embedded, DataDirectory(tmp_path / "data")
    backfill_files(settings, spark_directory, [synthetic_dataset[0]], SINCE, UNTIL, overwrite=False)
    job = start_job("features", tmp_path)
    aggregate_store(settings, embedded_directory)
    assert "Rolled up until 2026-10-2" in wait_for_job(job)
    assert_same_data_directories(spark_directory, embedded_directory)

    for data_directory in (spark_directory, embedded_directory):
        train_on_store(settings, data_directory, LIVE_FROM)
    job = start_job("scoring", tmp_path, conf=configure_event_log(tmp_path / "log"))
    alerts = score_store(settings, embedded_directory)
    assert alerts
    assert f"New alerts: {alerts}." in wait_for_job(job)
    assert "'spark.job.description': 'Scoring'" in str(read_event_logs(tmp_path / "log"))
    assert spark_directory.state_database.get_prior_alerts(
        shadow=False
    ) == embedded_directory.state_database.get_prior_alerts(shadow=False)
    assert_same_data_directories(spark_directory, embedded_directory, ["days", "risk", "state"])
