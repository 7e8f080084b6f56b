"""The test support code detects invalid requests and preserves an external server's existing data."""

import pytest

from molehill.elastic import indices
from molehill.elastic.client import Cluster
from support import cluster_resources
from support.spec import ApiSpec, wrap_call_raw

SEARCH = {
    "query": {"bool": {"filter": [{"term": {"a": "b"}}, {"terms": {"a": ["b"]}}, {"range": {"n": {"gte": 1}}}]}},
    "aggs": {
        "all": {
            "composite": {"sources": [{"a": {"terms": {"field": "a", "missing_bucket": True}}}], "after": {"a": None}},
            "aggs": {"bytes": {"sum": {"field": "n"}}},
        }
    },
    "sort": ["_doc", {"n": "asc"}],
    "fields": ["a"],
    "_source": ["a"],
    "slice": {"id": 0, "max": 2},
}


@pytest.fixture(scope="module")
def spec(shared):
    return ApiSpec(shared / "elastic/spec")


def test_the_specification_accepts_a_valid_request(spec):
    assert spec.find_violations("POST", "/logs-*/_search", SEARCH, {"scroll": "1m", "filter_path": "hits"}) == []


@pytest.mark.parametrize(
    ("request_", "expected_error"),
    [
        (("POST", "/logs/_search/point_in_time"), "no such API"),
        (("PUT", "/logs/_search"), "no such API"),
        (("POST", "/logs/_search", None, {"cancel_after_time_interval": "1m"}), "no parameter"),
        (("POST", "/logs/_search", {"size": "many"}), "not of type"),
        (("POST", "/logs/_search", {"query": {"bool": {"filtre": []}}}), "'filtre' is not one of"),
        (("POST", "/_bulk", b'{"upsert":{}}\n{}\n'), "'upsert' is not one of"),
    ],
)
def test_the_specification_rejects_an_invalid_request(spec, request_, expected_error):
    assert expected_error in spec.find_violations(*request_)[0]


def test_product_requests_are_validated_and_test_requests_are_not(cluster, monkeypatch):
    class RejectingSpec:
        def find_violations(self, method, path, *_):
            return [path]

    errors = []
    monkeypatch.setattr(Cluster, "call_api_raw", wrap_call_raw(RejectingSpec(), errors))
    cluster.call_api("GET", "/_cluster/health")
    assert not errors
    indices.list_missing_components(cluster)
    assert "/_index_template/molehill-*" in errors


def test_cleanup_deletes_only_resources_created_in_its_context(cluster, index_events):
    index_events("earlier", [{"n": 1}])
    before = cluster_resources.list_resource_paths(cluster)
    with cluster_resources.cleanup_cluster(cluster):
        indices.install_cluster_components(cluster)
        cluster.call_api("PUT", "/_index_template/stream", {"index_patterns": ["stream"], "data_stream": {}})
        cluster.call_api("PUT", "/_data_stream/stream")
        index_events("stream", [{"@timestamp": "2026-01-01T00:00:00Z"}])
    assert cluster_resources.list_resource_paths(cluster) == before
