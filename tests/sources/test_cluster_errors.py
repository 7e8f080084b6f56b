"""A read gives every event once or raises, and leaves nothing open on the server."""

import threading
import time

import pytest

from molehill.elastic.client import Cluster, ClusterError
from molehill.sources.cluster import aggregation, hits
from molehill.sources.cluster import reader as reader_module
from support.reading import (
    HOUR,
    KEYWORD_MAPPINGS,
    START,
    assert_same_batches,
    create_reader,
    make_web_event,
    normalize_documents,
    read_from_server,
)

SEARCH, NEXT_PAGE = r"\*/_search$", "^/_search/scroll$"
EVENTS = [make_web_event(n % 60, user=f"u{n % 5}") for n in range(120)]


@pytest.fixture
def proxied_cluster(proxy, index_events, monkeypatch):
    """Yield a client behind the proxy, with EVENTS indexed and small page sizes."""
    monkeypatch.setattr(hits, "DOC_VALUE_PAGE_SIZE", 10)
    monkeypatch.setattr(hits, "FRAME_ROWS", 10)
    monkeypatch.setattr(reader_module, "TIME_SLICE_EVENTS", 50)
    monkeypatch.setattr(reader_module, "CONSTANT_SCAN_THRESHOLD", 0)
    monkeypatch.setattr(aggregation, "PROBE_PAGE_SIZE", 2)
    index_events("logs-a", EVENTS, KEYWORD_MAPPINGS)
    with Cluster(proxy.settings()) as cluster:
        yield cluster


def count_open_scrolls(cluster):
    return cluster.call_api("GET", "/logs-*/_stats/search")["_all"]["total"]["search"]["scroll_current"]


def assert_fails_then_recovers(reader, message):
    with pytest.raises(ClusterError, match=message) as error:
        read_from_server(reader)
    assert error.value.is_transient
    assert_same_batches(read_from_server(reader), normalize_documents(EVENTS))


@pytest.mark.parametrize("pattern", ["nothing-*", "nothing"])
def test_no_index_is_an_error(cluster, pattern):
    with pytest.raises(ClusterError, match=r"no index matches.*`read` privilege") as error:
        create_reader(cluster, [pattern]).count_events_by_hour(START, START + HOUR)
    assert not error.value.is_transient


@pytest.mark.parametrize(
    ("overrides", "message", "transient"),
    [
        ({"_shards": {"total": 0, "successful": 0, "failed": 0}}, "`read` privilege", False),
        ({"_shards": {"total": 3, "successful": 2, "failed": 1}}, "1 of 3 shards failed", True),
        ({"_shards": {"total": 3, "successful": 1, "failed": 0}}, "2 of 3 shards failed", True),
        ({"_clusters": {"total": 2, "successful": 1, "skipped": 1}}, "remote cluster", True),
        ({"timed_out": True}, "timed out", True),
    ],
)
@pytest.mark.parametrize("aggregate", [True, False])
def test_an_incomplete_reply_to_any_search_is_an_error(
    proxied_cluster, proxy, aggregate, overrides, message, transient
):
    reader = create_reader(proxied_cluster, aggregate=aggregate)
    # The hourly histogram, then the queries for indices, sources and constant fields, then a page.
    for nth in (0, 1, 2, 3, 5):
        proxy.rules.clear()
        proxy.on("POST", SEARCH, nth=nth or 1, rewrite=lambda reply: reply | overrides)
        with pytest.raises(ClusterError, match=message) as error:
            read_from_server(reader) if nth else reader.count_events_by_hour(START, START + HOUR)
        assert error.value.is_transient == transient
    assert count_open_scrolls(proxied_cluster) == 0


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"drop_reply": True}, "got no answer"),
        ({"reset": True}, "got no answer"),
        ({"status": 429}, "429"),
        ({"status": 500}, "500"),
        ({"rewrite": lambda reply: reply["_shards"].update(failed=1)}, "shards failed"),
        ({"rewrite": lambda reply: reply["hits"].update(hits=[])}, "a scroll gave"),
    ],
)
def test_a_lost_page_is_never_skipped(proxied_cluster, proxy, fault, message):
    proxy.on("POST", NEXT_PAGE, nth=2, **fault)
    assert_fails_then_recovers(create_reader(proxied_cluster, aggregate=False), message)
    assert count_open_scrolls(proxied_cluster) == 0


def test_an_expired_or_lost_scroll_can_be_retried(proxied_cluster, proxy, cluster):
    proxy.on("POST", NEXT_PAGE, callback=lambda request: cluster.call_api("DELETE", "/_search/scroll/_all"))
    assert_fails_then_recovers(create_reader(proxied_cluster, aggregate=False), "search_context_missing")


@pytest.mark.parametrize("fault", [{"drop_reply": True}, {"status": 503}])
def test_an_idempotent_search_is_retried(proxied_cluster, proxy, fault):
    rule = proxy.on("POST", SEARCH, nth=4, times=2, **fault)
    assert_same_batches(read_from_server(create_reader(proxied_cluster)), normalize_documents(EVENTS))
    assert rule.fired == 2


@pytest.mark.parametrize("max_buckets", [1, 1000])
def test_a_refused_aggregation_falls_back_to_events(proxied_cluster, cluster, max_buckets):
    cluster.call_api("PUT", "/_cluster/settings", {"persistent": {"search.max_buckets": max_buckets}})
    try:
        assert_same_batches(read_from_server(create_reader(proxied_cluster)), normalize_documents(EVENTS))
    finally:
        cluster.call_api("PUT", "/_cluster/settings", {"persistent": {"search.max_buckets": None}})


def test_an_index_renamed_during_a_read_causes_no_silent_gap(proxied_cluster, proxy, cluster, index_events):
    def move(request):
        index_events("logs-moved", EVENTS, KEYWORD_MAPPINGS)
        cluster.call_api("DELETE", "/logs-a")

    proxy.on("POST", SEARCH, nth=2, callback=move)
    assert_fails_then_recovers(create_reader(proxied_cluster), "120 events were counted but 0 read")


@pytest.mark.parametrize("aggregate", [True, False])
def test_an_hour_that_grows_and_rolls_over_between_searches_is_read_correctly(
    proxy, cluster, index_events, monkeypatch, aggregate
):
    monkeypatch.setattr(reader_module, "CONSTANT_SCAN_THRESHOLD", 0)
    monkeypatch.setattr(aggregation, "PROBE_PAGE_SIZE", 2)
    template = {"index_patterns": ["logs-grow"], "data_stream": {}, "template": {"mappings": KEYWORD_MAPPINGS}}
    cluster.call_api("PUT", "/_index_template/grow", template)
    cluster.call_api("PUT", "/_data_stream/logs-grow")
    index_events("logs-grow", EVENTS)
    late_events, lock = [], threading.Lock()

    def index_late_events(request):
        with lock:
            # These differ in a field that was constant, and in one that was not mapped.
            new_events = [
                make_web_event(user=f"a{len(late_events)}", event__category=["file", "web"]),
                make_web_event(user=f"b{len(late_events)}", user__domain="X"),
            ]
            late_events.extend(new_events)
            index_events("logs-grow", new_events)
            if len(late_events) == 10:
                cluster.call_api("POST", "/logs-grow/_rollover")

    proxy.on("POST", SEARCH, nth=2, times=None, callback=index_late_events)
    with Cluster(proxy.settings()) as proxied_cluster:
        batch = read_from_server(create_reader(proxied_cluster, aggregate=aggregate))
    accounts = {account.removeprefix("X\\") for account in batch.activity["account"]}
    late_events_read = [event for event in late_events if event["user.name"] in accounts]
    assert late_events_read
    assert_same_batches(batch, normalize_documents(EVENTS + late_events_read))


def test_a_reader_that_stops_early_leaves_no_scroll(proxied_cluster):
    batches = create_reader(proxied_cluster, aggregate=False).read("event.ingested", START, START + HOUR)
    next(batches)
    assert count_open_scrolls(proxied_cluster) > 0
    batches.close()
    assert count_open_scrolls(proxied_cluster) == 0


def test_at_most_two_requests_are_in_flight(proxied_cluster, proxy):
    in_flight, in_flight_counts = [], []

    def delay_request(request):
        in_flight.append(request)
        time.sleep(0.01)
        in_flight_counts.append(len(in_flight))
        in_flight.pop()

    proxy.on(times=None, callback=delay_request)
    read_from_server(create_reader(proxied_cluster, aggregate=False))
    assert max(in_flight_counts) <= 2
