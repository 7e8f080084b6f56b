"""The training period: its date range, and iteration over it in blocks of days."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from itertools import zip_longest
from typing import Self

import polars as pl

from molehill.console import track_progress
from molehill.errors import InputError
from molehill.pipeline.signal_tables import compute_and_store_signals, ensure_weekly_tables
from molehill.signals.baseline import EXCLUSION_SCHEMA
from molehill.signals.compute import Signals
from molehill.signals.periods import HISTORY_DAYS, Week, split_by_week
from molehill.storage.derived_store import DerivedStore, Table
from molehill.times import DAY

MIN_TRAINING_DAYS = 28
MAX_BURST_DAYS = 2  # this many days with the highest name counts are ignored as outliers
MAX_BLOCK_PERSON_HOURS = 300_000  # person-hours scored at once, which bounds memory


class InsufficientHistoryError(InputError):
    pass


def get_earliest_training_day(until: datetime) -> date:
    """Return the first day that training until `until` may use."""
    return until.date() - DAY * HISTORY_DAYS


def find_transient_names(active_by_day: dict[date, pl.Series]) -> pl.Series:
    """Return the names of bursts: those active on few days, on one of which such names outnumber all regular ones."""
    rows = pl.concat(
        [pl.DataFrame(schema={"person": pl.String, "day": pl.Date})]
        + [active.to_frame("person").with_columns(day=day) for day, active in active_by_day.items()]
    )
    is_rare = pl.len().over("person") <= MAX_BURST_DAYS
    regular_count = rows.filter(~is_rare)["person"].n_unique()
    return rows.filter(is_rare).filter(pl.len().over("day") > regular_count, regular_count > 0)["person"].unique()


@dataclass(frozen=True)
class TrainingPeriod:
    start: date
    until: datetime
    last_active: date
    person_count: int
    transient_names: frozenset[str] = frozenset()  # see find_transient_names

    @classmethod
    def from_store(cls, derived_store: DerivedStore, until: datetime) -> Self:
        """Determine the training period that ends at `until`, or raise `InsufficientHistoryError`.

        Sparse early days do not count towards `start`, and transient names do not count towards `person_count`.
        """
        active_by_day: dict[date, pl.Series] = {}
        for day in derived_store.list_days(Table.HOURS):
            if (
                get_earliest_training_day(until) <= day <= until.date()
                and (hours := derived_store.get(Table.HOURS, day)) is not None
            ):
                active_by_day[day] = hours.filter(pl.col("hour") < until)["person"].unique()
        transient = find_transient_names(active_by_day)
        active_by_day = {
            day: active.filter(~active.is_in(transient.implode())) for day, active in active_by_day.items()
        }
        peak_count = min(sorted(map(len, active_by_day.values()))[-MAX_BURST_DAYS - 1 :], default=0)
        active_days = [day for day, active in active_by_day.items() if len(active) * 10 > peak_count]
        if not active_days:
            date_range = f"from {get_earliest_training_day(until)} to {until:%Y-%m-%d}"
            raise InsufficientHistoryError(
                f"There is no activity {date_range}, and training needs {MIN_TRAINING_DAYS} days of it."
            )
        # Logs that start on a Monday may have begun on a weekend without activity.
        start = active_days[0] - DAY * 2 if active_days[0].weekday() == 0 else active_days[0]
        end = min(until.date(), active_days[-1] + DAY * 4)
        day_count = min((end - start).days, len(active_days) * 2)
        if day_count < MIN_TRAINING_DAYS:
            raise InsufficientHistoryError(
                f"There are {day_count} days of history before {until:%Y-%m-%d}, "
                f"and training needs {MIN_TRAINING_DAYS}: "
                f"{MIN_TRAINING_DAYS - day_count} more."
            )
        recent_people = pl.concat(active_by_day[day] for day in active_days[-20:])
        last_active = max(day for day, active in active_by_day.items() if len(active))
        return cls(start, until, last_active, recent_people.n_unique(), frozenset(transient))

    @property
    def complete_until(self) -> date:
        """The first day that had not ended in every time zone at `until`, or the day after `last_active`."""
        return min((self.until - timedelta(hours=12)).date(), self.last_active + DAY)

    @property
    def day_count(self) -> int:
        return (self.complete_until - self.start).days

    @property
    def scored_since(self) -> date:
        """The first scored day. It precedes `until`, so that everybody has a risk score from the first run."""
        return min(self.complete_until, self.last_active)

    def list_blocks(self, derived_store: DerivedStore, since: date, until: date) -> list[tuple[date, date]]:
        """Split the days from `since` up to `until` into blocks of bounded size, omitting those without activity."""
        active_days = derived_store.list_days(Table.HOURS)
        candidates = split_by_week(since, until, max_days=max(1, MAX_BLOCK_PERSON_HOURS // (10 * self.person_count)))
        return [(start, end) for start, end in candidates if any(start - DAY <= day <= end for day in active_days)]

    def build_daily_totals(
        self,
        derived_store: DerivedStore,
        until: date,
        get_exclusions: Callable[[Week], pl.DataFrame] = lambda _: EXCLUSION_SCHEMA.to_frame(),
    ) -> None:
        """Write to `derived_store` the daily totals up to `until` that later baselines need, as training does."""
        for block in track_progress(self.list_blocks(derived_store, self.start, until), "Learning"):
            self.compute_block_signals(derived_store, block, get_exclusions(Week.from_day(block[0], self.start)))

    def iter_with_prefetch(
        self,
        derived_store: DerivedStore,
        blocks: list[tuple[date, date]],
        get_exclusions: Callable[[], pl.DataFrame],
        description: str,
    ) -> Iterator[tuple[date, date]]:
        """Yield `blocks`, computing the next week's baseline in a thread if it does not depend on the current block."""
        with ThreadPoolExecutor(1) as pool:
            for block, next_block in track_progress(list(zip_longest(blocks, blocks[1:])), description):
                week, prefetch = Week.from_day((next_block or block)[0], self.start), None
                if week.recent_end <= block[0] < week.monday:
                    prefetch = pool.submit(ensure_weekly_tables, derived_store, week, get_exclusions())
                yield block
                if prefetch:
                    prefetch.result()

    def iter_scoring_blocks(
        self, derived_store: DerivedStore, get_exclusions: Callable[[], pl.DataFrame]
    ) -> Iterator[tuple[date, date]]:
        """Yield the blocks from `scored_since` to the end of the stored windows."""
        blocks = self.list_blocks(derived_store, self.scored_since, derived_store.list_days(Table.HOURS)[-1] + DAY * 2)
        return self.iter_with_prefetch(derived_store, blocks, get_exclusions, "Scoring")

    def compute_block_signals(
        self, derived_store: DerivedStore, block: tuple[date, date], exclusions: pl.DataFrame
    ) -> Signals | None:
        return compute_and_store_signals(derived_store, Week.from_day(block[0], self.start), *block, exclusions)
