"""Split the input into one partition per task. Partitions are not by person, so a busy account causes no skew."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import polars as pl
import pyarrow as pa
from pyarrow import parquet

from molehill.activity import ActivityBatch
from molehill.config import Settings
from molehill.config.models import ElasticsearchSettings, ReadingSettings
from molehill.elastic.client import Cluster
from molehill.pipeline.executor import split_by_size
from molehill.sources.cluster.reader import ClusterReader
from molehill.sources.duplicates import Hashes, HashSet
from molehill.sources.files.reader import list_event_files, read_file
from molehill.sources.profiles import Profiles
from molehill.times import HOUR

RANGE_EVENTS_PER_TASK = 500_000  # sparse ingest hours are merged into ranges of up to this size
MIN_PARTITION_EVENTS = 1_000  # fewer do not justify a separate task
PARTITION_BYTES = 64 << 20


@dataclass(frozen=True)
class IngestRange:
    timestamp_field: str
    since: datetime
    until: datetime
    event_count: int


@dataclass(frozen=True)
class ClusterPartition:
    server: ElasticsearchSettings
    indices: list[str]
    read_settings: ReadingSettings
    profiles: Profiles
    time_range: IngestRange
    slice: tuple[int, int]
    throttled: bool

    def __iter__(self) -> Iterator[ActivityBatch]:
        with Cluster(self.server) as cluster:
            reader = ClusterReader(cluster, self.indices, self.read_settings, self.profiles)
            time_range = self.time_range
            yield from reader.read(
                time_range.timestamp_field,
                time_range.since,
                time_range.until,
                slice=self.slice,
                throttled=self.throttled,
            )


@dataclass(frozen=True)
class FileSplit:
    path: Path
    size: int
    row_groups: range | None = None  # Parquet only


@dataclass(frozen=True)
class FilePartition:
    splits: list[FileSplit]
    profiles: Profiles
    time_zone: str | None
    duplicate_hashes: Hashes | None = None  # of its events that are also in an earlier partition

    def read(self, seen_hashes: HashSet) -> Iterator[ActivityBatch]:
        if self.duplicate_hashes is not None:
            seen_hashes.add(self.duplicate_hashes)
        for split in self.splits:
            yield from read_file(
                split.path, self.profiles, self.time_zone, split.row_groups, pre_aggregate=True, seen_hashes=seen_hashes
            )


def group_into_ranges(ingest_hours: pl.DataFrame, until: datetime, parallelism: int = 1) -> list[IngestRange]:
    """Group consecutive `ingest_hours` whose `needs_read` column is true into ranges, oldest first."""
    run = pl.struct("clock", "needs_read", pl.col("events").cum_sum() // (RANGE_EVENTS_PER_TASK * parallelism)).rle_id()
    runs = (
        ingest_hours.sort("clock", "arrived")
        .group_by("clock", "needs_read", run=run)
        .agg(pl.col("events").sum(), since=pl.col("arrived").min(), until=pl.col("arrived").max() + HOUR)
        .filter("needs_read")
        .sort("since", "clock")
        .select("clock", "since", "until", "events")
    )
    return [
        IngestRange(timestamp_field, since, min(end, until), event_count)
        for timestamp_field, since, end, event_count in runs.rows()
    ]


def partition_range(
    settings: Settings, profiles: Profiles, time_range: IngestRange, parallelism: int, *, throttled: bool
) -> list[ClusterPartition]:
    """Partition `time_range`. The partitions share the rate limit, so only one range may be read at a time."""
    absolute_paths = {
        key: path.expanduser().absolute() for key, path in settings.elasticsearch if isinstance(path, Path)
    }
    server = settings.elasticsearch.model_copy(update=absolute_paths)
    count = min(parallelism, time_range.event_count // MIN_PARTITION_EVENTS + 1)
    return [
        ClusterPartition(server, settings.indices, settings.reading, profiles, time_range, (index, count), throttled)
        for index in range(count)
    ]


def partition_files(
    paths: list[Path], profiles: Profiles, time_zone: str | None, parallelism: int
) -> list[FilePartition]:
    """Partition `paths`. Small files are combined, Parquet is split by row group, and others are read whole."""
    splits = [split for path in list_event_files(paths) for split in split_file(path.absolute())]
    partitions = []
    for run in split_by_size([split.size for split in splits], PARTITION_BYTES, parallelism):
        merged: list[FileSplit] = []
        for split in splits[run]:
            if merged and (last := merged[-1]).path == split.path and last.row_groups and split.row_groups:
                merged[-1] = FileSplit(
                    split.path, last.size + split.size, range(last.row_groups.start, split.row_groups.stop)
                )
            else:
                merged.append(split)
        partitions.append(FilePartition(merged, profiles, time_zone))
    return partitions


def split_file(path: Path) -> list[FileSplit]:
    """Return a split for each Parquet row group of `path`, or one for the whole file."""
    size, count = path.stat().st_size, 0
    with suppress(pa.ArrowException, OSError):  # the reader reports the error
        count = parquet.read_metadata(path).num_row_groups if path.suffix.lower() == ".parquet" else 0
    return [FileSplit(path, size // count, range(group, group + 1)) for group in range(count)] or [
        FileSplit(path, size)
    ]
