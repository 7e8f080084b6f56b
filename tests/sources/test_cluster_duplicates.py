"""Copies of an event count once on every read path, and distinct events are never treated as duplicates."""

import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from molehill.activity import ACCEPTED, ActivityBatch
from molehill.elastic.client import Cluster
from molehill.pipeline.executor import EmbeddedExecutor
from molehill.pipeline.partitions import partition_files
from molehill.pipeline.staging import stage_events
from molehill.sources.cluster import duplicate_detection
from molehill.sources.duplicates import DUPLICATE, HashSet
from molehill.sources.files.reader import read_paths
from support.reading import (
    HOUR,
    KEYWORD_MAPPINGS,
    PROFILES,
    START,
    assert_same_batches,
    create_reader,
    format_minute,
    make_web_event,
    normalize_documents,
    read_from_server,
)

ORIGINALS = [make_web_event(n, user=f"u{n % 3}", event__id=f"{n}") for n in range(30)]
DISTINCT = [
    make_web_event(0.5, user="u0", event__id="0"),  # another time
    make_web_event(0, user="u0", event__id="0", event__dataset="other.log"),
    make_web_event(0, user="u0", event__id="0", site="b.example"),  # one id for several activities
    make_web_event(0, user="u0", event__id="0", http__request__bytes=7),
    *[make_web_event(1)] * 2,
    *[make_web_event(2, event__id="-")] * 2,
]


def make_id_mapping(**spec):
    return KEYWORD_MAPPINGS | {"properties": {"event": {"properties": {"ingested": {"type": "date"}, "id": spec}}}}


MAPPINGS = {
    "keyword": KEYWORD_MAPPINGS,
    "ignore_above": {},
    "subfield": make_id_mapping(type="text", fields={"keyword": {"type": "keyword"}}),
    "text": make_id_mapping(type="text"),
    "unmapped": {"dynamic": False},
}


def count_outcomes(event_counts):
    return dict(event_counts.group_by("outcome").agg(pl.sum("events")).rows())


def resend(events, minute):
    return [event | {"event.ingested": format_minute(minute), "message": "resent"} for event in events]


def assert_counted_once(batch, events, duplicate_count):
    assert count_outcomes(batch.event_counts).get(DUPLICATE, 0) == duplicate_count
    assert_same_batches(
        ActivityBatch(batch.activity, batch.event_counts.filter(pl.col("outcome") != DUPLICATE)),
        normalize_documents(events),
    )


@pytest.mark.parametrize("mapping", MAPPINGS)
def test_only_true_copies_in_one_index_are_duplicates(cluster, index_events, mapping):
    index_events("logs-a", [*ORIGINALS, *DISTINCT, *resend(ORIGINALS[:5], 40)], MAPPINGS[mapping])
    assert_counted_once(read_from_server(create_reader(cluster)), ORIGINALS + DISTINCT, 5)


@pytest.mark.parametrize("mapping", MAPPINGS)
def test_a_copy_in_a_later_hour_and_another_index_is_a_duplicate(cluster, index_events, mapping):
    index_events("logs-a", ORIGINALS, KEYWORD_MAPPINGS)
    index_events("logs-b", [make_web_event(61, event__id="0"), *resend(ORIGINALS[:5], 70)], MAPPINGS[mapping])
    reader = create_reader(cluster)
    assert_counted_once(read_from_server(reader), ORIGINALS, 0)
    assert_counted_once(read_from_server(reader, START + HOUR, START + 2 * HOUR), [make_web_event(61)], 5)


def test_copies_with_different_shards_and_timestamp_fields_are_duplicates(cluster):
    cluster.call_api("PUT", "/logs-a", {"settings": {"number_of_shards": 3}, "mappings": KEYWORD_MAPPINGS})
    without_ingest_time = [
        {name: value for name, value in event.items() if name != "event.ingested"} for event in ORIGINALS[:9]
    ]
    lines = "".join(
        f'{{"index":{{}}}}\n{json.dumps(event)}\n' for event in [*ORIGINALS, *without_ingest_time, *without_ingest_time]
    )
    cluster.call_api("POST", "/logs-a/_bulk", lines.encode(), {"refresh": True})
    assert_counted_once(read_from_server(create_reader(cluster)), ORIGINALS, 18)


@pytest.mark.parametrize("limit", ["WINDOW_EVENTS", "MAX_LISTED_IDS", "INTERVAL_EVENTS"])
def test_slices_count_each_copy_once_beyond_the_limits(cluster, index_events, monkeypatch, limit):
    monkeypatch.setattr(duplicate_detection, limit, 15)
    index_events("logs-a", [*ORIGINALS, *resend(ORIGINALS, 40)], KEYWORD_MAPPINGS)
    assert_counted_once(
        ActivityBatch.concat(read_from_server(create_reader(cluster), slice=(n, 2)) for n in range(2)), ORIGINALS, 30
    )


def test_equal_document_ids_of_different_events_are_no_duplicates(cluster):
    events = [make_web_event(user="Ann"), make_web_event(user="Bo")]
    for number, event in enumerate(events):
        cluster.call_api("PUT", f"/logs-{number}/_doc/1", event, {"refresh": True})
    assert_counted_once(read_from_server(create_reader(cluster)), events, 0)


def test_only_the_copies_are_fetched_and_unique_ids_are_read_as_buckets(proxy, index_events):
    events = [make_web_event(n / 200, event__id=f"e{n}") for n in range(2500)]
    index_events("logs-a", events[:2000], KEYWORD_MAPPINGS)
    index_events("logs-b", [*events[2000:], events[0]], KEYWORD_MAPPINGS)
    with Cluster(proxy.settings()) as cluster:
        batch = read_from_server(create_reader(cluster))
    assert sorted(batch.activity["count"]) == [1, 2499]
    assert_counted_once(batch, events, 1)


def test_a_copy_is_found_in_a_burst_beyond_the_exact_cardinality(cluster, index_events, monkeypatch):
    monkeypatch.setattr(duplicate_detection, "INTERVAL_EVENTS", 10)
    monkeypatch.setattr(duplicate_detection, "MAX_EXACT_CARDINALITY", 20)
    events = [*ORIGINALS, *(make_web_event(5 + n // 25 / 1000, event__id=f"b{n}") for n in range(50))]
    index_events("logs-a", [*events, events[-1]], KEYWORD_MAPPINGS)
    assert_counted_once(read_from_server(create_reader(cluster)), events, 1)


@pytest.fixture
def overlapping_files(tmp_path):
    for name, events in {"a": ORIGINALS[:20] + ORIGINALS[:2], "b": ORIGINALS[10:] + DISTINCT}.items():
        (tmp_path / f"{name}.ndjson").write_text("\n".join(map(json.dumps, events)))
    pl.DataFrame(ORIGINALS[5:15]).write_parquet(tmp_path / "c.parquet")
    return sorted(tmp_path.iterdir())


def test_copies_within_and_across_files_are_duplicates(overlapping_files):
    assert_counted_once(ActivityBatch.concat(read_paths(overlapping_files, PROFILES)), ORIGINALS + DISTINCT, 22)


def test_copies_in_the_files_of_different_tasks_are_duplicates(overlapping_files, tmp_path):
    partitions = [partition for path in overlapping_files for partition in partition_files([path], PROFILES, None, 1)]
    event_counts = stage_events(EmbeddedExecutor(), partitions, tmp_path, START).event_counts
    assert count_outcomes(event_counts) == {ACCEPTED: len(ORIGINALS + DISTINCT), DUPLICATE: 22}


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.lists(st.integers(0, 30) | st.just(2**64 - 1), max_size=12), max_size=12))
def test_the_hash_set_agrees_with_a_python_set(blocks):
    hashes, expected = HashSet(), set()
    for block in blocks:
        is_repeat = [value in expected or value in block[:row] for row, value in enumerate(block)]
        assert hashes.add(np.array(block, np.uint64)).tolist() == is_repeat
        expected.update(block)
    assert sorted(hashes.to_array().tolist()) == sorted(expected)
