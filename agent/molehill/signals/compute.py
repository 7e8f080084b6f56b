"""Compute the signals: measure each active hour's day so far, and compare it with the person's baseline.

A running total only grows, and each activity belongs to one day. A spike is therefore never counted twice, as it would
be in overlapping windows, and no hour depends on a later one.
"""

from dataclasses import dataclass
from datetime import date
from functools import cache

import numpy as np
import polars as pl
from numpy.typing import NDArray

from molehill.activity import sum_saturating
from molehill.signals import usage_profiles
from molehill.signals.baseline import Baseline
from molehill.signals.catalog import SIGNAL_DTYPE, SIGNALS, ActivityFlag, Signal
from molehill.signals.peer_correction import compute_peer_corrections, find_peer_anomalies
from molehill.signals.periods import Week
from molehill.signals.rates import SIZE_UNIT, compute_surprisal
from molehill.signals.usage_profiles import (
    FIRST_VISIT_SCHEMA,
    HOST_LOGON_SCHEMA,
    find_first_visits,
    find_takeovers,
)
from molehill.signals.windows import ACTIVITY_DTYPE, add_row_indices, read_windows
from molehill.storage.derived_store import DerivedReader, Table
from molehill.times import DAY

TAKEOVER_SIGNAL = "takeovers"
BYTE_SIGNALS = [name for name, signal in SIGNALS.items() if signal.measure == "bytes"]
OTHERS_HOST_SIGNALS = [name for name, signal in SIGNALS.items() if ActivityFlag.others_machine in signal.flags]
HOUR_SIGNALS = [name for name, signal in SIGNALS.items() if signal.measure == "hours"]

NEEDS_USAGE_PROFILE = np.array([signal.needs_usage_profile for signal in SIGNALS.values()])


@dataclass(frozen=True)
class Signals:
    hours: pl.DataFrame  # from `read_active_hours`, with `days_of_history`
    readings: pl.DataFrame  # where a total changed: row, signal, seen (running total), recent and older (surprisal)
    entities: pl.DataFrame  # what `readings` counted: row, signal, place, and the account's `owner` for a takeover
    peer_corrections: pl.DataFrame  # the surprisal that a row shares with its peers: row, signal, recent and older
    baseline: Baseline

    def get_daily_surprisal(self, baseline_name: str) -> NDArray[np.float32]:
        """Return the last row of `get_hourly_surprisal` for each person-day."""
        return self.get_hourly_surprisal(baseline_name).compress(
            np.append(self.hours["first"].to_numpy()[1:], True), axis=0
        )

    def get_hourly_surprisal(self, baseline_name: str) -> NDArray[np.float32]:
        """Return the day's surprisal so far for each row of `hours` and each signal, after peer correction.

        `baseline_name` is `recent` or `older`.
        """
        matrix = np.zeros((len(self.hours), len(SIGNALS)), np.float32)
        matrix[get_cell_indices(self.readings)] = self.readings[baseline_name].to_numpy()
        is_day_start = np.append(self.hours["first"].to_numpy(), True)
        rows = np.flatnonzero(is_day_start[:-1])
        while (rows := rows[~is_day_start[rows + 1]] + 1).size:
            matrix[rows] = np.maximum(matrix[rows], matrix[rows - 1])
        corrected_cells = get_cell_indices(self.peer_corrections)
        matrix[corrected_cells] = np.maximum(
            matrix[corrected_cells] - self.peer_corrections[baseline_name].to_numpy(), 0
        )
        return matrix


@dataclass(frozen=True)
class SignalHistory:
    """The rows that the signals of later days are computed from. Each table has a local `day`."""

    host_logons: pl.DataFrame
    first_visits: pl.DataFrame
    daily_totals: pl.DataFrame
    peer_anomalies: pl.DataFrame


@dataclass(frozen=True)
class FlaggedActivity:
    """The activity of some hours. `windows` and `entities` have the hour's `row`."""

    hours: pl.DataFrame
    windows: pl.DataFrame  # with all flags set
    entities: pl.DataFrame  # row, signal, place, owner: each adds 1 to a signal that counts entities
    host_logons: pl.DataFrame  # HOST_LOGON_SCHEMA
    first_visits: pl.DataFrame  # FIRST_VISIT_SCHEMA


def compute_signals(
    derived_store: DerivedReader,
    week: Week,
    since: date,
    hours: pl.DataFrame,
    baseline: Baseline,
    known_entities: pl.DataFrame,
) -> tuple[Signals, SignalHistory]:
    """Return the signals of `hours`, the active hours from `since` in `week`, and the rows that later days read."""
    hours = hours.join(baseline.usual_times, on=["person", "peers"], how="left", maintain_order="left")
    flagged = build_flagged_activity(derived_store, week, since, hours, baseline.host_users, known_entities)
    hours, (readings, entities) = flagged.hours, compute_readings(flagged)
    daily_totals = compute_daily_totals(hours, readings)

    rate_rows = find_rate_rows(hours.filter("first"), baseline.recent)  # both tables of rates have the same rows
    person_index, signal_index = rate_rows[readings["person_day"].to_numpy()], get_cell_indices(readings)[1]
    observed, needs_profile = readings["scaled"].to_numpy(), NEEDS_USAGE_PROFILE[signal_index]
    recent = compute_surprisal(observed, baseline.recent, person_index, signal_index)
    older = compute_surprisal(np.where(needs_profile, 0, observed), baseline.older, person_index, signal_index)
    readings = readings.with_columns(
        recent=pl.Series(recent),
        older=pl.Series(np.where(needs_profile, recent, older)),  # see Baseline.get_rates
        peers_usual=pl.Series(baseline.recent["peers_usual"].to_numpy()[person_index, signal_index]),
    )
    history_days = baseline.recent["days"].to_numpy().max(axis=1)[rate_rows].astype(np.int32)
    hours = hours.with_columns(days_of_history=history_days[hours["person_day"].to_numpy()])
    entities = entities.with_columns(hours["person_day"].gather(entities["row"]))
    peer_anomalies = find_peer_anomalies(hours, readings)
    peer_corrections = compute_peer_corrections(derived_store, since, hours, peer_anomalies)
    history = SignalHistory(flagged.host_logons, flagged.first_visits, daily_totals, peer_anomalies)
    return Signals(hours, readings, entities, peer_corrections, baseline), history


def build_flagged_activity(
    derived_store: DerivedReader,
    week: Week,
    since: date,
    hours: pl.DataFrame,
    host_users: pl.DataFrame,
    known_entities: pl.DataFrame,
) -> FlaggedActivity:
    """Return the flagged windows and first-seen entities for `hours`.

    If a takeover is attributed to a person in an hour with no activity of theirs, add a row for that hour.
    """
    window_tables = read_windows(derived_store, hours)
    windows = window_tables.windows.hstack(
        hours.select("usual", time=usage_profiles.encode_time_bits())[window_tables.windows["row"]]
    )
    logons = windows.filter(pl.col("activity") == "logon").drop_nulls("host")
    is_usual_time = usage_profiles.IS_USUAL_TIME.fill_null(True).any()
    host_logons = logons.group_by("person", "day", "host").agg(pl.col("hour").min(), in_habit=is_usual_time)
    earlier_logons = derived_store.read_range(Table.HOST_LOGONS, week.recent_end - DAY * 14, since, HOST_LOGON_SCHEMA)
    recent_logons = pl.concat([earlier_logons, host_logons])
    windows = usage_profiles.add_profile_flags(windows, host_users, recent_logons)

    takeovers = find_takeovers(windows, host_users, recent_logons)
    if len(inactive := takeovers.filter(hours["hour"].gather(takeovers["row"]) < takeovers["hour"])):
        added = hours[inactive["row"]].with_columns(inactive["hour"], clock=(pl.col("clock") + 1).clip(0, 23))
        if len(extended_hours := pl.concat([hours, added]).unique(["person", "hour"], keep="first")) > len(hours):
            hours = add_row_indices(extended_hours.drop("row"))
            return build_flagged_activity(derived_store, week, since, hours, host_users, known_entities)
    if len(takeovers):
        takeovers = takeovers.drop("row").join(hours.select("person", "hour", "row"), on=["person", "hour"])
    takeovers = takeovers.select("row", "owner", signal=pl.lit(TAKEOVER_SIGNAL, SIGNAL_DTYPE), place="host")

    first_visits = find_first_visits(derived_store, week, since, window_tables.visits, known_entities)
    entities = pl.concat([first_visits.select("row", "signal", "place"), takeovers], how="diagonal")
    entities = entities.filter(hours["usual"].gather(entities["row"]).is_not_null())
    return FlaggedActivity(hours, windows, entities, host_logons, first_visits.select(FIRST_VISIT_SCHEMA.names()))


def compute_readings(flagged: FlaggedActivity) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return each signal's running total per person-day, sorted by hour, and the entities that were counted."""
    hours = flagged.hours
    first_seen = flagged.entities
    signal_rows = flagged.windows.join(build_signal_lookup(), on=["activity", "marks"])
    others_hosts = signal_rows.filter(pl.col("signal").is_in(OTHERS_HOST_SIGNALS)).select("row", "signal", place="host")
    signal, amount = pl.col("signal"), pl.col("amount")
    amounts = pl.concat(
        [
            signal_rows.select(
                "row", signal, amount=pl.when(signal.is_in(BYTE_SIGNALS)).then("bytes").otherwise("count")
            ),
            first_seen.select("row", signal, amount=pl.lit(1, pl.Int64)),
        ]
    )
    readings = (
        amounts.lazy()
        .filter(amount > 0)
        .group_by("row", "signal")
        .agg(sum_saturating(amount))
        .with_columns(amount=pl.when(signal.is_in(HOUR_SIGNALS)).then(1).otherwise(amount))
        .sort("signal", "row")
        .collect(engine="in-memory")
    )
    person_day, total = pl.col("person_day"), amount.cum_sum()
    is_group_start = person_day.ne_missing(person_day.shift()) | signal.ne_missing(signal.shift())
    readings = (
        readings.hstack(hours.select("person_day", "day", "hour", "peers")[readings["row"]])
        .with_columns(seen=total - pl.when(is_group_start).then(total - amount).forward_fill())
        .with_columns(scaled=scale_total(pl.col("seen")))
        .sort("hour", maintain_order=True)
    )
    return readings, pl.concat([first_seen, others_hosts], how="diagonal")


def scale_total(observed: pl.Expr) -> pl.Expr:
    """Return the square root of `observed / SIZE_UNIT` for byte signals, and `observed` for the others."""
    return pl.when(pl.col("signal").is_in(BYTE_SIGNALS)).then((observed / SIZE_UNIT).sqrt()).otherwise(observed)


@cache
def build_signal_lookup() -> pl.DataFrame:
    """Return the signals that each activity counts toward, for every combination of flags."""
    rows = [
        (activity, int(signal.flags), signal.name)
        for signal in SIGNALS.values()
        if not signal.new
        for activity in signal.of
    ]
    required_flags = pl.DataFrame(
        rows, {"activity": ACTIVITY_DTYPE, "required_flags": pl.UInt16, "signal": SIGNAL_DTYPE}, orient="row"
    )
    combinations = required_flags.join(
        pl.select(marks=pl.int_range(1 << len(ActivityFlag), dtype=pl.UInt16)), how="cross"
    )
    return combinations.filter(pl.col("marks") & pl.col("required_flags") == pl.col("required_flags")).drop(
        "required_flags"
    )


def compute_daily_totals(hours: pl.DataFrame, readings: pl.DataFrame) -> pl.DataFrame:
    """Return a row per person-day with a bit mask of its active `hours` and each nonzero signal's total."""
    days = hours.filter("first").select("person", "peers", "day", judged=pl.col("usual").is_not_null())
    hour_masks = np.zeros(len(days), np.int64)
    np.bitwise_or.at(hour_masks, hours["person_day"].to_numpy(), 1 << hours["clock"].to_numpy().astype(np.int64))
    totals = np.zeros((len(SIGNALS), len(days)), np.float32)
    cells = readings["signal"].to_physical().to_numpy(), readings["person_day"].to_numpy()
    np.maximum.at(totals, cells, readings["scaled"].to_numpy().astype(np.float32))
    nonzero_columns = [pl.Series(name, values) for name, values in zip(SIGNALS, totals, strict=True) if values.any()]
    return days.with_columns(*nonzero_columns, hours=pl.Series(hour_masks))


def get_cell_indices(table: pl.DataFrame) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
    """Return the row and signal indices of `table`, for indexing a matrix of hours by signals."""
    return table["row"].to_numpy(), table["signal"].to_physical().to_numpy()


def unscale_total(signal: Signal, value: NDArray[np.float64]) -> NDArray[np.float64]:
    """Convert a scaled `value` of `signal` back to its original unit."""
    return value**2 * SIZE_UNIT if signal.measure == "bytes" else value


def find_rate_rows(people: pl.DataFrame, rates: pl.DataFrame) -> NDArray[np.uint32]:
    """Return the index in `rates` for each of `people`: their own row, else their peer group's, else the global one."""
    keys = rates.select("person", "peers").with_row_index("index")
    groups = keys.filter(pl.col("person").is_null()).select("peers", group_index="index")
    return (
        people.select("person", "peers")
        .join(keys, on=["person", "peers"], how="left", maintain_order="left")
        .join(groups, on="peers", how="left", maintain_order="left")
        .select(pl.coalesce("index", "group_index", len(rates) - 1))
        .to_series()
        .to_numpy()
    )
