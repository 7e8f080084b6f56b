"""The same events give the same activity from a file and from a cluster, under any index mapping."""

import json
from datetime import UTC, datetime

import pytest

from molehill.elastic.client import Cluster
from molehill.sources.cluster import reader
from molehill.sources.cluster.mappings import build_access_plan
from support.reading import (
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

TEXT, KEYWORD = {"type": "text"}, {"type": "keyword"}
DEFAULT_MAPPING = {"dynamic_templates": [], "date_detection": True}
MAIL = {
    "@timestamp": format_minute(7),
    "event": {"ingested": format_minute(7), "dataset": "mail.log", "category": ["email"]},
    "user": {"name": "Bo"},
    "email": {
        "to": {"address": ["z@out.example", "a@out.example", "z@out.example", "x" * 1100 + "@out.example"]},
        "attachments": [{"file": {"size": 5}}, {"file": {"size": 5}}, {"file": {"size": 7}}],
    },
}
EVENTS = [
    *(make_web_event(minute) for minute in range(0, 60, 2)),
    *(make_web_event(minute, "Bo Lind", host__name=None, event__ingested=None) for minute in range(5)),
    make_web_event(3, event__category=["file"], file__path="/Share/" + "deep/" * 300, file__size=9, url__domain=None),
    make_web_event(
        4, event__category=["session", "authentication"], event__type=["start", "info"], event__dataset=None
    ),
    make_web_event(5, user=None),
    MAIL,
]
MAPPINGS = {
    "keywords": KEYWORD_MAPPINGS,
    "ignore_above": {},
    "default dynamic": DEFAULT_MAPPING,
    "text": KEYWORD_MAPPINGS | {"properties": {"user.name": TEXT}},
    "text with a keyword": KEYWORD_MAPPINGS | {"properties": {"user.name": TEXT | {"fields": {"raw": KEYWORD}}}},
    "text for every string": {"dynamic_templates": [{"all": {"match_mapping_type": "string", "mapping": TEXT}}]},
    "dynamic false": {"dynamic": False},
    "an object with dynamic false": KEYWORD_MAPPINGS | {"properties": {"url": {"type": "object", "dynamic": False}}},
    "a disabled object": KEYWORD_MAPPINGS | {"properties": {"email": {"type": "object", "enabled": False}}},
    "nested": KEYWORD_MAPPINGS | {"properties": {"email.attachments": {"type": "nested"}}},
    "normalizer": KEYWORD_MAPPINGS | {"properties": {"user.name": KEYWORD | {"normalizer": "lowercase"}}},
    "null_value": KEYWORD_MAPPINGS | {"properties": {"host.name": KEYWORD | {"null_value": "unknown"}}},
    "copy_to": KEYWORD_MAPPINGS | {"properties": {"user.name": KEYWORD | {"copy_to": "host.name"}}},
    "no doc values": KEYWORD_MAPPINGS | {"properties": {"user.name": KEYWORD | {"doc_values": False}}},
    "not indexed": KEYWORD_MAPPINGS | {"properties": {"user.name": KEYWORD | {"doc_values": False, "index": False}}},
    "doc values only": KEYWORD_MAPPINGS | {"properties": {"user.name": KEYWORD | {"index": False}}},
    "bytes as keyword": KEYWORD_MAPPINGS | {"properties": {"email.attachments.file.size": KEYWORD}},
    "nanoseconds": KEYWORD_MAPPINGS | {"properties": {"@timestamp": {"type": "date_nanos"}}},
}


@pytest.fixture(autouse=True)
def always_detect_constant_fields(monkeypatch):
    monkeypatch.setattr(reader, "CONSTANT_SCAN_THRESHOLD", 0)


def assert_read_as_a_file(cluster, events, **time_range):
    for aggregate in (True, False):
        assert_same_batches(
            read_from_server(create_reader(cluster, aggregate=aggregate), **time_range), normalize_documents(events)
        )


@pytest.mark.parametrize("mapping", MAPPINGS)
def test_the_mapping_does_not_change_activity(cluster, index_events, mapping):
    index_events("logs-a", EVENTS, MAPPINGS[mapping])
    assert_read_as_a_file(cluster, EVENTS)


def test_sibling_indices_may_map_a_field_differently(cluster, index_events, monkeypatch):
    monkeypatch.setattr(reader, "TIME_SLICE_EVENTS", 10)
    siblings = ["keywords", "text for every string", "text with a keyword", "default dynamic", "nanoseconds"]
    for number, mapping in enumerate(siblings):
        index_events(f"logs-{number}", EVENTS[:10] + EVENTS[30:], MAPPINGS[mapping])
    assert_read_as_a_file(cluster, (EVENTS[:10] + EVENTS[30:]) * len(siblings))


def test_a_field_may_be_single_on_one_page_and_a_list_on_the_next(cluster, index_events, monkeypatch):
    monkeypatch.setattr("molehill.sources.cluster.hits.SOURCE_PAGE_SIZE", 7)
    index_events("logs-a", EVENTS)
    assert_read_as_a_file(cluster, EVENTS)


def test_a_malformed_value_is_read_from_source(cluster, index_events):
    events = [
        make_web_event(1, user=7),
        make_web_event(2, user="Ann"),
        make_web_event(3, user=7) | {"@timestamp": "3 March 2025 09:03"},
    ]
    lenient = {"user.name": {"type": "long"}, "@timestamp": {"type": "date"}}
    lenient = {name: spec | {"ignore_malformed": True} for name, spec in lenient.items()}
    index_events("logs-a", events, KEYWORD_MAPPINGS | {"properties": lenient})
    assert_read_as_a_file(cluster, events)
    assert normalize_documents(events).activity.height == 3


@pytest.mark.parametrize("mapping", ["keywords", "default dynamic"])
def test_out_of_range_and_multi_valued_timestamps_count_once(cluster, index_events, mapping):
    times = [
        "0001-01-01T00:00:00Z",
        "9999-12-31T23:59:59Z",
        2**62,
        -(2**50),
        None,
        [format_minute(50), format_minute(5)],
    ]
    events = [make_web_event(1, user=f"u{number}") | {"@timestamp": time} for number, time in enumerate(times)]
    events += [make_web_event(2, event__ingested=[format_minute(59), format_minute(2), format_minute(200)])]
    index_events("logs-a", events, MAPPINGS[mapping])
    assert_read_as_a_file(cluster, events)
    assert normalize_documents(events).activity.height == 2


def test_the_last_nanosecond_of_a_quarter_stays_in_it(cluster, index_events):
    events = [make_web_event(event__ingested=None) | {"@timestamp": "2025-03-03T09:14:59.999999999Z"}]
    index_events("logs-a", events, MAPPINGS["nanoseconds"])
    assert_read_as_a_file(cluster, events)


def test_a_timestamp_in_a_custom_mapping_format_is_parsed(cluster, index_events):
    seconds = {"properties": {"@timestamp": {"type": "date", "format": "epoch_second"}}}
    index_events("logs-a", [make_web_event() | {"@timestamp": int(START.timestamp())}], seconds)
    assert read_from_server(create_reader(cluster)).activity["time"].to_list() == [START]


def test_half_a_surrogate_pair_does_not_block_the_hour(cluster, index_events):
    index_events("logs-a", [make_web_event()])
    cluster.call_api("POST", "/logs-a/_doc", json.dumps(make_web_event(user="x\ud83d")).encode(), {"refresh": True})
    assert sorted(read_from_server(create_reader(cluster)).activity["account"]) == ["Ann", "x\ufffd"]


def test_an_account_that_may_not_see_mappings_reads_source(proxy, index_events):
    index_events("logs-a", EVENTS, KEYWORD_MAPPINGS)
    rule = proxy.on("GET", "/_mapping", status=403, times=None)
    with Cluster(proxy.settings()) as cluster:
        assert_read_as_a_file(cluster, EVENTS)
    assert rule.fired


def test_ignore_above_disables_doc_values_only_if_ignored_values_are_not_tracked():
    name = TEXT | {"fields": {"keyword": KEYWORD | {"ignore_above": 256}}}
    mapping = {"properties": {"user": {"properties": {"name": name}}}}
    tracked, untracked = build_access_plan(mapping, PROFILES, True), build_access_plan(mapping, PROFILES, False)
    assert [column.name for column in tracked.columns] == ["user.name.keyword"]
    assert "user.name.keyword" in json.dumps(tracked.match_source_required(["user.name"]))
    assert not untracked.columns


def test_default_dynamic_mapping_is_aggregated_on_a_server_that_tracks_ignored_values(proxy, index_events):
    def as_elasticsearch(reply):
        reply["fields"]["_ignored"]["_ignored"]["metadata_field"] = True

    index_events("logs-a", EVENTS[:35], DEFAULT_MAPPING)
    proxy.on("GET", "/_field_caps", times=None, rewrite=as_elasticsearch)
    with Cluster(proxy.settings()) as cluster:
        assert_read_as_a_file(cluster, EVENTS[:35])
        assert read_from_server(create_reader(cluster)).activity.height == 5


@pytest.mark.parametrize("mapping", ["keywords", "default dynamic"])
def test_elastics_samples_are_read_as_from_files(cluster, index_events, shared, mapping):
    events, sample_count = [], 0
    for number, directory in enumerate(sorted(path for path in (shared / "elastic/ecs").iterdir() if path.is_dir())):
        samples = []
        for path in sorted(directory.rglob("*.json")):
            content = json.loads(path.read_bytes())
            samples += [
                event
                for event in (content if isinstance(content, list) else content.get("expected", [content]))
                if event
            ]
        samples = [{"@timestamp": format_minute(0)} | event for event in samples]
        index_events(f"logs-{number}", [], MAPPINGS[mapping] | {"date_detection": False})
        cluster.call_api("PUT", f"/logs-{number}/_settings", {"index.mapping.total_fields.limit": 5000})
        lines = "".join('{"create":{}}\n' + json.dumps(event) + "\n" for event in samples)
        items = cluster.call_api("POST", f"/logs-{number}/_bulk", lines.encode(), {"refresh": True})["items"]
        sample_count += len(samples)
        # Dynamic mapping refuses an event whose field has another type than it had before.
        events += [event for event, item in zip(samples, items, strict=True) if item["create"]["status"] == 201]
    assert len(events) > 0.95 * sample_count > 1000
    time_range = {"since": datetime(1980, 1, 1, tzinfo=UTC), "until": START.replace(year=2100)}
    expected = normalize_documents(events)
    for aggregate in (True, False) if mapping == "keywords" else (True,):
        assert_same_batches(read_from_server(create_reader(cluster, aggregate=aggregate), **time_range), expected)
