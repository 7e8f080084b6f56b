"""The activity table: every source is normalized into it, and every signal is derived from it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import polars as pl

TIME_DTYPE = pl.Datetime("us", "UTC")
ACCEPTED = "understood"
INVALID_SIZE = "understood, but its size is invalid"
SCORED_OUTCOMES = (ACCEPTED, INVALID_SIZE)  # every other outcome is a reason to skip an event
MAX_TOTAL = 2**52  # a float holds every sum up to this exactly

ACTIVITY_TYPES = {
    "logon": "signed in; target: the service; detail: the country",
    "logon_failed": "failed to sign in; as logon",
    "logoff": "signed out",
    "web": "requested a page; target: the site; bytes: sent; detail: the site's label",
    "email_sent": "sent one mail; target: its recipients, joined by ';'; detail: the sender's domain",
    "email_read": "read mail; target: the mailbox",
    "email_rule": "made a rule that forwards mail; target: where to",
    "device_connect": "connected a removable device; target: the device",
    "device_disconnect": "removed it",
    "file_access": "opened a file; target: its path; detail: its sensitivity label (so for all that follow)",
    "file_write": "created, changed or renamed a file",
    "file_delete": "deleted a file",
    "file_to_device": "copied a file to a removable device",
    "cloud_download": "downloaded a file from a cloud drive",
    "cloud_upload": "uploaded a file to a cloud drive",
    "file_share": "shared a file inside the company",
    "file_share_outside": "shared a file by public link or with an outsider",
    "print": "printed; target: the document; host: the machine that it was sent from",
    "repo_clone": "cloned or downloaded a repository; target: the repository",
    "repo_delete": "deleted a repository",
    "privilege_use": "used or took on privileges; target: the account or privilege",
    "account_change": "changed an account, group or policy; target: the one affected",
    "audit_clear": "cleared or switched off an audit log",
    "dlp_match": "matched a data-loss rule; target: the rule",
    "badge_entry": "entered a building; target: the door",
}

ACTIVITY_SCHEMA = pl.Schema(
    {
        "time": TIME_DTYPE,
        "account": pl.String(),  # raw: name, DOMAIN\name, address or SID; null if only the host is known
        "sid": pl.String(),  # the account's Windows SID, where the event gives both
        "activity": pl.String(),
        "host": pl.String(),  # the machine that the person worked at, never a collector or tenant
        "target": pl.String(),
        "detail": pl.String(),
        "bytes": pl.Int64(),  # summed over the events that the row counts; 0 if unknown
        "count": pl.Int64(),
        "source": pl.String(),  # the event's dataset
        "inferred": pl.Boolean(),  # the account was inferred from the host
        "arrived": TIME_DTYPE,  # the hour in which the event reached the cluster; for a file, the hour of `time`
    }
)

EVENT_COUNTS_SCHEMA = pl.Schema(
    {"arrived": TIME_DTYPE, "source": pl.String(), "outcome": pl.String(), "events": pl.Int64()}
)


@dataclass(frozen=True)
class ActivityBatch:
    """Normalized events. `event_counts` counts each event once: as accepted, or under its skip reason."""

    activity: pl.DataFrame
    event_counts: pl.DataFrame

    @classmethod
    def concat(cls, batches: Iterable[ActivityBatch]) -> Self:
        activity_frames, count_frames = [ACTIVITY_SCHEMA.to_frame()], [EVENT_COUNTS_SCHEMA.to_frame()]
        for batch in batches:
            activity_frames.append(batch.activity)
            count_frames.append(batch.event_counts)
        event_counts = pl.concat(count_frames).group_by("arrived", "source", "outcome").agg(pl.col("events").sum())
        return cls(pl.concat(activity_frames), event_counts.filter(pl.col("events") != 0))


def sum_saturating(amounts: pl.Expr) -> pl.Expr:
    """Sum `amounts`, saturating at MAX_TOTAL where an integer sum would wrap around."""
    return amounts.cast(pl.Float64).sum().clip(0, MAX_TOTAL).cast(pl.Int64)


def aggregate_by_quarter_hour(activity: pl.DataFrame) -> pl.DataFrame:
    """Aggregate `activity` to its stored form: one row for each quarter hour and key, summing `bytes` and `count`."""
    keys = [name for name in ACTIVITY_SCHEMA if name not in ("bytes", "count")]
    by_quarter = activity.lazy().with_columns(pl.col("time").dt.truncate("15m"))
    totals = by_quarter.group_by(keys).agg(sum_saturating(pl.col("bytes")), pl.col("count").sum())
    return totals.select(ACTIVITY_SCHEMA.names()).collect()
