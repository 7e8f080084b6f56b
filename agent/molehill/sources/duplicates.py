"""Recognize repeated events: equal in `event.id`, source, time and every field that the source's profile reads."""

from functools import reduce
from operator import xor
from zlib import crc32

import numpy as np
import polars as pl
from numpy.typing import NDArray

from molehill.activity import ACTIVITY_SCHEMA, EVENT_COUNTS_SCHEMA, ActivityBatch
from molehill.sources.lengths import MAX_BYTES, shorten_column
from molehill.sources.normalize import to_text
from molehill.sources.profiles import ID_FIELD, SOURCE_FIELDS, TIME_FIELD, UNNAMED_SOURCE, Profiles
from molehill.sources.rules import get_first_value

DUPLICATE = "duplicate of another event"

Hashes = NDArray[np.uint64]


class HashSet:
    """A set of 64-bit hashes at 8 bytes each, held as sorted runs of decreasing length."""

    def __init__(self) -> None:
        self._runs: list[Hashes] = []

    def add(self, hashes: Hashes) -> NDArray[np.bool]:
        """Add `hashes`. Return a mask of those that were in the set already, or earlier in `hashes`."""
        distinct, first_rows = np.unique(hashes, return_index=True)
        for run in self._runs:
            is_new = run.take(run.searchsorted(distinct), mode="clip") != distinct
            distinct, first_rows = distinct[is_new], first_rows[is_new]
        if len(distinct):
            while self._runs and len(self._runs[-1]) <= len(distinct):
                distinct = np.sort(np.concatenate([self._runs.pop(), distinct]), kind="stable")
            self._runs.append(distinct)
        is_duplicate = np.ones(len(hashes), bool)
        is_duplicate[first_rows] = False
        return is_duplicate

    def to_array(self) -> Hashes:
        return np.concatenate([np.empty(0, np.uint64), *self._runs])


def drop_duplicates(
    events: pl.DataFrame, profiles: Profiles, seen_hashes: HashSet
) -> tuple[pl.DataFrame, ActivityBatch]:
    """Return the `events` that are not in `seen_hashes`, and a batch that counts the others as DUPLICATE."""
    if ID_FIELD not in events:
        return events, ActivityBatch.concat([])
    hashes = hash_events(events, profiles, [ID_FIELD]).with_row_index("row").drop_nulls()
    rows = hashes["row"].filter(seen_hashes.add(hashes[ID_FIELD].to_numpy()))
    return split_duplicates(events, rows, pl.col(TIME_FIELD))


def split_duplicates(events: pl.DataFrame, rows: pl.Series, arrived: pl.Expr) -> tuple[pl.DataFrame, ActivityBatch]:
    """Return `events` without these row numbers, and a batch that counts those as DUPLICATE."""
    if rows.is_empty():
        return events, ActivityBatch.concat([])
    duplicates = events[rows].with_columns(arrived=arrived.dt.truncate("1h"), source=_get_source(events))
    duplicates = duplicates.with_columns(shorten_column(duplicates["source"], MAX_BYTES["source"]))
    event_counts = (
        duplicates.group_by("arrived", "source", outcome=pl.lit(DUPLICATE)).len("events").cast(EVENT_COUNTS_SCHEMA)
    )
    return events.filter(~pl.int_range(pl.len()).is_in(rows.implode())), ActivityBatch(
        ACTIVITY_SCHEMA.to_frame(), event_counts
    )


def hash_events(events: pl.DataFrame, profiles: Profiles, id_fields: list[str]) -> pl.DataFrame:
    """For each of `id_fields`, hash that id with the event's content. It is null without the id or a time.

    The hash does not depend on how the event was read, and an absent column equals an empty one.
    """
    events = events.with_columns(_source=_get_source(events))
    fields = {source: profiles.get_for_source(source).fields for source in events["_source"].unique()}
    terms = [_hash_field(pl.col(TIME_FIELD), TIME_FIELD), _hash_field(pl.col("_source"), "_source")]
    for name in events.columns:
        if sources := [source for source, source_fields in fields.items() if name in source_fields]:
            value = to_text(events[name])
            terms.append(_hash_field(pl.when(pl.col("_source").is_in(sources)).then(value), name).fill_null(0))
    ids = {name: to_text(events[name]) if name in events else pl.lit(None, pl.String) for name in id_fields}
    content = events.with_columns(_content=reduce(xor, terms))
    return content.select((_hash_field(id_, "id") ^ pl.col("_content")).alias(name) for name, id_ in ids.items())


def _hash_field(value: pl.Expr, name: str) -> pl.Expr:
    return pl.when(value.is_not_null()).then((value.hash() ^ crc32(name.encode())).hash())


def _get_source(events: pl.DataFrame) -> pl.Expr:
    return pl.coalesce(
        *(get_first_value(to_text(events[name])) for name in SOURCE_FIELDS if name in events), pl.lit(UNNAMED_SOURCE)
    )
