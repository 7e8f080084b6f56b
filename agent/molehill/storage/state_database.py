"""The SQLite database of checkpoints, metadata and alerts. Each change is one transaction."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack, cast

from pydantic import BaseModel

from molehill.documents import AlertDocument, Document
from molehill.errors import MolehillError
from molehill.storage.metadata import MetadataKey
from molehill.storage.person_keys import PersonKeyMap

DATABASE_FORMAT = 2
SCHEMA_SQL = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS tally (
    arrived INTEGER, clock TEXT, source TEXT, outcome TEXT, events INTEGER,
    PRIMARY KEY (arrived, clock, source, outcome)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS census (
    arrived INTEGER, clock TEXT, index_name TEXT, events INTEGER, checksum REAL,
    PRIMARY KEY (arrived, clock, index_name)
) WITHOUT ROWID;
INSERT OR IGNORE INTO notes SELECT '{MetadataKey.LAST_LEGACY_HOUR}', ifnull(max(arrived), 'null') FROM tally;
CREATE TABLE IF NOT EXISTS touched (hour INTEGER PRIMARY KEY);
CREATE TABLE IF NOT EXISTS alerts (id TEXT PRIMARY KEY, json TEXT NOT NULL, delivery TEXT NOT NULL, passed_on TEXT);
CREATE TABLE IF NOT EXISTS outbox (
    target TEXT, id TEXT, json TEXT NOT NULL, sent INTEGER NOT NULL, error TEXT, PRIMARY KEY (target, id)
);
PRAGMA user_version = {DATABASE_FORMAT};
COMMIT;
"""
Delivery = Literal["new", "held", "passed", "shadow"]  # "new": not yet checked against the daily rate limit

TIMESTAMP_SQL = """json_extract(json, '$."@timestamp"')"""
IS_EXPIRED_SQL = (
    f"{TIMESTAMP_SQL} < ? AND ifnull(json_extract(json, '$.molehill.person'), '') "
    "NOT IN (SELECT value FROM json_each(?))"
)


class SqliteDatabase:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._connection: sqlite3.Connection | None = None

    @property
    def connection(self) -> sqlite3.Connection:
        """The connection, opened on first use. A missing file is not created: it is empty and read-only."""
        if self._connection:
            return self._connection
        exists = self.path.exists()
        connection = sqlite3.connect(self.path if exists else ":memory:", timeout=60)
        connection.execute("PRAGMA secure_delete = ON")  # otherwise deleted data stays in free pages
        version = connection.execute("PRAGMA user_version").fetchone()[0]
        if version < DATABASE_FORMAT:  # each format only adds tables
            connection.executescript(SCHEMA_SQL if exists else f"{SCHEMA_SQL} PRAGMA query_only = ON;")
        elif version != DATABASE_FORMAT:
            raise MolehillError(
                f"{self.path} has format {version}, and this release knows {DATABASE_FORMAT}. Upgrade Molehill."
            )
        self._connection = connection if exists else None
        return connection

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def get_metadata(self, key: MetadataKey) -> Any:
        row = self.connection.execute("SELECT json FROM notes WHERE name = ?", [key]).fetchone()
        return json.loads(row[0]) if row else None

    def set_metadata(self, key: MetadataKey, value: object) -> None:
        with self.connection:
            self.connection.execute("REPLACE INTO notes VALUES (?, ?)", [key, json.dumps(value)])


class Checkpoint(BaseModel):
    """The agent's progress. Field names are stored as JSON keys: renaming a field resets it."""

    recovered: bool = False  # whether state from an earlier data directory was restored from the cluster
    tidied_on: date | None = None
    read_until: datetime | None = None
    fingerprint: str | None = None  # of the code and config that built the derived store
    history_start: date | None = None  # set once the derived store's training period has been processed
    live_from: datetime | None = None  # no alert is raised for an earlier hour
    built_up: bool = False  # whether the initial scoring pass over the derived store is complete
    scored_since: date | None = None
    scored_until: datetime | None = None
    unscored_since: date | None = None  # the first day whose windows have changed since they were scored
    unpublished_since: date | None = None  # the first day whose risk may not have reached the cluster


class CheckpointChanges(TypedDict, total=False):
    """The fields of `Checkpoint`, as keyword arguments that mypy can check."""

    recovered: bool
    tidied_on: date | None
    read_until: datetime | None
    fingerprint: str | None
    history_start: date | None
    live_from: datetime | None
    built_up: bool
    scored_since: date | None
    scored_until: datetime | None
    unscored_since: date | None
    unpublished_since: date | None


class StateDatabase(SqliteDatabase):
    person_keys_override: PersonKeyMap | None = None  # for a command whose config may be newer than the last cycle's

    @property
    def person_keys(self) -> PersonKeyMap:
        return self.person_keys_override or PersonKeyMap(**self.get_metadata(MetadataKey.PERSON_KEYS) or {})

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(**self.get_metadata(MetadataKey.CHECKPOINT) or {})

    def update_checkpoint(self, **changes: Unpack[CheckpointChanges]) -> None:
        with self.connection:
            self.connection.execute("BEGIN IMMEDIATE")  # concurrent training must not overwrite the agent's update
            if (updated := (current := self.checkpoint).model_copy(update=changes)) != current:
                self.set_metadata(MetadataKey.CHECKPOINT, updated.model_dump(mode="json"))

    def invalidate_derived_tables(self) -> None:
        """Have the derived tables rebuilt from stored activity before the next scoring."""
        self.update_checkpoint(fingerprint=None)

    def mark_hours_dirty(self, hours: Iterable[datetime]) -> None:
        """Mark `hours` to be aggregated again."""
        with self.connection:
            self.connection.executemany("REPLACE INTO touched VALUES (?)", [[int(hour.timestamp())] for hour in hours])

    def get_dirty_hours(self, until: datetime) -> list[datetime]:
        rows = self.connection.execute("SELECT hour FROM touched WHERE hour < ? ORDER BY hour", [until.timestamp()])
        return [datetime.fromtimestamp(hour, UTC) for (hour,) in rows]

    def mark_hours_aggregated(self, until: datetime, unscored_since: date | None) -> None:
        """Clear the dirty hours before `until`, and store `unscored_since` in the checkpoint."""
        self.update_checkpoint(unscored_since=unscored_since)
        with self.connection:
            self.connection.execute("DELETE FROM touched WHERE hour < ?", [until.timestamp()])

    def get_prior_alerts(self, *, shadow: bool) -> list[AlertDocument]:
        """Return the alerts raised so far. Shadow alerts count only if `shadow`, so an ongoing case alerts for real."""
        return self.get_alerts("new", "held", "passed", *(("shadow",) if shadow else ()))

    def get_alerts(self, *deliveries: Delivery) -> list[AlertDocument]:
        placeholders = ", ".join("?" * len(deliveries))
        rows = self.connection.execute(
            f"SELECT json FROM alerts WHERE delivery IN ({placeholders}) ORDER BY rowid", deliveries
        )
        return [cast(AlertDocument, self.person_keys.translate(json.loads(text))) for (text,) in rows]

    def add_alerts(self, alerts: list[AlertDocument], delivery: Delivery) -> None:
        """Insert `alerts`. An existing alert is replaced only if it is a shadow alert."""
        with self.connection:
            self.connection.executemany(
                "INSERT INTO alerts VALUES (?, ?, ?, NULL) ON CONFLICT (id) DO UPDATE "
                "SET json = excluded.json, delivery = excluded.delivery WHERE delivery = 'shadow'",
                [(alert["event"]["id"], json.dumps(alert), delivery) for alert in alerts],
            )

    def record_rate_limit_result(self, queued_ids: list[str], day: date) -> None:
        """Mark `queued_ids` as queued, counted against the rate limit of `day`, and defer all other new alerts."""
        self.mark_alerts_queued(queued_ids, day)
        with self.connection:
            self.connection.execute("UPDATE alerts SET delivery = 'held' WHERE delivery = 'new'")

    def mark_alerts_queued(self, ids: list[str], day: date | None = None) -> None:
        """Mark the alerts `ids` as queued or sent. They count against the rate limit of `day`, if given."""
        with self.connection:
            rows = [(day and day.isoformat(), id_) for id_ in ids]
            self.connection.executemany("UPDATE alerts SET delivery = 'passed', passed_on = ? WHERE id = ?", rows)

    def count_queued_alerts(self, day: date) -> int:
        return int(
            self.connection.execute("SELECT count(*) FROM alerts WHERE passed_on = ?", [day.isoformat()]).fetchone()[0]
        )

    def has_documents(self) -> bool:
        return bool(self.connection.execute("SELECT 1 FROM alerts UNION ALL SELECT 1 FROM outbox LIMIT 1").fetchone())

    def list_documents(self) -> list[Document]:
        return [
            json.loads(text)
            for (text,) in self.connection.execute("SELECT json FROM alerts UNION SELECT json FROM outbox")
        ]

    def rewrite_documents(self, transform: Callable[[Document], Document | None]) -> None:
        """Apply `transform` to all alerts and outbox documents, deleting on None, then vacuum away the old data."""
        with self.connection as connection:
            for table in ("alerts", "outbox"):
                for row_id, text in connection.execute(f"SELECT rowid, json FROM {table}").fetchall():
                    if (after := transform(before := json.loads(text))) is None:
                        connection.execute(f"DELETE FROM {table} WHERE rowid = ?", [row_id])
                    elif after != before:
                        connection.execute(f"UPDATE {table} SET json = ? WHERE rowid = ?", [json.dumps(after), row_id])
        self.connection.execute("VACUUM")

    def delete_expired(self, cutoff: datetime, legal_holds: Sequence[str] = ()) -> None:
        """Delete ingest counts and alerts older than `cutoff`, except alerts about people in `legal_holds`."""
        with self.connection:
            self.connection.execute("DELETE FROM tally WHERE arrived < ?", [cutoff.timestamp()])
            self.connection.execute(
                f"DELETE FROM alerts WHERE {IS_EXPIRED_SQL}", [cutoff.date().isoformat(), json.dumps(legal_holds)]
            )
