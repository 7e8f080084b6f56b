"""Tables derived from activity, partitioned by day. All of them can be rebuilt."""

import shutil
from datetime import date
from enum import StrEnum
from pathlib import Path
from typing import Protocol

import polars as pl

from molehill.atomic_write import atomic_write
from molehill.times import iter_dates


class Table(StrEnum):
    """The derived tables. Each value is a directory name under `derived/`, so it is part of the stored format."""

    # Partitioned by UTC day
    HOURS = "hours"
    WINDOWS = "windows"
    VISITS = "visits"
    QUARTER_HOURS = "quarters"
    # Partitioned by each person's local day
    DAILY_TOTALS = "days"
    HOST_LOGONS = "machines"
    FIRST_VISITS = "firsts"
    PEER_ANOMALIES = "crowds"
    RISK = "risk"
    RISK_STATE = "state"
    # One partition per week, on its Monday
    RECENT_RATES = "recent"
    OLDER_RATES = "older"
    USUAL_TIMES = "times"
    HOST_USERS = "users"
    KNOWN_ENTITIES = "known"
    # The rows that were last published
    SENT_RISK = "sent-risk"
    SENT_PEOPLE = "sent-people"


BASELINE_TABLES = (Table.RECENT_RATES, Table.OLDER_RATES, Table.USUAL_TIMES, Table.HOST_USERS)
SNAPSHOT_TABLES = (*BASELINE_TABLES, Table.KNOWN_ENTITIES, Table.RISK_STATE)  # a partition also applies to later days


class DerivedReader(Protocol):
    """Read-only access to the derived tables."""

    def get(self, table: Table, day: date) -> pl.DataFrame | None: ...

    def list_days(self, table: Table) -> list[date]: ...

    def read_range(self, table: Table, start_day: date, end_day: date, schema: pl.Schema) -> pl.DataFrame:
        """Return the rows of `table` from `start_day` up to `end_day`, in day order, with at least `schema`."""
        partitions = [rows for day in iter_dates(start_day, end_day) if (rows := self.get(table, day)) is not None]
        return pl.concat([schema.to_frame(), *partitions], how="diagonal", parallel=False)

    def get_latest(self, table: Table, before: date) -> pl.DataFrame | None:
        """Return the last partition of `table` earlier than `before`, or None."""
        earlier_days = [day for day in self.list_days(table) if day < before]
        return self.get(table, earlier_days[-1]) if earlier_days else None


class DerivedStore(DerivedReader, Protocol):
    """Read and write access to the derived tables."""

    def put(self, table: Table, day: date, rows: pl.DataFrame) -> None: ...

    def drop(self, table: Table, day: date) -> None: ...

    def put_by_day(self, table: Table, rows: pl.DataFrame) -> None:
        """Partition `rows` by their `day` column and store each partition."""
        for (day,), partition in rows.partition_by("day", as_dict=True).items():
            self.put(table, day, partition)

    def drop_before(self, table: Table, day: date) -> None:
        """Drop the partitions before `day`, except the latest of them: a later day may be built from it."""
        for earlier_day in [stored_day for stored_day in self.list_days(table) if stored_day < day][:-1]:
            self.drop(table, earlier_day)


class MemoryStore(DerivedStore):
    def __init__(self) -> None:
        self._tables: dict[Table, dict[date, pl.DataFrame]] = {}

    def get(self, table: Table, day: date) -> pl.DataFrame | None:
        return self._tables.get(table, {}).get(day)

    def list_days(self, table: Table) -> list[date]:
        return sorted(self._tables.get(table, ()))

    def put(self, table: Table, day: date, rows: pl.DataFrame) -> None:
        self._tables.setdefault(table, {})[day] = rows

    def drop(self, table: Table, day: date) -> None:
        del self._tables[table][day]


class CopyOnWriteStore(MemoryStore):
    """Reads fall through to `base_store`; writes stay in memory."""

    def __init__(self, base_store: DerivedReader) -> None:
        super().__init__()
        self._base_store = base_store

    def get(self, table: Table, day: date) -> pl.DataFrame | None:
        rows = super().get(table, day)
        return self._base_store.get(table, day) if rows is None else rows

    def list_days(self, table: Table) -> list[date]:
        return sorted({*super().list_days(table), *self._base_store.list_days(table)})


class ParquetStore(DerivedStore):
    """A store of Parquet files in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def clear(self) -> None:
        """Delete every subdirectory, including those that are not a `Table`."""
        for path in sorted(self.directory.glob("*/")):
            shutil.rmtree(path)

    def drop_table(self, table: Table) -> None:
        if (self.directory / table).exists():
            shutil.rmtree(self.directory / table)

    def _get_path(self, table: Table, day: date) -> Path:
        return self.directory / table / f"{day}.parquet"

    def get(self, table: Table, day: date) -> pl.DataFrame | None:
        path = self._get_path(table, day)
        return pl.read_parquet(path, glob=False) if path.exists() else None

    def put(self, table: Table, day: date, rows: pl.DataFrame) -> None:
        with atomic_write(self._get_path(table, day)) as temp_path:
            rows.write_parquet(temp_path, compression="lz4", statistics=False)

    def drop(self, table: Table, day: date) -> None:
        self._get_path(table, day).unlink()

    def list_days(self, table: Table) -> list[date]:
        return sorted(date.fromisoformat(path.stem) for path in (self.directory / table).glob("????-??-??.parquet"))
