"""What the agent reports about itself: the heartbeat, and warnings of activity that is not scored."""

import json
from collections.abc import Iterator
from datetime import datetime

import polars as pl
from pydantic import BaseModel

from molehill.alerts.notices import build_notice
from molehill.alerts.truncation import limit_document
from molehill.documents import (
    DOCUMENT_FORMAT,
    HeartbeatDocument,
    HeartbeatFields,
    build_event_header,
    build_header,
    get_alert_time,
)
from molehill.elastic.bulk import index_documents
from molehill.elastic.client import Cluster
from molehill.elastic.indices import ALERTS_INDEX, HEALTH_INDEX
from molehill.errors import MolehillError
from molehill.storage.data_directory import DataDirectory
from molehill.storage.derived_store import Table
from molehill.storage.metadata import MetadataKey
from molehill.times import DAY, HOUR, floor_to_hour, format_timestamp

HEARTBEAT_DATASET = "molehill.heartbeat"
LATE_WARNING_DAYS = 30
MAX_IDLE_DAYS = 4  # a long weekend


class LastRun(BaseModel):
    now: datetime
    seconds: float = 0
    events_read: int = 0
    events_skipped: int = 0
    events_too_late: int = 0
    skipped: dict[str, int] = {}  # by source and reason
    people_scored: int = 0
    alerts_raised: int = 0
    quiet_sources: list[str] = []
    warnings: list[str] = []  # non-fatal problems, for the operator
    learning: str | None = None  # why there is no bundle yet
    error: str | None = None
    is_idle: bool = False  # there is a bundle, and nobody has been scored for days

    @property
    def is_healthy(self) -> bool:
        return not (self.error or self.is_idle)

    @property
    def until(self) -> datetime:
        return floor_to_hour(self.now)


def write_heartbeat(cluster: Cluster, data_directory: DataDirectory, run: LastRun) -> None:
    """Write this hour's heartbeat, which holds the checkpoint for recovering a lost data directory."""
    heartbeat = _build_heartbeat(data_directory, run)
    row = {"index": HEALTH_INDEX, "id": heartbeat["event"]["id"], "json": json.dumps(limit_document(heartbeat))}
    if len(rejected := index_documents(cluster, pl.DataFrame([row]), create=False)):
        raise MolehillError(f"The cluster refused the heartbeat: {rejected['error'][0]}")


def report_late_events(
    data_directory: DataDirectory, event_count: int, late_hours: int, now: datetime
) -> Iterator[str]:
    """Record this cycle's `event_count` of events that came too late, and warn of those of the last days."""
    today, oldest = str(now.date()), str(now.date() - DAY * LATE_WARNING_DAYS)
    counts = {
        day: count
        for day, count in (data_directory.state_database.get_metadata(MetadataKey.LATE_EVENTS) or {}).items()
        if day > oldest
    }
    if event_count:
        counts[today] = counts.get(today, 0) + event_count
    if counts:
        message = (
            f"Events that arrived more than late_hours ({late_hours}) late since {min(counts)}, and are stored but "
            f"not scored: {sum(counts.values()):,}. `molehill backtest` scores them."
        )
        if event_count:
            data_directory.state_database.set_metadata(MetadataKey.LATE_EVENTS, counts)
            data_directory.outbox.enqueue(HEALTH_INDEX, [build_notice("too_late", today, now, message)])
        yield message


def describe_idleness(data_directory: DataDirectory, until: datetime) -> str | None:
    """Return a warning if nobody has had activity to score for more than MAX_IDLE_DAYS before `until`."""
    last_day = max(
        (day for day in data_directory.derived_store.list_days(Table.HOURS) if day <= until.date()), default=None
    )
    if last_day and (until.date() - last_day).days <= MAX_IDLE_DAYS:
        return None
    since = f" since {last_day}" if last_day else ""
    return f"Nobody has been scored{since}: no monitored person has had any activity. Run `molehill check`."


def _build_heartbeat(data_directory: DataDirectory, run: LastRun) -> HeartbeatDocument:
    checkpoint, pending = data_directory.state_database.checkpoint, data_directory.outbox.get_pending()
    molehill_fields: HeartbeatFields = {
        "format": DOCUMENT_FORMAT,
        "events_read": run.events_read,
        "events_skipped": run.events_skipped,
        "events_too_late": run.events_too_late,
        "people_scored": run.people_scored,
        "alerts_raised": run.alerts_raised,
        "quiet_sources": run.quiet_sources,
        "outbox": len(pending),
        "held": len(data_directory.state_database.get_alerts("held")),
    }
    if data_directory.key:
        molehill_fields["key"] = data_directory.key.id
    if checkpoint.live_from and checkpoint.scored_since and checkpoint.scored_until:
        # An alert that the cluster does not have yet would have to be raised again.
        unsent = [*map(json.loads, pending.filter(pl.col("index").is_in([ALERTS_INDEX, HEALTH_INDEX]))["json"])]
        hours = [get_alert_time(alert) - HOUR for alert in unsent + data_directory.state_database.get_alerts("new")]
        molehill_fields |= {
            "live_from": format_timestamp(checkpoint.live_from),
            "scored_since": checkpoint.scored_since.isoformat(),
            "scored_until": format_timestamp(min([checkpoint.scored_until, *hours])),
            "lag_hours": round((run.now - checkpoint.scored_until) / HOUR, 2),
        }
    event_header = build_event_header(HEARTBEAT_DATASET, f"heartbeat-{run.until:%Y%m%dT%H}", "metric")
    return {
        **build_header(run.now),
        "event": {**event_header, "outcome": "success" if run.is_healthy else "failure"},
        "molehill": molehill_fields,
        "message": run.error or " ".join(filter(None, [run.learning, *run.warnings])) or "All is well.",
    }
