"""The context of an alert: hosts, first-seen entities, other people's logons and coverage gaps.

It reads only the derived store, and no hour after the alert's.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta

import polars as pl

from molehill.alerts.outages import COVERAGE_LOOKBACK, find_coverage_gaps
from molehill.alerts.reasons import Reason
from molehill.documents import CoverageGaps, NoveltyFields
from molehill.risk.step import Alert
from molehill.signals.catalog import PROFILE_FLAGS, SIGNALS
from molehill.signals.compute import Signals
from molehill.signals.usage_profiles import FIRST_VISIT_SCHEMA
from molehill.signals.windows import WINDOW_SCHEMA
from molehill.storage.derived_store import DerivedStore, Table
from molehill.times import DAY, HOUR, iter_dates

FOREIGN_LOGON_LOOKBACK = timedelta(hours=48)
MAX_LISTED_NAMES = 10
CONTEXT_COLUMNS = pl.selectors.by_name(
    "person", "hour", "host", "activity", "marks", "source", "inferred", require_all=False
)


@dataclass(frozen=True)
class ForeignLogon:
    """Another person's last logon on a host that the alerted person owns."""

    person: str
    host: str
    hour: datetime


@dataclass(frozen=True)
class AlertContext:
    windows: pl.DataFrame  # the person's windows over the alert's period
    hosts: dict[str, list[str]]  # by signal
    novelties: list[NoveltyFields]
    foreign_logons: list[ForeignLogon]
    takeover_victims: list[str]  # the people whose accounts this one may have used
    coverage_gaps: CoverageGaps


@dataclass
class AlertContextBuilder:
    """Builds the context of alerts on `people` from the same `signals`, reading each day's windows once."""

    derived_store: DerivedStore
    signals: Signals
    people: list[str]
    _window_cache: dict[date, pl.DataFrame] = field(default_factory=dict)
    _volume_cache: dict[date, pl.DataFrame] = field(default_factory=dict)

    def build_context(self, alert: Alert, reasons: list[Reason]) -> AlertContext:
        start, end = min(reason.start for reason in reasons).astimezone(UTC), alert.hour + HOUR
        windows = self._read_windows(start, end).filter(person=alert.person)
        hosts = {reason.signal.name: self._find_hosts(alert, reason, windows) for reason in reasons}
        volume = self._map_days(self._volume_cache, end - COVERAGE_LOOKBACK, end, _count_active_people)
        foreign_logons = self._find_foreign_logons(alert.person, max(start, end - DAY) - FOREIGN_LOGON_LOOKBACK, end)
        victims = [owner for reason in reasons for owner, _ in reason.takeovers]
        return AlertContext(
            windows,
            hosts,
            self._find_novelties(alert, start),
            foreign_logons,
            victims,
            find_coverage_gaps(volume, start, end),
        )

    def _find_hosts(self, alert: Alert, reason: Reason, windows: pl.DataFrame) -> list[str]:
        """Return the hosts on which the activity behind `reason` took place."""
        signal = reason.signal
        if signal.new == "takeover":
            return sorted({host for _, host in reason.takeovers}.union(filter(None, [reason.visited_host])))
        if signal.family == "machine":
            return reason.examples
        # Stored windows have no usage-profile flags, so match those by the hours in which the signal has a reading.
        flags, start = int(signal.flags & ~PROFILE_FLAGS), reason.start.astimezone(UTC)
        filters = [pl.col("activity").is_in(signal.of), pl.col("marks") & flags == flags, pl.col("hour") >= start]
        if signal.needs_usage_profile:
            is_same_day = pl.col("person_day") == self.signals.hours["person_day"][alert.row]
            readings = self.signals.readings.filter(is_same_day, signal=signal.name)
            filters.append(pl.col("hour").is_in(readings["hour"].implode()))
        return sorted(set(windows.filter(*filters)["host"].drop_nulls()))[:MAX_LISTED_NAMES]

    def _find_novelties(self, alert: Alert, start: datetime) -> list[NoveltyFields]:
        hour = self.signals.hours.row(alert.row, named=True)
        if hour["usual"] is None:  # without a usage profile, every entity would be new
            return []
        first_visits = self.derived_store.read_range(
            Table.FIRST_VISITS, start.date() - DAY, hour["day"] + DAY, FIRST_VISIT_SCHEMA
        )
        person_visits = first_visits.filter(
            pl.col("person") == alert.person, pl.col("hour").is_between(start, alert.hour)
        )
        entities: dict[str, set[str]] = {name: set() for name in SIGNALS}
        for signal, entity in person_visits.select("signal", "place").iter_rows():
            entities[signal].add(entity)
        return [
            {"kind": name.removeprefix("new_"), "count": len(names), "names": sorted(names)[:MAX_LISTED_NAMES]}
            for name, names in entities.items()
            if names
        ]

    def _find_foreign_logons(self, person: str, start: datetime, end: datetime) -> list[ForeignLogon]:
        """Return the latest logons on the hosts that `person` owns, by people who do not use them regularly."""
        users = self.signals.baseline.host_users
        owned_hosts = users.filter("own", person=person)["host"].implode()
        logons = self._read_windows(start, end).filter(pl.col("host").is_in(owned_hosts), activity="logon")
        foreign_logons = logons.join(users, on=["person", "host"], how="anti")
        latest = foreign_logons.group_by("person", "host").agg(pl.col("hour").max()).sort("hour", "person", "host")
        return [ForeignLogon(*row) for row in latest.tail(MAX_LISTED_NAMES).iter_rows()]

    def _read_windows(self, start: datetime, end: datetime) -> pl.DataFrame:
        """Return the windows of `people`, and of the hosts that they own, from `start` up to `end`."""
        is_selected = pl.col("person").is_in(self.people)
        owned_hosts = self.signals.baseline.host_users.filter(is_selected, "own")["host"].implode()
        is_relevant = is_selected | pl.col("host").is_in(owned_hosts)
        windows = self._map_days(
            self._window_cache, start, end, lambda rows: rows.filter(is_relevant).select(CONTEXT_COLUMNS)
        )
        return windows.filter(pl.col("hour").is_between(start, end, "left"))

    def _map_days(
        self,
        cache: dict[date, pl.DataFrame],
        start: datetime,
        end: datetime,
        transform: Callable[[pl.DataFrame], pl.DataFrame],
    ) -> pl.DataFrame:
        """Concatenate `transform` of each day's windows from `start` up to `end`, memoized in `cache`."""
        days = list(iter_dates(start.date(), (end - HOUR).date() + DAY))
        for day in days:
            if day not in cache:
                windows = self.derived_store.get(Table.WINDOWS, day)
                cache[day] = transform(WINDOW_SCHEMA.to_frame() if windows is None else windows)
        return pl.concat((cache[day] for day in days), how="diagonal")


def _count_active_people(windows: pl.DataFrame) -> pl.DataFrame:
    return windows.group_by("hour", "activity").agg(people=pl.col("person").n_unique())
