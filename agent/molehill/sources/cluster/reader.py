"""Read a cluster's events by ingest hour: count them, then fetch time slices concurrently in the cheapest exact way."""

import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import chain, islice, pairwise

import polars as pl

from molehill.activity import TIME_DTYPE, ActivityBatch
from molehill.config.models import ReadingSettings
from molehill.elastic.client import Cluster, ClusterError, Json
from molehill.elastic.search import (
    HOUR_MILLIS,
    INDEX_AGGREGATION,
    HitCountChangedError,
    all_of,
    any_of,
    is_aggregation_rejected,
    match_earliest_in_range,
    match_range,
    match_terms,
    split_range,
    to_millis,
)
from molehill.sources.cluster.aggregation import BucketReader
from molehill.sources.cluster.distinct import read_distinct
from molehill.sources.cluster.duplicate_detection import DuplicateFinder
from molehill.sources.cluster.hits import read_doc_values, read_source
from molehill.sources.cluster.planner import SubQuery, extract_constants, plan_query
from molehill.sources.cluster.scope import ARRIVED_COLUMN, INGESTED_FIELD, TIMESTAMP_FIELDS, SearchScope, from_millis
from molehill.sources.normalize import normalize_events
from molehill.sources.profiles import TIME_FIELD, Profiles

INDEX_COUNTS_SCHEMA = pl.Schema(
    {"clock": pl.String(), "arrived": TIME_DTYPE, "index": pl.String(), "events": pl.Int64(), "checksum": pl.Float64()}
)
# A shard numbers its writes in ascending order.
CHECKSUM_AGGREGATION = {**INDEX_AGGREGATION, "aggs": {"checksum": {"sum": {"field": "_seq_no"}}}}

IndexCountRow = tuple[int, str, int, float]

TIME_SLICE_EVENTS = 125_000
CONSTANT_SCAN_THRESHOLD = 2_000  # up to this many events, reading is faster than finding constant fields

FrameStream = Generator[pl.DataFrame]

REQUESTS_IN_FLIGHT = 2
STRIPES_PER_SLICE = 16  # interleaved time ranges, which distribute a burst of events over the slices


def fetch_index_counts(scope: SearchScope, since: int, until: int) -> pl.DataFrame:
    """Return the INDEX_COUNTS_SCHEMA rows from `since` to `until`, which are epoch milliseconds."""
    # The request for whole days is the same all day, so a shard without new writes answers it from its cache.
    edges = sorted({since, max(since, until - until % (24 * HOUR_MILLIS)), until}) if since < until else []
    rows = [
        (timestamp_field, hour * 1000, *counts)
        for timestamp_field in TIMESTAMP_FIELDS
        for start, end in pairwise(edges)
        for hour, *counts in _count_hours(
            scope, timestamp_field, start, end, match_range(timestamp_field, gte=start, lt=end)
        )
    ]
    return pl.DataFrame(rows, INDEX_COUNTS_SCHEMA, orient="row").sort("arrived", "clock", "index")


def prefetch_streams[Item](streams: Sequence[Generator[Item]], parallelism: int) -> Generator[Item]:
    """Yield the items of `streams` in any order. At most `parallelism` are open, each prefetching one item."""
    pending = iter(streams)
    running: dict[Future[Item | None], Generator[Item]] = {}

    def submit_next(next_streams: Iterable[Generator[Item]]) -> None:
        running.update({pool.submit(next, stream, None): stream for stream in next_streams})

    try:
        with ThreadPoolExecutor(parallelism, "molehill-read") as pool:
            submit_next(islice(pending, parallelism))
            while running:
                future = wait(running, return_when=FIRST_COMPLETED).done.pop()
                stream, item = running.pop(future), future.result()
                submit_next(islice(pending, 1) if item is None else [stream])
                if item is not None:
                    yield item
    finally:
        for stream in streams:
            stream.close()


def create_streams(
    scope: SearchScope, timestamp_field: str, since: int, until: int, subquery: SubQuery, aggregate: bool
) -> list[FrameStream]:
    """Return a generator of flattened events for each time slice of `subquery`."""
    bucket_reader = (
        BucketReader(scope, subquery.profile)
        if aggregate and subquery.profile and subquery.profile.should_aggregate
        else None
    )

    def read_rows(time_slice: SubQuery) -> Iterator[pl.DataFrame]:
        if bucket_reader and (aggregated := bucket_reader.read(time_slice)) is not None:
            yield aggregated
        else:
            yield from read_doc_values(scope, time_slice)

    def read_time_slice(start: int, end: int) -> FrameStream:
        time_slice = replace(
            subquery, query=all_of(subquery.query, match_earliest_in_range(timestamp_field, start, end))
        )
        if not subquery.profile:
            yield from read_source(scope, time_slice)
            return
        narrowed, literals = (
            extract_constants(scope, time_slice)
            if subquery.estimated_count > CONSTANT_SCAN_THRESHOLD
            else (time_slice, [])
        )
        if narrowed.expected_count == 0:
            return
        if start // HOUR_MILLIS == (end - 1) // HOUR_MILLIS and len(narrowed.columns) > 1:
            narrowed = replace(
                narrowed, columns=[column for column in narrowed.columns if column.field != ARRIVED_COLUMN]
            )
            literals.append(from_millis(pl.lit(start, pl.Int64)).alias(ARRIVED_COLUMN))
        try:
            for frame in read_rows(narrowed):
                yield frame.with_columns(literals)
        except HitCountChangedError:
            yield from read_rows(time_slice)

    # A power of two splits an hour at its quarters, where buckets end anyway.
    return [
        read_time_slice(*time_range)
        for time_range in split_range(since, until, 2 ** (subquery.estimated_count // TIME_SLICE_EVENTS).bit_length())
    ]


@dataclass(frozen=True)
class ClusterReader:
    cluster: Cluster
    indices: list[str]
    settings: ReadingSettings
    profiles: Profiles

    def create_scope(self) -> SearchScope:
        return SearchScope(self.cluster, self.indices, self.settings.include_frozen)

    def count_events_by_hour(self, since: datetime, until: datetime) -> pl.DataFrame:
        """Return the event count of each non-empty ingest hour, from `since` up to but excluding `until`."""
        return self.count_by_index(since, until).group_by("clock", "arrived", maintain_order=True).agg(pl.sum("events"))

    def count_by_index(self, since: datetime, until: datetime) -> pl.DataFrame:
        """Return the event counts by ingest hour and index, as INDEX_COUNTS_SCHEMA."""
        return fetch_index_counts(self.create_scope(), to_millis(since), to_millis(until))

    def has_other_index(self, known_indices: list[str], since: datetime, until: datetime) -> bool:
        """Whether an index outside `known_indices` has events in the ingest hours from `since` to `until`."""
        scope, bounds = self.create_scope(), {"gte": to_millis(since), "lt": to_millis(until)}
        other_indices = sorted(set(scope.indices) - set(known_indices))
        in_range = any_of(
            all_of(scope.match_timestamp_field(timestamp_field), match_range(timestamp_field, **bounds))
            for timestamp_field in TIMESTAMP_FIELDS
        )
        return bool(other_indices and scope.count(all_of(match_terms("_index", other_indices), in_range))[0])

    def count_undated(self) -> int:
        """Return the number of events that have neither timestamp field, and so are never read."""
        scope = self.create_scope()
        return scope.count(scope.match_undated())[0]

    def read(
        self,
        timestamp_field: str,
        since: datetime,
        until: datetime,
        *,
        slice: tuple[int, int] | None = None,
        throttled: bool = False,
    ) -> Iterator[ActivityBatch]:
        """Yield each event from `since` to `until` once, or raise ClusterError.

        An event that arrives during the read is read at most once. A duplicate is only counted, even if its original
        arrived before `since`. `slice=(i, n)` reads partition i of n, counted from 0, at 1/n of the throttled rate.
        """
        scope, start, end = self.create_scope(), to_millis(since), to_millis(until)
        slice_index, slice_count = slice or (0, 1)
        if not 0 <= slice_index < slice_count:
            raise ValueError(f"slice is {slice}; it must be (i, n) with 0 <= i < n")
        time_ranges = (
            split_range(start, end, slice_count * STRIPES_PER_SLICE)[slice_index::slice_count]
            if slice_count > 1
            else [(start, end)]
        )
        query = all_of(
            scope.match_timestamp_field(timestamp_field),
            any_of(match_earliest_in_range(timestamp_field, *time_range) for time_range in time_ranges),
        )
        start_time, event_count = time.monotonic(), 0
        with closing(self._read_batches(scope, timestamp_field, query, start, end)) as batches:
            for batch in batches:
                event_count += int(batch.event_counts["events"].sum())
                yield batch
                if throttled:
                    resume_time = start_time + event_count * slice_count / self.settings.backfill_events_per_second
                    time.sleep(max(0, resume_time - time.monotonic()))

    def _read_batches(
        self, scope: SearchScope, timestamp_field: str, query: Json, start: int, end: int
    ) -> Generator[ActivityBatch]:
        query_plan, event_count = plan_query(scope, timestamp_field, query, self.profiles), 0
        earlier = any_of([])  # without an ingest time, copies are always in the same hour and slice
        if timestamp_field == INGESTED_FIELD:
            with_ingest_time = all_of(
                scope.match_timestamp_field(INGESTED_FIELD), match_range(INGESTED_FIELD, lt=end), exclude=[query]
            )
            earlier = any_of([with_ingest_time, scope.match_timestamp_field(TIME_FIELD)])
        duplicate_queries = DuplicateFinder(
            scope, self.profiles, query, earlier, start, dict(query_plan.access_plans)
        ).find_candidates()
        subqueries = [
            replace(subquery, query=all_of(subquery.query, exclude=duplicate_queries))
            for subquery in query_plan.subqueries
        ]
        streams = [
            stream
            for subquery in subqueries
            for stream in create_streams(scope, timestamp_field, start, end, subquery, self.settings.aggregate)
        ]
        with closing(prefetch_streams(streams, REQUESTS_IN_FLIGHT)) as frames:
            distinct = (
                read_distinct(
                    scope, timestamp_field, all_of(query, query_filter), all_of(earlier, query_filter), self.profiles
                )
                for query_filter in duplicate_queries
            )
            for batch in chain(
                (normalize_events(frame, self.profiles) for frame in frames), chain.from_iterable(distinct)
            ):
                event_count += int(batch.event_counts["events"].sum())
                yield batch
        scope.require_all_read(query_plan.event_count, event_count)


def _count_hours(
    scope: SearchScope,
    timestamp_field: str,
    since: int,
    until: int,
    range_query: Json,
    index_aggregation: Json = CHECKSUM_AGGREGATION,
) -> list[IndexCountRow]:
    query = all_of(scope.match_timestamp_field(timestamp_field), range_query)
    # With nothing to count, the server runs the histogram on any shard, perhaps one where the field is not a date.
    if scope.has_mixed_mapping(timestamp_field) and not scope.count(query)[0]:
        return []
    first_hour, last_hour = since // HOUR_MILLIS, (until - 1) // HOUR_MILLIS
    histogram = {"date_histogram": {"field": timestamp_field, "fixed_interval": "1h", "min_doc_count": 1}}
    try:
        if first_hour == last_hour:
            query = all_of(
                scope.match_timestamp_field(timestamp_field), match_earliest_in_range(timestamp_field, since, until)
            )
            total, aggregations = scope.count(query, {"indices": index_aggregation})
            return _parse_index_buckets(first_hour * HOUR_MILLIS, aggregations) if total else []
        total, aggregations = scope.count(query, {"hours": {**histogram, "aggs": {"indices": index_aggregation}}})
        rows = (
            [row for hour in aggregations["hours"]["buckets"] for row in _parse_index_buckets(hour["key"], hour)]
            if total
            else []
        )
        if sum(events for _, _, events, _ in rows) == total:
            return rows
    except ClusterError as error:
        if first_hour == last_hour or "too_many_buckets" not in str(error):
            if (
                is_aggregation_rejected(error) and index_aggregation is CHECKSUM_AGGREGATION
            ):  # an index may have sequence numbers disabled
                return _count_hours(scope, timestamp_field, since, until, range_query, INDEX_AGGREGATION)
            raise

    # The buckets are too many, or some event has times in several hours. It counts in the earliest.
    middle = (first_hour + last_hour + 1) // 2 * HOUR_MILLIS
    halves = [(since, middle), (middle, until)]
    return [
        row
        for half in halves
        for row in _count_hours(
            scope, timestamp_field, *half, match_earliest_in_range(timestamp_field, *half), index_aggregation
        )
    ]


def _parse_index_buckets(hour: int, aggregations: Json) -> list[IndexCountRow]:
    return [
        (hour, index["key"], index["doc_count"], index.get("checksum", {}).get("value") or 0)
        for index in aggregations["indices"]["buckets"]
    ]
