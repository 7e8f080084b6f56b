"""Detect logs that are silent in hours of the week in which they are usually busy.

`find_outages` tells the operator which sources are silent now. It counts events by source and arrival hour.
`find_coverage_gaps` tells an analyst which logs an alert lacks. It counts people by log category and event hour, so
that a backtest, which has no arrival times, gets the same result, and it discounts holidays.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

import polars as pl

from molehill.activity import SCORED_OUTCOMES
from molehill.alerts.notices import build_notice
from molehill.documents import CoverageGaps, NoticeDocument
from molehill.signals.windows import ACTIVITY_DTYPE
from molehill.sources.lengths import MAX_BYTES, shorten_text
from molehill.storage.activity_store import FILE_TIMESTAMP_FIELD
from molehill.storage.ingest_counts import IngestCounts
from molehill.times import HOUR, WEEK

BASELINE_WEEKS = 4  # a source that has been silent for this long is considered retired
MIN_MISSED_HOURS, MIN_MISSED_EVENTS = 3, 30  # a daylight saving change alone causes one missed hour
MAX_OUTAGES = 20  # reported individually; the rest share one notice
HOURS_PER_WEEK = WEEK // HOUR

LOG_CATEGORIES = {
    "sign-ins": ["logon", "logon_failed", "logoff"],
    "web": ["web"],
    "mail": ["email_sent", "email_read", "email_rule"],
    "removable devices": ["device_connect", "device_disconnect", "file_to_device"],
    "files": ["file_access", "file_write", "file_delete"],
    "cloud drives": ["cloud_download", "cloud_upload", "file_share", "file_share_outside"],
    "printing": ["print"],
    "repositories": ["repo_clone", "repo_delete"],
    "administration": ["privilege_use", "account_change", "audit_clear"],
    "data-loss rules": ["dlp_match"],
    "doors": ["badge_entry"],
}
CATEGORY_BY_ACTIVITY = {
    activity: category for category, activities in LOG_CATEGORIES.items() for activity in activities
}
HOUR_SECONDS, WEEK_SECONDS = 3600, 7 * 24 * 3600
COVERAGE_LOOKBACK = timedelta(weeks=4)  # the period's last week and three baseline weeks
MIN_BUSY_HOUR_PEOPLE = 5  # in the hour's baseline
MIN_MISSING_PEOPLE = 15  # summed over the hours of one gap


@dataclass(frozen=True)
class Outage:
    source: str
    since: datetime

    def __str__(self) -> str:
        return (
            f"{self.source} has sent no usable event since {self.since:%Y-%m-%d %H:%M} UTC, through hours in which it "
            "usually does. Molehill is blind to it until it returns."
        )

    def to_notice(self, timestamp: datetime) -> NoticeDocument:
        return build_notice("outage", f"{self.since:%Y%m%dT%H}-{self.source[:100]}", timestamp, str(self))


@dataclass(frozen=True)
class OutageSummary(Outage):
    """The outages beyond MAX_OUTAGES. `source` gives their number."""

    def __str__(self) -> str:
        return f"{self.source} also went quiet, the latest of them at {self.since:%Y-%m-%d %H:%M} UTC."

    def to_notice(self, timestamp: datetime) -> NoticeDocument:
        return build_notice("outage", f"{self.since:%Y%m%d}-others", timestamp, str(self))


def find_outages(event_counts: IngestCounts, until: datetime) -> Iterator[Outage]:
    """Yield the MAX_OUTAGES quiet sources that usually send most, and one summary of any others."""
    quiet = _find_quiet_sources(event_counts.get_since(until - WEEK * BASELINE_WEEKS * 2), until).sort(
        -pl.col("weekly_events"), "source"
    )
    for source, since in quiet.head(MAX_OUTAGES).sort("source").select("source", "since").iter_rows():
        yield Outage(shorten_text(source, MAX_BYTES["source"]), since)
    if len(others := quiet[MAX_OUTAGES:]):
        yield OutageSummary(f"{len(others):,} more of the sources", max(others["since"]))


def check_total_outage(event_counts: IngestCounts, until: datetime) -> Iterator[str]:
    """Yield a warning if no source has sent a usable event for `BASELINE_WEEKS`: not all sources can be retired."""
    if not event_counts.get_last_seen(until - WEEK * BASELINE_WEEKS, until):
        yield (
            f"No source has sent a usable event for {BASELINE_WEEKS} weeks, so nobody is monitored. "
            "Run `molehill check`."
        )


def find_coverage_gaps(volume: pl.DataFrame, start: datetime, end: datetime) -> CoverageGaps:
    """Return the coverage gaps from `start` to `end`. `volume` counts `people` by `hour` and `activity`."""
    recent = volume.filter(pl.col("hour").is_between(end - COVERAGE_LOOKBACK, end, "left"))
    categories = pl.Series([CATEGORY_BY_ACTIVITY.get(activity) for activity in ACTIVITY_DTYPE.categories])
    observed: Counter[tuple[str, int]] = Counter()
    for category, hour, people in zip(
        categories.gather(recent["activity"].to_physical()).to_list(),
        recent["hour"].dt.epoch("s").to_list(),
        recent["people"].to_list(),
        strict=True,
    ):
        observed[category, hour] = max(observed[category, hour], people)
    present, end_seconds = {category for category, _ in observed}, int(end.timestamp())
    hours = range(
        end_seconds - HOUR_SECONDS, max(int(start.timestamp()), end_seconds - WEEK_SECONDS) - 1, -HOUR_SECONDS
    )

    baseline = {
        (category, hour): sorted(observed[category, hour - WEEK_SECONDS * weeks_ago] for weeks_ago in (1, 2, 3))[1]
        for category in present
        for hour in hours
    }

    def estimate_attendance(hour: int, excluded: str) -> float:
        """Return observed over baseline people in the other categories, at most 1. It is near 0 on a holiday."""
        others = present - {excluded}
        return min(
            1,
            sum(observed[category, hour] for category in others)
            / max(1, sum(baseline[category, hour] for category in others)),
        )

    def count_missing_people(category: str) -> float:
        """Return the largest expected total of people over consecutive hours without events in `category`."""
        maximum = running_total = 0.0
        for hour in hours:
            if observed[category, hour]:
                running_total = 0
            elif baseline[category, hour] >= MIN_BUSY_HOUR_PEOPLE:
                running_total += baseline[category, hour] * estimate_attendance(hour, category)
            maximum = max(maximum, running_total)
        return maximum

    quiet = [
        category
        for category in LOG_CATEGORIES
        if category in present and count_missing_people(category) >= MIN_MISSING_PEOPLE
    ]
    return {"absent": [category for category in LOG_CATEGORIES if category not in present], "quiet": quiet}


def _find_quiet_sources(event_counts: pl.DataFrame, until: datetime) -> pl.DataFrame:
    """Return `source`, `since` and `weekly_events` for the sources that have missed enough usual hours and events."""
    arrived, events, since, baseline = pl.col("arrived"), pl.col("events"), pl.col("since"), pl.col("usual")
    from_files = pl.col("clock") == FILE_TIMESTAMP_FIELD
    silent_hours = (until - since).dt.total_hours()
    # A silence of over a week has missed an hour of the week several times.
    repeats = ((silent_hours - pl.col("week_hour") - 1) // HOURS_PER_WEEK + 1).clip(0)
    return (
        event_counts.lazy()
        .filter(pl.col("outcome").is_in(SCORED_OUTCOMES), arrived <= until)
        .group_by("source", "arrived")
        # What came both from files and from the cluster counts once.
        .agg(events=pl.max_horizontal((events * from_files).sum(), (events * ~from_files).sum()))
        .filter(events > 0)
        .with_columns(since=arrived.max().over("source") + HOUR)
        .filter(
            since > until - WEEK * BASELINE_WEEKS,
            silent_hours >= MIN_MISSED_HOURS,
            arrived >= since - WEEK * BASELINE_WEEKS,
        )
        .group_by("source", "since", week_hour=(arrived - since).dt.total_hours() % HOURS_PER_WEEK)
        # The minimum event count of this hour of the week, ignoring the lowest baseline week.
        .agg(usual=events.top_k(BASELINE_WEEKS - 1).min(), week_count=pl.len())
        .filter(pl.col("week_count") >= BASELINE_WEEKS - 1)
        .with_columns(repeats=repeats)
        .group_by("source", "since")
        .agg(missed_hours=pl.col("repeats").sum(), missed_events=baseline.dot("repeats"), weekly_events=baseline.sum())
        .filter(pl.col("missed_hours") >= MIN_MISSED_HOURS, pl.col("missed_events") >= MIN_MISSED_EVENTS)
        .collect()
    )
