"""Search requests: query builders, reply validation and scrolling. Times are milliseconds since 1970."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import orjson
import polars as pl

from molehill.documents import Document
from molehill.elastic.client import Cluster, ClusterError, Json, encode_index_path
from molehill.elastic.json_decoding import decode_json, prune_nesting

HOUR_MILLIS = 3_600_000
INDEX_AGGREGATION: Json = {"terms": {"field": "_index", "size": 50_000}}

STRICT_SEARCH_PARAMS: dict[str, str | int | bool] = {
    "allow_partial_search_results": False,
    "preference": "molehill",  # always the same copy of a shard, since copies show new events at different moments
    "pre_filter_shard_size": 1,  # or an aggregation would also run, and fail, on indices that the query excludes
}
# With security on, a pattern also names the closed indices of its data streams and aliases. Molehill's own indices are
# searched without this parameter, since one that is missing, closed or forbidden must remain an error.
SOURCE_SEARCH_PARAMS = STRICT_SEARCH_PARAMS | {"ignore_unavailable": True}

_ENVELOPE_SCHEMA = {
    "_scroll_id": pl.String(),
    "timed_out": pl.Boolean(),
    "_shards": pl.Struct(dict.fromkeys(("total", "successful", "failed"), pl.Int64)),
    "_clusters": pl.Struct(dict.fromkeys(("total", "successful"), pl.Int64)),
}
_TOTAL_DTYPE = pl.Struct({"value": pl.Int64})

KEEP_ALIVE = "5m"


def to_millis(time: datetime) -> int:
    return (time - datetime.fromtimestamp(0, UTC)) // timedelta(milliseconds=1)


def all_of(*queries: Json, exclude: Iterable[Json] = ()) -> Json:
    return {"bool": {"filter": list(queries), "must_not": list(exclude)}}


def any_of(queries: Iterable[Json]) -> Json:
    return {"bool": {"should": [{"match_none": {}}, *queries], "minimum_should_match": 1}}


def match_exists(field: str) -> Json:
    return {"exists": {"field": field}}


def match_terms(field: str, values: Iterable[object]) -> Json:
    terms = list(values)
    return {"terms": {field: terms}} if terms else {"match_none": {}}


def match_range(field: str, **bounds: int) -> Json:
    return {"range": {field: {**bounds, "format": "epoch_millis"}}}


def match_earliest_in_range(field: str, since: int, until: int) -> Json:
    """Match by the earliest value of `field`, so that a multivalued event is in only one of adjacent ranges."""
    return all_of(match_range(field, gte=since, lt=until), exclude=[match_range(field, lt=since)])


def split_range(since: int, until: int, count: int) -> list[tuple[int, int]]:
    """Split the range from `since` to `until` into `count` adjacent ranges of equal length."""
    edges = [since + (until - since) * index // count for index in range(count + 1)]
    return list(pairwise(edges))


def decode_response(raw: bytes) -> Json:
    try:
        response: Json = orjson.loads(raw)
    except orjson.JSONDecodeError:
        # The server returns _source as it was sent, with values and nesting that orjson refuses.
        response = decode_json(prune_nesting(raw.decode(errors="replace")))
    return response


def decode_table(raw: bytes, path: tuple[str, ...], row: pl.Struct) -> tuple[Json, pl.DataFrame]:
    """Return the response's envelope, and the list at `path` as a table, without a Python object per row."""
    nested: pl.DataType = pl.List(row)
    for key in reversed(path[1:]):
        nested = pl.Struct({key: nested, "total": _TOTAL_DTYPE})
    response = pl.read_json(
        raw, schema={**_ENVELOPE_SCHEMA, "hits": pl.Struct({"total": _TOTAL_DTYPE}), path[0]: nested}
    )
    rows = response[path[0]]
    for key in path[1:]:
        rows = rows.struct[key]
    envelope = response.select(*_ENVELOPE_SCHEMA, hits=pl.struct(pl.col("hits").struct["total"])).row(0, named=True)
    return envelope, rows.explode(empty_as_null=False, keep_nulls=False).struct.unnest()


def get_total_hits(response: Json, url: str) -> int:
    """Return the total hit count, or raise ClusterError if `response` is incomplete."""
    shards, clusters = response.get("_shards"), response.get("_clusters")
    if not shards:
        raise ClusterError(f"{url} gave a reply that is not the result of a search")
    if not shards["total"]:
        raise build_no_index_error(url)
    if response.get("timed_out"):
        raise ClusterError(f"{url}: the search timed out on the server and its result is incomplete", is_transient=True)
    if failed_count := shards["failed"] or shards["total"] - shards["successful"]:
        raise ClusterError(
            f"{url}: {failed_count} of {shards['total']} shards failed to answer. Check the cluster's health.",
            is_transient=True,
        )
    if clusters and clusters["successful"] < clusters["total"]:
        raise ClusterError(f"{url}: a remote cluster failed to answer", is_transient=True)
    return int(response["hits"]["total"]["value"])


def is_aggregation_rejected(error: ClusterError) -> bool:
    """Whether `error` means that the server rejects an aggregation, so the events must be read without it."""
    return error.status == 400 or "too_many_buckets" in str(error)


def build_no_index_error(url: str) -> ClusterError:
    return ClusterError(
        f"{url}: no index matches, or the account lacks the `read` privilege on those that do (zero shards). "
        "Check `indices` in the config; `molehill check` names any privilege that is missing.",
        error_type="index_not_found_exception",
    )


class HitCountChangedError(Exception):
    """The total hit count differs from `expected_count`. Nothing has been yielded."""


def scroll_hits(
    cluster: Cluster, index: str | Iterable[str], body: Json, params: Json = STRICT_SEARCH_PARAMS
) -> Iterator[list[Json]]:
    """Yield pages of hits, from a snapshot taken at the start of the search."""
    return scroll_pages(cluster, encode_index_path(index), {"size": 2000, **body}, _decode_hits, params=params)


def scroll_pages[Page: Sized](
    cluster: Cluster,
    path: str,
    body: Json,
    decode: Callable[[bytes], tuple[Json, Page]],
    expected_count: int | None = None,
    params: Json = SOURCE_SEARCH_PARAMS,
) -> Iterator[Page]:
    """Yield each page as decoded by `decode`. Raise HitCountChangedError if the total is not `expected_count`."""
    url, scroll_id, hit_count = f"{cluster.url}/{path}", None, 0
    body = {"sort": ["_doc"], **body, "track_total_hits": True}
    raw = cluster.call_api_raw("POST", f"/{path}/_search", body, {**params, "scroll": KEEP_ALIVE})
    try:
        response, page = decode(raw)
        scroll_id = response.get("_scroll_id")
        total = get_total_hits(response, url)
        if expected_count not in (None, total):
            raise HitCountChangedError
        while len(page):
            hit_count += len(page)
            yield page
            if hit_count >= total:
                break
            response, page = decode(_fetch_next_page(cluster, scroll_id))
            scroll_id = response.get("_scroll_id") or scroll_id
            get_total_hits(response, url)
        if hit_count != total:
            raise ClusterError(f"{url}: a scroll gave {hit_count} of its {total} hits", is_transient=True)
    finally:
        if scroll_id:
            with suppress(ClusterError):  # it expires by itself, and the first failure is the one to report
                cluster.call_api_raw("DELETE", "/_search/scroll", {"scroll_id": [scroll_id]}, retry=False)


def search_documents(cluster: Cluster, index: str, *conditions: Json) -> list[Document]:
    """Return all documents in `index` that match `conditions`, oldest first, without `event.ingested`."""
    pages = scroll_hits(cluster, index, {"query": {"bool": {"filter": list(conditions)}}})
    documents = [hit["_source"] for page in pages for hit in page]
    for document in documents:
        document["event"].pop("ingested", None)
    return sorted(documents, key=lambda document: (document["@timestamp"], document["event"]["id"]))


def _fetch_next_page(cluster: Cluster, scroll_id: str | None) -> bytes:
    try:
        # If only the response was lost, the cursor has advanced and a retry would skip a page.
        return cluster.call_api_raw(
            "POST", "/_search/scroll", {"scroll": KEEP_ALIVE, "scroll_id": scroll_id}, retry=False
        )
    except ClusterError as error:
        # The same search worked a moment ago: its context has expired or its node has gone.
        error.is_transient = error.status not in (401, 403)
        raise


def _decode_hits(raw: bytes) -> tuple[Json, list[Json]]:
    response = decode_response(raw)
    return response, response.get("hits", {}).get("hits", [])
