import json
from datetime import UTC, datetime, timedelta

import pytest

from molehill.demo.generator import generate_dataset
from molehill.demo.output import DEMO_INDEX, delete_demo_index, index_demo_events, serialize_events
from molehill.elastic.client import Cluster
from molehill.errors import InputError


@pytest.fixture(scope="module")
def events():
    return generate_dataset(10, 6, end=datetime(2026, 10, 19, tzinfo=UTC)).events


def flatten_document(document, prefix=""):
    for key, value in document.items():
        assert "." not in key
        yield from flatten_document(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def count_documents(cluster, index=DEMO_INDEX):
    return cluster.call_api("GET", f"/{index}/_count")["count"]


def test_documents_are_the_events_nested_without_nulls_and_ingested_seconds_later(events):
    for line, event in zip(serialize_events(events), events.to_dicts(), strict=True):
        fields = dict(flatten_document(json.loads(line)))
        fields["@timestamp"] = datetime.fromisoformat(fields["@timestamp"])
        lag = datetime.fromisoformat(fields.pop("event.ingested")) - fields["@timestamp"]
        assert timedelta(seconds=1) <= lag <= timedelta(seconds=5)
        assert fields == {name: value for name, value in event.items() if value is not None}


def test_loading_again_adds_only_new_events(cluster, events):
    index_demo_events(cluster, events.head(500))
    index_demo_events(cluster, events)
    assert count_documents(cluster, "logs-*") == events.height


def test_a_serverless_project_gets_the_index_without_replica_settings(cluster, proxy, events):
    reason = "Settings [index.auto_expand_replicas] are not available when running in serverless mode"
    proxy.on("PUT", status=400, reply={"error": {"type": "illegal_argument_exception", "reason": reason}})
    with Cluster(proxy.settings()) as serverless:
        index_demo_events(serverless, events.head(5))
    assert count_documents(cluster) == 5
    assert b"auto_expand_replicas" not in cluster.call_api_raw("GET", f"/{DEMO_INDEX}/_settings")


def test_text_is_mapped_as_keywords(cluster, events):
    index_demo_events(cluster, events)
    fields = cluster.call_api("GET", f"/{DEMO_INDEX}/_field_caps", params={"fields": "*"})["fields"]
    field_types = {name: next(iter(fields[name])) for name in ("user.name", "file.path", "file.size", "event.ingested")}
    assert field_types == {
        "user.name": "keyword",
        "file.path": "keyword",
        "file.size": "long",
        "event.ingested": "date",
    }


@pytest.mark.parametrize("name", ["logs-real", "logs-*", "current"])
def test_an_index_not_created_by_the_demo_is_neither_written_nor_deleted(cluster, events, name):
    cluster.call_api("PUT", "/logs-real", {"aliases": {"current": {}}})
    with pytest.raises(InputError, match="not made by the demo"):
        index_demo_events(cluster, events, name)
    with pytest.raises(InputError, match="not made by the demo"):
        delete_demo_index(cluster, name)
    assert count_documents(cluster, "logs-real") == 0
