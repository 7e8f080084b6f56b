"""The hourly cycle, on events other than those of the shared fixture."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from molehill.demo.output import index_demo_events
from molehill.errors import MolehillError
from molehill.evaluation.backtest import run_backtest
from molehill.sources.cluster import hits, reader
from support.agent import HOUR, LARGE_BUDGET, LIVE_FROM, Agent, generate_organization, make_event


def test_incremental_runs_give_the_same_risk_and_alerts_as_a_backtest(cluster, tmp_path):
    organization = generate_organization()
    organization.directory.write_csv(tmp_path / "directory.csv")
    agent = Agent.create(
        cluster, tmp_path, budget=LARGE_BUDGET, people={"directory": {"path": tmp_path / "directory.csv"}}
    )
    # The last seconds of an hour would reach the cluster after it was scored.
    events = organization.events.filter(pl.col("@timestamp").dt.minute() < 59)
    events.write_parquet(tmp_path / "events.parquet")
    index_demo_events(cluster, events)

    hours = [*range(4), 12, 65, *range(142, 146), 12 * 24]  # includes the start of a Monday
    for hour in hours:
        agent.run(LIVE_FROM + hour * HOUR)
    result = run_backtest([tmp_path / "events.parquet"], LIVE_FROM, tmp_path / "out", agent.settings)

    assert len(result.alerts) >= 2
    assert agent.get_alerts() == result.alerts
    live_risk = agent.get_risk().filter(pl.col("@timestamp") > LIVE_FROM).select(result.risk.columns)
    assert_frame_equal(live_risk, result.risk, check_row_order=False, check_dtypes=False, check_exact=True)


def test_a_run_that_accepts_no_event_fails_until_the_config_is_fixed(cluster, index_events, tmp_path):
    index_events("logs-odd", [make_event(LIVE_FROM - HOUR, "ann", "logon")])
    agent = Agent.create(cluster, tmp_path, people={"ignore": ["ann"]})
    for _ in range(2):
        with pytest.raises(MolehillError, match="None of 1 new events was understood: test: "):
            agent.run(LIVE_FROM)

    assert Agent.create(cluster, tmp_path).run(LIVE_FROM).events_read == 1


def test_a_run_that_finds_no_index_fails(cluster, tmp_path):
    with pytest.raises(MolehillError, match=r"logs-\*"):
        Agent.create(cluster, tmp_path).run(LIVE_FROM)


@pytest.mark.parametrize("aggregate", [True, False])
def test_the_batch_size_is_independent_of_the_event_count(cluster, index_events, tmp_path, monkeypatch, aggregate):
    """Small page sizes simulate a large event count."""
    for limit in ("DOC_VALUE_PAGE_SIZE", "SOURCE_PAGE_SIZE", "FRAME_ROWS"):
        monkeypatch.setattr(hits, limit, 400)
    batch_sizes, original_normalize = [], reader.normalize_events
    monkeypatch.setattr(
        reader,
        "normalize_events",
        lambda frame, *args: batch_sizes.append(len(frame)) or original_normalize(frame, *args),
    )
    index_events(
        "logs-busy", [make_event(LIVE_FROM - HOUR * (1 - n / 4000), f"p{n % 5}", "print") for n in range(4000)]
    )
    agent = Agent.create(cluster, tmp_path, reading={"aggregate": aggregate})

    assert agent.run(LIVE_FROM).events_read == 4000
    assert 0 < max(batch_sizes) <= 400
    assert agent.data_directory.activity_store.count_rows((LIVE_FROM - HOUR).date()) == 5 * 4, (
        "one row per person and 15 minutes"
    )
