"""The checks of `molehill check` on the data: a sample of each source's events, the config and the data directory."""

import os
from collections.abc import Iterator
from datetime import UTC, date, datetime

import polars as pl
from rich.console import Console

from molehill.activity import ACTIVITY_SCHEMA, ActivityBatch
from molehill.config import Settings
from molehill.console import build_event_count_table
from molehill.detectors.bundle import BundleRegistry
from molehill.detectors.registry import normalize_detector_names
from molehill.diagnostics.cluster_checks import CheckResult
from molehill.elastic.client import Cluster, ClusterError, Json
from molehill.elastic.search import (
    HOUR_MILLIS,
    SOURCE_SEARCH_PARAMS,
    all_of,
    get_total_hits,
    is_aggregation_rejected,
    match_exists,
    match_range,
    match_terms,
    to_millis,
)
from molehill.errors import MolehillError
from molehill.identity.accounts import REGISTRY_SCHEMA
from molehill.identity.organization import Organization
from molehill.identity.resolution import filter_for_storage
from molehill.pipeline.spark import require_java, require_pyspark
from molehill.pipeline.train import get_detector_specs
from molehill.pipeline.training_period import MIN_TRAINING_DAYS, get_earliest_training_day
from molehill.signals.catalog import get_signals_without_data
from molehill.sources.cluster.hits import build_source_request, flatten_hits
from molehill.sources.cluster.planner import SubQuery
from molehill.sources.cluster.reader import ClusterReader
from molehill.sources.cluster.scope import ARRIVED_COLUMN, TIMESTAMP_FIELDS, DocValueColumn, SearchScope
from molehill.sources.normalize import normalize_events
from molehill.sources.profiles import SOURCE_FIELDS, TIME_FIELD, load_profiles
from molehill.times import get_midnight

SAMPLE_SIZE_PER_SOURCE = 500
MAX_SAMPLED_SOURCES = 200
SAMPLE_PERIOD_MILLIS = 7 * 24 * HOUR_MILLIS


def sample_sources(reader: ClusterReader, now: datetime) -> ActivityBatch:
    """Return the latest events of each source that logged in the week up to the last event before `now`."""
    scope = reader.create_scope()
    frames = (
        frame
        for timestamp_field in TIMESTAMP_FIELDS
        for frame in _sample_by_source(scope, timestamp_field, to_millis(now), reader.profiles.fields)
    )
    return ActivityBatch.concat(normalize_events(frame, reader.profiles) for frame in frames)


def find_oldest_day(reader: ClusterReader, now: datetime) -> date | None:
    """Return the UTC day of the oldest readable event. None if there is none, or @timestamp cannot be aggregated."""
    scope = reader.create_scope()
    try:
        _, aggregations = scope.count(scope.match_period(0, to_millis(now)), {"oldest": {"min": {"field": TIME_FIELD}}})
    except ClusterError as error:
        if is_aggregation_rejected(error):
            return None
        raise
    oldest = aggregations.get("oldest", {}).get("value")
    return None if oldest is None else datetime.fromtimestamp(oldest / 1000, UTC).date()


def check_events(settings: Settings, cluster: Cluster) -> Iterator[CheckResult]:
    """Check a sample of each source's events, and the length of the history available for training."""
    now = datetime.now(UTC)
    try:
        search = ClusterReader(cluster, settings.indices, settings.reading, load_profiles(settings.reading.profiles))
        organization = Organization.from_settings(settings, cluster)
        batch = filter_for_storage(
            organization, sample_sources(search, now), REGISTRY_SCHEMA.to_frame(), ACTIVITY_SCHEMA.to_frame()
        )
        hourly_counts = search.count_events_by_hour(get_midnight(get_earliest_training_day(now)), now)
        undated_count = search.count_undated()
        oldest_day = find_oldest_day(search, now)
    except MolehillError as error:
        yield CheckResult("mend", str(error))
        return
    if undated_count:
        yield CheckResult(
            "note", f"{undated_count:,} events have neither event.ingested nor @timestamp, and are never read."
        )
    if batch.event_counts.is_empty():
        yield CheckResult("mend", "These indices hold no dated events.")
        return
    if oldest_day:
        yield CheckResult("ok", f"The oldest readable day is {oldest_day}.")
    console = Console(highlight=False, width=120)
    with console.capture() as capture:
        console.print(build_event_count_table(batch.event_counts))
    if batch.activity.is_empty():
        yield CheckResult("mend", f"No sampled event was understood. Add a profile (docs/sources.md).\n{capture.get()}")
        return
    yield CheckResult("ok", f"A sample of each source's latest events:\n{capture.get()}")
    if without_data := get_signals_without_data(set(batch.activity["activity"])):
        names = ", ".join(signal.name for signal in without_data)
        yield CheckResult(
            "note", f"No sampled event feeds these signals, so their activity is rare or not logged: {names}."
        )
    days = (now - hourly_counts["arrived"].sort()[0]).days if len(hourly_counts) else 0
    summary = f"{hourly_counts['events'].sum():,} events to learn from arrived in the last {days} days"
    yield (
        CheckResult("ok", f"{summary}.")
        if days >= MIN_TRAINING_DAYS
        else CheckResult("note", f"{summary}; {MIN_TRAINING_DAYS} are needed.")
    )


def check_config(settings: Settings) -> Iterator[CheckResult]:
    """Check the configured dependencies that would otherwise fail only in a later run or training."""
    # Scoring needs none of the detectors' training libraries, so they are optional without retraining.
    checks = [
        lambda: (
            get_detector_specs(settings)
            if settings.retraining.enabled
            else normalize_detector_names(settings.detectors)
        )
    ]
    for check in [*checks, *([require_pyspark, require_java] if settings.engine == "spark" else [])]:
        try:
            check()
        except MolehillError as error:
            yield CheckResult("mend", str(error))
    if not settings.people.directory:
        yield CheckResult(
            "note",
            "No directory is named, so whoever changes job may be alerted on, beyond the budget. "
            "Give people.directory the roles and the dates from which they hold (docs/people.md).",
        )


def check_data_directory(settings: Settings) -> Iterator[CheckResult]:
    """Check that `data_dir` is writable or can be created, and that the active bundle loads."""
    path = settings.data_dir.resolve()
    nearest = next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        yield CheckResult("mend", f"data_dir is {path}, but {nearest} is not a writable directory.")
        return
    try:
        bundle = BundleRegistry(path / "onnx_models").load_active()
    except MolehillError as error:
        yield CheckResult("mend", str(error))
    else:
        message = bundle and f"The trained detectors, bundle {bundle.name}, are intact."
        yield CheckResult("ok", message or "No detector is trained yet; `molehill run` does that.")


def _sample_by_source(
    scope: SearchScope, timestamp_field: str, now_millis: int, fields: list[str]
) -> Iterator[pl.DataFrame]:
    """Yield a sample for the source of the latest event, then for the latest of the remaining events, and so on.

    This needs no aggregation, which the mapping of the source field may not allow.
    """

    # Sorting fails if the field is not a date on some shard, even on one that the query excludes.
    sort = (
        []
        if scope.has_mixed_mapping(timestamp_field)
        else [{timestamp_field: {"order": "desc", "unmapped_type": "date", "numeric_type": "date"}}]
    )

    def fetch_latest(size: int, *queries: Json) -> tuple[list[Json], pl.DataFrame]:
        query = all_of(
            scope.match_timestamp_field(timestamp_field), match_range(timestamp_field, lt=now_millis), *queries
        )
        subquery = SubQuery(query, size, fields, [DocValueColumn(ARRIVED_COLUMN, timestamp_field, "date")])
        body = {**build_source_request(subquery), "size": size, "sort": sort, "track_total_hits": 1}
        response, events = flatten_hits(
            scope.cluster.call_api_raw("POST", f"/{scope.path}/_search", body, SOURCE_SEARCH_PARAMS), subquery
        )
        get_total_hits(response, scope.url)
        return response["hits"]["hits"], events

    hits, newest = fetch_latest(1)
    if not hits:
        return
    recent = match_range(timestamp_field, gte=to_millis(newest[ARRIVED_COLUMN][0]) - SAMPLE_PERIOD_MILLIS)
    sampled: list[Json] = []
    while hits and len(sampled) < MAX_SAMPLED_SOURCES:
        unsampled = all_of(recent, exclude=sampled)
        source_query = _match_same_source(newest)
        source_hits, events = fetch_latest(SAMPLE_SIZE_PER_SOURCE, unsampled, source_query)
        if not source_hits:  # the source's name is in _source only
            source_query = match_terms("_index", [hits[0]["_index"]])
            _, events = fetch_latest(SAMPLE_SIZE_PER_SOURCE, unsampled, source_query)
        yield events
        sampled.append(source_query)
        hits, newest = fetch_latest(1, all_of(recent, exclude=sampled))


def _match_same_source(event: pl.DataFrame) -> Json:
    """Return a query for the events with the same source field and value as `event`."""
    absent_fields: list[Json] = []
    for field in SOURCE_FIELDS:
        if field in event:
            name = event[field].list.min()[0] if event[field].dtype == pl.List else event[field][0]
            return all_of(
                {"match": {field: {"query": name, "operator": "and", "lenient": True}}}, exclude=absent_fields
            )
        absent_fields.append(match_exists(field))
    return all_of(exclude=absent_fields)
