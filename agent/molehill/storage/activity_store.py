"""The activity store, from which all other tables are derived, and the account registry."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import date, datetime
from pathlib import Path

import polars as pl

from molehill.activity import ACTIVITY_SCHEMA, aggregate_by_quarter_hour
from molehill.atomic_write import atomic_write
from molehill.crypto.parquet import ParquetCodec
from molehill.identity.accounts import REGISTRY_SCHEMA

PARQUET_METADATA = {"molehill.format": "1"}
FILE_TIMESTAMP_FIELD = "files"  # the `timestamp_field` value of activity imported from files
ACTIVITY_KEY_COLUMNS = [
    "fixed_detail",
    *(name for name in ACTIVITY_SCHEMA if name not in ("detail", "bytes", "count", "arrived")),
]


def add_activity_key[Frame: (pl.DataFrame, pl.LazyFrame)](activity: Frame) -> Frame:
    """Add the key column `fixed_detail`. It is null for a web visit, because a site's label may change."""
    return activity.with_columns(fixed_detail=pl.when(pl.col("activity") != "web").then("detail"))


def subtract_activity(activity: pl.LazyFrame, known: pl.LazyFrame, *extra_keys: str) -> pl.LazyFrame:
    """Return the multiset difference of aggregated `activity` and `known`.

    Rows that are equal in ACTIVITY_KEY_COLUMNS and `extra_keys` are treated as the same events.
    """
    key_columns = [*ACTIVITY_KEY_COLUMNS, *extra_keys]
    known_totals = (
        add_activity_key(known)
        .group_by(key_columns)
        .agg(known_bytes=pl.col("bytes").sum(), known_count=pl.col("count").sum())
    )
    remainders = ((pl.col(name) - pl.col(f"known_{name}").fill_null(0)).clip(0) for name in ("bytes", "count"))
    return (
        add_activity_key(activity)
        .group_by(key_columns)
        .agg(pl.col("bytes", "count").sum(), pl.col({"arrived", "detail"} - set(extra_keys)).min())
        .join(known_totals, on=key_columns, how="left", nulls_equal=True)
        .with_columns(remainders)
        .filter(pl.col("count") > 0)
        .select(ACTIVITY_SCHEMA.names())
    )


def merge_activity(stored: pl.DataFrame, incoming: pl.DataFrame) -> pl.DataFrame:
    """Return the multiset union of `stored` and `incoming`."""
    return (
        aggregate_by_quarter_hour(pl.concat([stored, subtract_activity(incoming.lazy(), stored.lazy()).collect()]))
        if len(stored)
        else incoming
    )


@dataclass(frozen=True)
class ActivityStore:
    """A directory for each UTC day of activity, with a file for each ingest hour and timestamp field."""

    directory: Path
    codec: ParquetCodec = field(default_factory=ParquetCodec)

    def with_absolute_path(self) -> ActivityStore:
        """Return a copy with an absolute `directory`, for tasks that have another working directory."""
        return ActivityStore(self.directory.absolute(), self.codec)

    def replace_hours(
        self, timestamp_field: str, activity: pl.DataFrame, old_files: pl.DataFrame | None = None
    ) -> None:
        """Overwrite the files of the ingest hours in aggregated `activity`, so that no event counts twice.

        Those of `old_files`, rows of `list_hour_files`, that get no activity are deleted.
        """
        unused = set() if old_files is None else {self.get_path(*row) for row in old_files.rows()}
        for path, partition in self._partition_by_file(timestamp_field, activity):
            self._write_file(path, partition)
            unused.discard(path)
        for path in unused:
            path.unlink(missing_ok=True)

    def merge_hours(self, timestamp_field: str, activity: pl.DataFrame) -> None:
        """Merge aggregated `activity` into its ingest hours, so that repeated or overlapping input counts once."""
        for path, partition in self._partition_by_file(timestamp_field, activity):
            self._write_file(path, merge_activity(self.codec.read(path), partition) if path.exists() else partition)

    def rewrite_days(self, days: Iterable[date], transform: Callable[[pl.DataFrame], pl.DataFrame]) -> None:
        """Apply `transform` to each file of `days`. Delete files and directories that become empty."""
        for day in days:
            for path in self.list_files(day):
                if (after := transform(before := self.codec.read(path))).is_empty():
                    path.unlink()
                elif not after.equals(before):
                    self._write_file(path, aggregate_by_quarter_hour(after))
            if not self.list_files(day):
                shutil.rmtree(self.directory / str(day), ignore_errors=True)

    def _partition_by_file(self, timestamp_field: str, activity: pl.DataFrame) -> Iterator[tuple[Path, pl.DataFrame]]:
        by_file = activity.with_columns(day=pl.col("time").dt.date()).partition_by("day", "arrived", as_dict=True)
        return (
            (self.get_path(day, timestamp_field, arrived), partition.drop("day"))
            for (day, arrived), partition in by_file.items()
        )

    def _write_file(self, path: Path, activity: pl.DataFrame) -> None:
        with atomic_write(path) as temp_path:
            self.codec.write(activity, temp_path, compression_level=1, metadata=PARQUET_METADATA)

    def get_path(self, day: date, timestamp_field: str, arrived: datetime) -> Path:
        return self.directory / str(day) / f"{arrived:%Y%m%dT%H}-{timestamp_field.lstrip('@')}.parquet"

    def list_days(self) -> list[date]:
        return sorted(date.fromisoformat(path.name) for path in self.directory.glob("????-??-??"))

    def list_files(self, day: date) -> list[Path]:
        return sorted((self.directory / str(day)).glob("*.parquet"))

    def list_hour_files(self) -> pl.DataFrame:
        """Return the `day`, `clock` and `arrived` of every file."""
        rows = [(day, path.stem) for day in self.list_days() for path in self.list_files(day)]
        return pl.DataFrame(rows, {"day": pl.Date, "stem": pl.String}, orient="row").select(
            "day",
            clock=pl.col("stem").str.slice(12).replace("timestamp", "@timestamp"),
            arrived=(pl.col("stem").str.head(11) + "00").str.to_datetime(
                "%Y%m%dT%H%M", time_unit="us", time_zone="UTC"
            ),
        )

    def read_files(self, files: pl.DataFrame, *conditions: pl.Expr) -> pl.DataFrame:
        """Return the activity that meets `conditions` in `files`, which are rows of `list_hour_files`."""
        paths = [path for row in files.rows() if (path := self.get_path(*row)).exists()]
        return self.codec.scan(paths).filter(True, *conditions).collect() if paths else ACTIVITY_SCHEMA.to_frame()

    def scan(self, *days: date) -> pl.LazyFrame:
        """Scan the activity of `days`. Events read both from files and from the cluster count once."""
        files = [path for day in days for path in self.list_files(day)]
        imported = {path for path in files if path.stem.endswith(f"-{FILE_TIMESTAMP_FIELD}")}
        if 0 < len(imported) < len(files):
            live = self.codec.scan([path for path in files if path not in imported])
            return pl.concat([live, subtract_activity(self.codec.scan(sorted(imported)), live)])
        return self.codec.scan(files) if files else ACTIVITY_SCHEMA.to_frame().lazy()

    def count_rows(self, day: date) -> int:
        """Return the row count of `day`, from the Parquet footers."""
        return self.codec.scan(files).select(pl.len()).collect().item() if (files := self.list_files(day)) else 0

    def iter_batches(self, hours: list[datetime], batch_rows: int = 2_000_000) -> Iterator[pl.DataFrame]:
        """Yield the activity of the sorted `hours`, in batches of whole hours and about `batch_rows` rows."""
        buffer: list[pl.DataFrame] = []
        for day in dict.fromkeys(hour.date() for hour in hours):
            day_hours = [hour for hour in hours if hour.date() == day]
            hours_per_read = max(1, 24 * batch_rows // max(self.count_rows(day), 1))
            for offset in range(0, len(day_hours), hours_per_read):
                buffer.append(self._read_hours(day, day_hours[offset : offset + hours_per_read]))
                if sum(map(len, buffer)) >= batch_rows // 2:
                    yield pl.concat(buffer)
                    buffer = []
        if buffer:
            yield pl.concat(buffer)

    def _read_hours(self, day: date, hours: list[datetime]) -> pl.DataFrame:
        time = pl.col("time")
        # The range predicate lets Parquet's statistics rule out the files of other hours.
        is_in_range = time.is_between(hours[0], hours[-1].replace(minute=59))
        return self.scan(day).filter(is_in_range).filter(time.dt.hour().is_in([hour.hour for hour in hours])).collect()

    def read_registry(self) -> pl.DataFrame:
        path = self.directory / "register.parquet"
        return self.codec.read(path) if path.exists() else REGISTRY_SCHEMA.to_frame()

    def write_registry(self, registry: pl.DataFrame) -> None:
        with atomic_write(self.directory / "register.parquet") as temp_path:
            self.codec.write(registry, temp_path, metadata=PARQUET_METADATA)
