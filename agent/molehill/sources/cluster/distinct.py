"""Read possible duplicates event by event, and keep the copy that arrived first."""

from collections.abc import Iterator

import polars as pl

from molehill.activity import ActivityBatch
from molehill.elastic.client import Json
from molehill.elastic.search import all_of
from molehill.sources.cluster.hits import read_doc_values, read_source
from molehill.sources.cluster.planner import plan_query
from molehill.sources.cluster.scope import ARRIVED_COLUMN, DOCUMENT_ID, INGESTED_FIELD, TIMESTAMP_FIELDS, SearchScope
from molehill.sources.duplicates import hash_events, split_duplicates
from molehill.sources.normalize import normalize_events
from molehill.sources.profiles import ID_FIELD, Profiles

ID_FIELDS = [ID_FIELD, DOCUMENT_ID]


def read_distinct(
    scope: SearchScope, timestamp_field: str, query: Json, earlier: Json, profiles: Profiles
) -> Iterator[ActivityBatch]:
    """Yield the events of `query`. One with an earlier copy, in `query` or in `earlier`, is only counted."""

    def get_keys(events: pl.DataFrame, events_field: str, frame_index: int) -> pl.DataFrame:
        keys = hash_events(events, profiles, ID_FIELDS).with_row_index("row")
        # A copy without an ingest time is taken to be the original.
        return keys.with_columns(events[ARRIVED_COLUMN], is_stamped=events_field == INGESTED_FIELD, frame=frame_index)

    frames = list(_fetch_events(scope, timestamp_field, query, profiles))
    if not frames:
        return
    keys = [get_keys(events, timestamp_field, frame_index) for frame_index, events in enumerate(frames)]
    for other_field in TIMESTAMP_FIELDS:
        copies = _fetch_events(scope, other_field, all_of(earlier, scope.match_timestamp_field(other_field)), profiles)
        keys += [get_keys(events, other_field, -1) for events in copies]
    is_duplicate = pl.any_horizontal(
        pl.col(name).is_not_null() & ~pl.col(name).is_first_distinct() for name in ID_FIELDS
    )
    duplicate_keys = pl.concat(keys).sort("is_stamped", ARRIVED_COLUMN).filter(is_duplicate)
    for frame_index, events in enumerate(frames):
        originals, duplicates = split_duplicates(
            events, duplicate_keys.filter(frame=frame_index)["row"], pl.col(ARRIVED_COLUMN)
        )
        yield ActivityBatch.concat([normalize_events(originals, profiles), duplicates])


def _fetch_events(scope: SearchScope, timestamp_field: str, query: Json, profiles: Profiles) -> Iterator[pl.DataFrame]:
    query_plan, event_count = plan_query(scope, timestamp_field, query, profiles, with_ids=True), 0
    for subquery in query_plan.subqueries:
        for events in (read_doc_values if subquery.profile else read_source)(scope, subquery):
            event_count += len(events)
            yield events
    scope.require_all_read(query_plan.event_count, event_count)
