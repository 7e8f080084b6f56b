"""Cache of model labels and pending sites, as small Parquet files in the data directory.

Tasks only add files, so several machines can share the directory. The agent merges the files after each ingest.
"""

import json
import shutil
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Literal, Self
from uuid import uuid4

import polars as pl

from molehill.atomic_write import atomic_write
from molehill.config.models import SiteSettings
from molehill.crypto.keys import PseudonymKey
from molehill.crypto.parquet import ParquetCodec
from molehill.errors import InputError
from molehill.url_categories.categories import get_enabled_labels, load_packaged_yaml

CACHE_FORMAT = 1  # increment it also when a change to the code would change labels

CacheTable = Literal["labels", "asked", "waiting", "passed"]
CACHE_SCHEMAS: dict[CacheTable, pl.Schema] = {
    "labels": pl.Schema({"key": pl.UInt64(), "label": pl.String()}),
    # Model requests of this cycle. `label` is null for an invalid response.
    "asked": pl.Schema({"key": pl.UInt64(), "label": pl.String(), "seconds": pl.Float64(), "fault": pl.String()}),
    # Sites whose stored visits have no label yet.
    "waiting": pl.Schema({"target": pl.String(), "day": pl.Date(), "count": pl.Int64()}),
    # Pages that this cycle did not reach. They cannot be queued, since their paths and text are not stored.
    "passed": pl.Schema({"key": pl.UInt64()}),
}


def compute_cache_keys(pages: pl.Series) -> pl.Series:
    """Return a stable 64-bit hash of each of `pages`. The Polars hash may change between versions."""
    return pl.Series("key", [int.from_bytes(sha256(page.encode()).digest()[:8]) for page in pages], pl.UInt64)


class LabelCache:
    def __init__(self, directory: Path, key: PseudonymKey | None = None) -> None:
        self.directory, self._codec = directory, ParquetCodec(key)
        self._loaded_files: dict[Path, pl.DataFrame] = {}

    @classmethod
    def from_settings(cls, settings: SiteSettings, data_dir: Path, key: PseudonymKey | None = None) -> Self:
        """Return the cache for `settings`. Each combination of model and labels has a separate directory."""
        model_identity = [
            settings.model,
            str(settings.folder),
            settings.url,
            get_enabled_labels(settings),
            load_packaged_yaml("topics"),
        ]
        name = f"v{CACHE_FORMAT}-{sha256(json.dumps(model_identity).encode()).hexdigest()[:16]}"
        return cls(data_dir.absolute() / "sites" / name, key)

    def read(self, table: CacheTable) -> pl.DataFrame:
        """Return the rows of `table`. A corrupt file is treated as empty, so its sites are classified again."""
        paths = self._list_files(table)
        for path in set(paths) - self._loaded_files.keys():
            with suppress(OSError, InputError, pl.exceptions.PolarsError):
                self._loaded_files[path] = self._codec.read(path).match_to_schema(CACHE_SCHEMAS[table])
        return pl.concat(
            [
                CACHE_SCHEMAS[table].to_frame(),
                *(self._loaded_files[path] for path in paths if path in self._loaded_files),
            ]
        )

    def append(self, table: CacheTable, rows: pl.DataFrame) -> None:
        if len(rows):
            for directory in (self.directory.parent, self.directory):
                directory.mkdir(mode=0o700, exist_ok=True)
            with atomic_write(self.directory / f"{table}-{uuid4().hex}.parquet") as temp_path:
                self._codec.write(rows.select(CACHE_SCHEMAS[table].names()), temp_path)

    def replace(self, table: CacheTable, rows: pl.DataFrame | None = None) -> None:
        old_paths = [*self.directory.glob(f"*{table}-*")]  # including temporary files that a crash left
        if rows is not None:
            self.append(table, rows)
        for path in old_paths:
            path.unlink()

    def delete_stale_caches(self, *, include_current: bool) -> None:
        """Delete the caches of other models and label sets, and this one too if `include_current`."""
        for directory in set(self.directory.parent.glob("v*-*")) - (set() if include_current else {self.directory}):
            shutil.rmtree(directory)

    def _list_files(self, table: CacheTable) -> list[Path]:
        try:
            return sorted(self.directory.glob(f"{table}-*.parquet"))
        except OSError:  # another user may run a backtest with the agent's config
            return []
