"""Load some weeks of CERT into a server, step the agent through them, and compare it with a backtest of the files.

PYTHONPATH=tests python benchmarks/stepped.py CERT_DIRECTORY
"""

import json
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import polars as pl
from polars.testing import assert_frame_equal

from molehill.config.models import ElasticsearchSettings
from molehill.console import configure_logging
from molehill.elastic.client import Cluster
from molehill.evaluation.backtest import run_backtest
from support.agent import DAY, HOUR, Agent
from support.cert import iter_ecs_events
from support.cluster_resources import index_events
from support.isolation import isolate_environment
from support.opensearch import OpenSearch

LIVE_FROM = datetime(2010, 7, 5, tzinfo=UTC)
START, END = LIVE_FROM - 42 * DAY, LIVE_FROM + 21 * DAY


def extract_period(cert_directory, directory):
    """Write the rows from START to END to `directory` in CERT's format, and return `directory`."""
    directory.mkdir()
    for path in cert_directory.glob("*.csv.zst"):
        rows = pl.read_csv(path, infer_schema=False)
        time = pl.col("date").str.to_datetime("%m/%d/%Y %H:%M:%S", time_zone="UTC")
        rows.filter(time.is_between(START, END, "left")).write_csv(directory / path.stem)
    return directory


def compare_with_backtest(cert_directory, directory, cluster):
    index_events(cluster, "logs-cert", iter_ecs_events(cert_directory, START, END))
    agent = Agent.create(cluster, directory)
    runs = [agent.run(LIVE_FROM + hour * HOUR) for hour in range((END - LIVE_FROM) // HOUR + 1)]
    result = run_backtest(
        [extract_period(cert_directory, directory / "cert")], LIVE_FROM, directory / "out", agent.settings
    )
    live_risk = agent.get_risk().filter(pl.col("@timestamp") > LIVE_FROM).select(result.risk.columns)
    assert_frame_equal(live_risk, result.risk, check_row_order=False, check_dtypes=False, check_exact=True)
    assert agent.get_alerts() == result.alerts
    event_count = sum(run.events_read for run in runs)
    return {
        "events": event_count,
        "cycles": len(runs),
        "equal_risk": len(live_risk),
        "equal_alerts": len(result.alerts),
    }


if __name__ == "__main__":
    isolate_environment()
    configure_logging()
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        OpenSearch() as server,
        Cluster(ElasticsearchSettings(url=server.url)) as cluster,
    ):
        print(json.dumps(compare_with_backtest(Path(sys.argv[1]), Path(temp_directory), cluster)))
