"""Find the ingest hours that have changed in the cluster, and ingest them."""

import hashlib
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from importlib.metadata import version
from typing import Self

import polars as pl
import structlog

from molehill.activity import EVENT_COUNTS_SCHEMA, SCORED_OUTCOMES
from molehill.config import Settings
from molehill.console import track_progress
from molehill.elastic.client import Cluster
from molehill.identity.organization import Organization
from molehill.pipeline.executor import create_executor, create_temp_directory
from molehill.pipeline.ingest import ActivityWriter
from molehill.pipeline.partitions import group_into_ranges, partition_range
from molehill.pipeline.reread_merge import IngestHour, Reconciler
from molehill.pipeline.site_labels import label_stored_visits
from molehill.pipeline.staging import StagedBatch, stage_events
from molehill.pipeline.training_period import get_earliest_training_day
from molehill.sources.cluster.reader import ClusterReader
from molehill.sources.duplicates import DUPLICATE
from molehill.sources.profiles import UNNAMED_SOURCE, load_configured_profiles
from molehill.storage.activity_store import FILE_TIMESTAMP_FIELD
from molehill.storage.data_directory import DataDirectory
from molehill.storage.metadata import MetadataKey
from molehill.times import DAY, HOUR, WEEK, get_midnight

INGEST_HOUR_KEY = ["clock", "arrived"]

RECOUNT_PERIOD = timedelta(days=4)  # past the horizon, in every cycle; the rest of history is counted once a day
IS_SCORED = pl.col("outcome").is_in(SCORED_OUTCOMES)

# Metadata keys in the state database

log = structlog.get_logger()


def compare_index_counts(current: pl.DataFrame, recorded: pl.DataFrame, event_counts: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each ingest hour in `current` or `event_counts`, with its current `events` and these columns.

    `read`: the number of events in `event_counts`, or null.
    `needs_read`: it may have an unread event. The loss of a whole index does not count.
    `is_recorded`: it is in `recorded`, which is not the case if release 0.1.0 read it or it was invalidated.
    `has_shrunk`: an index has fewer events than it had.
    `is_depleted`: some of the events that were read may have been deleted.
    """
    events, before = pl.col("events"), pl.col("events_before")
    indices = current.join(recorded, [*INGEST_HOUR_KEY, "index"], "full", coalesce=True, suffix="_before")
    has_changed = events.ne_missing(before) | pl.col("checksum").ne_missing(pl.col("checksum_before"))
    ingest_hours = indices.group_by(INGEST_HOUR_KEY).agg(
        events.sum(),
        has_changed=(events.is_not_null() & has_changed).any(),
        has_rows=before.is_not_null().any(),
        is_recorded=(before > 0).any(),
        has_shrunk=(events.fill_null(0) < before).any(),
    )
    read_counts = event_counts.group_by(INGEST_HOUR_KEY).agg(
        read=events.sum(), distinct=events.filter(pl.col("outcome") != DUPLICATE).sum()
    )
    ingest_hours = ingest_hours.join(read_counts, INGEST_HOUR_KEY, "full", coalesce=True)
    ingest_hours = ingest_hours.with_columns(events.fill_null(0), pl.col(pl.Boolean).fill_null(False))
    return ingest_hours.select(
        *INGEST_HOUR_KEY,
        "events",
        "read",
        "is_recorded",
        "has_shrunk",
        needs_read=pl.when("has_rows", pl.col("read").is_not_null())
        .then("has_changed")
        .otherwise((events > 0) & events.ne_missing(pl.col("read"))),
        is_depleted=pl.col("has_shrunk") | (events < pl.col("distinct").fill_null(0)),
    )


@dataclass(frozen=True)
class IngestResult:
    """The result of an ingest, covering the events that had not been read before."""

    event_counts: pl.DataFrame  # by source and outcome
    late_count: int
    is_broken: bool
    warnings: tuple[str, ...] = ()
    extends_history: bool = False  # a new index or new site labels changed history: rebuild the baselines

    @property
    def event_count(self) -> int:
        return int(self.event_counts["events"].sum())

    @property
    def skipped_counts(self) -> pl.DataFrame:
        return self.event_counts.filter(~IS_SCORED, pl.col("events") > 0)


def is_ingest_broken(new_counts: pl.DataFrame, before: pl.DataFrame, has_rule_match: bool) -> bool:
    """Whether `new_counts` indicates a broken log pipeline rather than a quiet period, compared with `before`.

    `has_rule_match` means that some event matched a profile rule, such as a machine account's logon.
    """
    new_counts = new_counts.filter(pl.col("outcome") != DUPLICATE)
    if new_counts["events"].sum() <= 0 or new_counts.filter(IS_SCORED)["events"].sum() > 0:
        return False
    accepted, source = before.filter(IS_SCORED), pl.col("source")
    if accepted.is_empty():
        return not (has_rule_match and new_counts.join(before, on=["source", "outcome"], how="anti").is_empty())
    week_before = new_counts["arrived"] - WEEK
    is_busy = week_before.is_in(accepted["arrived"].implode()).any() or (week_before < before["arrived"].min()).any()
    # A broken pipeline may also drop or change the name of a usual source.
    is_renamed = ~source.is_in(before["source"].implode()) & ((source == UNNAMED_SOURCE) | is_busy)
    relevant = new_counts.filter(source.is_in(accepted["source"].implode()) | is_renamed)
    has_known_outcomes = relevant.join(before, on=["source", "outcome"], how="anti").is_empty()
    return not relevant.is_empty() and not (has_known_outcomes and (has_rule_match or not is_busy))


@dataclass(frozen=True)
class ClusterSnapshot:
    """The cluster's event counts from `since` up to `until`, compared with the stored counts."""

    since: datetime
    until: datetime
    index_counts: pl.DataFrame
    ingest_hours: pl.DataFrame  # the result of compare_index_counts


@dataclass(frozen=True)
class IncrementalIngester:
    settings: Settings
    reader: ClusterReader
    organization: Organization
    data_directory: DataDirectory
    horizon: timedelta

    @classmethod
    def from_settings(
        cls, settings: Settings, cluster: Cluster, organization: Organization, data_directory: DataDirectory
    ) -> Self:
        reader = ClusterReader(
            cluster, settings.indices, settings.reading, load_configured_profiles(settings, persistent=True)
        )
        return cls(settings, reader, organization, data_directory, timedelta(hours=settings.late_hours))

    def ingest_new_events(self, now: datetime) -> IngestResult:
        """Ingest the events that arrived since the last run or, on the first run, the whole training period."""
        state_database, oldest = self.data_directory.state_database, get_midnight(get_earliest_training_day(now))
        if (
            read_until := None
            if state_database.get_metadata(MetadataKey.FILES_ONLY)
            else state_database.checkpoint.read_until
        ) is None:
            result = replace(self.ingest_hours(self.take_snapshot(oldest, now), throttled=True), late_count=0)
        else:
            result = self._resume(min(read_until, now), now)
        state_database.set_metadata(MetadataKey.INDICES, self.settings.indices)
        if not result.is_broken:
            state_database.update_checkpoint(read_until=now)
            state_database.set_metadata(MetadataKey.FILES_ONLY, False)
        return result

    def _resume(self, read_until: datetime, now: datetime) -> IngestResult:
        state_database = self.data_directory.state_database
        patterns = self.settings.indices
        known_indices = self.data_directory.ingest_counts.list_indices()
        horizon, oldest = read_until - self.horizon, get_midnight(get_earliest_training_day(now))
        since = get_midnight((horizon - RECOUNT_PERIOD).date())
        has_new_patterns = bool(
            state_database.get_metadata(MetadataKey.HISTORY_PENDING)
            or set(patterns) - set(state_database.get_metadata(MetadataKey.INDICES) or patterns)
        )
        if (
            has_new_patterns
            or now.date() != read_until.date()
            or self.reader.has_other_index(known_indices, oldest, since)
        ):
            since = min(since, oldest)
        snapshot = self.take_snapshot(since, now)
        grown = snapshot.ingest_hours.filter(
            "needs_read", pl.col("events") > pl.col("read").fill_null(0), pl.col("arrived") < horizon
        )
        new_history = snapshot.index_counts.filter(~pl.col("index").is_in(known_indices)).join(
            grown, on=INGEST_HOUR_KEY, how="semi"
        )
        if not has_new_patterns and new_history.is_empty():
            return self.ingest_hours(snapshot, throttled=now - read_until > DAY)
        # Without a new index's history in the baselines, all routine activity in it would look new.
        state_database.set_metadata(MetadataKey.HISTORY_PENDING, True)
        state_database.invalidate_derived_tables()
        result = self.ingest_hours(snapshot, throttled=True, late_since=read_until - HOUR)
        state_database.set_metadata(MetadataKey.HISTORY_PENDING, False)
        return replace(result, extends_history=True)

    def take_snapshot(self, since: datetime, until: datetime) -> ClusterSnapshot:
        index_counts, ingest_counts = self.reader.count_by_index(since, until), self.data_directory.ingest_counts
        stored_counts = ingest_counts.get_since(since).filter(
            pl.col("clock") != FILE_TIMESTAMP_FIELD, pl.col("arrived") < until
        )
        return ClusterSnapshot(
            since,
            until,
            index_counts,
            compare_index_counts(index_counts, ingest_counts.get_index_counts(since, until), stored_counts),
        )

    def ingest_hours(
        self, snapshot: ClusterSnapshot, *, throttled: bool, overwrite: bool = False, late_since: datetime | None = None
    ) -> IngestResult:
        """Read and store the stale hours of `snapshot`. With `overwrite`, report all events, not only new ones."""
        ingest_counts, stale_hours = self.data_directory.ingest_counts, snapshot.ingest_hours.filter("needs_read")
        before = ingest_counts.get_since(snapshot.since).filter(pl.col("arrived") < snapshot.until)
        log.info(
            "reading", events=stale_hours["events"].sum(), hours=stale_hours["arrived"].n_unique(), throttled=throttled
        )
        unchanged = snapshot.ingest_hours.filter(~pl.col("needs_read"), ~pl.col("is_recorded"))
        ingest_counts.record_index_counts(snapshot.index_counts.join(unchanged, on=INGEST_HOUR_KEY, how="semi"))
        late_count, has_rule_match, outdated = self._read_and_store(snapshot, throttled, overwrite, late_since)
        if outdated:
            arrivals = [arrived for _, arrived in outdated]
            until = max(arrivals) + HOUR
            until = min(until, snapshot.until) if max(arrivals) < snapshot.until else until
            second_snapshot = self.take_snapshot(min(arrivals), until)
            ingest_hours = second_snapshot.ingest_hours.with_columns(
                needs_read=pl.col("needs_read") & pl.col("arrived").is_in(arrivals)
            )
            late_count += self._read_and_store(
                replace(second_snapshot, ingest_hours=ingest_hours), throttled, overwrite, late_since
            )[0]
        labeling = label_stored_visits(self.settings, self.data_directory, snapshot.until)

        after = ingest_counts.get_since(snapshot.since).filter(pl.col("arrived") < snapshot.until)
        new_counts = after.join(stale_hours, on=INGEST_HOUR_KEY, how="semi")
        if not overwrite:
            new_counts = pl.concat([after, before.with_columns(-pl.col("events"))])
        new_counts = (
            new_counts.group_by("arrived", "source", "outcome")
            .agg(pl.col("events").sum())
            .filter(pl.col("events") != 0)
        )
        is_broken = is_ingest_broken(new_counts, before, has_rule_match)
        if is_broken:
            ingest_counts.mark_unread(
                stale_hours.filter(pl.col("read").is_null())
            )  # read again once the cause is fixed
        totals = new_counts.group_by("source", "outcome").agg(pl.col("events").sum()).filter(pl.col("events") != 0)
        return IngestResult(totals, late_count, is_broken, labeling.warnings, labeling.changes_history)

    def _read_and_store(
        self, snapshot: ClusterSnapshot, throttled: bool, overwrite: bool, late_since: datetime | None
    ) -> tuple[int, bool, set[IngestHour]]:
        """Return the number of late events, whether any event matched a rule, and the hours to read again."""
        data_directory = self.data_directory
        checkpoint = self.data_directory.state_database.checkpoint
        executor = create_executor(self.settings)
        oldest = min(snapshot.since, get_midnight(get_earliest_training_day(checkpoint.read_until or snapshot.until)))
        # After a change of profiles or release, a missing activity row may only have been normalized differently.
        is_comparable = pl.col("has_shrunk") | (pl.col("arrived") >= self._get_last_reader_change(snapshot.until))
        append_only = snapshot.ingest_hours.filter("is_recorded", is_comparable)
        late_count, has_rule_match, outdated = 0, False, set[IngestHour]()
        for time_range in track_progress(
            group_into_ranges(snapshot.ingest_hours.filter(pl.col("events") > 0), snapshot.until, executor.parallelism),
            "Reading events",
        ):
            partitions = partition_range(
                self.settings, self.reader.profiles, time_range, executor.parallelism, throttled=throttled
            )
            with create_temp_directory(data_directory.path, "reading") as temp_directory:
                staged = stage_events(executor, partitions, temp_directory, oldest)
                was_read = (pl.col("clock") == time_range.timestamp_field) & pl.col("arrived").is_in(
                    staged.event_counts["arrived"].implode()
                )
                files = data_directory.activity_store.list_hour_files().filter(
                    pl.col("clock") != FILE_TIMESTAMP_FIELD, pl.col("day") >= oldest.date()
                )
                reconciler = Reconciler(
                    data_directory.activity_store.with_absolute_path(),
                    time_range.timestamp_field,
                    files,
                    previous_counts=data_directory.ingest_counts.get_since(time_range.since)
                    .filter(was_read)
                    .select(EVENT_COUNTS_SCHEMA.names()),
                    current_counts=staged.event_counts,
                    append_only=append_only.filter(was_read)["arrived"].to_list(),
                    depleted=self._find_depleted(files.filter(~was_read), staged),
                    repair_until=data_directory.ingest_counts.get_last_legacy_hour() if overwrite else None,
                    horizon=checkpoint.scored_until and checkpoint.scored_until - self.horizon,
                    late_since=late_since,
                )
                written = ActivityWriter(
                    self.organization, data_directory.activity_store, time_range.timestamp_field, reconciler
                ).write(executor, staged, temp_directory)
            has_rule_match, late_count = has_rule_match or staged.has_rule_match, late_count + written.late_count
            data_directory.ingest_counts.record_ingest(time_range.timestamp_field, written.event_counts, written.hours)
            data_directory.ingest_counts.record_index_counts(snapshot.index_counts.filter(was_read))
            data_directory.ingest_counts.invalidate(written.outdated)
            outdated |= written.outdated
        return late_count, has_rule_match, outdated

    def _find_depleted(self, files: pl.DataFrame, staged: StagedBatch) -> set[IngestHour]:
        """Return the ingest hours of `files`, on the days of `staged`, of which the cluster has lost events."""
        arrivals = files.join(staged.manifest, on="day", how="semi")["arrived"].sort()
        if arrivals.is_empty():
            return set()
        return set(
            self.take_snapshot(arrivals[0], arrivals[-1] + HOUR)
            .ingest_hours.filter("is_depleted")[INGEST_HOUR_KEY]
            .rows()
        )

    def _get_last_reader_change(self, now: datetime) -> datetime:
        """Return the time from which all ingest hours were read by this release with these profiles."""
        state_database = self.data_directory.state_database
        specs = [(profile.name, profile.spec) for profile in self.reader.profiles]
        digest = hashlib.sha256(repr((version("molehill"), specs)).encode()).hexdigest()
        if (metadata := state_database.get_metadata(MetadataKey.READER)) is None or metadata["digest"] != digest:
            changed_at = (
                max(now, state_database.checkpoint.read_until)
                if state_database.checkpoint.read_until
                else get_midnight(get_earliest_training_day(now))
            )
            state_database.set_metadata(
                MetadataKey.READER, metadata := {"digest": digest, "changed_at": changed_at.isoformat()}
            )
        return datetime.fromisoformat(metadata["changed_at"])
