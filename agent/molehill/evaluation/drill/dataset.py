"""A private copy of history, aggregated once and reused for every injection."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path

import polars as pl

from molehill.activity import ACTIVITY_SCHEMA
from molehill.config import Settings
from molehill.console import track_progress
from molehill.detectors.thresholds import MATURE_DAYS
from molehill.errors import InputError
from molehill.evaluation.dataset import MAX_TEST_DAYS, Dataset, prepare_dataset
from molehill.evaluation.drill.injection import Injection
from molehill.evaluation.drill.user_profiles import UsageProfiles
from molehill.pipeline.training_period import MIN_TRAINING_DAYS, TrainingPeriod
from molehill.storage.data_directory import DataDirectory
from molehill.storage.derived_store import CopyOnWriteStore, DerivedReader, DerivedStore, MemoryStore, Table
from molehill.times import DAY, get_midnight

MIN_TRAINING_SPAN_DAYS = MIN_TRAINING_DAYS + 3  # the training period may end on a weekend
MIN_DRILL_DAYS = 7
PREFERRED_DRILL_DAYS = 42  # fits a scenario of 20 working days


class PatchedStore(DerivedReader):
    """A view of `base` in which the rows of `people` from `start_day` on come from `patch`."""

    def __init__(self, base: DerivedStore, patch: DerivedStore, people: list[str], start_day: date) -> None:
        self._base, self._patch, self._start_day = base, patch, start_day
        self._is_patched = pl.col("person").is_in(people)

    def get(self, table: Table, day: date) -> pl.DataFrame | None:
        rows, patch = self._base.get(table, day), self._patch.get(table, day)
        if patch is None or day < self._start_day:
            return rows
        return pl.concat([*([] if rows is None else [rows.filter(~self._is_patched)]), patch.filter(self._is_patched)])

    def list_days(self, table: Table) -> list[date]:
        return sorted({*self._base.list_days(table), *self._patch.list_days(table)})


@dataclass(frozen=True)
class DrillDataset(Dataset):
    """A data set with the split and the usage profiles that a drill needs."""

    training_period: TrainingPeriod
    end: datetime
    profiles: UsageProfiles

    def apply_injection(self, injection: Injection) -> DerivedStore:
        """Return a view of the derived tables with `injection` added.

        A window depends on one person only, so only the affected people are aggregated again.
        """
        injected, patch = injection.activity, MemoryStore()
        injected_accounts, start_day = set(injected["account"]), injected["time"].dt.date().sort()[0]
        people = [person for person in self.profiles.people if person.account in injected_accounts]
        accounts = [account for person in people for account in person.accounts]
        is_affected = pl.col("account").is_in(accounts) & (pl.col("time") >= get_midnight(start_day))
        real_rows = (chunk.filter(is_affected).select(ACTIVITY_SCHEMA.names()) for chunk in self.activity)
        self.aggregator.aggregate(patch, pl.concat([*real_rows, injected]), self.registry)
        return CopyOnWriteStore(PatchedStore(self.derived_store, patch, [person.key for person in people], start_day))


@contextmanager
def open_drill_dataset(
    paths: list[Path], train_until: datetime | None, output_directory: Path, settings: Settings
) -> Iterator[DrillDataset]:
    """Prepare `paths`, else the data directory, else the cluster. Without `train_until`, choose the split."""
    location = paths or find_history(settings)
    with prepare_dataset(location, train_until, output_directory, settings, keep_activity=True) as dataset:
        first_day, end_day = get_history_range(dataset.derived_store)
        train_until = train_until or get_midnight(choose_split_day(first_day, end_day))
        training_period = dataset.get_training_period(train_until)
        if (end_day - training_period.until.date()).days < MIN_DRILL_DAYS:
            raise InputError(
                f"History ends on {end_day - DAY}, and a drill needs {MIN_DRILL_DAYS} days after --train-until, "
                f"{training_period.until:%Y-%m-%d}. Pass an earlier date."
            )
        activity, organization = (
            track_progress(dataset.activity, "Building usage profiles"),
            dataset.aggregator.organization,
        )
        profiles = UsageProfiles.from_activity(activity, organization, dataset.registry, training_period.until)
        yield DrillDataset(
            **vars(dataset), training_period=training_period, end=get_midnight(end_day), profiles=profiles
        )


def find_history(settings: Settings) -> DataDirectory | list[Path]:
    """Return the data directory if it has activity, else an empty list, which stands for the cluster."""
    if (data_directory := DataDirectory.from_settings(settings)).activity_store.list_days():
        return data_directory
    if settings.elasticsearch.url or settings.elasticsearch.cloud_id:
        return []
    raise InputError(
        f"There is no history to drill on: {settings.data_dir} holds none, and no cluster is configured. "
        "Pass event files, or a config with --config."
    )


def get_history_range(derived_store: DerivedStore) -> tuple[date, date]:
    """Return the first day of history and the day after the last, ignoring sparse days at either end."""
    row_counts = {
        day: len(hours)
        for day in derived_store.list_days(Table.HOURS)
        if (hours := derived_store.get(Table.HOURS, day)) is not None
    }
    max_row_count = max(row_counts.values(), default=0)
    if not (active_days := [day for day, row_count in row_counts.items() if row_count * 10 > max_row_count]):
        raise InputError("There is no activity to drill on. `molehill inspect` and `molehill check` say why.")
    return active_days[0], active_days[-1] + DAY


def choose_split_day(first_day: date, end_day: date) -> date:
    """Return the day on which training ends and the drill starts.

    The priorities are: enough days for slow scenarios, a mature baseline, then a longer drill (fewer replays).
    """
    day_count = (end_day - first_day).days
    if day_count < MIN_TRAINING_SPAN_DAYS + MIN_DRILL_DAYS:
        raise InputError(
            f"There are {day_count} days of history, and a drill needs {MIN_TRAINING_SPAN_DAYS + MIN_DRILL_DAYS}: "
            f"{MIN_TRAINING_SPAN_DAYS} for training and {MIN_DRILL_DAYS} for injected stories."
        )
    return end_day - DAY * min(
        max(day_count - MATURE_DAYS, PREFERRED_DRILL_DAYS), day_count - MIN_TRAINING_SPAN_DAYS, MAX_TEST_DAYS
    )
