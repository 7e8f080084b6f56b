"""The data directory: private to its owner, and modified by one process at a time."""

import fcntl
import os
import shutil
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from polars.exceptions import PolarsError

from molehill.atomic_write import atomic_write
from molehill.config import Settings
from molehill.config.models import PeopleSettings
from molehill.crypto.keys import PseudonymKey, require_same_key
from molehill.crypto.parquet import ParquetCodec, is_encrypted
from molehill.errors import InputError, MolehillError
from molehill.identity import tombstones
from molehill.storage.activity_store import ActivityStore
from molehill.storage.derived_store import ParquetStore
from molehill.storage.ingest_counts import IngestCounts
from molehill.storage.outbox import Outbox
from molehill.storage.state_database import StateDatabase

SUBDIRECTORIES = ("activity", "derived", "onnx_models", "damaged")
KEY_ID_FILE = "key-id"
MANAGED_NAMES = {
    *SUBDIRECTORIES,
    KEY_ID_FILE,
    tombstones.TOMBSTONE_FILE,
    "sites",
    "ledger.sqlite",
    "agent.lock",
    "training.lock",
}
DISK_FULL_MESSAGES = ("no space left on device", "disk quota exceeded", "disk is full", "file too large")


class DataDirectory:
    def __init__(self, path: Path, key: PseudonymKey | None = None, people: PeopleSettings | None = None) -> None:
        """Nothing is created until `initialize` or `acquire_lock` is called."""
        self.path, self.key, self.people = path, key, people or PeopleSettings()
        self.activity_store = ActivityStore(path / "activity", ParquetCodec(key))
        self.state_database = StateDatabase(path / "ledger.sqlite")
        self.ingest_counts = IngestCounts(self.state_database)
        self.outbox = Outbox(self.state_database)
        self.derived_store = ParquetStore(path / "derived")
        self.bundle_directory = path / "onnx_models"
        self.damaged_directory = path / "damaged"

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        data_directory = cls(settings.data_dir, PseudonymKey.from_settings(settings), settings.people)
        data_directory._require_same_key()
        return data_directory

    def _require_same_key(self) -> None:
        with suppress(OSError):  # `initialize` reports an unusable directory
            if (self.path / KEY_ID_FILE).exists():
                require_same_key(self.path, (self.path / KEY_ID_FILE).read_text(errors="replace").strip(), self.key)
            elif first_file := next(self.activity_store.directory.rglob("*.parquet"), None):
                if is_encrypted(first_file) != bool(self.key):
                    require_same_key(self.path, None if self.key else "that is lost from key-id", self.key)
            elif self.key and self.state_database.has_documents():
                require_same_key(self.path, None, self.key)

    def initialize(self) -> None:
        """Create the directory and its contents. If it has foreign files, keep its mode: Molehill's are private."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            names, stat_result = {path.name for path in self.path.iterdir()}, self.path.stat()
            has_conflict = (
                names - MANAGED_NAMES
                and names & set(SUBDIRECTORIES)
                and not names & (MANAGED_NAMES - set(SUBDIRECTORIES))
            )
            if stat_result.st_mode & stat.S_ISVTX:
                raise InputError(f"data_dir {self.path} has the sticky bit set; use a dedicated directory.")
            if has_conflict:
                raise InputError(
                    f"data_dir {self.path} is not a Molehill data directory but contains "
                    f"{', '.join(sorted(names & set(SUBDIRECTORIES)))}; use a dedicated directory."
                )
            if names <= MANAGED_NAMES and stat_result.st_uid == os.geteuid():
                self.path.chmod(0o700)
            if not self.state_database.path.exists():
                self.state_database.close()
                self.state_database.path.touch(0o600)
            for name in SUBDIRECTORIES:
                (self.path / name).mkdir(mode=0o700, exist_ok=True)
            if self.key and not (self.path / KEY_ID_FILE).exists():
                with atomic_write(self.path / KEY_ID_FILE) as temp_path:
                    temp_path.write_text(self.key.id)
        except OSError as error:
            raise InputError(f"data_dir is {self.path}, which cannot be used: {error.strerror}") from error

    @contextmanager
    def acquire_lock(self, purpose: str = "agent") -> Iterator[None]:
        """Hold the exclusive lock for `purpose`. The OS releases it when the process exits, also after a crash."""
        self.initialize()
        path = self.path / f"{purpose}.lock"
        with (
            self.translate_storage_errors(),
            os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "w") as lock_file,
        ):
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise MolehillError(f"Another Molehill {purpose} is using {self.path}; only one may.") from None
            yield

    @contextmanager
    def translate_storage_errors(self) -> Iterator[None]:
        """Convert disk, file and SQLite errors to MolehillError."""
        try:
            yield
        except (OSError, sqlite3.DatabaseError, PolarsError) as error:
            if any(message in str(error).lower() for message in DISK_FULL_MESSAGES):
                raise MolehillError(
                    f"The disk that holds {self.path} is full. Nothing is lost: free some space, and the next run "
                    "carries on."
                ) from error
            if type(error) is sqlite3.DatabaseError:
                raise MolehillError(
                    f"{self.state_database.path} is damaged: {error}. `molehill run` recovers it."
                ) from error
            if isinstance(error, OSError | sqlite3.OperationalError):
                raise MolehillError(f"A file in {self.path} cannot be used: {error}") from error
            raise


def delete_temp_files(data_directory: DataDirectory) -> None:
    for temp_path in [
        *data_directory.activity_store.directory.rglob(".*.draft"),
        *data_directory.derived_store.directory.rglob(".*.draft"),
    ]:
        temp_path.unlink()


def delete_temp_directories(data_directory: DataDirectory, pattern: str) -> None:
    """Delete the temporary directories matching `pattern` that a killed process left."""
    for temp_directory in data_directory.path.glob(pattern):
        shutil.rmtree(temp_directory)
