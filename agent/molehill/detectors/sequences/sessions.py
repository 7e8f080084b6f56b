"""Sequences of half-hour windows."""

import polars as pl

from molehill.detectors.inputs import Arrays
from molehill.detectors.sequences.context import (
    COUNT_FEATURES,
    OFF_HOURS_FEATURES,
    SequenceContext,
    Sequences,
    append_zero_row,
    build_feature_mask,
    get_trailing_indices,
)

WINDOWS_PER_SEQUENCE = 30
SESSION_FEATURES = [*COUNT_FEATURES, "session_minutes", *OFF_HOURS_FEATURES]
MAX_SESSION_MINUTES = 24 * 60  # a logoff is often not logged


def build_session_sequences(context: SequenceContext) -> Sequences:
    """Return, for each scored hour, the person's latest active windows: hours by windows by SESSION_FEATURES."""
    windows = (
        context.read_quarter_hours()
        .select("hour_index", half=pl.col("quarter") // 2, **COUNT_FEATURES)
        .group_by("hour_index", "half")
        .sum()
        .sort("hour_index", "half")
        .collect()
    )
    windows = windows.hstack(
        context.hours.select("person_index", "row", "hour", **OFF_HOURS_FEATURES)[windows["hour_index"]]
    )
    windows = windows.with_columns(session_minutes=compute_session_minutes())
    last_windows = windows.with_row_index().filter(pl.col("hour_index").is_last_distinct(), pl.col("row").is_not_null())
    table = append_zero_row(windows.select(pl.col(SESSION_FEATURES).cast(pl.Float32)).to_numpy(order="c"))
    person_index, end_indices = windows["person_index"].to_numpy(), last_windows["index"].to_numpy()
    return last_windows["row"].to_numpy(), lambda indices: {
        "windows": table[get_trailing_indices(person_index, end_indices[indices], WINDOWS_PER_SEQUENCE)]
    }


def mask_session_signals(arrays: Arrays, signals: set[str]) -> Arrays:
    return {"windows": arrays["windows"] * build_feature_mask(SESSION_FEATURES, signals)}


def compute_session_minutes() -> pl.Expr:
    """Return the minutes from the window of the person's latest logon to the end of each window."""
    minute = pl.col("hour").dt.epoch("s") // 60 + pl.col("half") * 30
    length = minute + 30 - pl.when(pl.col("logons") > 0).then(minute).forward_fill().over("person_index")
    return pl.when(length <= MAX_SESSION_MINUTES).then(length).otherwise(0)
