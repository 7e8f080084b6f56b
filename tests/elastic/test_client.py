from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import unquote

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from molehill.elastic.client import Cluster, ClusterError, build_status_error, encode_index_path

TRANSIENT_FAILURES = [*({"status": status} for status in (429, 502, 503, 504)), {"reset": True}, {"drop_reply": True}]


@pytest.fixture
def proxied_cluster(proxy):
    with Cluster(proxy.settings(retries=2)) as cluster:
        yield cluster


@pytest.mark.parametrize("failure", TRANSIENT_FAILURES, ids=str)
def test_a_transient_failure_is_retried(proxied_cluster, proxy, failure):
    proxy.on(times=2, **failure)
    assert proxied_cluster.call_api("GET", "/_cluster/health")["number_of_nodes"]
    assert len(proxy.requests) == 3


@pytest.mark.parametrize("failure", TRANSIENT_FAILURES, ids=str)
def test_a_non_retryable_request_is_sent_once(proxied_cluster, proxy, failure):
    proxy.on(**failure)
    with pytest.raises(ClusterError) as caught:
        proxied_cluster.call_api("GET", "/_cluster/health", retry=False)
    assert (caught.value.is_transient, caught.value.status, len(proxy.requests)) == (True, failure.get("status"), 1)


def test_a_timeout_is_retried_and_the_error_names_its_setting(proxy):
    proxy.on(delay=1, reset=True, times=None)
    with Cluster(proxy.settings(timeout_seconds=0.1, retries=1)) as slow_cluster, pytest.raises(ClusterError) as caught:
        slow_cluster.call_api("GET", "/_cluster/health")
    assert "timeout_seconds" in str(caught.value)
    assert caught.value.is_transient


def test_backoff_is_exponential_and_capped_and_retries_are_limited(proxy, monkeypatch):
    delays = []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=delays.append))
    proxy.on(status=503, times=None)
    with (
        Cluster(proxy.settings(retries=7, backoff_seconds=1)) as failing_cluster,
        pytest.raises(ClusterError, match="503"),
    ):
        failing_cluster.call_api("GET", "/_cluster/health")
    assert len(proxy.requests) == 8
    assert all(
        max_delay / 2 <= delay <= max_delay for delay, max_delay in zip(delays, [1, 2, 4, 8, 16, 30, 30], strict=True)
    )


def test_a_client_error_includes_the_servers_reason_and_is_not_retried(proxied_cluster, proxy):
    with pytest.raises(ClusterError, match=r"no such index \[absent\]") as caught:
        proxied_cluster.call_api("POST", "/absent/_search")
    error = caught.value
    assert (error.status, error.error_type, error.is_transient) == (404, "index_not_found_exception", False)
    assert len(proxy.requests) == 1
    assert proxied_cluster.call_api("POST", "/absent/_search", ignore=[404])["status"] == 404


def test_a_failed_search_gives_its_root_cause(cluster, index_events):
    index_events("events", [{"n": 1}])
    with pytest.raises(ClusterError, match="No mapping found for"):
        cluster.call_api("POST", "/events/_search", {"sort": "absent"})


def test_an_html_response_is_rejected(proxied_cluster, proxy):
    proxy.on(status=200, reply=b"<html>Sign in</html>")
    with pytest.raises(ClusterError, match="not Kibana or a sign-in page"):
        proxied_cluster.call_api_raw("GET", "/_cluster/health")


def test_concurrent_requests_get_their_own_responses(cluster, index_events):
    index_events("events", [{"n": n} for n in range(40)])

    def count_below(limit):
        return cluster.call_api("POST", "/events/_count", {"query": {"range": {"n": {"lt": limit}}}})["count"]

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(count_below, range(40))) == list(range(40))


@given(st.lists(st.text(min_size=1), min_size=1))
def test_index_names_stay_one_segment_of_the_path(names):
    assert not set(encode_index_path(names)) & set("/?# \n")
    assert unquote(encode_index_path(names)) == ",".join(names)


def test_an_empty_index_list_is_rejected():
    with pytest.raises(ValueError, match="all indices"):
        encode_index_path([])


def test_a_closed_index_is_named_with_its_exclusion(cluster):
    cluster.call_api("PUT", "/logs-old", {"settings": {"number_of_replicas": 0}})
    cluster.call_api("POST", "/logs-old/_close")
    with pytest.raises(ClusterError, match=r'Closed: logs-old\. .* add "-logs-old" to the end of `indices`'):
        cluster.call_api("POST", "/logs-old/_search")
    cluster.call_api("DELETE", "/logs-old")


@pytest.mark.parametrize("index", [".ds-logs-a-default-2026.01.02-000007", "partial-.ds-logs-a-default-000007"])
def test_a_backing_index_is_excluded_by_its_data_stream(index):
    response = {"error": {"type": "index_closed_exception", "reason": "closed", "index": index}}
    assert 'add "-logs-a-default*" to' in str(build_status_error("POST /logs-*/_search", 400, orjson.dumps(response)))
