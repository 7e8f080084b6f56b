"""Ingest hours, slices, and the choice between aggregation buckets and individual events."""

import time
from collections import Counter
from datetime import timedelta

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from molehill.activity import ActivityBatch, aggregate_by_quarter_hour
from molehill.elastic.client import Cluster
from molehill.elastic.search import scroll_hits
from molehill.sources.cluster import aggregation as aggregation_module
from molehill.sources.cluster import reader as reader_module
from support.reading import (
    HOUR,
    KEYWORD_MAPPINGS,
    START,
    assert_same_batches,
    create_reader,
    format_minute,
    make_web_event,
    normalize_documents,
    read_from_server,
)

INGESTED, TIMESTAMP = "event.ingested", "@timestamp"


def count_by_ingest_hour(batch):
    return dict(batch.event_counts.select("arrived", "events").group_by("arrived").sum().rows())


def test_an_event_is_assigned_to_its_ingest_hour_if_it_has_an_ingest_time(cluster, index_events):
    late = make_web_event(-600, event__ingested=format_minute(70))
    index_events(
        "logs-a",
        [
            make_web_event(0),
            make_web_event(59),
            late,
            make_web_event(5, event__ingested=None),
            make_web_event(-1),
            make_web_event(90),
        ],
        KEYWORD_MAPPINGS,
    )
    reader = create_reader(cluster)
    assert reader.count_events_by_hour(START, START + timedelta(minutes=90)).rows() == [
        (TIMESTAMP, START, 1),
        (INGESTED, START, 2),
        (INGESTED, START + HOUR, 1),
    ]
    (row,) = ActivityBatch.concat(reader.read(INGESTED, START + HOUR, START + timedelta(minutes=90))).activity.rows(
        named=True
    )
    assert (row["time"], row["arrived"]) == (START - 10 * HOUR, START + HOUR)


@pytest.mark.parametrize("mapping", [KEYWORD_MAPPINGS, {}])
@pytest.mark.parametrize("aggregate", [True, False])
def test_event_counts_of_a_long_time_range_match_the_histogram(cluster, index_events, mapping, aggregate):
    multi_valued = make_web_event(event__ingested=[format_minute(500), format_minute(61), format_minute(10**6)])
    out_of_range = make_web_event(event__ingested=[format_minute(-5), format_minute(5)])
    index_events(
        "logs-a", [multi_valued, out_of_range, *(make_web_event(day * 1441) for day in range(0, 400, 40))], mapping
    )
    reader, end = create_reader(cluster, aggregate=aggregate), START + timedelta(days=400)
    hourly_counts = reader.count_events_by_hour(START, end)
    assert hourly_counts["events"].sum() == 11
    assert (INGESTED, START + HOUR, 1) in hourly_counts.rows()
    assert count_by_ingest_hour(read_from_server(reader, START, end)) == dict(
        hourly_counts.select("arrived", "events").rows()
    )


def test_a_timestamp_field_not_mapped_as_a_date_is_not_used(cluster, index_events):
    keyword_mapping = {"properties": {"event": {"properties": {"ingested": {"type": "keyword"}}}}}
    index_events("logs-a", [make_web_event(0, event__ingested=format_minute(70))], keyword_mapping)
    index_events("logs-b", [make_web_event(1, event__ingested=None)], {"properties": {"@timestamp": {"type": "text"}}})
    index_events("logs-c", [make_web_event(2), {"message": "no time at all"}])
    reader = create_reader(cluster)
    assert reader.count_events_by_hour(START, START + 2 * HOUR).rows() == [(TIMESTAMP, START, 1), (INGESTED, START, 1)]
    assert reader.count_events_by_hour(START + HOUR, START + 2 * HOUR).is_empty()
    assert count_by_ingest_hour(read_from_server(reader)) == {START: 2}
    assert reader.count_undated() == 2


def test_a_time_range_without_events_is_not_an_error(cluster, index_events):
    index_events("logs-a", [])
    reader = create_reader(cluster)
    assert reader.count_events_by_hour(START, START + HOUR).is_empty()
    assert list(reader.read(INGESTED, START, START + HOUR)) == []


def test_molehills_own_indices_are_never_read(cluster, index_events):
    index_events("logs-a", [make_web_event()])
    index_events("molehill-risk-2025", [make_web_event()])
    reader = create_reader(cluster, ["logs-a", "mole*"])
    assert (
        reader.count_events_by_hour(START, START + HOUR)["events"].sum()
        == read_from_server(reader).event_counts["events"].sum()
        == 1
    )


@pytest.mark.parametrize(("include_frozen", "events"), [(False, 1), (True, 2)])
def test_the_frozen_tier_is_read_only_with_include_frozen(cluster, index_events, include_frozen, events):
    # OpenSearch has no tiers; a plain field of that name answers the same query.
    index_events("logs-a", [make_web_event(), make_web_event(_tier="data_frozen")])
    assert count_by_ingest_hour(read_from_server(create_reader(cluster, include_frozen=include_frozen))) == {
        START: events
    }


def test_the_filter_of_an_alias_is_applied(cluster, index_events):
    index_events("logs-a", [make_web_event(user="Ann"), make_web_event(user="Bo")], KEYWORD_MAPPINGS)
    cluster.call_api("PUT", "/logs-a/_alias/watched", {"filter": {"term": {"user.name": "Bo"}}})
    assert read_from_server(create_reader(cluster, ["watched"])).activity["account"].to_list() == ["Bo"]


def test_slices_partition_the_events_of_one_account_evenly(cluster, index_events):
    events = [make_web_event(second / 60) for second in range(900)] + [
        make_web_event(event__ingested=[format_minute(1), format_minute(2), format_minute(40)])
    ]
    index_events("logs-a", events, KEYWORD_MAPPINGS)
    batches = [read_from_server(create_reader(cluster), slice=(part, 3)) for part in range(3)]
    assert_same_batches(ActivityBatch.concat(batches), normalize_documents(events))
    assert all(290 < part.event_counts["events"].sum() < 310 for part in batches)


def test_an_event_that_names_two_sources_is_read_once(cluster, index_events):
    events = [make_web_event(event__dataset=names) for names in ("a", "b", ["b", "a"], ["okta.system", "z"], None)]
    index_events("logs-a", events, KEYWORD_MAPPINGS)
    assert_same_batches(read_from_server(create_reader(cluster)), normalize_documents(events))


@pytest.mark.parametrize("categories", [[["web"]], [["web", "network"]], [["web", "network"], ["web"]]])
def test_repeated_events_arrive_as_counts_even_with_several_categories(cluster, index_events, categories):
    events = [make_web_event(user=f"u{n % 300}", event__category=categories[n % len(categories)]) for n in range(2400)]
    index_events("logs-a", events, KEYWORD_MAPPINGS)
    batch = read_from_server(create_reader(cluster))
    assert batch.activity["count"].to_list() == [8] * 300
    assert_same_batches(batch, normalize_documents(events))


def test_unique_events_cost_one_small_trial_aggregation(proxy, index_events):
    index_events("logs-a", [make_web_event(site=f"{n}.example") for n in range(3000)], KEYWORD_MAPPINGS)
    with Cluster(proxy.settings()) as cluster:
        assert read_from_server(create_reader(cluster)).activity.height == 3000
    aggregations = [request.json()["aggs"]["rows"] for request in proxy.requests if b'"rows"' in request.body]
    assert [aggregation["composite"]["size"] for aggregation in aggregations] == [aggregation_module.PROBE_PAGE_SIZE]


def test_a_throttled_read_pauses_for_its_events(cluster, index_events, monkeypatch):
    index_events("logs-a", [make_web_event()] * 100, KEYWORD_MAPPINGS)
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    reader = create_reader(cluster, backfill_events_per_second=1)
    read_from_server(reader)
    assert pauses == []
    read_from_server(reader, throttled=True)
    assert 60 < max(pauses) <= 100


def test_scroll_gives_every_hit_in_pages(cluster, index_events):
    index_events("people", [{"n": n} for n in range(25)])
    pages = list(scroll_hits(cluster, "people", {"size": 10}))
    assert [len(page) for page in pages] == [10, 10, 5]
    assert Counter(hit["_source"]["n"] for page in pages for hit in page) == Counter(range(25))


def sample_from(*values):
    return st.sampled_from(values)


WEB_EVENTS = st.builds(
    make_web_event,
    sample_from(0, 14, 15, 61),
    sample_from("Ann", "Bo", ["Bo", "Ann"], None),
    sample_from("a.example", None),
    event__dataset=sample_from("proxy.log", "other.log", None, "-"),
    event__category=sample_from("web", ["web", "network"], ["file"], ["email"], ["session", "authentication"], None),
    event__type=sample_from(None, "start", ["end", "user"]),
    event__ingested=sample_from(None, format_minute(1), format_minute(75)),
    http__request__bytes=sample_from(None, 0, 5, -3, [2, 2]),
    email__size=sample_from(None, 0, 11),
    email__attachments__file__size=sample_from(None, [3, 4]),
    volume__removable=sample_from(None, True, False),
)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(WEB_EVENTS, sample_from(1, 5, 12)), min_size=1, max_size=8), sample_from(0, 1000))
def test_aggregated_and_individual_reads_give_the_same_activity(
    cluster, index_events, monkeypatch, repeated, event_threshold
):
    monkeypatch.setattr(reader_module, "CONSTANT_SCAN_THRESHOLD", event_threshold)
    monkeypatch.setattr(reader_module, "TIME_SLICE_EVENTS", 20)
    monkeypatch.setattr(aggregation_module, "PROBE_PAGE_SIZE", 1)
    monkeypatch.setattr(aggregation_module, "BUCKET_PAGE_SIZE", 2)
    events = [event for event, count in repeated for _ in range(count)]
    cluster.call_api("DELETE", "/logs-a", ignore=[404])
    index_events("logs-a", events, KEYWORD_MAPPINGS)
    aggregated, individual = (
        read_from_server(create_reader(cluster, aggregate=enabled), until=START + 2 * HOUR) for enabled in (True, False)
    )
    assert_frame_equal(
        aggregate_by_quarter_hour(aggregated.activity),
        aggregate_by_quarter_hour(individual.activity),
        check_row_order=False,
    )
    assert_frame_equal(aggregated.event_counts, individual.event_counts, check_row_order=False)
    assert_same_batches(aggregated, normalize_documents(events))


@pytest.mark.parametrize(
    "differences",
    [
        [{"http__request__bytes": 5}, {"http__request__bytes": -3}],
        [
            {"event__category": "email", "email__size": 9},
            {"event__category": "email", "email__attachments__file__size": 4},
        ],
        [{"event__category": ["web", "file"]}, {"event__category": "web"}],
        [{"user": ["Ann", "Bo"]}, {}],
    ],
)
def test_events_that_cannot_be_aggregated_losslessly_are_read_individually(cluster, index_events, differences):
    events = [make_web_event(**fields) for fields in differences] * 10
    index_events("logs-a", events, KEYWORD_MAPPINGS)
    assert_same_batches(read_from_server(create_reader(cluster)), normalize_documents(events))
