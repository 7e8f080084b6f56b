"""Filter staged activity and store it, in tasks that each write separate ingest hours."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime
from functools import partial
from pathlib import Path
from typing import Self

import polars as pl

from molehill.activity import ACTIVITY_SCHEMA, EVENT_COUNTS_SCHEMA, ActivityBatch, aggregate_by_quarter_hour
from molehill.atomic_write import atomic_write
from molehill.identity.accounts import REGISTRY_SCHEMA, register_accounts
from molehill.identity.organization import Organization
from molehill.identity.resolution import filter_for_storage
from molehill.pipeline.executor import ROWS_PER_TASK, Executor, split_by_size
from molehill.pipeline.reread_merge import IngestHour, Reconciler
from molehill.pipeline.staging import StagedBatch, merge_registries, sum_event_counts
from molehill.storage.activity_store import ActivityStore, subtract_activity
from molehill.times import DAY

IS_SESSION = pl.col("activity").is_in(["logon", "logoff"])


@dataclass(frozen=True)
class WriteResult:
    event_counts: pl.DataFrame
    hours: set[datetime]  # the hours of the activity's `time`
    activities: set[str]
    registry: pl.DataFrame
    late_count: int
    outdated: set[IngestHour] = field(default_factory=set)  # other ingest hours to read again

    @classmethod
    def merge(cls, results: Sequence[WriteResult]) -> Self:
        return cls(
            sum_event_counts(result.event_counts for result in results),
            {hour for result in results for hour in result.hours},
            {activity for result in results for activity in result.activities},
            merge_registries(result.registry for result in results),
            sum(result.late_count for result in results),
            {ingest_hour for result in results for ingest_hour in result.outdated},
        )


@dataclass(frozen=True)
class ActivityWriter:
    organization: Organization
    activity_store: ActivityStore
    timestamp_field: str
    reconciler: Reconciler | None = None  # for a cluster's ingest hours, which may have been read before
    overwrite: bool = True  # if False, merge with the stored activity of the same ingest hours

    def write(self, executor: Executor, staged: StagedBatch, temp_directory: Path) -> WriteResult:
        """Filter and store `staged`, and update the account registry."""
        stored_registry = self.activity_store.read_registry()
        full_registry = merge_registries([stored_registry, staged.registry])
        self.organization.resolver.get_identities(full_registry)  # fills the cache, so that tasks need not compute it
        writer = replace(self, activity_store=self.activity_store.with_absolute_path())
        task_input = replace(staged, registry=full_registry)

        # Sessions are copied first, so that no task reads a part of the store that another is replacing.
        days = add_previous_days(staged.manifest.filter("nameless")["day"])
        executor.map(
            partial(writer.snapshot_sessions, task_input, temp_directory), days, "Finding sessions", temp_directory
        )
        ingest_hours = staged.manifest.select("arrived", "rows")
        if self.reconciler:  # an ingest hour without activity may have had some
            ingest_hours = pl.concat(
                [ingest_hours, self.reconciler.previous_counts.select("arrived", rows=pl.lit(0, pl.Int64))]
            )
        ingest_hours = ingest_hours.group_by("arrived").agg(pl.col("rows").sum()).sort("arrived")
        partitions = [
            ingest_hours["arrived"][run].to_list()
            for run in split_by_size(ingest_hours["rows"].to_list(), ROWS_PER_TASK, executor.parallelism)
        ]
        results = executor.map(
            partial(writer.write_hours, task_input, temp_directory), partitions, "Storing activity", temp_directory
        )

        written = WriteResult.merge([WriteResult(staged.event_counts, set(), set(), stored_registry, 0), *results])
        if not written.registry.equals(stored_registry):
            self.activity_store.write_registry(written.registry)
        return written

    def snapshot_sessions(self, staged: StagedBatch, temp_directory: Path, day: date) -> None:
        """Write the staged and stored logons and logoffs of `day` to `temp_directory`."""
        incoming = staged.scan(self.activity_store.codec, day=[day]).filter(IS_SESSION, pl.col("time").dt.date() == day)
        with atomic_write(temp_directory / f"sessions-{day}.parquet") as temp_path:
            stored = subtract_activity(self.activity_store.scan(day).filter(IS_SESSION), incoming)
            self.activity_store.codec.write(pl.concat([incoming, stored]).collect(), temp_path)

    def write_hours(self, staged: StagedBatch, temp_directory: Path, ingest_hours: list[datetime]) -> WriteResult:
        activity = (
            staged.scan(self.activity_store.codec, arrived=ingest_hours)
            .filter(pl.col("arrived").is_between(ingest_hours[0], ingest_hours[-1]))
            .collect()
        )
        logons = ACTIVITY_SCHEMA.to_frame()
        if days := add_previous_days(activity.filter(pl.col("account").is_null())["time"].dt.date()):
            sessions = self.activity_store.codec.scan([temp_directory / f"sessions-{day}.parquet" for day in days])
            logons = subtract_activity(sessions, activity.lazy().filter(IS_SESSION)).collect()
        batch, accounts = filter_and_register(
            self.organization, ActivityBatch(activity, EVENT_COUNTS_SCHEMA.to_frame()), staged.registry, logons
        )
        filtered = aggregate_by_quarter_hour(batch.activity)
        event_counts = batch.event_counts
        hours = set[datetime]()
        late_count = 0
        outdated = set[IngestHour]()
        if self.reconciler:
            result = self.reconciler.reconcile(ingest_hours, ActivityBatch(filtered, event_counts))
            if not result.activity.equals(filtered):  # the registry describes what is stored
                accounts = register_accounts(REGISTRY_SCHEMA.to_frame(), result.activity)
            filtered, event_counts = result.activity, sum_event_counts([event_counts, result.correction])
            hours, late_count, outdated = result.hours, result.late_count, result.outdated
            self.activity_store.replace_hours(
                self.timestamp_field, filtered, self.reconciler.get_hour_files(ingest_hours)
            )
        elif self.overwrite:
            self.activity_store.replace_hours(self.timestamp_field, filtered)
        else:
            self.activity_store.merge_hours(self.timestamp_field, filtered)
        hours |= set(filtered["time"].dt.truncate("1h").unique())
        return WriteResult(event_counts, hours, set(filtered["activity"].unique()), accounts, late_count, outdated)


def filter_and_register(
    organization: Organization, batch: ActivityBatch, registry: pl.DataFrame, logons: pl.DataFrame
) -> tuple[ActivityBatch, pl.DataFrame]:
    """Return the part of `batch` that may be stored, and the registry of the accounts in that part.

    `registry` has the accounts that are already known, and `logons` the sessions that may still be open.
    """
    filtered = filter_for_storage(organization, batch, registry, logons)
    return filtered, register_accounts(REGISTRY_SCHEMA.to_frame(), filtered.activity)


def add_previous_days(days: pl.Series) -> list[date]:
    """Return `days` and the day before each, on which a session may have started."""
    return sorted({day - DAY * offset for day in days.unique() for offset in (0, 1)})
