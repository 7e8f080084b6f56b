"""The events that Molehill may read, the timestamp field of each, and the doc-value columns that hold their fields."""

from collections.abc import Iterable
from typing import NamedTuple

import polars as pl

from molehill.activity import TIME_DTYPE
from molehill.elastic.client import Cluster, ClusterError, Json, encode_index_path
from molehill.elastic.search import (
    INDEX_AGGREGATION,
    SOURCE_SEARCH_PARAMS,
    all_of,
    any_of,
    build_no_index_error,
    get_total_hits,
    match_exists,
    match_range,
    match_terms,
)
from molehill.sources.profiles import ID_FIELD, TIME_FIELD

ARRIVED_COLUMN = "_arrived"  # the normalizer's column for the value of the event's timestamp field
DOCUMENT_ID = "_id"
DATE_TYPES = ("date", "date_nanos")
INTEGER_TYPES = ("long", "integer", "short", "byte")
MAX_MILLIS = 2**52  # far past any real time, and still within a datetime's range

INGESTED_FIELD = "event.ingested"
TIMESTAMP_FIELDS = (INGESTED_FIELD, TIME_FIELD)
ID_COLUMNS = (f"{ID_FIELD}.keyword", ID_FIELD)  # the later is preferred


class DocValueColumn(NamedTuple):
    field: str
    name: str  # the field itself, or its keyword subfield
    mapping_type: str

    @property
    def is_time(self) -> bool:
        return self.mapping_type in DATE_TYPES

    @property
    def dtype(self) -> pl.DataType:
        """The Polars type of the values in a response."""
        return (
            pl.Int64()
            if self.mapping_type in INTEGER_TYPES
            else pl.Boolean()
            if self.mapping_type == "boolean"
            else pl.String()
        )


def from_millis(millis: pl.Expr) -> pl.Expr:
    return (millis.clip(-MAX_MILLIS, MAX_MILLIS) * 1000).cast(TIME_DTYPE)


class SearchScope:
    """Runs searches on the configured patterns, not their backing indices, so that an alias's filter applies."""

    def __init__(self, cluster: Cluster, indices: Iterable[str], include_frozen: bool) -> None:
        self.cluster, self.path = cluster, encode_index_path(indices)
        self.url = f"{cluster.url}/{self.path}"
        self._excluded: list[Json] = [{"prefix": {"_index": "molehill-"}}]
        if not include_frozen:
            self._excluded.append({"term": {"_tier": "data_frozen"}})
        fields = ",".join([*TIMESTAMP_FIELDS, "_ignored", *ID_COLUMNS])
        params: Json = {"fields": fields, "include_unmapped": True, "ignore_unavailable": True}
        field_caps = cluster.call_api("GET", f"/{self.path}/_field_caps", params=params, ignore=[404])
        if not field_caps.get("indices"):
            raise build_no_index_error(self.url)
        self.indices: list[str] = field_caps["indices"]
        id_types = {name: _get_mapped_types(field_caps["fields"].get(name, {})) for name in ID_COLUMNS}
        self.id_indices = {
            name for type_caps in id_types[ID_FIELD].values() for name in type_caps.get("indices") or self.indices
        }
        # For each index whose event.id can be aggregated, the name and type of its column
        self.id_columns = {
            index: (name, field_type)
            for name, types in id_types.items()
            for field_type, capabilities in types.items()
            if field_type in ("keyword", *INTEGER_TYPES)
            for index in set(capabilities.get("indices") or self.indices)
            - _find_incapable_indices(capabilities, self.indices)
        }
        # A shard is skipped only if the query names the indices to include.
        self._usable_indices = {
            timestamp_field: match_terms("_index", sorted(set(field_caps["indices"]) - unusable))
            for timestamp_field in TIMESTAMP_FIELDS
            if (
                unusable := _find_unusable_indices(field_caps["fields"].get(timestamp_field, {}), field_caps["indices"])
            )
        }
        # Elasticsearch lists a field in _ignored when a value exceeds ignore_above. OpenSearch, which also lacks
        # this flag, does not.
        self.reports_ignored_values = any(
            ignored_caps.get("metadata_field") for ignored_caps in field_caps["fields"].get("_ignored", {}).values()
        )

    def match_timestamp_field(self, timestamp_field: str) -> Json:
        """Match the events that are read by `timestamp_field`. The caller must add a range on that field."""
        preferred_fields = [
            self._match_usable_field(other) for other in TIMESTAMP_FIELDS[: TIMESTAMP_FIELDS.index(timestamp_field)]
        ]
        return all_of(self._usable_indices.get(timestamp_field, all_of()), exclude=[*self._excluded, *preferred_fields])

    def match_period(self, since: int, until: int) -> Json:
        """Match events from `since` to `until`, and all events of indices where @timestamp is not a date."""
        in_range = match_range(TIME_FIELD, gte=since, lt=until)
        if self.has_mixed_mapping(TIME_FIELD):
            in_range = any_of([in_range, all_of(exclude=[self._usable_indices[TIME_FIELD]])])
        return all_of(in_range, exclude=self._excluded)

    def match_undated(self) -> Json:
        return all_of(exclude=[*self._excluded, *map(self._match_usable_field, TIMESTAMP_FIELDS)])

    def match_timestamped(self) -> Json:
        return self._match_usable_field(TIME_FIELD)

    def search(self, body: Json, *, cached: bool = True) -> Json:
        """Run a search and return its response, or raise ClusterError if it is incomplete."""
        params = {**SOURCE_SEARCH_PARAMS, **({} if cached else {"request_cache": False})}
        response: Json = self.cluster.call_api(
            "POST", f"/{self.path}/_search", {**body, "track_total_hits": True}, params
        )
        get_total_hits(response, self.url)
        return response

    def count(self, query: Json, aggregations: Json | None = None, *, cached: bool = True) -> tuple[int, Json]:
        """Return the number of events that match `query`, and the results of `aggregations` over them."""
        response = self.search({"size": 0, "query": query, "aggs": aggregations or {}}, cached=cached)
        return get_total_hits(response, self.url), response.get("aggregations", {})

    def count_by_index(self, query: Json) -> dict[str, int]:
        total, aggregations = self.count(query, {"indices": INDEX_AGGREGATION})
        return {bucket["key"]: bucket["doc_count"] for bucket in aggregations["indices"]["buckets"]} if total else {}

    def require_all_read(self, expected_count: int, read_count: int) -> None:
        if read_count < expected_count:
            raise ClusterError(
                f"{self.url}: {expected_count} events were counted but {read_count} read; "
                "an index was moved or deleted",
                is_transient=True,
            )

    def has_mixed_mapping(self, timestamp_field: str) -> bool:
        """Whether some index maps `timestamp_field` as a type other than a date."""
        return timestamp_field in self._usable_indices

    def _match_usable_field(self, timestamp_field: str) -> Json:
        return all_of(match_exists(timestamp_field), self._usable_indices.get(timestamp_field, all_of()))


def _find_unusable_indices(types: Json, indices: list[str]) -> set[str]:
    """Return the indices in which a field is mapped, but not as a searchable and aggregatable date."""
    unusable: set[str] = set()
    for field_type, capabilities in _get_mapped_types(types).items():
        unusable.update(
            _find_incapable_indices(capabilities, indices)
            if field_type in DATE_TYPES
            else capabilities.get("indices") or indices
        )
    return unusable


def _find_incapable_indices(capabilities: Json, indices: list[str]) -> set[str]:
    """Return the indices in which a field of this type cannot be both searched and aggregated."""
    return {
        index
        for capability in ("searchable", "aggregatable")
        if not capabilities[capability]
        for index in capabilities.get(f"non_{capability}_indices") or capabilities.get("indices") or indices
    }


def _get_mapped_types(types: Json) -> Json:
    return {field_type: capabilities for field_type, capabilities in types.items() if field_type != "unmapped"}
