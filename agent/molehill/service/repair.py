"""Find corrupt files in the data directory, quarantine them and schedule the rebuilding of their contents."""

import sqlite3
from collections.abc import Iterator
from datetime import UTC, date, datetime
from pathlib import Path

import polars as pl

from molehill.crypto.parquet import is_encrypted, read_ciphertext
from molehill.identity.accounts import REGISTRY_SCHEMA, register_accounts
from molehill.sources.cluster.scope import TIMESTAMP_FIELDS
from molehill.storage.data_directory import DataDirectory
from molehill.storage.metadata import MetadataKey


def may_indicate_corruption(error: BaseException) -> bool:
    return isinstance(error, pl.exceptions.PolarsError | pl.exceptions.PanicException | sqlite3.DatabaseError | OSError)


def repair_data_directory(data_directory: DataDirectory, today: date) -> Iterator[str]:
    """Verify every file, which is slow, and yield a message for each repair.

    A file is moved only after its repair is recorded, so that an interruption loses no repair.
    """
    state_database, activity_store = data_directory.state_database, data_directory.activity_store

    def quarantine_file(path: Path, hint: str) -> str:
        destination = (
            data_directory.damaged_directory / str(today) / "-".join(path.relative_to(data_directory.path).parts)
        )
        destination.parent.mkdir(exist_ok=True)
        path.replace(destination)
        return f"{path} was damaged, and is now {destination}. {hint}"

    if not is_database_intact(data_directory):
        state_database.close()
        yield quarantine_file(state_database.path, "It is recovered from the cluster.")
        data_directory.initialize()
    for path in (
        path for day in activity_store.list_days() for path in activity_store.list_files(day) if not is_readable(path)
    ):
        ingest_hour = datetime.strptime(path.name[:11], "%Y%m%dT%H").replace(tzinfo=UTC)
        hint = "It came from files: give them to `molehill backfill` again."
        state_database.invalidate_derived_tables()
        if timestamp_fields := [field for field in TIMESTAMP_FIELDS if field.lstrip("@") in path.name]:
            hint = f"What arrived at {ingest_hour:%Y-%m-%d %H:%M} UTC is read again, if the cluster still has it."
            data_directory.ingest_counts.invalidate((field, ingest_hour) for field in timestamp_fields)
            state_database.update_checkpoint(
                read_until=min(state_database.checkpoint.read_until or ingest_hour, ingest_hour)
            )
        yield quarantine_file(path, hint)
    if (path := activity_store.directory / "register.parquet").exists() and not is_readable(path):
        registry = REGISTRY_SCHEMA.to_frame()
        for day in activity_store.list_days():
            registry = register_accounts(registry, activity_store.scan(day).collect())
        yield quarantine_file(path, "It is rebuilt from stored activity.")
        activity_store.write_registry(registry)
    if corrupt_paths := [
        path for path in data_directory.derived_store.directory.rglob("*.parquet") if not is_readable(path)
    ]:
        state_database.invalidate_derived_tables()
        yield f"{corrupt_paths[0]} was damaged, so derived tables are rebuilt from stored activity."
    state_database.set_metadata(MetadataKey.CORRUPTION_SUSPECTED, False)


def is_readable(path: Path) -> bool:
    try:
        read_ciphertext(path) if is_encrypted(path) else pl.read_parquet(path, glob=False)
    except PermissionError:
        raise
    except OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException:
        return False
    return True


def is_database_intact(data_directory: DataDirectory) -> bool:
    try:
        return bool(data_directory.state_database.connection.execute("PRAGMA integrity_check").fetchone() == ("ok",))
    except sqlite3.OperationalError:  # locked, disk full or permission denied: not corruption
        raise
    except sqlite3.DatabaseError:
        return False
