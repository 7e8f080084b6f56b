"""Time constants, and conversions between hours, days and timestamps."""

from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta, tzinfo

HOUR, DAY, WEEK = timedelta(hours=1), timedelta(days=1), timedelta(weeks=1)


def get_midnight(day: date, zone: tzinfo = UTC) -> datetime:
    return datetime.combine(day, time(), zone)


def floor_to_hour(timestamp: datetime) -> datetime:
    """Truncate `timestamp` to the hour in UTC, also if its time zone has a half-hour offset."""
    return timestamp.astimezone(UTC).replace(minute=0, second=0, microsecond=0)


def iter_dates(since: date, until: date) -> Iterator[date]:
    """Yield the days from `since` up to, and not including, `until`."""
    return (since + DAY * offset for offset in range((until - since).days))


def list_hours(days: list[date]) -> list[datetime]:
    """Return the start of each UTC hour of `days`."""
    return [get_midnight(day) + HOUR * hour for day in days for hour in range(24)]


def format_timestamp(timestamp: datetime) -> str:
    return f"{timestamp.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
