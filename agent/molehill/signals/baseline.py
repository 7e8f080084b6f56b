"""A week's baseline: rates and usage profiles estimated from earlier days, without the excluded days."""

from dataclasses import dataclass
from typing import Self

import polars as pl

from molehill.signals.catalog import Signal
from molehill.signals.periods import Week
from molehill.signals.rates import PersonDays, fit_rates
from molehill.signals.usage_profiles import find_host_users, fit_usual_times
from molehill.storage.derived_store import BASELINE_TABLES, DerivedReader, Table
from molehill.times import DAY

DAILY_TOTAL_SCHEMA = pl.Schema(  # and a Float32 column of totals for each signal with a nonzero total
    {"person": pl.String(), "peers": pl.String(), "day": pl.Date(), "hours": pl.Int64(), "judged": pl.Boolean()}
)
EXCLUSION_SCHEMA = pl.Schema({"person": pl.String(), "since": pl.Date(), "until": pl.Date(), "decided": pl.Date()})


def expand_excluded_days(exclusions: pl.DataFrame) -> pl.DataFrame:
    return exclusions.select("person", day=pl.date_ranges("since", "until", closed="left")).explode("day")


@dataclass(frozen=True)
class Baseline:
    """The tables of one week's baseline, in the order of BASELINE_TABLES."""

    recent: pl.DataFrame
    older: pl.DataFrame
    usual_times: pl.DataFrame
    host_users: pl.DataFrame

    def get_rates(self, baseline_name: str, signal: Signal) -> pl.DataFrame:
        """Return the rates of `baseline_name`, or the recent rates if `signal` depends on usage profiles.

        Novelty is defined by the recent profiles, and only recent days were measured against the same ones.
        """
        return self.recent if baseline_name == "recent" or signal.needs_usage_profile else self.older

    @classmethod
    def load(cls, derived_store: DerivedReader, week: Week) -> Self | None:
        """Return the stored baseline of `week`, or None if one of its tables is missing."""
        tables = [rows for table in BASELINE_TABLES if (rows := derived_store.get(table, week.monday)) is not None]
        return cls(*tables) if len(tables) == len(BASELINE_TABLES) else None

    @classmethod
    def fit(cls, derived_store: DerivedReader, week: Week, exclusions: pl.DataFrame) -> Self:
        """Fit the baseline of `week` to the stored daily totals, without the person-days in `exclusions`."""
        rows = derived_store.read_range(Table.DAILY_TOTALS, week.older_start, week.recent_end, DAILY_TOTAL_SCHEMA)
        # An alert's date is in UTC, and may be the day before the local one on which it was raised.
        if len(excluded := exclusions.filter(pl.col("decided") < week.recent_end - DAY)):
            rows = rows.join(expand_excluded_days(excluded), on=["person", "day"], how="anti", maintain_order="left")
        days = PersonDays.from_rows(rows.rechunk())
        recent = days.slice_days(week.recent_start, week.recent_end)
        older = days.slice_days(week.older_start, week.older_end)
        return cls(fit_rates(recent), fit_rates(older), fit_usual_times(recent), find_host_users(derived_store, week))

    def get_tables(self) -> dict[Table, pl.DataFrame]:
        return dict(zip(BASELINE_TABLES, vars(self).values(), strict=True))
