"""Read partitions in tasks, and stage their aggregated activity in a temporary directory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Self
from uuid import uuid4

import numpy as np
import polars as pl

from molehill.activity import (
    ACCEPTED,
    ACTIVITY_SCHEMA,
    EVENT_COUNTS_SCHEMA,
    SCORED_OUTCOMES,
    TIME_DTYPE,
    ActivityBatch,
    aggregate_by_quarter_hour,
)
from molehill.crypto.parquet import ParquetCodec
from molehill.elastic.client import retry_transient_errors
from molehill.identity.accounts import REGISTRY_SCHEMA, register_accounts
from molehill.pipeline.executor import Executor
from molehill.pipeline.partitions import ClusterPartition, FilePartition
from molehill.sources.duplicates import HashSet

FUTURE_TIMESTAMP = "dated more than a day after it arrived"
TOO_OLD = "older than the history that is kept"
TOO_NEW = "later than the time asked for"
MAX_CLOCK_SKEW = timedelta(days=1, hours=1)
STAGING_FILE_ROWS, ROW_GROUP_SIZE = 1_000_000, 65_536
STAGING_MANIFEST_SCHEMA = pl.Schema(
    {"path": pl.String(), "arrived": TIME_DTYPE, "day": pl.Date(), "rows": pl.Int64(), "nameless": pl.Boolean()}
)


@dataclass(frozen=True)
class StagedBatch:
    """A task's result. Files that are not in `manifest`, such as those of a failed attempt, are never read."""

    manifest: pl.DataFrame
    event_counts: pl.DataFrame
    registry: pl.DataFrame  # of every account, including those that will be filtered out
    has_rule_match: bool  # some event matched a profile rule and was accepted
    hash_files: tuple[Path, ...] = ()  # they hold the hashes of events from files

    @classmethod
    def merge(cls, batches: Sequence[StagedBatch]) -> Self:
        return cls(
            pl.concat([STAGING_MANIFEST_SCHEMA.to_frame(), *(staged.manifest for staged in batches)]),
            sum_event_counts(staged.event_counts for staged in batches),
            merge_registries(staged.registry for staged in batches),
            any(staged.has_rule_match for staged in batches),
            tuple(path for staged in batches for path in staged.hash_files),
        )

    def scan(self, codec: ParquetCodec, **filters: Sequence[object]) -> pl.LazyFrame:
        """Scan the files that contain any of the `day` or `arrived` values in `filters`. Rows are not filtered."""
        matching = self.manifest.filter(pl.col(name).is_in(values) for name, values in filters.items())
        paths = matching["path"].unique(maintain_order=True).to_list()
        return codec.scan([*map(Path, paths)]) if paths else ACTIVITY_SCHEMA.to_frame().lazy()


def sum_event_counts(count_frames: Iterable[pl.DataFrame]) -> pl.DataFrame:
    return ActivityBatch.concat(
        ActivityBatch(ACTIVITY_SCHEMA.to_frame(), event_counts.select(EVENT_COUNTS_SCHEMA.names()))
        for event_counts in count_frames
    ).event_counts


def has_scored_events(event_counts: pl.DataFrame) -> bool:
    return event_counts["outcome"].is_in(SCORED_OUTCOMES).any()


def merge_registries(registries: Iterable[pl.DataFrame]) -> pl.DataFrame:
    return register_accounts(pl.concat([REGISTRY_SCHEMA.to_frame(), *registries]), ACTIVITY_SCHEMA.to_frame())


def filter_invalid_timestamps(activity: pl.DataFrame, oldest: datetime, until: datetime | None = None) -> ActivityBatch:
    """Return the `activity` with valid timestamps, and the corrections to its event counts."""
    time = pl.col("time")
    reason = (
        pl.when(time < oldest)
        .then(pl.lit(TOO_OLD))
        .when(time >= pl.col("arrived") + MAX_CLOCK_SKEW)
        .then(pl.lit(FUTURE_TIMESTAMP))
    )
    if until:
        reason = reason.when(time >= until).then(pl.lit(TOO_NEW))
    dropped = activity.filter(reason.is_not_null())
    dropped_counts = dropped.group_by("arrived", "source", outcome=reason).agg(events=pl.col("count").sum())
    event_counts = pl.concat([dropped_counts, dropped_counts.with_columns(-pl.col("events"), outcome=pl.lit(ACCEPTED))])
    return ActivityBatch(activity.filter(reason.is_null()) if len(dropped) else activity, event_counts)


def stage_events(
    executor: Executor,
    partitions: Sequence[ClusterPartition | FilePartition],
    temp_directory: Path,
    oldest: datetime,
    until: datetime | None = None,
) -> StagedBatch:
    """Stage all `partitions`. A file partition that duplicates events of an earlier one is reread without them."""
    stage = partial(stage_partition, temp_directory, oldest, until)
    batches = executor.map(stage, partitions, "Reading events", temp_directory)
    seen_hashes = HashSet()
    with_duplicates = {}
    for index, (partition, staged) in enumerate(zip(partitions, batches, strict=True)):
        if isinstance(partition, FilePartition) and staged.hash_files and len(partitions) > 1:
            hashes = np.concatenate([np.load(path) for path in staged.hash_files])
            if len(duplicate_hashes := hashes[seen_hashes.add(hashes)]):
                with_duplicates[index] = replace(partition, duplicate_hashes=duplicate_hashes)
    if with_duplicates:
        reread = executor.map(stage, list(with_duplicates.values()), "Removing duplicates", temp_directory)
        batches = list((dict(enumerate(batches)) | dict(zip(with_duplicates, reread, strict=True))).values())
    return StagedBatch.merge(batches)


def stage_partition(
    temp_directory: Path, oldest: datetime, until: datetime | None, partition: ClusterPartition | FilePartition
) -> StagedBatch:
    """Stage `partition`. After a transient error it restarts, since resuming could skip or duplicate events."""

    def stage() -> StagedBatch:
        return StagedBatch.merge(list(write_staging_files(partition, temp_directory, oldest, until)))

    return retry_transient_errors(partition.server, stage) if isinstance(partition, ClusterPartition) else stage()


def write_staging_files(
    partition: ClusterPartition | FilePartition, temp_directory: Path, oldest: datetime, until: datetime | None
) -> Iterator[StagedBatch]:
    buffer, count_frames, has_rule_match, seen_hashes = [], [], False, HashSet()
    privacy_filter = partition.profiles.classifier.privacy_filter
    codec = ParquetCodec(partition.profiles.classifier.key)
    for batch in partition.read(seen_hashes) if isinstance(partition, FilePartition) else partition:
        valid = filter_invalid_timestamps(privacy_filter.filter_activity(batch.activity), oldest, until)
        buffer.append(aggregate_by_quarter_hour(valid.activity))
        count_frames += [batch.event_counts, valid.event_counts]
        has_rule_match |= has_scored_events(batch.event_counts)
        if sum(map(len, buffer)) >= STAGING_FILE_ROWS:
            yield write_staging_file(pl.concat(buffer), temp_directory, codec)
            buffer = []
    if any(map(len, buffer)):
        yield write_staging_file(pl.concat(buffer), temp_directory, codec)
    hash_files = (temp_directory / f"{uuid4().hex}.npy",) if len(hashes := seen_hashes.to_array()) else ()
    for path in hash_files:
        np.save(path, hashes)
    yield StagedBatch(
        STAGING_MANIFEST_SCHEMA.to_frame(),
        sum_event_counts(count_frames),
        REGISTRY_SCHEMA.to_frame(),
        has_rule_match,
        hash_files,
    )


def write_staging_file(activity: pl.DataFrame, temp_directory: Path, codec: ParquetCodec) -> StagedBatch:
    """Write `activity` under a unique name: two attempts at a partition of a live index may read different events."""
    path = temp_directory / f"{uuid4().hex}.parquet"
    # Sorting lets a later task skip other ingest hours by their Parquet statistics.
    codec.write(activity.sort("arrived"), path, compression="lz4", row_group_size=ROW_GROUP_SIZE)
    manifest = activity.group_by("arrived", day=pl.col("time").dt.date()).agg(
        rows=pl.len().cast(pl.Int64), nameless=pl.col("account").has_nulls()
    )
    manifest = manifest.with_columns(path=pl.lit(str(path))).select(STAGING_MANIFEST_SCHEMA.names())
    return StagedBatch(
        manifest, EVENT_COUNTS_SCHEMA.to_frame(), register_accounts(REGISTRY_SCHEMA.to_frame(), activity), False
    )
