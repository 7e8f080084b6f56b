"""Divide a time range's events into sub-queries that are each read in one way, without their constant fields.

Subqueries differ only in immutable properties of an event, so they stay disjoint while new events arrive.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import polars as pl

from molehill.elastic.client import ClusterError, Json
from molehill.elastic.search import all_of, is_aggregation_rejected, match_exists, match_terms
from molehill.sources.cluster.mappings import FieldAccessPlan, group_by_access_plan
from molehill.sources.cluster.scope import ARRIVED_COLUMN, DocValueColumn, SearchScope
from molehill.sources.normalize import EMPTY_VALUES
from molehill.sources.profiles import ID_FIELD, SOURCE_FIELDS, TIME_FIELD, Profile, Profiles

MAX_SOURCES = 300
MAX_DOC_VALUE_FIELDS = 100  # the server's limit on doc-value fields

# Listing a field's values is cheap only if it has few.
LOW_CARDINALITY_FIELDS = (*SOURCE_FIELDS, "event.kind", "event.category", "event.type", "event.action", "event.outcome")


@dataclass(frozen=True)
class SubQuery:
    query: Json
    estimated_count: int
    fields: list[str]
    columns: list[DocValueColumn]
    profile: Profile | None = None  # None for events that must be read from _source
    expected_count: int | None = None  # the number of events, if the choice of columns depends on it
    with_ids: bool = False  # whether to read event.id and _id too


@dataclass(frozen=True)
class QueryPlan:
    event_count: int  # at planning time
    subqueries: list[SubQuery]  # together they match at least `event_count` events
    access_plans: dict[str, FieldAccessPlan]  # by index


def plan_query(
    scope: SearchScope, timestamp_field: str, query: Json, profiles: Profiles, *, with_ids: bool = False
) -> QueryPlan:
    """Split `query` by index mapping and by source."""
    counts_by_index, subqueries = scope.count_by_index(query), list[SubQuery]()
    groups = group_by_access_plan(scope, sorted(counts_by_index), profiles)
    for access_plan, indices in groups.items():
        index_query = all_of(query, match_terms("_index", indices))
        time_columns = [DocValueColumn(ARRIVED_COLUMN, timestamp_field, "date"), *access_plan.get_columns([TIME_FIELD])]
        parent = SubQuery(
            index_query,
            sum(counts_by_index[name] for name in indices),
            profiles.fields,
            time_columns,
            with_ids=with_ids,
        )
        subqueries += list(_split_by_source(scope, parent, access_plan, profiles)) or [parent]
    return QueryPlan(
        sum(counts_by_index.values()),
        subqueries,
        {name: access_plan for access_plan, names in groups.items() for name in names},
    )


def extract_constants(scope: SearchScope, time_slice: SubQuery) -> tuple[SubQuery, list[pl.Expr]]:
    """Return `time_slice` with only its varying columns, and the constant ones as literals.

    The literals are valid only while the query matches `expected_count` events.
    """
    fields = [column for column in time_slice.columns if not column.is_time]
    enumerable = [
        column for column in fields if column.field in LOW_CARDINALITY_FIELDS and column.mapping_type != "boolean"
    ]
    aggregations = {
        candidate.field: {"terms": {"field": candidate.name}}
        if candidate in enumerable
        else {"filter": match_exists(candidate.name)}
        for candidate in fields
    }
    try:
        total, results = scope.count(time_slice.query, aggregations)
    except ClusterError as error:
        if not is_aggregation_rejected(error):
            raise
        return time_slice, []
    varying, literals = [column for column in time_slice.columns if column.is_time], []
    for column in fields if total else ():
        summary = results[column.field]
        terms = summary.get("buckets", [])
        if (
            summary.get("doc_count")
            or summary.get("sum_other_doc_count")
            or any(bucket["doc_count"] < total for bucket in terms)
        ):
            varying.append(column)
        elif values := [term["key"] for term in terms]:
            literals.append(pl.lit(values if len(values) > 1 else values[0]).alias(column.field))
    return replace(time_slice, columns=sorted(varying), expected_count=total), literals


def _split_by_source(
    scope: SearchScope, parent: SubQuery, access_plan: FieldAccessPlan, profiles: Profiles
) -> Iterator[SubQuery]:
    """Yield a subquery for each source, and one for events that need _source.

    Yield nothing if the sources cannot be distinguished.
    """
    if access_plan.source_only_fields & {TIME_FIELD, *SOURCE_FIELDS}:
        return
    sources = _count_sources(scope, parent.query, access_plan)
    if not sources or any(value in EMPTY_VALUES for source_key, _ in sources for value in source_key.values()):
        return
    routed = [
        (source_key, event_count, profiles.get_for_source(_get_source_name(source_key)))
        for source_key, event_count in sources
    ]
    needs_source = access_plan.match_source_required(
        {field for *_, profile in routed for field in _get_required_fields(profile, parent.with_ids)}
    )
    for source_key, event_count, profile in routed:
        query = all_of(parent.query, _match_source(source_key, [other for other, _ in sources]), exclude=[needs_source])
        fields = _get_required_fields(profile, parent.with_ids)
        columns = sorted({*parent.columns, *access_plan.get_columns(fields)})
        if access_plan.source_only_fields.isdisjoint(fields) and len(columns) <= MAX_DOC_VALUE_FIELDS:
            yield replace(
                parent, query=query, estimated_count=event_count, fields=fields, columns=columns, profile=profile
            )
        else:
            yield replace(parent, query=query, estimated_count=event_count, fields=fields)
    yield replace(parent, query=all_of(parent.query, needs_source), estimated_count=1)


def _count_sources(
    scope: SearchScope, query: Json, access_plan: FieldAccessPlan
) -> list[tuple[dict[DocValueColumn, str | None], int]]:
    """Return each combination of source field values that occurs, with its event count."""
    columns = access_plan.get_columns(SOURCE_FIELDS)
    if not columns:
        return [({}, scope.count(query)[0])]
    keys = [{column.field: {"terms": {"field": column.name, "missing_bucket": True}}} for column in columns]
    try:
        _, aggregations = scope.count(query, {"sources": {"composite": {"size": MAX_SOURCES, "sources": keys}}})
    except ClusterError as error:
        if not is_aggregation_rejected(error):
            raise
        return []
    buckets = aggregations["sources"]["buckets"]
    sources = [({column: bucket["key"][column.field] for column in columns}, bucket["doc_count"]) for bucket in buckets]
    return sources if len(sources) < MAX_SOURCES else []


def _get_source_name(source_key: dict[DocValueColumn, str | None]) -> str | None:
    by_field = {column.field: str(value) for column, value in source_key.items() if value is not None}
    return next((by_field[field] for field in SOURCE_FIELDS if field in by_field), None)


def _get_required_fields(profile: Profile, with_ids: bool) -> list[str]:
    return sorted({TIME_FIELD, *SOURCE_FIELDS, *profile.fields, *([ID_FIELD] if with_ids else [])})


def _match_source(
    source_key: dict[DocValueColumn, str | None], all_sources: list[dict[DocValueColumn, str | None]]
) -> Json:
    """Match the events of `source_key`. With several values, the smallest applies, as in the normalizer."""
    included, excluded = [], []
    for column, value in source_key.items():
        if value is None:
            excluded.append(match_exists(column.name))
        else:
            included.append(match_terms(column.name, [value]))
            others = {other[column] for other in all_sources}
            excluded.append(
                match_terms(
                    column.name,
                    sorted(
                        other_value
                        for other_value in others
                        if other_value is not None and str(other_value) < str(value)
                    ),
                )
            )
    return all_of(*included, exclude=excluded)
