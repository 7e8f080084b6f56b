"""Build a private, aggregated copy of history for a backtest, a comparison or a drill.

The embedded executor bypasses the activity store, whose hourly files would dominate the run time for a year of data.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from molehill.activity import ACTIVITY_SCHEMA, EVENT_COUNTS_SCHEMA, ActivityBatch, aggregate_by_quarter_hour
from molehill.alerts.builder import AlertBuilder
from molehill.config import Settings
from molehill.console import track_progress
from molehill.crypto.parquet import ParquetCodec
from molehill.elastic.client import Cluster
from molehill.errors import InputError, MolehillError
from molehill.identity.accounts import REGISTRY_SCHEMA
from molehill.identity.organization import Organization
from molehill.pipeline.aggregate import WindowAggregator
from molehill.pipeline.backfill import store_history
from molehill.pipeline.executor import create_executor, split_by_size
from molehill.pipeline.ingest import filter_and_register
from molehill.pipeline.partitions import group_into_ranges
from molehill.pipeline.staging import (
    TOO_OLD,
    filter_invalid_timestamps,
    has_scored_events,
    merge_registries,
    sum_event_counts,
)
from molehill.pipeline.training_period import TrainingPeriod, get_earliest_training_day
from molehill.sources.cluster.reader import ClusterReader
from molehill.sources.files.reader import read_paths
from molehill.sources.profiles import load_configured_profiles
from molehill.storage.activity_store import ActivityStore
from molehill.storage.data_directory import DataDirectory
from molehill.storage.derived_store import DerivedStore, MemoryStore, ParquetStore
from molehill.times import DAY, floor_to_hour, get_midnight, list_hours

MAX_BUFFERED_ROWS = 3_000_000
ROWS_PER_BATCH = 400_000  # small batches reuse memory, which is faster than allocating more
MAX_TEST_DAYS = 182  # without `train_until`, this many days are read in addition to a training period
MIN_EVENT_DAY = date(1971, 1, 1)

EventSource = list[Path] | ClusterReader | DataDirectory


def group_days(row_counts: dict[date, int]) -> list[list[date]]:
    """Group the days of `row_counts` into consecutive runs of about ROWS_PER_BATCH rows."""
    days = sorted(row_counts)
    return [days[run] for run in split_by_size([row_counts[day] for day in days], ROWS_PER_BATCH, 1)]


class SpillBuffer:
    def __init__(self, temp_directory: Path, codec: ParquetCodec) -> None:
        """Overflow is written to a private directory in `temp_directory`, which is deleted with the buffer."""
        self._temp_directory, self._codec = temp_directory, codec
        self._spill_directory: TemporaryDirectory[str] | None = None
        self._buffer: list[pl.DataFrame] = []
        self._spill_files: dict[date, list[Path]] = defaultdict(list)
        self._row_counts: Counter[date] = Counter()

    @property
    def has_spilled(self) -> bool:
        return bool(self._spill_files)

    def add(self, activity: pl.DataFrame) -> None:
        self._buffer.append(activity)
        if sum(map(len, self._buffer)) > MAX_BUFFERED_ROWS:
            self._spill()

    def __iter__(self) -> Iterator[pl.DataFrame]:
        """Yield batches of whole UTC days."""
        if self._spill_files:
            self._spill()
            for days in group_days(self._row_counts):
                yield self._codec.read(*(path for day in days for path in self._spill_files[day]))
        elif self._buffer:
            day = pl.col("time").dt.date()
            row_counts = pl.concat(frame.select(day) for frame in self._buffer).group_by("time").len()
            for days in group_days(dict(row_counts.iter_rows())):
                yield pl.concat(frame.filter(day.is_between(days[0], days[-1])) for frame in self._buffer).rechunk()

    def _spill(self) -> None:
        if not self._buffer:
            return
        self._spill_directory = self._spill_directory or TemporaryDirectory(prefix=".pile-", dir=self._temp_directory)
        activity = aggregate_by_quarter_hour(pl.concat(self._buffer)).with_columns(day=pl.col("time").dt.date())
        self._buffer = []
        for (day,), frame in activity.partition_by("day", include_key=False, as_dict=True).items():
            path = Path(self._spill_directory.name, f"{day}-{len(self._spill_files[day])}.parquet")
            self._codec.write(frame, path, compression="lz4", statistics=False)
            self._spill_files[day].append(path)
            self._row_counts[day] += len(frame)


@dataclass(frozen=True)
class Dataset:
    """All activity of an event source, aggregated into windows."""

    derived_store: DerivedStore
    aggregator: WindowAggregator
    registry: pl.DataFrame
    event_counts: pl.DataFrame
    activities: set[str]
    activity: SpillBuffer  # the filtered rows; empty unless `keep_activity` was set

    @cached_property
    def alert_builder(self) -> AlertBuilder:
        return AlertBuilder.from_registry(self.aggregator.settings, self.aggregator.organization, self.registry)

    def get_training_period(self, train_until: datetime) -> TrainingPeriod:
        return TrainingPeriod.from_store(self.derived_store, floor_to_hour(train_until))


@contextmanager
def prepare_dataset(
    location: list[Path] | DataDirectory,
    train_until: datetime | None,
    output_directory: Path,
    settings: Settings,
    *,
    keep_activity: bool = False,
) -> Iterator[Dataset]:
    """Read and aggregate history in a temporary directory under `output_directory`.

    `location` is event files, an empty list for the cluster, or a data directory, which is read without its lock.
    Events that are too old for training until `train_until` are dropped.
    """
    train_until = train_until and floor_to_hour(train_until)
    with create_workspace(output_directory) as temp_directory:
        with open_event_source(location, settings) as (aggregator, source):
            oldest = get_midnight(get_earliest_training_day(train_until) if train_until else MIN_EVENT_DAY)
            if keep_activity or isinstance(source, DataDirectory) or not create_executor(settings).is_distributed:
                batches = read_batches(source, settings, train_until)
                dataset = aggregate_batches(batches, aggregator, oldest, temp_directory, keep_activity)
            else:
                dataset = aggregate_in_tasks(source, aggregator, oldest, temp_directory)
        require_accepted_events(dataset.event_counts)
        yield dataset


@contextmanager
def create_workspace(output_directory: Path) -> Iterator[Path]:
    """Create `output_directory`, and yield a temporary directory inside it."""
    try:
        output_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{output_directory}: the directory cannot be created: {error.strerror}") from error
    with TemporaryDirectory(prefix=".history-", dir=output_directory) as temp_directory:
        yield Path(temp_directory)


@contextmanager
def open_event_source(
    location: list[Path] | DataDirectory, settings: Settings
) -> Iterator[tuple[WindowAggregator, EventSource]]:
    """Yield an aggregator and the event source: `location`, or the cluster if that is an empty list."""
    if location:
        yield WindowAggregator.from_settings(settings), location
        return
    with Cluster(settings.elasticsearch) as cluster:
        aggregator = WindowAggregator(settings, Organization.from_settings(settings, cluster))
        yield aggregator, ClusterReader(cluster, settings.indices, settings.reading, load_configured_profiles(settings))


def read_batches(source: EventSource, settings: Settings, train_until: datetime | None) -> Iterator[ActivityBatch]:
    """Yield the activity of `source`. A cluster or data directory is read from the earliest training day on."""
    if isinstance(source, list):
        yield from read_paths(source, load_configured_profiles(settings), settings.reading.csv_time_zone)
    elif isinstance(source, DataDirectory):
        days = source.activity_store.list_days()
        start_day = get_earliest_training_day(train_until or get_midnight(days[-1] - DAY * MAX_TEST_DAYS))
        with source.translate_storage_errors():
            for activity in source.activity_store.iter_batches(list_hours([day for day in days if day >= start_day])):
                yield ActivityBatch(activity, EVENT_COUNTS_SCHEMA.to_frame())
    else:
        now = datetime.now(UTC)
        since = get_midnight(get_earliest_training_day(train_until or now - DAY * MAX_TEST_DAYS))
        for time_range in group_into_ranges(source.count_events_by_hour(since, now).with_columns(needs_read=True), now):
            yield from source.read(time_range.timestamp_field, time_range.since, time_range.until, throttled=True)


def aggregate_batches(
    batches: Iterator[ActivityBatch],
    aggregator: WindowAggregator,
    oldest: datetime,
    temp_directory: Path,
    keep_activity: bool,
) -> Dataset:
    """Filter and aggregate `batches` in this process, without an activity store."""
    organization, codec = aggregator.organization, ParquetCodec(aggregator.organization.key)
    buffer, retained = SpillBuffer(temp_directory, codec), SpillBuffer(temp_directory, codec)
    count_frames = []
    for batch in track_progress(batches, "Reading events"):
        buffer.add(organization.privacy_filter.filter_activity(batch.activity))
        count_frames.append(batch.event_counts)
    derived_store = ParquetStore(temp_directory) if buffer.has_spilled else MemoryStore()
    registry, logons, activities = REGISTRY_SCHEMA.to_frame(), ACTIVITY_SCHEMA.to_frame(), set[str]()
    for activity in track_progress(buffer, "Rolling up"):
        batch, accounts = filter_and_register(
            organization, filter_invalid_timestamps(activity, oldest), registry, logons
        )
        filtered = batch.activity.with_columns(pl.col("time").dt.truncate("15m"))
        registry = merge_registries([registry, accounts])
        if keep_activity:
            retained.add(filtered)
        aggregator.aggregate(derived_store, filtered, registry)
        logons = filtered.filter(pl.col("time") >= pl.col("time").max() - DAY)
        activities.update(filtered["activity"].unique())
        count_frames.append(batch.event_counts)
    return Dataset(derived_store, aggregator, registry, sum_event_counts(count_frames), activities, retained)


def aggregate_in_tasks(
    source: list[Path] | ClusterReader, aggregator: WindowAggregator, oldest: datetime, temp_directory: Path
) -> Dataset:
    """Ingest `source` into a temporary activity store and aggregate it, both on the configured executor."""
    codec = ParquetCodec(aggregator.organization.key)
    activity_store, derived_store = ActivityStore(temp_directory / "activity", codec), ParquetStore(temp_directory)
    written = store_history(aggregator.settings, aggregator.organization, activity_store, source, oldest)
    aggregator.aggregate_hours(derived_store, activity_store, sorted(written.hours))
    retained = SpillBuffer(temp_directory, codec)
    return Dataset(derived_store, aggregator, written.registry, written.event_counts, written.activities, retained)


def require_accepted_events(event_counts: pl.DataFrame) -> None:
    """Raise an error if `event_counts` has events but none was accepted."""
    if TOO_OLD in event_counts["outcome"] and not has_scored_events(event_counts):
        last_day = event_counts.select(pl.col("arrived").max().dt.date()).item()
        raise InputError(f"The events end on {last_day}, long before the time to train until. Name an earlier one.")
    if len(event_counts) and not has_scored_events(event_counts):
        reasons = event_counts.group_by("outcome").agg(pl.col("events").sum()).sort("events", descending=True).head(3)
        raise MolehillError(
            "No event was understood: " + "; ".join(f"{count:,}: {reason}" for reason, count in reasons.rows())
        )
