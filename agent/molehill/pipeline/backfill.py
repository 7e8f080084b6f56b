"""Backfill an activity store from files or from a cluster's whole history."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import polars as pl
import structlog

from molehill.config import Settings
from molehill.elastic.client import Cluster, ClusterError
from molehill.identity.organization import Organization
from molehill.pipeline.executor import Executor, create_executor, create_temp_directory
from molehill.pipeline.incremental_ingest import IncrementalIngester, IngestResult
from molehill.pipeline.ingest import ActivityWriter, WriteResult
from molehill.pipeline.partitions import (
    ClusterPartition,
    FilePartition,
    group_into_ranges,
    partition_files,
    partition_range,
)
from molehill.pipeline.site_labels import label_stored_visits
from molehill.pipeline.staging import has_scored_events, stage_events
from molehill.pipeline.training_period import get_earliest_training_day
from molehill.sources.cluster.reader import ClusterReader
from molehill.sources.profiles import load_configured_profiles
from molehill.storage.activity_store import FILE_TIMESTAMP_FIELD, ActivityStore
from molehill.storage.data_directory import DataDirectory
from molehill.storage.metadata import MetadataKey
from molehill.times import HOUR, floor_to_hour, get_midnight

log = structlog.get_logger()


def backfill_files(
    settings: Settings,
    data_directory: DataDirectory,
    paths: list[Path],
    since: datetime,
    until: datetime,
    *,
    overwrite: bool,
) -> IngestResult:
    """Merge the activity of `paths` into the store. With `overwrite`, replace that of earlier file imports."""
    with data_directory.acquire_lock():
        state_database, executor = data_directory.state_database, create_executor(settings)
        writer = ActivityWriter(
            load_organization(settings, data_directory),
            data_directory.activity_store,
            FILE_TIMESTAMP_FIELD,
            overwrite=overwrite,
        )
        checkpoint = state_database.checkpoint
        partitions = partition_paths(settings, paths, executor, persistent=True)
        with create_temp_directory(data_directory.path, "reading") as temp_directory:
            staged = stage_events(executor, partitions, temp_directory, since, until)
            state_database.invalidate_derived_tables()  # the added history invalidates the baselines
            written = writer.write(executor, staged, temp_directory)
        event_counts = written.event_counts.filter(pl.col("arrived").is_between(since, until, "left"))
        if not overwrite:
            before = (
                data_directory.ingest_counts.get_since(since)
                .filter(clock=FILE_TIMESTAMP_FIELD)
                .drop("clock")
                .join(event_counts, on="arrived", how="semi")
            )
            event_counts = (
                pl.concat([event_counts, before]).group_by("arrived", "source", "outcome").agg(pl.col("events").max())
            )
        data_directory.ingest_counts.record_ingest(FILE_TIMESTAMP_FIELD, event_counts, written.hours)
        label_stored_visits(settings, data_directory, datetime.now(UTC))
        if written.hours and (checkpoint.read_until is None or state_database.get_metadata(MetadataKey.FILES_ONLY)):
            state_database.set_metadata(MetadataKey.FILES_ONLY, True)
            end = min(max(written.hours) + HOUR, until)
            state_database.update_checkpoint(read_until=max(end, checkpoint.read_until or end))
    totals = written.event_counts.group_by("source", "outcome").agg(pl.col("events").sum())
    return IngestResult(totals, 0, is_broken=not totals.is_empty() and not has_scored_events(totals))


def load_organization(settings: Settings, data_directory: DataDirectory) -> Organization:
    """Load the organization. For a new data directory, fetch the erased people from the cluster."""
    server = settings.elasticsearch
    if (server.url or server.cloud_id) and not data_directory.state_database.checkpoint.recovered:
        try:
            with Cluster(server.model_copy(update={"retries": 0})) as cluster:
                return Organization.from_settings(settings, cluster)
        except ClusterError as error:
            log.warning("who was forgotten is not known yet; the first cycle erases them again", because=str(error))
    return Organization.load_offline(settings)


def partition_paths(
    settings: Settings, paths: list[Path], executor: Executor, *, persistent: bool = False
) -> list[FilePartition]:
    return partition_files(
        paths,
        load_configured_profiles(settings, persistent=persistent),
        settings.reading.csv_time_zone,
        executor.parallelism,
    )


def store_history(
    settings: Settings,
    organization: Organization,
    activity_store: ActivityStore,
    source: list[Path] | ClusterReader,
    oldest: datetime,
) -> WriteResult:
    """Fill a temporary `activity_store` for a backtest, from files or from the cluster's whole history."""
    executor, now = create_executor(settings), datetime.now(UTC)

    def ingest_partitions(timestamp_field: str, partitions: Sequence[ClusterPartition | FilePartition]) -> WriteResult:
        with create_temp_directory(activity_store.directory.parent, "reading") as temp_directory:
            return ActivityWriter(organization, activity_store, timestamp_field).write(
                executor, stage_events(executor, partitions, temp_directory, oldest), temp_directory
            )

    if not isinstance(source, ClusterReader):
        return ingest_partitions(FILE_TIMESTAMP_FIELD, partition_paths(settings, source, executor))
    return WriteResult.merge(
        [
            ingest_partitions(
                time_range.timestamp_field,
                partition_range(settings, source.profiles, time_range, executor.parallelism, throttled=True),
            )
            for time_range in group_into_ranges(
                source.count_events_by_hour(oldest, now).with_columns(needs_read=True), now, executor.parallelism
            )
        ]
    )


def backfill_cluster(
    settings: Settings, data_directory: DataDirectory, since: datetime, now: datetime, *, overwrite: bool
) -> IngestResult:
    """Ingest the cluster's history. Stored hours are skipped unless `overwrite`, so an interrupted run resumes."""
    with data_directory.acquire_lock(), Cluster(settings.elasticsearch) as cluster:
        state_database, read_until = data_directory.state_database, data_directory.state_database.checkpoint.read_until
        if read_until and floor_to_hour(now) < now < read_until:
            now = min(floor_to_hour(now) + HOUR, read_until)  # an ingest hour is replaced as a whole
        ingester = IncrementalIngester.from_settings(
            settings, cluster, Organization.from_settings(settings, cluster), data_directory
        )
        snapshot = ingester.take_snapshot(since, now)
        if overwrite:
            data_directory.ingest_counts.invalidate(
                snapshot.ingest_hours.filter(pl.col("events") > 0)["clock", "arrived"].rows()
            )
            snapshot = ingester.take_snapshot(since, now)
        if snapshot.ingest_hours["needs_read"].any():
            state_database.invalidate_derived_tables()  # the added history invalidates the baselines
        result = ingester.ingest_hours(snapshot, throttled=True, overwrite=overwrite)
        if result.is_broken:
            return result
        is_first = read_until is None or bool(state_database.get_metadata(MetadataKey.FILES_ONLY))
        if is_first:
            state_database.set_metadata(MetadataKey.FILES_ONLY, since > get_midnight(get_earliest_training_day(now)))
        if read_until is None or (read_until < now and (is_first or since <= read_until)):  # never skip a gap
            state_database.update_checkpoint(read_until=now)
        return result
