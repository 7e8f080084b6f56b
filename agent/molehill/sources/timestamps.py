"""Parse timestamps and dates in the formats of logs and spreadsheets."""

from datetime import UTC, datetime

import polars as pl

from molehill.activity import TIME_DTYPE
from molehill.errors import InputError

MIN_TIMESTAMP, MAX_TIMESTAMP = datetime(1973, 3, 4, tzinfo=UTC), datetime(2200, 1, 1, tzinfo=UTC)
NUMERIC_DATE_PATTERN = r"^([0-9]{1,2})[/-]([0-9]{1,2})[/-]([0-9]{4})\b"
DATE_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%B %d %Y", "%d %B %Y", "%d-%B-%Y", "%Y%m%d")
TIME_FORMATS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p")
TIMESTAMP_FORMATS = [
    f"{date} {time}{offset}" for date in DATE_FORMATS for time in TIME_FORMATS for offset in ("%#z", "")
] + [*DATE_FORMATS]
DATE_FORMAT_HINT = "write dates as YYYY-MM-DD"
TIME_ZONE_PATTERN = r"(?i):\d\d[.\d]*( ?[AP]M)?\s*(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)$"
ISO_FORMAT = "%Y-%m-%dT%H:%M:%S%.fZ"


def parse_event_times(field: pl.Series) -> pl.Series:
    """Convert datetimes, epoch numbers or text to UTC timestamps. Invalid values become null."""
    if field.dtype == pl.List:
        field = field.list.min() if (field.list.len() > 1).any() else field.list.first()
    if field.dtype.is_temporal():
        times = field.cast(TIME_DTYPE)
    elif field.dtype.is_numeric():
        times = _parse_epoch(field)
    else:
        text = field.cast(pl.String)
        times = _parse_text(text, "UTC")
        if times.null_count() > text.null_count():
            times = times.fill_null(_parse_epoch(text))
    return pl.select(pl.when(times.is_between(MIN_TIMESTAMP, MAX_TIMESTAMP)).then(times)).to_series()


def parse_times(text: pl.Series, location: str, time_zone: str = "UTC", *, month_first: bool = False) -> pl.Series:
    """Parse `text` to UTC timestamps, null where invalid. Values without a time zone are in `time_zone`.

    Whether 03/04/2025 is in March or April is inferred from the other values, unless `month_first` is set. If it
    remains ambiguous, raise an InputError that starts with `location`. 03.04.2025 is always in April.
    """
    text = text.str.strip_chars().str.replace(r"^(\d{1,2})\.(\d{1,2})\.(\d{4})\b", "${3}-${2}-${1}")
    first, second = text.str.extract_groups(NUMERIC_DATE_PATTERN).struct.unnest().cast(pl.Int16).get_columns()[:2]
    day_first_dates = text.filter(first.is_between(13, 31) & (second <= 12))
    month_first_dates = text.filter(second.is_between(13, 31) & (first <= 12))
    ambiguous = text.filter((first != second) & (first <= 12) & (second <= 12))
    if month_first:
        if len(day_first_dates) > len(month_first_dates):
            raise InputError(
                f"{location}: {day_first_dates[0]!r} has the day first, but the month must be; {DATE_FORMAT_HINT}"
            )
    elif len(day_first_dates) and len(month_first_dates):
        raise InputError(
            f"{location}: {day_first_dates[0]!r} and {month_first_dates[0]!r} put day and month in different "
            f"orders; {DATE_FORMAT_HINT}"
        )
    elif len(ambiguous) and not (len(day_first_dates) or len(month_first_dates)):
        raise InputError(f"{location}: {ambiguous[0]!r} is ambiguous, day or month may be first; {DATE_FORMAT_HINT}")
    replacement = "${3}-${1}-${2}" if month_first or len(month_first_dates) else "${3}-${2}-${1}"
    times = _parse_text(text.str.replace(NUMERIC_DATE_PATTERN, replacement), time_zone)
    return pl.select(pl.when(times.dt.year() >= 1000).then(times)).to_series()


def _parse_epoch(field: pl.Series) -> pl.Series:
    """Parse epoch milliseconds, or seconds where milliseconds would be before MIN_TIMESTAMP."""
    number = field.cast(pl.Float64, strict=False)
    micros = pl.when(number < MIN_TIMESTAMP.timestamp() * 1000).then(number * 1e6).otherwise(number * 1000)
    return pl.select(micros.round().cast(pl.Int64, strict=False).cast(TIME_DTYPE)).to_series()


def _parse_text(text: pl.Series, time_zone: str) -> pl.Series:
    """Parse `text` with ISO_FORMAT, then the remaining values with each of TIMESTAMP_FORMATS."""
    times = text.str.to_datetime(ISO_FORMAT, time_unit="us", strict=False).cast(TIME_DTYPE)
    if times.null_count() == text.null_count():
        return times
    unparsed = text.filter(times.is_null()).drop_nulls().unique()
    parsed_frames = []
    cleaned = unparsed.str.replace_all(r"(\d)[Tt](\d)", "$1 $2").str.replace_all(r"[\s,@]+", " ").str.strip_chars()
    remaining = pl.DataFrame({"text": unparsed, "cleaned": cleaned.str.replace(r"(?i) ?(Z|UTC|GMT)$", "+00:00")})
    # A format's %Y would also take 25 as a year.
    remaining = remaining.filter(
        pl.col("cleaned").str.contains(r"(^|[ -])[12]\d{3}") & ~pl.col("cleaned").str.contains(r"^\d{9}")
    )
    for timestamp_format in TIMESTAMP_FORMATS:
        if remaining.is_empty():
            break
        time = pl.col("cleaned").str.to_datetime(timestamp_format, time_unit="us", strict=False)
        if not timestamp_format.endswith("z"):
            time = time.dt.replace_time_zone(time_zone, ambiguous="earliest", non_existent="null")
        remaining = remaining.with_columns(time=time.dt.convert_time_zone("UTC"))
        parsed_frames.append(remaining.drop_nulls("time"))
        remaining = remaining.filter(pl.col("time").is_null())
    if not parsed_frames:
        return times
    parsed = pl.concat(parsed_frames)
    return times.fill_null(text.replace_strict(parsed["text"], parsed["time"], default=None, return_dtype=TIME_DTYPE))
