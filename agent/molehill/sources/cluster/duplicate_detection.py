"""Find possible duplicates on the server, so that all other events can still be aggregated."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched

import polars as pl

from molehill.elastic.client import ClusterError, Json
from molehill.elastic.search import (
    INDEX_AGGREGATION,
    all_of,
    any_of,
    is_aggregation_rejected,
    match_earliest_in_range,
    match_exists,
    match_range,
    match_terms,
    split_range,
)
from molehill.sources.cluster.hits import read_source
from molehill.sources.cluster.mappings import FieldAccessPlan, group_by_access_plan
from molehill.sources.cluster.planner import SubQuery
from molehill.sources.cluster.scope import SearchScope
from molehill.sources.normalize import EMPTY_VALUES, to_text
from molehill.sources.profiles import ID_FIELD, TIME_FIELD, Profiles

WINDOW_EVENTS = 125_000  # the most ids that the server, or events that the reader, holds at once
WINDOW_RANGES = 128  # time ranges in a window's query
MAX_LISTED_IDS = 2_000  # with more repeated ids, all of a window's events that have an id are candidates
# Up to MAX_EXACT_CARDINALITY values, the server's estimate of the distinct ones may be too low but never too high.
INTERVAL_EVENTS, MAX_EXACT_CARDINALITY = 1_000, 3_000
IDS_PER_LOOKUP = 10_000
MAX_INDEX_SAMPLE, MAX_TOTAL_SAMPLE = 100, 1_500  # the first is the server's limit for top_hits
TIME_STATS = {"times": {"stats": {"field": TIME_FIELD}}}
TIME_DOC_VALUE = {"_source": False, "docvalue_fields": [{"field": TIME_FIELD, "format": "epoch_millis"}]}


@dataclass(frozen=True)
class DuplicateFinder:
    """Finds possible duplicates. Copies have equal timestamps, so each time window is examined separately."""

    scope: SearchScope
    profiles: Profiles
    query: Json  # the events being read
    earlier: Json  # other events, which take precedence if they are copies
    since: int  # events of `query` with an older time arrived late
    access_plans: dict[str, FieldAccessPlan]  # by index; initially those of `query`

    def find_candidates(self) -> list[Json]:
        """Return disjoint queries. An event of `self.query` that has a copy is in one of them, with the copy."""
        if not self.access_plans:
            return []
        copied = self._find_copied_indices()
        has_unaggregatable_ids = any(self._has_unaggregatable_ids(index) for index in self.access_plans)
        if not (copied or has_unaggregatable_ids or self.scope.id_columns):
            return []
        may_repeat = (
            all_of() if has_unaggregatable_ids else any_of([match_terms("_index", copied), match_exists(ID_FIELD)])
        )
        candidate_queries = []
        for window, counts in self._split_by_time(all_of(self.scope.match_timestamped(), may_repeat)):
            candidates = all_of(window, any_of([self.query, self.earlier]))
            by_id = self._find_repeated_ids(candidates, counts) if counts.keys() - copied else []
            if queries := [*by_id, *([match_terms("_index", copied)] if copied else [])]:
                candidate_queries.append(all_of(window, any_of(queries)))
        return candidate_queries

    def _find_copied_indices(self) -> list[str]:
        """Return the indices that share a sampled `_id` and time. The server cannot aggregate on `_id`."""
        if len(self.scope.indices) < 2:
            return []
        size = max(1, min(MAX_INDEX_SAMPLE, MAX_TOTAL_SAMPLE // len(self.access_plans)))
        # Copies with a fresh ingest time are late, and may be few among the current events of their index.
        late = match_range(TIME_FIELD, lt=self.since)
        sampler = {**INDEX_AGGREGATION, "aggs": {"sample": {"top_hits": {"size": size, **TIME_DOC_VALUE}}}}
        strata = {"filters": {"filters": [late, all_of(exclude=[late])]}, "aggs": {"indices": sampler}}
        timestamped = all_of(self.query, self.scope.match_timestamped())
        shuffled = {"query": timestamped, "functions": [{"random_score": {}}], "boost_mode": "replace"}
        if not (result := self._try_aggregate({"function_score": shuffled}, strata)):
            return [] if result is not None else sorted(self.scope.indices)
        indices = (index for stratum in result["buckets"] for index in stratum["indices"]["buckets"])
        sample = [_get_key(hit) for index in indices for hit in index["sample"]["hits"]["hits"]]
        if not sample:
            return []
        ids, times = zip(*sample, strict=True)
        query = all_of(
            {"ids": {"values": sorted(set(ids))}},
            match_range(TIME_FIELD, gte=min(times), lt=max(times) + 1),
            self.scope.match_timestamped(),
            any_of([self.query, self.earlier]),
        )
        indices_by_key = defaultdict(set)
        for hit in self.scope.search({"size": IDS_PER_LOOKUP, "query": query, **TIME_DOC_VALUE})["hits"]["hits"]:
            indices_by_key[_get_key(hit)].add(hit["_index"])
        return sorted({index for names in indices_by_key.values() if len(names) > 1 for index in names})

    def _split_by_time(self, query: Json, *bounds: int) -> Iterator[tuple[Json, dict[str, int]]]:
        """Yield time windows for events in both `query` and `self.query`, each with candidate counts by index."""
        bounded = all_of(query, match_earliest_in_range(TIME_FIELD, *bounds)) if bounds else query
        total, result = self.scope.count(all_of(self.query, bounded), TIME_STATS)
        if not total:
            return
        since, until = _get_time_range(result)
        until = min(until, bounds[1]) if bounds else until
        # A few late events must not bring in all that happened since, so the gaps between them are left out.
        interval = {"field": TIME_FIELD, "fixed_interval": f"{(until - since) // WINDOW_RANGES + 1}ms"}
        histogram = {"date_histogram": {**interval, "min_doc_count": 1}, "aggs": TIME_STATS}
        in_range = all_of(query, match_earliest_in_range(TIME_FIELD, since, until))
        ranges = [(since, until)]
        if since < self.since and (time_buckets := self._try_aggregate(all_of(self.query, in_range), histogram)):
            ranges = [_get_time_range(bucket) for bucket in time_buckets["buckets"]]
        window = all_of(in_range, _match_time_ranges(ranges))
        counts = self.scope.count_by_index(all_of(window, any_of([self.query, self.earlier])))
        if (candidate_count := sum(counts.values())) <= WINDOW_EVENTS or until - since == 1:
            yield window, counts
            return
        for time_range in split_range(since, until, min(candidate_count * 5 // (WINDOW_EVENTS * 4) + 1, until - since)):
            yield from self._split_by_time(query, *time_range)

    def _find_repeated_ids(self, candidates: Json, counts: dict[str, int]) -> list[Json]:
        """Return queries for the candidates whose `event.id` may occur twice. `counts` is their number by index.

        One aggregation serves only indices that map the id alike. The ids of all others are fetched.
        """
        columns, sizes = self.scope.id_columns, Counter[tuple[str, str]]()
        for index, count in counts.items():
            if column := columns.get(index):
                sizes[column] += count
        column = sizes.most_common(1)[0][0] if sizes else None
        aggregated = sorted(index for index in counts if column and columns.get(index) == column)
        unknown = sorted(counts.keys() - columns.keys() - self.access_plans.keys())
        for access_plan, indices in group_by_access_plan(self.scope, unknown, self.profiles).items():
            self.access_plans.update(dict.fromkeys(indices, access_plan))
        others = [
            name
            for name in counts
            if name not in aggregated and (name in columns or self._has_unaggregatable_ids(name))
        ]
        fetched = {index: self._fetch_ids(candidates, index) for index in others}
        fetched_ids = pl.concat([pl.Series([], dtype=pl.String), *fetched.values()])
        repeated = set(fetched_ids.filter(fetched_ids.is_duplicated()))
        queries = []
        if column:
            index_query, (name, field_type) = match_terms("_index", aggregated), column
            distinct = fetched_ids.unique()
            distinct = distinct if field_type == "keyword" else distinct.filter(distinct.str.contains(r"^-?\d{1,18}$"))
            ranges = self._find_repeat_times(all_of(candidates, index_query), name, sizes[column])
            times = all_of() if ranges is None or len(ranges) > 2 * WINDOW_RANGES else _match_time_ranges(ranges)
            lookups = batched(distinct, IDS_PER_LOOKUP, strict=False)
            searches = [(times, 2), *((match_terms(name, ids), 1) for ids in lookups)]
            id_lists = [
                self._list_ids(all_of(candidates, index_query, query), name, min_count, sizes[column])
                for query, min_count in searches
            ]
            ids = sorted({id_ for id_list in id_lists for id_ in id_list or ()})
            if None in id_lists or len(ids) > MAX_LISTED_IDS:
                return [all_of(index_query, match_exists(name)), match_terms("_index", others)]
            repeated.update(ids)
            queries += [all_of(index_query, match_terms(name, ids))] if ids else []
        duplicate_indices = [index for index, ids in fetched.items() if not repeated.isdisjoint(ids)]
        return queries + ([match_terms("_index", duplicate_indices)] if duplicate_indices else [])

    def _find_repeat_times(self, query: Json, field: str, event_count: int) -> list[tuple[int, int]] | None:
        """Return time ranges outside which no id in `field` repeats, or None if it may do so at any time.

        Counting the distinct ids of short intervals costs the server a fraction of listing the repeated ones.
        """
        if event_count <= INTERVAL_EVENTS:
            return None
        total, result = self.scope.count(query, TIME_STATS)
        if not total:
            return []
        since, until = _get_time_range(result)
        interval = (until - since) // min(event_count // INTERVAL_EVENTS + 2, WINDOW_RANGES) + 1
        histogram = {"field": TIME_FIELD, "fixed_interval": f"{interval}ms", "min_doc_count": 1}
        distinct = {"cardinality": {"field": field, "precision_threshold": MAX_EXACT_CARDINALITY}}
        counts = {"ids": {"value_count": {"field": field}}, "distinct": distinct, **TIME_STATS}
        if (intervals := self._try_aggregate(query, {"date_histogram": histogram, "aggs": counts})) is None:
            return None
        ranges = []
        for bucket in intervals.get("buckets", ()):
            id_count, (start, end) = bucket["ids"]["value"], _get_time_range(bucket)
            if id_count > MAX_EXACT_CARDINALITY and end - start < until - since:
                inner = self._find_repeat_times(all_of(query, _match_time_ranges([(start, end)])), field, id_count)
                ranges += [(start, end)] if inner is None else inner
            elif id_count > min(bucket["distinct"]["value"], MAX_EXACT_CARDINALITY):
                ranges.append((start, end))
        return ranges

    def _list_ids(self, query: Json, field: str, min_count: int, event_count: int) -> list[str] | None:
        """Return the ids that occur `min_count` times, or None if the server refuses or they are too many."""
        terms = {
            "field": field,
            "size": MAX_LISTED_IDS + 1,
            "min_doc_count": min_count,
            "shard_size": max(2 * min(event_count, WINDOW_EVENTS), MAX_LISTED_IDS + 1),  # copies may be on any shard
            "execution_hint": "map",  # global ordinals would be built for all ids of the index
        }
        result = self._try_aggregate(query, {"terms": terms})
        if result is None or result.get("doc_count_error_upper_bound") or event_count > 2 * WINDOW_EVENTS:
            return None
        ids = [str(bucket["key"]) for bucket in result.get("buckets", ())]
        return None if len(ids) > MAX_LISTED_IDS else [id_ for id_ in ids if id_ not in EMPTY_VALUES]

    def _fetch_ids(self, candidates: Json, index: str) -> pl.Series:
        query = all_of(
            candidates,
            match_terms("_index", [index]),
            match_exists(ID_FIELD) if index in self.scope.id_columns else all_of(),
        )
        frames = read_source(self.scope, SubQuery(query, 0, [ID_FIELD], []))
        ids = (frame.select(to_text(frame[ID_FIELD])).to_series() for frame in frames if ID_FIELD in frame)
        return pl.concat([pl.Series([], dtype=pl.String), *ids]).drop_nulls()

    def _has_unaggregatable_ids(self, index: str) -> bool:
        """Whether the index may hold ids that no aggregation sees."""
        if index in self.scope.id_columns:
            return False
        return index in self.scope.id_indices or ID_FIELD in self.access_plans[index].source_only_fields

    def _try_aggregate(self, query: Json, aggregation: Json) -> Json | None:
        """Return the aggregation's result, which is empty without hits, or None if the server refuses it."""
        try:
            total, result = self.scope.count(query, {"result": aggregation}, cached=False)
        except ClusterError as error:
            if not is_aggregation_rejected(error):
                raise
            return None
        return result["result"] if total else {}


def _match_time_ranges(ranges: list[tuple[int, int]]) -> Json:
    return any_of(match_range(TIME_FIELD, gte=start, lt=end) for start, end in ranges)


def _get_time_range(bucket: Json) -> tuple[int, int]:
    return int(bucket["times"]["min"]), int(bucket["times"]["max"]) + 1


def _get_key(hit: Json) -> tuple[str, int]:
    return hit["_id"], int(hit["fields"][TIME_FIELD][0].partition(".")[0])
