"""Event counts by ingest hour, source and outcome: accepted, or the skip reason."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import polars as pl

from molehill.activity import ACCEPTED, EVENT_COUNTS_SCHEMA, SCORED_OUTCOMES
from molehill.storage.activity_store import FILE_TIMESTAMP_FIELD
from molehill.storage.metadata import MetadataKey
from molehill.storage.state_database import StateDatabase

ARRIVED_AS_DATETIME = (pl.col("arrived") * 1_000_000).cast(EVENT_COUNTS_SCHEMA["arrived"])
INDEX_COUNT_COLUMNS = {"clock": pl.String, "index": pl.String, "events": pl.Int64, "checksum": pl.Float64}
NO_INDEX = ""  # the index name that marks an ingest hour as invalidated


@dataclass(frozen=True)
class IngestCounts:
    state_database: StateDatabase

    def get_since(self, since: datetime) -> pl.DataFrame:
        """Return the EVENT_COUNTS_SCHEMA rows from `since` on, with their timestamp field in the column `clock`."""
        rows = self.state_database.connection.execute(
            "SELECT * FROM tally WHERE arrived >= ?", [since.timestamp()]
        ).fetchall()
        schema = {
            "arrived": pl.Int64,
            "clock": pl.String,
            "source": pl.String,
            "outcome": pl.String,
            "events": pl.Int64,
        }
        return pl.DataFrame(rows, schema, orient="row").with_columns(ARRIVED_AS_DATETIME)

    def get_last_seen(self, since: datetime, until: datetime) -> dict[str, datetime]:
        """Return each source's last ingest hour with an accepted event, from `since` to `until` inclusive."""
        rows = self.state_database.connection.execute(
            "SELECT source, max(arrived) FROM tally WHERE arrived BETWEEN ? AND ? AND outcome IN (?, ?) AND events > 0 "
            "GROUP BY source",
            [since.timestamp(), until.timestamp(), *SCORED_OUTCOMES],
        )
        return {source: datetime.fromtimestamp(arrived, UTC) for source, arrived in rows}

    def get_hourly_volume(self, source: str, since: datetime) -> dict[datetime, int]:
        """Return the accepted events of `source` by ingest hour. Events from both files and cluster count once."""
        rows = self.state_database.connection.execute(
            "SELECT arrived, max(sum(events * (clock = :files)), sum(events * (clock != :files))) FROM tally "
            "WHERE arrived >= :since AND source = :source AND outcome = :outcome GROUP BY arrived",
            {"files": FILE_TIMESTAMP_FIELD, "since": since.timestamp(), "source": source, "outcome": ACCEPTED},
        )
        return {datetime.fromtimestamp(arrived, UTC): event_count for arrived, event_count in rows}

    def record_ingest(self, timestamp_field: str, event_counts: pl.DataFrame, dirty_hours: Iterable[datetime]) -> None:
        """Replace the counts of the ingest hours in `event_counts`, and mark `dirty_hours` for aggregation."""
        rows = event_counts.select(
            pl.col("arrived").dt.epoch("s"), pl.lit(timestamp_field), "source", "outcome", "events"
        ).rows()
        self.state_database.mark_hours_dirty(dirty_hours)
        with self.state_database.connection:
            self.state_database.connection.executemany(
                "DELETE FROM tally WHERE arrived = ? AND clock = ?", {row[:2] for row in rows}
            )
            self.state_database.connection.executemany("INSERT INTO tally VALUES (?, ?, ?, ?, ?)", rows)

    def mark_unread(self, ingest_hours: pl.DataFrame) -> None:
        """Delete the counts of `ingest_hours`, so that they are read again."""
        with self.state_database.connection:
            keys = ingest_hours.select(pl.col("arrived").dt.epoch("s"), "clock").rows()
            for table in ("tally", "census"):
                self.state_database.connection.executemany(f"DELETE FROM {table} WHERE arrived = ? AND clock = ?", keys)

    def invalidate(self, ingest_hours: Iterable[tuple[str, datetime]]) -> None:
        """Mark `ingest_hours`, each a timestamp field and an hour, to be read again. Their counts are kept."""
        self._replace_index_counts(
            [(int(arrived.timestamp()), timestamp_field, NO_INDEX, 0, 0) for timestamp_field, arrived in ingest_hours]
        )

    def record_index_counts(self, index_counts: pl.DataFrame) -> None:
        """Record the cluster's `index_counts` from just before their ingest hours were read."""
        self._replace_index_counts(index_counts.select(pl.col("arrived").dt.epoch("s"), *INDEX_COUNT_COLUMNS).rows())

    def get_index_counts(self, since: datetime, until: datetime) -> pl.DataFrame:
        query = "SELECT * FROM census WHERE arrived >= ? AND arrived < ?"
        rows = self.state_database.connection.execute(query, [since.timestamp(), until.timestamp()]).fetchall()
        return pl.DataFrame(rows, {"arrived": pl.Int64, **INDEX_COUNT_COLUMNS}, orient="row").with_columns(
            ARRIVED_AS_DATETIME
        )

    def list_indices(self) -> list[str]:
        """Return the indices from which events have been read."""
        rows = self.state_database.connection.execute(
            "SELECT DISTINCT index_name FROM census WHERE index_name != ?", [NO_INDEX]
        )
        return [name for (name,) in rows]

    def get_last_legacy_hour(self) -> datetime | None:
        """Return the last ingest hour that release 0.1.0 read, and in which it may have stored duplicates."""
        seconds = self.state_database.get_metadata(MetadataKey.LAST_LEGACY_HOUR)
        return None if seconds is None else datetime.fromtimestamp(seconds, UTC)

    def _replace_index_counts(self, rows: list[tuple[Any, ...]]) -> None:
        if rows:
            with self.state_database.connection as connection:
                connection.execute(
                    "DELETE FROM census WHERE arrived < (SELECT min(arrived) FROM tally)"
                )  # past retention
                connection.executemany("DELETE FROM census WHERE arrived = ? AND clock = ?", {row[:2] for row in rows})
                connection.executemany("INSERT INTO census VALUES (?, ?, ?, ?, ?)", rows)
