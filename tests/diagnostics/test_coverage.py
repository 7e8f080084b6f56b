import pytest

from molehill.diagnostics import data_checks
from molehill.diagnostics.data_checks import sample_sources
from support.reading import HOUR, KEYWORD_MAPPINGS, START, create_reader, make_web_event

TEXT_MAPPINGS = {"properties": {"event": {"properties": {"ingested": {"type": "date"}, "dataset": {"type": "text"}}}}}


def count_by_source(batch):
    return dict(batch.event_counts.select("source", "events").group_by("source").sum().rows())


@pytest.fixture(autouse=True)
def limit_sample_size(monkeypatch):
    monkeypatch.setattr(data_checks, "SAMPLE_SIZE_PER_SOURCE", 10)


@pytest.mark.parametrize("mapping", [KEYWORD_MAPPINGS, {}, TEXT_MAPPINGS])
def test_small_sources_are_sampled_beside_a_large_one(cluster, index_events, mapping):
    small_source_events = [
        make_web_event(1, event__dataset="small.log"),
        make_web_event(2, event__dataset=None),
        make_web_event(3, event__dataset=["b", "a"]),
    ]
    without_ingest_time = make_web_event(event__dataset="unstamped.log", event__ingested=None)
    index_events(
        "logs-a",
        [*small_source_events, without_ingest_time, *(make_web_event(minute) for minute in range(10, 50))],
        mapping,
    )
    batch = sample_sources(create_reader(cluster), START + HOUR)
    assert count_by_source(batch) == {"proxy.log": 10, "small.log": 1, "unnamed": 1, "a": 1, "unstamped.log": 1}
    assert batch.activity.filter(source="proxy.log")["time"].dt.minute().min() == 40


def test_sources_that_cannot_be_searched_for_are_sampled_by_index(cluster, index_events):
    index_events("logs-a", [make_web_event(5)] * 30, {"dynamic": False})
    index_events("logs-b", [make_web_event(1, event__dataset="small.log")], {"dynamic": False})
    assert count_by_source(sample_sources(create_reader(cluster), START + HOUR)) == {"proxy.log": 10, "small.log": 1}


def test_with_nothing_recent_the_latest_events_are_sampled(cluster, index_events):
    index_events("logs-a", [make_web_event(), make_web_event(-(10**6), event__dataset="retired.log")])
    assert count_by_source(sample_sources(create_reader(cluster), START + 5000 * HOUR)) == {"proxy.log": 1}


def test_an_index_whose_ingest_time_is_no_date_is_sampled_too(cluster, index_events):
    index_events("logs-a", [make_web_event()])
    index_events(
        "logs-b", [make_web_event()], {"properties": {"event": {"properties": {"ingested": {"type": "keyword"}}}}}
    )
    assert count_by_source(sample_sources(create_reader(cluster), START + HOUR)) == {"proxy.log": 2}


def test_an_empty_index_gives_an_empty_sample(cluster, index_events):
    index_events("logs-a", [])
    assert sample_sources(create_reader(cluster), START).event_counts.is_empty()
