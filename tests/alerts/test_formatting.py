"""Time spans in an alert's text."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from molehill.alerts.formatting import format_local_time, format_time_range


@pytest.mark.parametrize(
    ("start", "zone", "expected"),
    [
        ("2026-06-01T00:00Z", "Europe/Berlin", "02:00 and 03:00"),
        ("2026-06-01T21:00Z", "Europe/Berlin", "23:00 and 24:00"),
        ("2026-10-24T23:00Z", "Europe/Berlin", "01:00 (UTC+02:00) and 02:00 (UTC+02:00)"),
        ("2026-10-25T00:00Z", "Europe/Berlin", "02:00 (UTC+02:00) and 02:00 (UTC+01:00)"),
        ("2026-10-25T01:00Z", "Europe/Berlin", "02:00 (UTC+01:00) and 03:00 (UTC+01:00)"),
        ("2026-03-29T00:00Z", "Europe/Berlin", "01:00 (UTC+01:00) and 03:00 (UTC+02:00)"),
        ("2026-11-01T04:00Z", "America/Havana", "00:00 (UTC-04:00) and 00:00 (UTC-05:00)"),
    ],
)
def test_a_span_has_utc_offsets_only_around_a_clock_change(start, zone, expected):
    start = datetime.fromisoformat(start)
    assert format_time_range(start, start + timedelta(hours=1), ZoneInfo(zone)).startswith(
        f"between {expected} {zone} on "
    )


def test_a_time_in_the_repeated_hour_has_its_utc_offset():
    assert "02:30 (UTC+01:00) Europe/Berlin" in format_local_time(
        datetime.fromisoformat("2026-10-25T01:30Z"), "Europe/Berlin"
    )
