"""Merge newly read ingest hours with stored ones, so that changes in the cluster cause no loss or duplication."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

import polars as pl

from molehill.activity import ACCEPTED, EVENT_COUNTS_SCHEMA, ActivityBatch, aggregate_by_quarter_hour
from molehill.identity.resolution import UNATTRIBUTED
from molehill.pipeline.staging import sum_event_counts
from molehill.sources.cluster.scope import INGESTED_FIELD
from molehill.sources.duplicates import DUPLICATE
from molehill.storage.activity_store import ACTIVITY_KEY_COLUMNS, ActivityStore, add_activity_key, subtract_activity

HOUR_SOURCE_KEY = ["arrived", "source"]
TYPICAL_INGEST_DELAY = timedelta(minutes=15)  # within it, a row's events often span two ingest hours

IngestHour = tuple[str, datetime]


@dataclass(frozen=True)
class ReconcileResult:
    activity: pl.DataFrame
    correction: pl.DataFrame  # to the event counts
    hours: set[datetime]  # of the activity that was stored before
    late_count: int
    outdated: set[IngestHour]  # later ingest hours whose events may have become duplicates


@dataclass(frozen=True)
class Reconciler:
    """Reconciles a range of ingest hours with the state from before it is stored."""

    activity_store: ActivityStore
    timestamp_field: str
    files: pl.DataFrame  # ActivityStore.list_hour_files
    previous_counts: pl.DataFrame  # the stored event counts of the range
    current_counts: pl.DataFrame  # its event counts as just read
    append_only: list[datetime] = field(default_factory=list)  # hours in which a missing row was deleted
    depleted: set[IngestHour] = field(default_factory=set)  # hours outside the range that have lost events
    repair_until: datetime | None = None  # up to this ingest hour, stored activity may hold duplicates
    horizon: datetime | None = None  # earlier activity is too late to be scored
    late_since: datetime | None = None  # earlier ingest hours hold a new index's history, which is not late

    def reconcile(self, ingest_hours: list[datetime], filtered: ActivityBatch) -> ReconcileResult:
        """Return what to store for `ingest_hours`, given their `filtered` activity and count corrections."""
        incoming, in_hours = filtered.activity, pl.col("arrived").is_in(ingest_hours)
        previous = self.previous_counts.filter(in_hours)
        stored = self.activity_store.read_files(self.get_hour_files(ingest_hours))
        is_repaired = pl.col("arrived") <= self.repair_until if self.repair_until else pl.lit(False)

        shrunk = self._find_shrunk(stored).filter(in_hours)
        if self.repair_until:
            # If every stored row is still in the cluster, only a second copy was deleted.
            attributed = add_activity_key(stored.filter(~pl.col("inferred")))
            missing = attributed.join(
                add_activity_key(incoming), [*ACTIVITY_KEY_COLUMNS, "arrived"], "anti", nulls_equal=True
            )
            has_activity = pl.struct(HOUR_SOURCE_KEY).is_in(
                stored.select(pl.struct(HOUR_SOURCE_KEY)).to_series().unique().implode()
            )
            shrunk = _select_rows(shrunk, missing, ~(is_repaired & has_activity))

        trusted = stored.filter(~(is_repaired & (pl.col("time") < pl.col("arrived") - TYPICAL_INGEST_DELAY)))
        moved = self._find_moved(incoming, trusted)
        incoming = subtract_by_hour(incoming, moved)
        is_appended = pl.col("arrived").is_in(self.append_only)
        retained = subtract_by_hour(_select_rows(stored, shrunk, is_appended & ~pl.col("inferred")), incoming)

        read_counts = sum_event_counts([self.current_counts.filter(in_hours), filtered.event_counts])
        changes = [
            count_activity(moved, DUPLICATE),
            count_activity(moved, ACCEPTED, -1),
            count_activity(retained, ACCEPTED),
        ]
        # Attribution by host may change between reads, which moves events between these two outcomes.
        floors = _select_rows(previous, shrunk, is_appended & ~pl.col("outcome").is_in([ACCEPTED, UNATTRIBUTED]))
        event_counts = (
            pl.concat([sum_event_counts([read_counts, *changes]), floors])
            .group_by(*HOUR_SOURCE_KEY, "outcome")
            .agg(pl.col("events").max())
        )
        return ReconcileResult(
            aggregate_by_quarter_hour(pl.concat([incoming, retained])) if len(retained) else incoming,
            sum_event_counts([event_counts, read_counts.with_columns(-pl.col("events"))]),
            set(stored["time"].dt.truncate("1h").unique()),
            self._count_late(incoming, stored, previous, event_counts),
            self._find_outdated(incoming, stored),
        )

    def get_hour_files(self, ingest_hours: list[datetime]) -> pl.DataFrame:
        return self.files.filter(pl.col("arrived").is_in(ingest_hours), clock=self.timestamp_field)

    def _find_shrunk(self, stored: pl.DataFrame) -> pl.DataFrame:
        """Return the (hour, source) pairs with fewer events than were counted before, or than are `stored`."""
        counted = [
            _sum_events(self.previous_counts.filter(pl.col("outcome") != DUPLICATE)),
            count_activity(stored, ACCEPTED),
        ]
        before = pl.concat(part.select(*HOUR_SOURCE_KEY, before="events") for part in counted)
        compared = before.join(_sum_events(self.current_counts), HOUR_SOURCE_KEY, "left")
        return compared.filter(pl.col("before") > pl.col("events").fill_null(0)).select(HOUR_SOURCE_KEY).unique()

    def _find_moved(self, incoming: pl.DataFrame, stored: pl.DataFrame) -> pl.DataFrame:
        """Return the new rows that equal deleted events of another hour: a reindex changed their ingest time."""
        shrunk = self._find_shrunk(stored.clear())
        depleted = self.depleted | {(self.timestamp_field, arrived) for arrived in shrunk["arrived"]}
        files = self._get_files_on_days(incoming)
        files = files.filter(
            pl.Series([ingest_hour in depleted for ingest_hour in files["clock", "arrived"].rows()], dtype=pl.Boolean)
        )
        if files.is_empty():
            return incoming.clear()
        is_in_range = (pl.col("clock") == self.timestamp_field) & pl.col("arrived").is_in(shrunk["arrived"].implode())
        inside = self.activity_store.read_files(files.filter(is_in_range)).join(shrunk, HOUR_SOURCE_KEY, "semi")
        outside = self.activity_store.read_files(files.filter(~is_in_range)).with_columns(arrived=None)
        deleted = add_activity_key(pl.concat([inside, outside], how="vertical_relaxed"))
        pairs = add_activity_key(subtract_by_hour(incoming, stored)).join(
            deleted, ACTIVITY_KEY_COLUMNS, nulls_equal=True, suffix="_deleted"
        )
        return (
            pairs.filter(pl.col("arrived").ne_missing(pl.col("arrived_deleted")))
            .group_by(*ACTIVITY_KEY_COLUMNS, "arrived")
            .agg(
                pl.col("detail").first(),
                *(pl.min_horizontal(pl.first(name), pl.sum(f"{name}_deleted")) for name in ("bytes", "count")),
            )
            .select(incoming.columns)
        )

    def _find_outdated(self, incoming: pl.DataFrame, stored: pl.DataFrame) -> set[IngestHour]:
        """Return the later ingest hours that have a row which is new here. They may have counted a duplicate."""
        files = self._get_files_on_days(incoming).filter(clock=INGESTED_FIELD)
        if self.timestamp_field == INGESTED_FIELD:
            files = files.filter(pl.col("arrived") > incoming["arrived"].min()) if len(incoming) else files
        if files.is_empty() or (gain := subtract_by_hour(incoming, stored)).is_empty():
            return set()
        is_near = pl.col("time").is_in(gain["time"].unique().implode())
        later = self.activity_store.read_files(
            files, is_near & pl.col("source").is_in(gain["source"].unique().implode())
        )
        pairs = add_activity_key(later).join(add_activity_key(gain), ACTIVITY_KEY_COLUMNS, nulls_equal=True)
        if self.timestamp_field == INGESTED_FIELD:
            pairs = pairs.filter(pl.col("arrived") > pl.col("arrived_right"))
        return {(INGESTED_FIELD, arrived) for arrived in pairs["arrived"].unique()}

    def _count_late(
        self, incoming: pl.DataFrame, stored: pl.DataFrame, before: pl.DataFrame, after: pl.DataFrame
    ) -> int:
        """Count new activity before `horizon`, capped at the number of new events: a profile change adds none."""
        if self.horizon is None:
            return 0
        is_late = (pl.col("time") < self.horizon) & (pl.col("arrived") >= self.late_since if self.late_since else True)
        late = count_activity(subtract_by_hour(incoming.filter(is_late), stored.filter(is_late)), ACCEPTED)
        gain = sum_event_counts([after, before.with_columns(-pl.col("events"))]).filter(pl.col("outcome") != DUPLICATE)
        compared = late.join(_sum_events(gain), HOUR_SOURCE_KEY)
        return int(compared.select(pl.min_horizontal("events", "events_right").clip(0).sum()).item())

    def _get_files_on_days(self, activity: pl.DataFrame) -> pl.DataFrame:
        return self.files.filter(pl.col("day").is_in(activity["time"].dt.date().unique().implode()))


def subtract_by_hour(activity: pl.DataFrame, known: pl.DataFrame) -> pl.DataFrame:
    """Return the multiset difference of `activity` and `known`, within each ingest hour."""
    return (
        subtract_activity(activity.lazy(), known.lazy(), "arrived").collect()
        if len(known) and len(activity)
        else activity
    )


def count_activity(activity: pl.DataFrame, outcome: str, sign: int = 1) -> pl.DataFrame:
    counts = activity.group_by(HOUR_SOURCE_KEY).agg(outcome=pl.lit(outcome), events=pl.col("count").sum() * sign)
    return counts.cast(EVENT_COUNTS_SCHEMA)


def _sum_events(event_counts: pl.DataFrame) -> pl.DataFrame:
    return event_counts.group_by(HOUR_SOURCE_KEY).agg(pl.col("events").sum())


def _select_rows(rows: pl.DataFrame, hour_sources: pl.DataFrame, condition: pl.Expr) -> pl.DataFrame:
    """Return the `rows` that meet `condition` or belong to one of `hour_sources`."""
    return pl.concat([rows.filter(condition), rows.filter(~condition).join(hour_sources, HOUR_SOURCE_KEY, "semi")])
