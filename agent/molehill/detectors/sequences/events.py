"""Event sequences: tokens and the time gaps between them. A sequence starts on Monday, or when the last one is full.

Stored activity has no order within a quarter hour, so there events follow ACTIVITY_ORDER with a gap of zero.
"""

from functools import cache

import numpy as np
import polars as pl
from numpy.typing import NDArray

from molehill.activity import ACTIVITY_TYPES
from molehill.detectors.inputs import Arrays, Index
from molehill.detectors.sequences.context import SequenceContext, Sequences
from molehill.signals.catalog import SIGNALS, ActivityFlag

EVENTS_PER_SEQUENCE = 128
MAX_REPEATS = 4  # of one token per quarter hour, or one page's hundred requests would fill a sequence
OPENING_ACTIVITIES = ["badge_entry", "logon_failed", "logon", "device_connect"]
CLOSING_ACTIVITIES = ["device_disconnect", "logoff"]
ACTIVITY_ORDER = [
    *OPENING_ACTIVITIES,
    *(name for name in ACTIVITY_TYPES if name not in OPENING_ACTIVITIES + CLOSING_ACTIVITIES),
    *CLOSING_ACTIVITIES,
]
TIME_BUCKET_COUNT, NIGHT_BUCKETS = 6, [0, 5]  # of the day, four hours each
VOCABULARY_SIZE = 1 + len(ACTIVITY_ORDER) * TIME_BUCKET_COUNT * 2  # token 0 is padding
EXTERNAL_FLAGS = ActivityFlag.outside | ActivityFlag.file_sharing | ActivityFlag.hacking_tools
DEFAULT_GAP_MINUTES = 3 * 24 * 60  # a weekend; the gap scale for a person without history


def build_event_sequences(context: SequenceContext) -> Sequences:
    """Return, for each scored hour, the `tokens` and `gaps` of its sequence up to the hour's end, zero-padded.

    An hour in which a sequence fills up has one sample per sequence.
    """
    quarters = tokenize_events(context)
    repeated_indices = np.repeat(np.arange(len(quarters)), quarters["count"].clip(upper_bound=MAX_REPEATS).to_numpy())
    index = pl.col("index")
    events = (
        quarters[repeated_indices]
        .with_row_index()
        .with_columns(
            gap=pl.when(pl.Series(repeated_indices).is_first_distinct()).then("gap").otherwise(0),
            position=(index - index.min().over("person_index")) % EVENTS_PER_SEQUENCE,
        )
    )
    is_last = pl.col("hour_index").is_last_distinct() | (pl.col("position") == EVENTS_PER_SEQUENCE - 1)
    ends = events.filter(is_last, pl.col("row").is_not_null())
    end_indices, positions = (ends[name].cast(pl.Int64).to_numpy()[:, None] for name in ("index", "position"))
    columns = {"tokens": events["token"].to_numpy(), "gaps": events["gap"].cast(pl.Float32).to_numpy()}

    def build_batch(indices: Index) -> Arrays:
        offsets = np.arange(EVENTS_PER_SEQUENCE) - positions[indices]
        return {
            name: column[end_indices[indices] + np.minimum(offsets, 0)] * (offsets <= 0)
            for name, column in columns.items()
        }

    return ends["row"].to_numpy(), build_batch


def tokenize_events(context: SequenceContext) -> pl.DataFrame:
    """Return the scored week's tokens in order. Gaps are scaled by the person's 99th percentile in the prior week."""
    quarters = (
        context.read_quarter_hours()
        .with_columns(
            kind=pl.col("activity").cast(pl.String).cast(pl.Enum(ACTIVITY_ORDER)).to_physical().cast(pl.Int32),
            outside=pl.col("marks") & int(EXTERNAL_FLAGS) > 0,
        )
        .group_by("hour_index", "quarter", "kind", "outside")
        .agg(pl.col("count").sum())
        .sort("hour_index", "quarter", "kind", "outside")
        .collect()
    )
    is_scored_week, gap = pl.col("day") >= context.monday, pl.col("gap")
    minute = pl.col("hour").dt.epoch("s") // 60 + pl.col("quarter") * 15
    gap_scale = (
        gap.filter(~is_scored_week, gap > 0)
        .quantile(0.99, "linear")
        .over("person_index")
        .fill_null(DEFAULT_GAP_MINUTES)
    )
    return (
        quarters.hstack(context.hours.select("person_index", "row", "hour", "day", "clock")[quarters["hour_index"]])
        .with_columns(gap=minute.diff().over("person_index"))
        .with_columns(gap=(gap / gap_scale).clip(0, 1).fill_null(1))
        .filter(is_scored_week)
        .with_columns(token=(1 + (pl.col("kind") * TIME_BUCKET_COUNT + pl.col("clock") // 4) * 2 + pl.col("outside")))
        .select("hour_index", "person_index", "row", "count", "gap", pl.col("token").cast(pl.Int32))
    )


def mask_event_signals(arrays: Arrays, signals: set[str]) -> Arrays:
    """Return a copy of `arrays` without the events of `signals`; later events shift left."""
    is_masked = np.any([np.arange(VOCABULARY_SIZE) == 0, *map(get_token_mask, signals)], axis=0)[arrays["tokens"]]
    order = np.argsort(is_masked, axis=1, kind="stable")
    return {name: np.take_along_axis(arrays[name] * ~is_masked, order, axis=1) for name in ("tokens", "gaps")}


@cache
def get_token_mask(signal_name: str) -> NDArray[np.bool_]:
    """Return a mask of the tokens of `signal_name`. Tokens encode no sizes, entities or hosts, so it may be empty."""
    signal, tokens = SIGNALS[signal_name], np.zeros((len(ACTIVITY_ORDER), TIME_BUCKET_COUNT, 2), bool)
    if not (signal.new or signal.measure == "bytes" or signal.flags & ~(EXTERNAL_FLAGS | ActivityFlag.unusual_hour)):
        buckets = NIGHT_BUCKETS if ActivityFlag.unusual_hour in signal.flags else range(TIME_BUCKET_COUNT)
        tokens[
            np.ix_(
                [ACTIVITY_ORDER.index(activity) for activity in signal.of],
                buckets,
                [1] if signal.flags & EXTERNAL_FLAGS else [0, 1],
            )
        ] = 1
    return np.append(False, tokens)
