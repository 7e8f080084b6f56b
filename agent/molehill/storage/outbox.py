"""Documents that must reach the cluster exactly once: alerts, notices and decisions."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date

import polars as pl

from molehill.documents import Document, ReadOnlyDocument
from molehill.storage.state_database import IS_EXPIRED_SQL, TIMESTAMP_SQL, StateDatabase

PENDING_SCHEMA = pl.Schema({"index": pl.String(), "id": pl.String(), "json": pl.String()})


@dataclass(frozen=True)
class Outbox:
    """A persistent queue. Sent documents are retained, so enqueuing the same `event.id` again has no effect."""

    state_database: StateDatabase

    def enqueue(self, index: str, documents: Iterable[ReadOnlyDocument], *, sent: bool = False) -> None:
        rows = [(index, document["event"]["id"], json.dumps(document), sent) for document in documents]
        with self.state_database.connection as connection:
            connection.executemany("INSERT OR IGNORE INTO outbox VALUES (?, ?, ?, ?, NULL)", rows)

    def get_documents(self, index: str) -> list[Document]:
        """Return all documents for `index`, sent or pending, oldest first."""
        rows = self.state_database.connection.execute(
            f"SELECT json FROM outbox WHERE target = ? ORDER BY {TIMESTAMP_SQL}, rowid", [index]
        )
        return [json.loads(text) for (text,) in rows]

    def requeue(self, index: str, documents: Sequence[ReadOnlyDocument]) -> None:
        """Send `documents` again, because the cluster has lost them."""
        self.enqueue(index, documents)
        with self.state_database.connection as connection:
            rows = [(index, document["event"]["id"]) for document in documents]
            connection.executemany("UPDATE outbox SET sent = 0 WHERE target = ? AND id = ?", rows)

    def get_pending(self) -> pl.DataFrame:
        rows = self.state_database.connection.execute(
            "SELECT target, id, json FROM outbox WHERE NOT sent ORDER BY rowid"
        )
        return pl.DataFrame(rows.fetchall(), PENDING_SCHEMA, orient="row")

    def get_rejection_errors(self) -> list[str]:
        return [
            error
            for (error,) in self.state_database.connection.execute("SELECT error FROM outbox WHERE error IS NOT NULL")
        ]

    def mark_sent(self, index: str, ids: Iterable[str], errors: dict[str, str]) -> None:
        """Mark `ids` as sent, except those in `errors`, which stay pending with their error."""
        rows = [(id_ not in errors, errors.get(id_), index, id_) for id_ in ids]
        with self.state_database.connection as connection:
            connection.executemany("UPDATE outbox SET sent = ?, error = ? WHERE target = ? AND id = ?", rows)

    def delete_expired(self, index: str, day: date, legal_holds: Sequence[str] = ()) -> None:
        """Delete sent documents of `index` older than `day`, except those about people in `legal_holds`."""
        with self.state_database.connection as connection:
            connection.execute(
                f"DELETE FROM outbox WHERE sent AND target = ? AND {IS_EXPIRED_SQL}",
                [index, str(day), json.dumps(legal_holds)],
            )
