"""Stored activity and event counts stay correct while indices are copied, deleted, closed and reread."""

from dataclasses import dataclass
from datetime import timedelta

import polars as pl
import pytest

from molehill.activity import ACCEPTED, EVENT_COUNTS_SCHEMA
from molehill.identity.organization import Organization
from molehill.pipeline.backfill import backfill_cluster
from molehill.pipeline.incremental_ingest import IncrementalIngester, is_ingest_broken
from molehill.sources.cluster import duplicate_detection
from molehill.sources.duplicates import DUPLICATE
from molehill.storage.metadata import MetadataKey
from support.agent import DAY, HOUR, LIVE_FROM, Agent, make_event
from support.cluster_resources import index_events
from support.reading import KEYWORD_MAPPINGS

NOON = LIVE_FROM + 12 * HOUR


def make_prints(start=NOON, user="ann", count=6, *, stamped=True):
    """Return `count` identical print events, ten minutes apart."""
    times = [start + timedelta(minutes=10 * n) for n in range(count)]
    return [
        make_event(timestamp, user, "print") | ({"event": {"ingested": timestamp.isoformat()}} if stamped else {})
        for timestamp in times
    ]


@dataclass
class Reader:
    """Runs only the ingest stage of the cycle."""

    agent: Agent

    def load(self, index, events):
        index_events(self.agent.cluster, index, events, KEYWORD_MAPPINGS)

    def call(self, *request):
        self.agent.cluster.call_api(*request)

    def read(self, now):
        agent, data_directory = self.agent, self.agent.data_directory
        with data_directory.acquire_lock():
            result = IncrementalIngester.from_settings(
                agent.settings, agent.cluster, Organization.from_settings(agent.settings), data_directory
            ).ingest_new_events(now)
            data_directory.state_database.update_checkpoint(scored_until=now)
        return result

    def backfill(self, start, end, *, again=False):
        return backfill_cluster(self.agent.settings, self.agent.data_directory, start, end, overwrite=again)

    def reindex(self, source, destination, ingested=None, **options):
        self.load(destination, [])
        dest = {"index": destination}
        if ingested:
            processor = {"set": {"field": "event.ingested", "value": ingested.isoformat()}}
            self.call("PUT", "/_ingest/pipeline/stamp", {"processors": [processor]})
            dest["pipeline"] = "stamp"
        self.call("POST", "/_reindex", {"source": {"index": source}, "dest": dest, **options}, {"refresh": True})

    def get_counts(self):
        """Return the event count in stored activity and the count of accepted events."""
        data_directory = self.agent.data_directory
        stored = data_directory.activity_store.scan(*data_directory.activity_store.list_days()).collect()["count"].sum()
        return stored, data_directory.ingest_counts.get_since(LIVE_FROM - 200 * DAY).filter(outcome=ACCEPTED)[
            "events"
        ].sum()


@pytest.fixture
def reader(cluster, tmp_path):
    return Reader(Agent.create(cluster, tmp_path, late_hours=72))


@pytest.mark.parametrize("deleted", ["logs-old", "logs-new"])
@pytest.mark.parametrize(("stamped", "restamped"), [(True, False), (True, True), (False, True)])
def test_a_reindex_duplicates_nothing_and_deleting_either_copy_loses_nothing(reader, stamped, restamped, deleted):
    reader.load("logs-old", make_prints(stamped=stamped))
    reader.read(now := NOON + 5 * DAY)
    for max_docs in (2, 6):
        reader.reindex("logs-old", "logs-new", now if restamped else None, max_docs=max_docs)
        result = reader.read(now + HOUR)
        assert (reader.get_counts(), result.late_count, result.is_broken) == ((6, 6), 0, False)
        assert result.event_counts["outcome"].to_list() == [DUPLICATE]
    reader.call("DELETE", f"/{deleted}")
    reader.backfill(LIVE_FROM, now + HOUR, again=True)
    assert reader.get_counts() == (6, 6)


def test_a_restamped_copy_whose_original_is_already_deleted_is_a_duplicate(reader):
    reader.load("logs-old", make_prints())
    reader.read(now := NOON + 30 * DAY)
    reader.reindex("logs-old", "logs-new", now)
    reader.call("DELETE", "/logs-old")
    result = reader.read(now + HOUR)
    assert (reader.get_counts(), result.late_count) == ((6, 6), 0)


def test_an_original_that_is_restored_after_its_copy_was_read_counts_once(reader):
    reader.load("logs-old", make_prints())
    reader.reindex("logs-old", "logs-new", NOON + 3 * HOUR)
    reader.call("POST", "/logs-old/_close")
    reader.read(NOON + 4 * HOUR)
    reader.call("POST", "/logs-old/_open")
    reader.read(NOON + 5 * HOUR)
    assert reader.get_counts() == (6, 6)


def test_equal_events_in_two_namespaces_are_distinct(reader):
    for index in ("logs-a", "logs-b"):
        reader.load(index, make_prints())
        reader.read(NOON + HOUR)
    assert reader.get_counts() == (12, 12)


@pytest.mark.parametrize("late_index", ["logs-a", "logs-b"])
def test_deleted_events_stay_stored_and_hide_no_late_ones(reader, late_index):
    reader.load("logs-a", make_prints(stamped=False))
    reader.read(NOON + HOUR)
    reader.call("POST", "/logs-a/_delete_by_query", {"query": {"match_all": {}}}, {"refresh": True})
    reader.load(late_index, make_prints(user="bo", stamped=False))
    assert (reader.read(NOON + 2 * HOUR).event_count, reader.get_counts()) == (6, (12, 12))
    reader.backfill(LIVE_FROM, NOON + 2 * HOUR, again=True)
    assert reader.get_counts() == (12, 12)


def test_a_temporarily_closed_index_loses_no_event(reader):
    reader.load("logs-a", make_prints())
    reader.read(NOON + HOUR / 2)
    reader.call("POST", "/logs-a/_close")
    reader.load("logs-b", make_prints(user="bo"))
    reader.agent = reader.agent.with_settings(indices=["logs-a", "logs-b"])
    reader.read(NOON + 30 * DAY)
    assert reader.get_counts() == (9, 9)
    reader.call("POST", "/logs-a/_open")
    reader.read(NOON + 31 * DAY)
    assert reader.get_counts() == (12, 12)


def test_old_events_of_a_newly_matching_index_extend_history_and_are_not_late(reader):
    reader.load("logs-a", make_prints())
    reader.read(NOON + HOUR)
    reader.load("logs-b", make_prints(NOON - 50 * DAY))
    reader.load("logs-c", make_prints(NOON + HOUR))
    result = reader.read(NOON + 2 * HOUR)
    assert (result.event_count, result.late_count, result.extends_history) == (12, 0, True)


def test_a_rollover_does_not_extend_history(reader):
    for hour in (0, 1):
        reader.load(f"logs-{hour}", make_prints(NOON + hour * HOUR))
        assert not reader.read(NOON + (hour + 1) * HOUR).extends_history


def test_an_event_older_than_the_hourly_histogram_is_counted_as_late_the_next_day(reader):
    reader.load("logs-a", make_prints(NOON - 50 * DAY, stamped=False))
    reader.read(NOON)
    reader.load("logs-a", make_prints(NOON - 50 * DAY, count=2, stamped=False))
    assert reader.read(NOON + DAY).late_count == 2


def test_a_partial_first_backfill_leaves_the_rest_of_history_to_the_first_run(reader):
    reader.load("logs-a", make_prints(NOON - 100 * DAY) + make_prints())
    reader.backfill(LIVE_FROM, NOON + HOUR)
    assert (reader.read(NOON + 2 * HOUR).event_count, reader.get_counts()) == (6, (12, 12))


def test_a_backfill_does_not_move_the_checkpoint_over_a_gap(reader):
    reader.load("logs-a", make_prints(NOON + 20 * DAY))
    reader.read(NOON)
    reader.backfill(NOON + 19 * DAY, NOON + 21 * DAY)
    assert reader.agent.data_directory.state_database.checkpoint.read_until == NOON


def test_a_repeated_backfill_keeps_the_counts_after_its_end(reader):
    reader.load("logs-a", make_prints(count=18))
    reader.read(NOON + 3 * HOUR)
    reader.backfill(LIVE_FROM, NOON + HOUR / 2, again=True)
    assert reader.get_counts() == (18, 18)


@pytest.mark.parametrize("is_old_deleted", [False, True])
@pytest.mark.parametrize("ingested", [None, NOON + 3 * HOUR])
def test_a_repeated_backfill_removes_duplicates_stored_by_an_earlier_release(
    reader, monkeypatch, ingested, is_old_deleted
):
    reader.load("logs-old", make_prints())
    reader.reindex("logs-old", "logs-new", ingested)
    with monkeypatch.context() as patch:
        patch.setattr(duplicate_detection.DuplicateFinder, "find_candidates", lambda _: [])
        reader.read(NOON + 4 * HOUR)
    reader.agent.data_directory.state_database.connection.executescript(
        f"DROP TABLE census; DELETE FROM notes WHERE name IN ('{MetadataKey.LAST_LEGACY_HOUR}', 'reader'); "
        "PRAGMA user_version = 1"
    )
    if is_old_deleted:
        reader.call("DELETE", "/logs-old")
    reader.read(NOON + 5 * HOUR)
    assert reader.get_counts() == (12, 12)
    reader.backfill(LIVE_FROM, NOON + 5 * HOUR, again=True)
    assert reader.get_counts() == (6, 6)


@pytest.mark.parametrize(
    ("hour", "source", "outcome", "expected"),
    [
        (0, "shipper", "unused", False),
        (12, "shipper", "unused", False),
        (0, "new.dataset", "unused", False),
        (12, "app", DUPLICATE, False),
        (0, "app", "unused", False),
        (12, "app", "unused", True),
        (0, "app", "no account", True),
        (0, "unnamed", "unused", True),
        (12, "renamed", "unused", True),
    ],
)
def test_only_unreadable_events_of_regular_sources_are_a_failure(hour, source, outcome, expected):
    baseline_outcomes = [("app", ACCEPTED), ("app", "unused"), ("shipper", "unused")]
    previous_counts = pl.DataFrame(
        [(NOON - day * DAY, *row, 9) for day in range(1, 9) for row in baseline_outcomes],
        EVENT_COUNTS_SCHEMA,
        orient="row",
    )
    new_counts = pl.DataFrame([(LIVE_FROM + hour * HOUR, source, outcome, 5)], EVENT_COUNTS_SCHEMA, orient="row")
    assert is_ingest_broken(new_counts, previous_counts, has_rule_match=False) == expected
