"""Tests that need no running Spark: backfill from files, work partitioning, and a missing extra or Java."""

import subprocess
import sys

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from molehill.config import Settings
from molehill.errors import InputError
from molehill.pipeline.backfill import backfill_files
from molehill.pipeline.executor import create_executor, split_by_size
from molehill.storage.derived_store import Table
from support.agent import DAY, HOUR, LIVE_FROM, Agent, make_event
from support.data_directories import read_stored_activity

EVENTS = [make_event(LIVE_FROM + n * HOUR / 10, user, "print") for n in range(30) for user in ("ann", "bob")]


@pytest.fixture
def agent(cluster, tmp_path):
    return Agent.create(cluster, tmp_path)


@pytest.fixture
def run_backfill(agent, tmp_path):
    def backfill(events, again=False):
        pl.DataFrame(events).write_ndjson(path := tmp_path / "events.ndjson")
        backfill_files(agent.settings, agent.data_directory, [path], LIVE_FROM - DAY, LIVE_FROM + DAY, overwrite=again)
        return read_stored_activity(agent.data_directory)["count"].sum()

    return backfill


def test_repeated_and_overlapping_files_count_once_and_others_add_up(run_backfill):
    assert run_backfill(EVENTS[::2]) == 30
    assert run_backfill(EVENTS[::2]) == 30
    assert run_backfill(EVENTS[1::2]) == 60
    assert run_backfill(EVENTS[7:]) == 60


def test_backfill_with_again_replaces_the_activity_from_earlier_files(run_backfill):
    run_backfill(EVENTS)
    assert run_backfill(EVENTS[::2], again=True) == 30


def test_events_in_both_files_and_the_cluster_count_once(agent, run_backfill, index_events):
    old_event = make_event(LIVE_FROM - 20 * DAY, "ann", "print")
    index_events(
        "logs-a",
        [source_event | {"event.ingested": (LIVE_FROM + 4 * HOUR).isoformat()} for source_event in EVENTS[13:]]
        + [old_event],
    )
    run_backfill(EVENTS[:45])
    agent.run(LIVE_FROM + 5 * HOUR)

    assert read_stored_activity(agent.data_directory)["count"].sum() == len(EVENTS) + 1
    assert agent.data_directory.derived_store.get(Table.WINDOWS, LIVE_FROM.date())["count"].sum() == len(EVENTS)
    assert run_backfill(EVENTS) == len(EVENTS) + 1


@given(st.lists(st.integers(0, 1000)), st.integers(1, 2000), st.integers(1, 9))
def test_batches_contain_each_item_once_and_exceed_the_size_limit_by_at_most_one_item(sizes, max_size, parallelism):
    batches = [sizes[batch] for batch in split_by_size(sizes, max_size, parallelism)]
    assert [size for batch in batches for size in batch] == sizes
    assert all(batch and sum(batch) <= max_size + max(batch) + 1 for batch in batches)


def test_the_embedded_engine_never_imports_pyspark():
    modules = "molehill.cli, molehill.evaluation.backtest, molehill.service.cycle"
    code = f"import sys, {modules}; print('pyspark' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyspark", None)
    with pytest.raises(InputError, match=r"pip install 'molehill\[spark\]'"):
        create_executor(Settings(engine="spark"))


def test_a_missing_java_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    with pytest.raises(InputError, match=f"no Java in JAVA_HOME .{tmp_path}"):
        create_executor(Settings(engine="spark"))
