"""Aggregate activity into hourly windows in the derived store."""

import hashlib
from dataclasses import dataclass, fields
from datetime import date, datetime
from functools import partial
from pathlib import Path
from typing import Self

import polars as pl

from molehill.atomic_write import atomic_write
from molehill.config import Settings
from molehill.console import track_progress
from molehill.crypto.keys import PseudonymKey
from molehill.detectors.registry import get_optional_tables
from molehill.identity.organization import Organization
from molehill.identity.pseudonyms import pseudonymize
from molehill.identity.resolution import resolve_activity
from molehill.pipeline.executor import ROWS_PER_TASK, Executor, create_executor, create_temp_directory, split_by_size
from molehill.pipeline.signal_tables import write_windows
from molehill.signals.catalog import SIGNALS, SIGNALS_YAML
from molehill.signals.windows import WindowTables, aggregate_windows
from molehill.storage.activity_store import ActivityStore
from molehill.storage.derived_store import DerivedStore, ParquetStore, Table

DERIVED_FORMAT = 2


def pseudonymize_windows(rows: pl.DataFrame, key: PseudonymKey) -> pl.DataFrame:
    """Pseudonymize a window table. A host has the same token in every column; a country stays in plaintext."""
    if "place" in rows:
        host_signals, detail_signals = (
            [signal.name for signal in SIGNALS.values() if signal.new == column] for column in ("host", "detail")
        )
        is_host, is_detail = (rows["signal"].is_in(signals) for signals in (host_signals, detail_signals))
        tokens = key.tokenize_series("host", rows["place"].set(~is_host, None)).fill_null(
            key.tokenize_series("place", rows["place"])
        )
        rows = rows.with_columns(rows["place"].zip_with(is_detail, tokens))
    return pseudonymize(rows, key)


@dataclass(frozen=True)
class WindowAggregator:
    settings: Settings
    organization: Organization

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        return cls(settings, Organization.load_offline(settings))

    def aggregate(self, derived_store: DerivedStore, activity: pl.DataFrame, registry: pl.DataFrame) -> date | None:
        """Aggregate `activity`, which must hold whole hours, and return the first local day that changes."""
        return write_windows(derived_store, self._build_windows(activity, registry), self.organization.add_attributes)

    def aggregate_hours(
        self, derived_store: DerivedStore, activity_store: ActivityStore, hours: list[datetime]
    ) -> date | None:
        """Aggregate the stored activity of `hours`, and return the first local day that changes."""
        registry = activity_store.read_registry()
        if isinstance(derived_store, ParquetStore) and (executor := create_executor(self.settings)).is_distributed:
            days = self._aggregate_in_tasks(
                executor, derived_store.directory.absolute(), activity_store.with_absolute_path(), hours, registry
            )
        else:
            days = [
                self.aggregate(derived_store, activity, registry)
                for activity in track_progress(activity_store.iter_batches(hours), "Rolling up")
            ]
        return min(filter(None, days), default=None)

    def _build_windows(self, activity: pl.DataFrame, registry: pl.DataFrame) -> WindowTables:
        """Build the window tables, then pseudonymize them: activity flags need plaintext paths and addresses."""
        resolved, key = (
            resolve_activity(self.organization.without_pseudonyms, activity, registry),
            self.organization.key,
        )
        tables = aggregate_windows(
            resolved, self.settings.people.domains, self.settings.files, self._needs_quarter_hours
        )
        return (
            WindowTables(**{name: pseudonymize_windows(rows, key) for name, rows in vars(tables).items()})
            if key
            else tables
        )

    @property
    def _needs_quarter_hours(self) -> bool:
        return Table.QUARTER_HOURS in get_optional_tables(self.settings.detectors)

    def _aggregate_in_tasks(
        self,
        executor: Executor,
        derived_directory: Path,
        activity_store: ActivityStore,
        hours: list[datetime],
        registry: pl.DataFrame,
    ) -> list[date | None]:
        """Aggregate `hours` in parallel, then write each day in one task, as the store is partitioned by day."""
        days = sorted({hour.date() for hour in hours})
        rows_per_hour = {day: activity_store.count_rows(day) // 24 + 1 for day in days}
        self.organization.resolver.get_identities(registry)  # fills the cache, so that no task recomputes it
        partitions = [
            hours[task_slice]
            for task_slice in split_by_size(
                [rows_per_hour[hour.date()] for hour in hours], ROWS_PER_TASK, executor.parallelism
            )
        ]
        with create_temp_directory(derived_directory, "rolling") as temp_directory:
            executor.map(
                partial(self._stage_windows, activity_store, registry, temp_directory),
                partitions,
                "Rolling up",
                temp_directory,
            )
            day_partitions = [
                days[task_slice]
                for task_slice in split_by_size(list(rows_per_hour.values()), ROWS_PER_TASK, executor.parallelism)
            ]
            return executor.map(
                partial(self._write_staged_days, derived_directory, temp_directory),
                day_partitions,
                "Writing windows",
                temp_directory,
            )

    def _stage_windows(
        self, activity_store: ActivityStore, registry: pl.DataFrame, temp_directory: Path, hours: list[datetime]
    ) -> None:
        """Aggregate `hours` into files under `temp_directory`, by UTC day and table."""
        for index, activity in enumerate(activity_store.iter_batches(hours)):
            for table, rows in vars(self._build_windows(activity, registry)).items():
                by_day = rows.with_columns(utc=pl.col("hour").dt.date())
                parts = by_day.partition_by("utc", include_key=False, as_dict=True)
                for day in activity["time"].dt.date().unique():
                    with atomic_write(
                        temp_directory / str(day) / table / f"{hours[0]:%Y%m%dT%H}-{index}.parquet"
                    ) as temp_path:
                        parts.get((day,), rows.clear()).write_parquet(temp_path, compression="lz4", statistics=False)

    def _write_staged_days(self, derived_directory: Path, temp_directory: Path, days: list[date]) -> date | None:
        def read_table(name: str) -> pl.DataFrame:
            paths = [path for day in days for path in sorted((temp_directory / str(day) / name).glob("*.parquet"))]
            return pl.read_parquet(paths, glob=False)

        if not any((temp_directory / str(day)).exists() for day in days):
            return None
        tables = WindowTables(**{field.name: read_table(field.name) for field in fields(WindowTables)})
        return write_windows(ParquetStore(derived_directory), tables, self.organization.add_attributes)

    def compute_fingerprint(self, until: datetime, registry: pl.DataFrame) -> str:
        """Return a digest of the code and config that determine the windows of the activity before `until`.

        It includes the Polars version, because Polars hashes are stable only within one version.
        """
        code = DERIVED_FORMAT, SIGNALS_YAML, pl.__version__, self._needs_quarter_hours
        config = (
            self.organization.compute_fingerprint(until, registry),
            self.settings.people.domains,
            self.settings.files,
        )
        return hashlib.sha256(repr((code, config)).encode()).hexdigest()
