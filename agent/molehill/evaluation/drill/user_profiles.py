"""Usage profiles of people and log sources, which make injected activity resemble the real data."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import reduce
from typing import Self

import numpy as np
import polars as pl

from molehill.evaluation.drill.scenario import Scenario
from molehill.identity.organization import Organization
from molehill.identity.resolution import resolve_activity

MAX_EXAMPLES = 16  # rows per person and activity
MIN_WORKING_DAYS = 10  # before the drill; fewer do not give a usable profile
RECENT_PERIOD = timedelta(days=28)


@dataclass(frozen=True)
class LogProfile:
    """The source, fields and typical volume with which one activity type is logged."""

    source: str
    has_host: bool
    has_target: bool
    has_detail: bool
    median_bytes: float  # per event; 0 if sizes are not logged
    daily_mean: float  # events per day; the median over the people who have this activity
    examples: pl.DataFrame  # person, target, detail


@dataclass(frozen=True, eq=False)
class UserProfile:
    """One person's accounts, primary host, daily volumes and working hours."""

    key: str
    account: str  # the most used account
    accounts: list[str]
    time_zone: str
    host: str | None
    is_host_owner: bool  # `host` is no other person's primary host
    daily_means: dict[str, float]  # events per working day, by activity
    days: list[date]  # local days with activity
    hour_masks: list[int]  # per entry of `days`, a bit mask of the active hours

    @property
    def midnight_hour(self) -> float:
        """The local hour that is 12 hours from the circular mean of the person's active hours."""
        days_per_hour = (np.array(self.hour_masks)[:, None] >> np.arange(24) & 1).sum(axis=0)
        return float(np.angle(days_per_hour @ np.exp(2j * np.pi * np.arange(24) / 24)) * 12 / np.pi + 12.5)


@dataclass(frozen=True)
class UsageProfiles:
    """The profiles of all eligible people, and of each logged activity type."""

    people: list[UserProfile]
    logs: dict[str, LogProfile]

    @classmethod
    def from_activity(
        cls, chunks: Iterable[pl.DataFrame], organization: Organization, registry: pl.DataFrame, train_until: datetime
    ) -> Self:
        """Build the profiles. Working days come from all of `chunks`; baselines only from before `train_until`."""
        days, counts, examples = reduce(
            merge_summaries, (summarize_chunk(chunk, organization, registry, train_until) for chunk in chunks)
        )
        days = days.group_by("person", "day").agg(pl.col("clocks").bitwise_or(), pl.col("zone").max()).sort("day")
        accounts = counts.group_by("person").agg(accounts=pl.col("account").unique())
        counts = counts.filter("past")
        working_days = days.filter(pl.col("day") < train_until.date()).group_by("person").len("worked")
        counts = counts.join(working_days.filter(pl.col("worked") >= MIN_WORKING_DAYS), on="person")
        daily_means = counts.group_by("person", "activity").agg(usual=pl.col("count").sum() / pl.col("worked").first())
        people = (
            get_most_used(counts, "account")
            .join(accounts, on="person")
            .join(get_primary_hosts(counts), on="person", how="left")
            .join(daily_means.group_by("person").agg("activity", "usual"), on="person")
            .join(days.group_by("person").agg("day", "clocks", pl.col("zone").last()), on="person")
            .sort("account", "person")
        )
        return cls(
            [
                UserProfile(
                    key,
                    account,
                    spellings,
                    zone,
                    host,
                    bool(is_owner),
                    dict(zip(activities, rates, strict=True)),
                    active_days,
                    hour_masks,
                )
                for key, account, spellings, host, is_owner, activities, rates, active_days, hour_masks, zone in (
                    people.rows()
                )
            ],
            {
                activity: build_log_profile(rows, daily_means.filter(activity=activity))
                for (activity,), rows in examples.partition_by("activity", as_dict=True).items()
            },
        )

    def get_unsupported_reason(self, scenario: Scenario) -> str | None:
        """Return why the logs cannot represent `scenario`, or None if they can."""
        missing = [activity for activity in scenario.needs if activity not in self.logs]
        if len(scenario.needs) - len(missing) < (scenario.at_least or len(scenario.needs)):
            return f"the logs hold no {' or '.join(missing)}"
        if scenario.who and not any(scenario.who in person.daily_means for person in self.people):
            return f"nobody's usual work includes {scenario.who}"
        if scenario.has_colleague and sum(person.is_host_owner for person in self.people) < 3:
            return "the logons do not tell whose machine is whose"
        return None


def summarize_chunk(
    chunk: pl.DataFrame, organization: Organization, registry: pl.DataFrame, train_until: datetime
) -> list[pl.DataFrame]:
    """Return the active days, event counts and example rows of `chunk`, by person."""
    # Keep the stored hosts and targets: resolving may replace them.
    resolved = resolve_activity(organization, chunk.with_row_index("stored"), registry).select(
        "stored", "person", "zone"
    )
    activity_rows = chunk[resolved["stored"]].hstack(resolved.drop("stored"))
    hours = activity_rows.filter(pl.col("activity") != "logon_failed").select(
        "person", "zone", pl.col("time").dt.truncate("1h")
    )
    days = [pl.DataFrame(schema={"person": pl.String, "zone": pl.String, "day": pl.Date, "clocks": pl.Int64})]
    for (zone,), zone_hours in hours.unique().partition_by("zone", as_dict=True).items():
        local_time = pl.col("time").dt.convert_time_zone(zone)
        hour_bit = pl.lit(2, pl.Int64).pow(local_time.dt.hour())
        days.append(zone_hours.group_by("person", "zone", day=local_time.dt.date()).agg(clocks=hour_bit.bitwise_or()))
    is_training, is_recent = pl.col("time") < train_until, pl.col("time") >= train_until - RECENT_PERIOD
    counts = activity_rows.group_by("person", "account", "activity", "host", past=is_training, lately=is_recent)
    # Sample by content hash, because the order of stored rows is not deterministic.
    columns = ["account", "time", "activity", "source", "host", "target", "detail", "bytes", "count"]
    examples = activity_rows.select("person", *columns, draw=pl.struct(columns).hash())
    return [pl.concat(days), counts.agg(pl.col("count").sum()), limit_examples(examples)]


def merge_summaries(left: list[pl.DataFrame], right: list[pl.DataFrame]) -> list[pl.DataFrame]:
    days, counts, examples = map(pl.concat, zip(left, right, strict=True))
    return [days, counts.group_by(pl.exclude("count")).sum(), limit_examples(examples)]


def limit_examples(activity_rows: pl.DataFrame) -> pl.DataFrame:
    """Keep the `MAX_EXAMPLES` rows with the lowest `draw` hash per person and activity."""
    return activity_rows.filter(pl.col("draw").rank("ordinal").over("person", "activity") <= MAX_EXAMPLES).sort("draw")


def get_most_used(counts: pl.DataFrame, column: str) -> pl.DataFrame:
    """Return each person's most frequent value of `column`, from `RECENT_PERIOD` if it has any."""
    totals = counts.drop_nulls(column).group_by("person", "lately", column).agg(pl.col("count").sum())
    return totals.sort("lately", "count", column).group_by("person").agg(pl.col(column).last())


def get_primary_hosts(counts: pl.DataFrame) -> pl.DataFrame:
    """Return each person's most used host, preferably by logons, and whether it is theirs alone (`owned`)."""
    by_logon = get_most_used(counts.filter(activity="logon"), "host").with_columns(owned=pl.col("host").is_unique())
    fallback = get_most_used(counts, "host").join(by_logon, on="person", how="anti").with_columns(owned=False)
    return pl.concat([by_logon, fallback])


def build_log_profile(examples: pl.DataFrame, daily_means: pl.DataFrame) -> LogProfile:
    """Return the profile of one activity type, taken from the source that has most of `examples`."""
    source = examples["source"].mode().sort()[0]
    examples, has_size = examples.filter(pl.col("source").eq_missing(source)), pl.col("bytes") > 0
    has_host, has_target, has_detail = examples.select(pl.col("host", "target", "detail").count() > 0).row(0)
    median_bytes = examples.filter(has_size).select((pl.col("bytes") / pl.col("count")).median()).item() or 0
    daily_mean = daily_means.select(pl.col("usual").median()).item() or 0
    return LogProfile(
        source,
        has_host,
        has_target,
        has_detail,
        median_bytes,
        daily_mean,
        examples.select("person", "target", "detail"),
    )
