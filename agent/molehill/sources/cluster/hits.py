"""Read individual hits, from doc values or from _source."""

import threading
from collections.abc import Iterator
from functools import partial

import polars as pl

from molehill.elastic.client import Json
from molehill.elastic.search import decode_response, decode_table, scroll_pages
from molehill.sources.cluster.planner import SubQuery
from molehill.sources.cluster.scope import DOCUMENT_ID, DocValueColumn, SearchScope, from_millis
from molehill.sources.flatten import batch_tables, flatten_events
from molehill.sources.garbage_collection import suspend_gc
from molehill.sources.profiles import TIME_FIELD
from molehill.sources.timestamps import parse_event_times

DOC_VALUE_PAGE_SIZE = 10_000  # the server's default maximum
SOURCE_PAGE_SIZE = 5_000
FRAME_ROWS = 100_000  # the normalizer has a fixed cost for each frame

_decode_lock = threading.Lock()  # a thread that finishes would resume garbage collection for the others


def read_doc_values(scope: SearchScope, subquery: SubQuery) -> Iterator[pl.DataFrame]:
    # The _id is a stored field, which is slow to fetch.
    ids, stored = ({DOCUMENT_ID: pl.String}, {}) if subquery.with_ids else ({}, {"stored_fields": "_none_"})
    body = {
        "size": DOC_VALUE_PAGE_SIZE,
        "query": subquery.query,
        "_source": False,
        **stored,
        **_build_doc_value_fields(subquery),
    }
    types = {column.name: pl.List(column.dtype) for column in subquery.columns}
    decode = partial(decode_table, path=("hits", "hits"), row=pl.Struct({"fields": pl.Struct(types), **ids}))
    for rows in batch_tables(
        scroll_pages(scope.cluster, scope.path, body, decode, subquery.expected_count), FRAME_ROWS
    ):
        yield rows.unnest("fields").select(*map(_select_column, subquery.columns), *ids)


def read_source(scope: SearchScope, subquery: SubQuery) -> Iterator[pl.DataFrame]:
    body = {"size": SOURCE_PAGE_SIZE, **build_source_request(subquery)}
    return batch_tables(
        scroll_pages(scope.cluster, scope.path, body, partial(_decode_source_page, subquery=subquery)), FRAME_ROWS
    )


def build_source_request(subquery: SubQuery) -> Json:
    return {"query": subquery.query, "_source": subquery.fields, **_build_doc_value_fields(subquery)}


def flatten_hits(raw: bytes, subquery: SubQuery) -> tuple[Json, pl.DataFrame]:
    """Return the decoded response to `build_source_request`, and its flattened events."""
    response = decode_response(raw)
    hits = response.get("hits", {}).get("hits", [])
    events = flatten_events([hit.get("_source", {}) for hit in hits], subquery.fields)
    events = (
        events.with_columns(parse_event_times(events[TIME_FIELD]).alias(TIME_FIELD)) if TIME_FIELD in events else events
    )
    for column in subquery.columns:
        timestamps = pl.Series([hit.get("fields", {}).get(column.name, [None])[0] for hit in hits], dtype=pl.String)
        # The doc value takes precedence, since the mapping may define a custom date format.
        time = pl.coalesce(
            _parse_epoch_millis(pl.lit(timestamps)), pl.selectors.by_name(column.field, require_all=False)
        )
        events = events.with_columns(time.alias(column.field))
    if subquery.with_ids:
        events = events.with_columns(pl.Series(DOCUMENT_ID, [hit["_id"] for hit in hits], pl.String))
    return response, events


def _decode_source_page(raw: bytes, subquery: SubQuery) -> tuple[Json, pl.DataFrame]:
    """Like `flatten_hits`, but release the decoded hits before garbage collection resumes."""
    with _decode_lock, suspend_gc():
        response, events = flatten_hits(raw, subquery)
        response.get("hits", {}).pop("hits", None)
    return response, events


def _build_doc_value_fields(subquery: SubQuery) -> Json:
    formats = {column.name: {"format": "epoch_millis"} if column.is_time else {} for column in subquery.columns}
    return {"docvalue_fields": [{"field": name, **options} for name, options in formats.items()]}


def _select_column(column: DocValueColumn) -> pl.Expr:
    values = pl.col(column.name)
    return (_parse_epoch_millis(values.list.first()) if column.is_time else values).alias(column.field)


def _parse_epoch_millis(millis: pl.Expr) -> pl.Expr:
    """Parse epoch milliseconds from strings, dropping the fraction that `date_nanos` adds."""
    return from_millis(millis.str.splitn(".", 2).struct[0].cast(pl.Int64, strict=False))
