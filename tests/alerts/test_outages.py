"""Detection of source outages, and the limit on how many are reported."""

from datetime import UTC, datetime

import polars as pl
import pytest

from molehill.activity import ACCEPTED, EVENT_COUNTS_SCHEMA, INVALID_SIZE
from molehill.alerts.outages import MAX_OUTAGES, find_outages
from molehill.config import Settings
from molehill.storage.data_directory import DataDirectory
from molehill.times import HOUR, WEEK

MONDAY = datetime(2026, 3, 2, 9, tzinfo=UTC)


@pytest.fixture
def record_counts(tmp_path):
    """Return a function that records `volumes` (events per hour by source) and returns the ingest counts.

    They are recorded for two hours on each of the four Mondays before MONDAY.
    """

    def record_volumes(volumes, outcome=ACCEPTED):
        data_directory = DataDirectory.from_settings(Settings(data_dir=tmp_path))
        data_directory.initialize()
        hours = [MONDAY - WEEK * week + HOUR * hour for week in range(1, 5) for hour in range(2)]
        rows = [(hour, source, outcome, event_count) for hour in hours for source, event_count in volumes.items()]
        data_directory.ingest_counts.record_ingest(
            "@timestamp", pl.DataFrame(rows, EVENT_COUNTS_SCHEMA, orient="row"), []
        )
        return data_directory.ingest_counts

    return record_volumes


@pytest.mark.parametrize("outcome", [ACCEPTED, INVALID_SIZE])
def test_an_outage_needs_three_missed_active_hours_and_30_missed_events(record_counts, outcome):
    event_counts = record_counts({"large": 10, "small": 9}, outcome)
    outage_sources = [
        [outage.source for outage in find_outages(event_counts, MONDAY + WEEK + HOUR * hour)] for hour in range(3)
    ]
    assert outage_sources == [[], ["large"], ["large", "small"]]


def test_only_the_largest_of_many_outages_are_reported_by_name(record_counts):
    event_counts = record_counts({f"s{n:04}": 10 + n for n in range(2000)})
    expected = [f"s{n:04}" for n in range(2000 - MAX_OUTAGES, 2000)] + ["1,980 more of the sources"]
    assert [outage.source for outage in find_outages(event_counts, MONDAY + WEEK * 2)] == expected
