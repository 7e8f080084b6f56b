"""Have the server count equal events in a composite aggregation, where that is exact and cheaper than reading them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Self

import polars as pl

from molehill.elastic.client import ClusterError, Json
from molehill.elastic.search import (
    SOURCE_SEARCH_PARAMS,
    HitCountChangedError,
    decode_table,
    get_total_hits,
    is_aggregation_rejected,
)
from molehill.sources.cluster.planner import SubQuery
from molehill.sources.cluster.scope import ARRIVED_COLUMN, DocValueColumn, SearchScope, from_millis
from molehill.sources.normalize import MAX_EVENT_BYTES
from molehill.sources.profiles import Profile

MULTIVALUED_FIELDS = ("event.category", "event.type", "event.action")  # fields that often have several values
# The server allows 65,536 buckets, including the sub-buckets of multivalued fields.
PROBE_PAGE_SIZE, BUCKET_PAGE_SIZE, MULTIVALUED_PAGE_SIZE = 200, 20_000, 5_000
MIN_EVENTS_PER_BUCKET = 4  # a bucket costs about as much as this many events
MAX_BUCKETS = 300_000


@dataclass(frozen=True)
class CompositeSpec:
    keys: list[DocValueColumn]
    sums: list[DocValueColumn]
    multivalued: list[DocValueColumn]  # sub-aggregations: as keys they would count an event once per value

    @classmethod
    def from_columns(cls, columns: list[DocValueColumn], profile: Profile, multivalued: list[DocValueColumn]) -> Self:
        sums = [column for column in columns if column.field in profile.byte_fields]
        # In reverse order, user and URL come first: the first page is then representative, and keys differ early.
        return cls([column for column in reversed(columns) if column not in sums + multivalued], sums, multivalued)

    def build_request(self, size: int, after_key: Json | None) -> Json:
        composite = {"size": size, "sources": [{column.field: _build_composite_source(column)} for column in self.keys]}
        sub_aggregations: Json = {column.field: {"stats": {"field": column.name}} for column in self.sums}
        sub_aggregations |= {column.field: {"terms": {"field": column.name}} for column in self.multivalued}
        return {"composite": composite | ({"after": after_key} if after_key else {}), "aggs": sub_aggregations}

    @property
    def bucket_dtype(self) -> pl.Struct:
        key = pl.Struct({column.field: pl.Int64 if column.is_time else column.dtype for column in self.keys})
        members: dict[str, pl.DataType] = {"key": key, "doc_count": pl.Int64()}
        members |= {column.field: pl.Struct({"min": pl.Float64, "sum": pl.Float64}) for column in self.sums}
        for column in self.multivalued:
            terms = pl.List(pl.Struct({"key": column.dtype, "doc_count": pl.Int64}))
            members[column.field] = pl.Struct({"sum_other_doc_count": pl.Int64, "buckets": terms})
        return pl.Struct(members)

    def is_exact(self, buckets: pl.DataFrame, profile: Profile) -> bool:
        """Whether normalizing `buckets` gives the same result as normalizing their individual events."""
        sums = {column.field: pl.col(column.field).struct["sum"] for column in self.sums}
        violations = [(pl.col(field).struct["min"] < 0) | (total > MAX_EVENT_BYTES) for field, total in sums.items()]
        # If a rule coalesces two byte fields, a bucket may mix events that have one with those that have the other.
        violations += [
            (sums[a] > 0) & (sums[b] > 0) for a, b in _iter_byte_field_pairs(profile) if a in sums and b in sums
        ]
        for column in self.multivalued:
            violations.append(pl.col(column.field).struct["sum_other_doc_count"] > 0)
            violations.append(_get_term_values(column, "doc_count").list.min() != pl.col("doc_count"))
        return not (violations and buckets.select(pl.any_horizontal(violations).any()).item())

    def to_rows(self, buckets: pl.DataFrame) -> pl.DataFrame:
        keys = {column: pl.col("key").struct[column.field] for column in self.keys}
        return buckets.select(
            *(from_millis(key) if column.is_time else key for column, key in keys.items()),
            *(pl.col(column.field).struct["sum"].alias(column.field) for column in self.sums),
            *(_get_term_values(column, "key").alias(column.field) for column in self.multivalued),
            _count="doc_count",
        )


def _build_composite_source(column: DocValueColumn) -> Json:
    field = {"field": column.name, "missing_bucket": True}
    if column.is_time:
        return {"date_histogram": {**field, "fixed_interval": "1h" if column.field == ARRIVED_COLUMN else "15m"}}
    return {"terms": field}


def _get_term_values(column: DocValueColumn, member: str) -> pl.Expr:
    return pl.col(column.field).struct["buckets"].list.eval(pl.element().struct[member])


def _iter_byte_field_pairs(profile: Profile) -> Iterator[tuple[str, str]]:
    for rule in profile.rules:
        yield from combinations(rule.bytes, 2)
    for delegate in profile.delegates.values():
        yield from _iter_byte_field_pairs(delegate)


@dataclass
class BucketReader:
    """Aggregates the time slices of one source. After an inefficient or rejected attempt, it skips the others."""

    scope: SearchScope
    profile: Profile
    is_efficient: bool | None = None
    has_multivalued: bool = False

    def read(self, time_slice: SubQuery) -> pl.DataFrame | None:
        """Return aggregated rows for exactly the events of `time_slice`, or None if they must be read as hits."""
        if self.is_efficient is False:
            return None
        multivalued = [column for column in time_slice.columns if column.field in MULTIVALUED_FIELDS]
        spec = CompositeSpec.from_columns(time_slice.columns, self.profile, multivalued if self.has_multivalued else [])
        try:
            totals, buckets = self._fetch_buckets(time_slice.query, spec)
        except ClusterError as error:
            if not is_aggregation_rejected(error):
                raise
            self.is_efficient = False
            return None
        # If events arrived between pages, the sum cannot be verified.
        if buckets is None or len(totals) > 1:
            return None
        if time_slice.expected_count not in (None, *totals):
            raise HitCountChangedError
        if buckets["doc_count"].sum() in totals:
            return spec.to_rows(buckets) if spec.is_exact(buckets, self.profile) else None
        # An event with several values in a key is in several buckets.
        if multivalued and not spec.multivalued:
            self.has_multivalued = True
            return self.read(time_slice)
        self.is_efficient = False
        return None

    def _fetch_buckets(self, query: Json, spec: CompositeSpec) -> tuple[set[int], pl.DataFrame | None]:
        """Return the distinct hit totals of the pages, and all buckets, or None if there are too many."""
        totals, pages, after_key = set(), [], None
        while True:
            size = (
                PROBE_PAGE_SIZE
                if self.is_efficient is None
                else MULTIVALUED_PAGE_SIZE
                if spec.multivalued
                else BUCKET_PAGE_SIZE
            )
            body = {
                "size": 0,
                "track_total_hits": True,
                "query": query,
                "aggs": {"rows": spec.build_request(size, after_key)},
            }
            # Responses this large would evict the user's dashboards from the request cache.
            params = {**SOURCE_SEARCH_PARAMS, "request_cache": False}
            raw = self.scope.cluster.call_api_raw("POST", f"/{self.scope.path}/_search", body, params)
            response, page = decode_table(raw, ("aggregations", "rows", "buckets"), spec.bucket_dtype)
            totals.add(get_total_hits(response, self.scope.url))
            pages.append(page)
            buckets = pl.concat(pages)
            if page.height < size:
                return totals, buckets
            self.is_efficient = MIN_EVENTS_PER_BUCKET * buckets.height <= int(buckets["doc_count"].sum())
            if not self.is_efficient or buckets.height >= MAX_BUCKETS:
                return totals, None
            after_key = page["key"][-1]
