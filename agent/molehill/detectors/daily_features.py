"""Daily features: one row for a person's day up to each hour, with or without features of their baseline."""

from functools import partial
from hashlib import sha256

import numpy as np
import polars as pl

from molehill.detectors.inputs import Arrays, Index, InputSpec, Samples
from molehill.detectors.onnx_model import Matrix
from molehill.errors import InputError
from molehill.signals.baseline import DAILY_TOTAL_SCHEMA
from molehill.signals.catalog import SIGNALS
from molehill.signals.compute import Signals, find_rate_rows
from molehill.storage.derived_store import DerivedReader, Table
from molehill.times import DAY

TIME_FEATURES = ("first hour", "latest hour", "active hours", "weekend")
SIGNAL_FEATURES = ("total", "recent surprise", "older surprise", "usual", "last 3 days", "last 10 days")
TIME_FEATURE_SCALES = np.array([6, 6, 6, 1], np.float32)  # divisors that match the range of the logarithmic features
TRAILING_DAY_COUNTS, TRAILING_LOOKBACK = (3, 10), DAY * 21


def get_signal_index(column: int) -> int | None:
    """Return the index of the signal behind a feature `column`, or None for a time feature.

    A row holds TIME_FEATURES, then one block of all signals for each of SIGNAL_FEATURES.
    """
    return None if column < len(TIME_FEATURES) else (column - len(TIME_FEATURES)) % len(SIGNALS)


def find_varying_columns(rows: Matrix) -> Index:
    """Return the indices of the non-constant columns. An organization has logs for only some signals."""
    if not len(columns := np.flatnonzero(np.ptp(rows, axis=0))):
        raise InputError("Every feature is constant over the training history, so no model can be trained.")
    return columns


def compute_running_totals(signals: Signals) -> Matrix:
    """Return the day's running total for each row of `signals.hours` and each signal."""
    readings, matrix = signals.readings, np.zeros((len(signals.hours), len(SIGNALS)), np.float32)
    matrix[readings["row"].to_numpy(), readings["signal"].to_physical().to_numpy()] = readings["scaled"].to_numpy()
    is_day_start = np.append(signals.hours["first"].to_numpy(), True)
    rows = np.flatnonzero(is_day_start[:-1])
    while (rows := rows[~is_day_start[rows + 1]] + 1).size:
        matrix[rows] = np.maximum(matrix[rows], matrix[rows - 1])
    return matrix


def build_daily_samples(derived_store: DerivedReader, signals: Signals, *, with_baseline: bool) -> Samples:
    """Build one sample for each row of `signals.hours`."""
    hours, local_hour = signals.hours, pl.col("clock")
    times = hours.select(
        first=pl.when("first").then(local_hour).forward_fill(),
        latest=local_hour,
        active=pl.col("row") - pl.when("first").then("row").forward_fill() + 1,
        weekend=pl.col("day").dt.weekday() > 5,
    )
    hourly = [times.cast(pl.Float32).to_numpy() / TIME_FEATURE_SCALES, np.log1p(compute_running_totals(signals))]
    daily: list[Matrix] = []
    if with_baseline:
        days, rates = hours.filter("first"), signals.baseline.older
        baseline_mean = np.log1p(rates["mean"].to_numpy()[find_rate_rows(days, rates)])
        hourly += [signals.get_hourly_surprisal("recent"), signals.get_hourly_surprisal("older")]
        daily = [
            baseline_mean,
            *(np.maximum(np.log1p(mean) - baseline_mean, 0) for mean in compute_trailing_means(derived_store, days)),
        ]
    person_day = hours["person_day"].to_numpy()

    def build_batch(rows: Index) -> Arrays:
        day_indices = person_day[rows]
        parts = [*(part[rows] for part in hourly), *(part[day_indices] for part in daily)]
        return {"input": np.concatenate(parts, axis=1, dtype=np.float32)}

    return Samples(np.arange(len(hours)), build_batch)


def build_keyed_daily_samples(derived_store: DerivedReader, signals: Signals, *, with_baseline: bool) -> Samples:
    """Build the daily samples with a `person` key, for the one detector that accepts personal traits."""
    samples = build_daily_samples(derived_store, signals, with_baseline=with_baseline)
    keys = hash_person_names(signals.hours["person"])
    return Samples(samples.rows, lambda rows: samples.build_batch(rows) | {"person": keys[rows]})


def hash_person_names(people: pl.Series) -> Index:
    keys = {person: int.from_bytes(sha256(person.encode()).digest()[:7]) for person in people.unique()}
    return people.replace_strict(keys, return_dtype=pl.Int64).to_numpy()


def compute_trailing_means(derived_store: DerivedReader, days: pl.DataFrame) -> list[Matrix]:
    """Return, for each count in TRAILING_DAY_COUNTS, every signal's mean over that many active days before `days`."""
    sorted_days = days["day"].sort()
    rows = derived_store.read_range(
        Table.DAILY_TOTALS, sorted_days[0] - TRAILING_LOOKBACK, sorted_days[-1] + DAY, DAILY_TOTAL_SCHEMA
    ).sort("person", "day")
    matched = days.select("person", "day").join(
        rows.with_row_index("totals_index"), on=["person", "day"], maintain_order="left"
    )
    totals = rows.select(pl.col(name) if name in rows else pl.lit(0).alias(name) for name in ["day", *SIGNALS])
    matrix = totals.drop("day").fill_null(0).cast(pl.Float32).to_numpy(order="c")
    person_index = rows["person"].rle_id().to_numpy()
    day = rows["day"].to_physical().to_numpy()
    row_index = matched["totals_index"].to_numpy()
    total, means = np.zeros((len(days), len(SIGNALS)), np.float32), []
    for lag in range(1, max(TRAILING_DAY_COUNTS) + 1):
        lagged_index = np.maximum(row_index.astype(int) - lag, 0)
        is_in_window = (
            (row_index >= lag)
            & (person_index[lagged_index] == person_index[row_index])
            & (day[row_index] - day[lagged_index] <= TRAILING_LOOKBACK.days)
        )
        total += matrix[lagged_index] * is_in_window[:, None]
        if lag in TRAILING_DAY_COUNTS:
            means.append(total / np.float32(lag))
    return means


def mask_daily_signals(arrays: Arrays, signal_indices: list[int]) -> Arrays:
    """Return a copy of `arrays` in which all features of `signal_indices` are zero."""
    matrix = arrays["input"].copy()
    for index in signal_indices:
        matrix[:, len(TIME_FEATURES) + index :: len(SIGNALS)] = 0
    return arrays | {"input": matrix}


DAY_SO_FAR = InputSpec(partial(build_daily_samples, with_baseline=False), mask_daily_signals)
DAY_AND_PAST = InputSpec(partial(build_daily_samples, with_baseline=True), mask_daily_signals, TRAILING_LOOKBACK.days)
PERSON_DAY = InputSpec(partial(build_keyed_daily_samples, with_baseline=False), mask_daily_signals)
PERSON_DAY_AND_PAST = InputSpec(
    partial(build_keyed_daily_samples, with_baseline=True), mask_daily_signals, TRAILING_LOOKBACK.days
)
