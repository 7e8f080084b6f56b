"""Convert the logs of the CERT Insider Threat Test Dataset, releases 4.2 to 6.2, to ECS events."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from molehill.activity import TIME_DTYPE
from molehill.errors import InputError
from molehill.sources.files.csv import CsvHeader, parse_byte_size, stream_table
from molehill.sources.files.streams import LINE_COLUMN, LineErrors, normalize_file_name
from molehill.sources.profiles import TIME_FIELD
from molehill.sources.timestamps import parse_times

CERT_DATE_FORMAT = "%m/%d/%Y %H:%M:%S"
COMMON_FIELDS = {"date": TIME_FIELD, "user": "user.name", "pc": "host.name"}
LOG_SPECIFIC_FIELDS = {
    "to": "email.to.address",
    "cc": "email.cc.address",
    "bcc": "email.bcc.address",
    "from": "email.from.address",
    "size": "email.size",
    "filename": "file.path",
    "url": "url.full",
}
CERT_COLUMNS = (*COMMON_FIELDS, *LOG_SPECIFIC_FIELDS, "activity", "to_removable_media")
ACTIONS = {
    "logon": {"logon": "logon", "logoff": "logoff"},
    "device": {"connect": "device_connect", "disconnect": "device_disconnect"},
    "email": {"send": "email_sent", "view": "email_read", "receive": "receive"},
    "http": {"www visit": "web", "www download": "web", "www upload": "web"},
    "file": {
        "file open": "file_access",
        "file write": "file_write",
        "file copy": "file_write",
        "file delete": "file_delete",
    },
}
# Release 4.2 has no activity column in these logs, since each has one type of event.
DEFAULT_ACTIONS = {"email": "email_sent", "http": "web", "file": "file_to_device"}
CATEGORIES = {"logon": "authentication", "device": "host", "email": "email", "http": "web", "file": "file"}
LOG_TYPE_BY_COLUMN = {"url": "http", "filename": "file", "to": "email"}


def is_cert_header(header: CsvHeader) -> bool:
    return COMMON_FIELDS.keys() <= set(header.names)


def read_cert_events(
    path: Path, header: CsvHeader, line_errors: LineErrors, text_field: str | None = None
) -> Iterator[pl.DataFrame]:
    """Yield a CERT log as flattened ECS events. Its timestamps have no time zone and are read as UTC."""
    content_fields = {"content": text_field} if text_field and "url" in header.names else {}
    for rows in stream_table(path, header, [*CERT_COLUMNS, *content_fields], line_errors):
        if rows.is_empty():
            continue
        log_type = _detect_log_type(path, rows)
        action = _map_action(log_type, rows.columns)
        rows = rows.with_columns(action.alias("event.action"), date=parse_cert_times(rows["date"], path))
        if "size" in rows and rows["size"].cast(pl.Int64, strict=False).has_nulls():
            rows = rows.with_columns(parse_byte_size(pl.col("size")))
        for row in rows.filter(pl.col("event.action").is_null()).iter_rows(named=True):
            line_errors.add(
                row[LINE_COLUMN], f"activity is {row['activity']!r}; it must be one of {', '.join(ACTIONS[log_type])}"
            )
        yield rows.drop_nulls("event.action").select(
            LINE_COLUMN,
            "event.action",
            pl.lit(f"cert.{log_type}").alias("event.dataset"),
            pl.lit(CATEGORIES[log_type]).alias("event.category"),
            *(
                pl.col(name).alias(field)
                for name, field in (COMMON_FIELDS | LOG_SPECIFIC_FIELDS | content_fields).items()
                if name in rows
            ),
        )


def parse_cert_times(text: pl.Series, path: Path) -> pl.Series:
    """Parse with CERT_DATE_FORMAT, which is fastest. Fall back to other formats, as saved by a spreadsheet."""
    times = text.str.to_datetime(CERT_DATE_FORMAT, time_unit="us", strict=False, cache=False).cast(TIME_DTYPE)
    is_valid = not times.has_nulls() and times.dt.year().ge(1000).all()
    return times if is_valid else parse_times(text, str(path), month_first=True)


def _detect_log_type(path: Path, rows: pl.DataFrame) -> str:
    """Return the log's type. Logon and device logs have equal columns, so the file name or activities decide."""
    if log_types := [log_type for column, log_type in LOG_TYPE_BY_COLUMN.items() if column in rows]:
        return log_types[0]
    name = normalize_file_name(path).stem
    if name in DEFAULT_ACTIONS or "activity" not in rows:
        raise InputError(f"{path}: no log of CERT's has only the columns {', '.join(rows.drop(LINE_COLUMN).columns)}")
    return name if name in ACTIONS else "device" if rows["activity"].str.contains("(?i)connect").any() else "logon"


def _map_action(log_type: str, columns: list[str]) -> pl.Expr:
    if "activity" not in columns:
        return pl.lit(DEFAULT_ACTIONS[log_type])
    action = pl.col("activity").str.to_lowercase().replace_strict(ACTIONS[log_type], default=None)
    if "to_removable_media" not in columns:
        return action
    is_to_device = pl.col("to_removable_media").str.to_lowercase().is_in(["true", "1"]) & (action == "file_write")
    return pl.when(is_to_device).then(pl.lit("file_to_device")).otherwise(action)
