import json

import polars as pl
import pytest

from molehill.elastic import bulk
from molehill.elastic.client import Cluster, ClusterError


def build_batch(bodies):
    rows = [("things", str(document_id), json.dumps(body)) for document_id, body in bodies.items()]
    return pl.DataFrame(rows, dict.fromkeys(["index", "id", "json"], pl.String), orient="row")


def build_numbered_batch(count):
    return build_batch({n: {"n": n} for n in range(count)})


def get_stored_documents(cluster):
    cluster.call_api("POST", "/things/_refresh")
    hits = cluster.call_api("POST", "/things/_search", {"size": 10_000, "version": True})["hits"]["hits"]
    return {hit["_id"]: (hit["_source"], hit["_version"]) for hit in hits}


def fail_item(item_index, **outcome):
    def rewrite(response):
        response["items"][item_index] = {"index": outcome}

    return rewrite


@pytest.fixture
def proxied_cluster(proxy):
    with Cluster(proxy.settings(retries=2)) as cluster:
        yield cluster


def test_any_id_and_text_arrive_unchanged(cluster):
    bodies = {
        document_id: {"text": document_id}
        for document_id in ['a"b', "back\\slash", "line\nbreak", "Zoë 🦫", '"}}\n{"delete":{']
    }
    assert bulk.index_documents(cluster, build_batch(bodies), create=True).is_empty()
    assert get_stored_documents(cluster) == {document_id: (body, 1) for document_id, body in bodies.items()}


@pytest.mark.parametrize(("create", "expected"), [(True, ({"n": 1}, 1)), (False, ({"n": 2}, 2))])
def test_a_repeated_id_is_accepted_and_replaced_unless_creating(cluster, create, expected):
    bulk.index_documents(cluster, build_batch({"a": {"n": 1}}), create=create)
    assert bulk.index_documents(cluster, build_batch({"a": {"n": 2}}), create=create).is_empty()
    assert get_stored_documents(cluster) == {"a": expected}


def test_an_empty_batch_makes_no_request(proxied_cluster, proxy):
    assert bulk.index_documents(proxied_cluster, build_numbered_batch(0), create=True).columns == ["id", "error"]
    assert not proxy.requests


def test_request_size_is_bounded_and_only_the_rejected_document_is_returned(
    cluster, proxied_cluster, proxy, monkeypatch
):
    monkeypatch.setattr(bulk, "REQUEST_BYTES", 2_000)
    cluster.call_api("PUT", "/things", {"mappings": {"properties": {"n": {"type": "long"}}}})
    batch = build_batch({n: {"n": "many" if n == 123 else n} for n in range(300)})
    [(document_id, error)] = bulk.index_documents(proxied_cluster, batch, create=True).rows()
    assert document_id == "123"
    assert "parsing_exception" in error
    assert len(get_stored_documents(cluster)) == 299
    assert max(len(request.body) for request in proxy.requests) < 2_100


@pytest.mark.parametrize("status", [429, 500, 503])
def test_only_the_item_with_a_transient_error_is_retried(proxied_cluster, proxy, status):
    proxy.on("POST", "_bulk", rewrite=fail_item(1, status=status))
    assert bulk.index_documents(proxied_cluster, build_numbered_batch(3), create=False).is_empty()
    assert proxy.requests[1].body == b'{"index":{"_index":"things","_id":"1"}}\n{"n": 1}\n'


def test_an_item_that_exhausts_its_retries_is_returned(proxied_cluster, proxy):
    proxy.on("POST", "_bulk", times=None, rewrite=fail_item(-1, status=429, error={"type": "busy", "reason": "full"}))
    assert bulk.index_documents(proxied_cluster, build_numbered_batch(3), create=False).rows() == [
        ("2", "429 busy: full")
    ]
    assert len(proxy.requests) == 3


def test_an_item_in_the_failure_store_is_a_failure(proxied_cluster, proxy):
    proxy.on("POST", "_bulk", rewrite=fail_item(0, status=201, failure_store="used"))
    [(document_id, error)] = bulk.index_documents(proxied_cluster, build_numbered_batch(2), create=True).rows()
    assert document_id == "0"
    assert "failure store" in error


def test_a_lost_bulk_response_creates_no_duplicates(cluster, proxied_cluster, proxy):
    proxy.on("POST", "_bulk", drop_reply=True)
    assert bulk.index_documents(proxied_cluster, build_numbered_batch(3), create=True).is_empty()
    assert len(proxy.requests) == 2
    assert get_stored_documents(cluster) == {str(n): ({"n": n}, 1) for n in range(3)}


def test_a_response_with_missing_items_raises_an_error(proxied_cluster, proxy):
    proxy.on("POST", "_bulk", rewrite=lambda response: {"items": response["items"][1:]})
    with pytest.raises(ClusterError, match="sent 3 documents but returned results for 2"):
        bulk.index_documents(proxied_cluster, build_numbered_batch(3), create=True)


def test_a_cluster_that_stays_down_fails_the_send_without_trying_every_request(proxied_cluster, proxy, monkeypatch):
    monkeypatch.setattr(bulk, "REQUEST_BYTES", 100)
    proxy.on("POST", "_bulk", status=503, times=None)
    with pytest.raises(ClusterError, match="503"):
        bulk.index_documents(proxied_cluster, build_numbered_batch(1_000), create=True)
    assert len(proxy.requests) < 100


def test_an_amended_document_can_keep_its_version(cluster):
    def build_message_batch(text):
        return pl.DataFrame({"index": ["amended"], "id": ["one"], "json": [f'{{"message": "{text}"}}']})

    bulk.index_documents(cluster, build_message_batch("ann and bob"), create=True)
    for text in ("ann", "nobody"):
        assert bulk.index_documents(cluster, build_message_batch(text), create=False, version=1).is_empty()
        document = cluster.call_api("GET", "/amended/_doc/one")
        assert (document["_version"], document["_source"]) == (1, {"message": text})
