"""Helpers that read the same events from a server and as a file, and compare the results."""

from datetime import UTC, datetime, timedelta

import polars as pl
from polars.testing import assert_frame_equal

from molehill.activity import ActivityBatch, aggregate_by_quarter_hour
from molehill.config.models import ReadingSettings
from molehill.sources.cluster.reader import ClusterReader
from molehill.sources.cluster.scope import TIMESTAMP_FIELDS
from molehill.sources.duplicates import HashSet, drop_duplicates
from molehill.sources.flatten import flatten_events
from molehill.sources.normalize import normalize_events
from molehill.sources.profiles import TIME_FIELD, load_profiles
from molehill.sources.timestamps import parse_event_times

START, HOUR = datetime(2025, 3, 3, 9, tzinfo=UTC), timedelta(hours=1)
PROFILES = load_profiles()
KEYWORD_MAPPINGS = {"dynamic_templates": [{"words": {"match_mapping_type": "string", "mapping": {"type": "keyword"}}}]}


def format_minute(minute):
    """Return the ISO timestamp `minute` minutes after START."""
    return (START + timedelta(minutes=minute)).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def make_web_event(minute=0, user="Ann", site="a.example", **fields):
    """Return a web request event. In the keys of `fields`, `__` stands for a dot; a value of None omits the field."""
    event = {
        "@timestamp": format_minute(minute),
        "event.ingested": format_minute(minute),
        "event.dataset": "proxy.log",
        "event.category": ["web"],
        "user.name": user,
        "host.name": "pc1",
        "url.domain": site,
        "http.request.bytes": 100,
    } | {name.replace("__", "."): value for name, value in fields.items()}
    return {name: value for name, value in event.items() if value is not None}


def create_reader(cluster, indices=("logs-*",), **reading):
    return ClusterReader(cluster, list(indices), ReadingSettings(**reading), PROFILES)


def read_from_server(reader, since=START, until=START + HOUR, **options):
    return ActivityBatch.concat(
        batch for timestamp_field in TIMESTAMP_FIELDS for batch in reader.read(timestamp_field, since, until, **options)
    )


def normalize_documents(events):
    """Normalize `events` as the file reader does."""
    table = flatten_events(events, PROFILES.fields)
    if TIME_FIELD in table:
        table = table.with_columns(parse_event_times(table[TIME_FIELD]).alias(TIME_FIELD))
    originals, duplicates = drop_duplicates(table, PROFILES, HashSet())
    return ActivityBatch.concat([normalize_events(originals, PROFILES), duplicates])


def assert_same_batches(actual, expected):
    """Assert that two batches are equal as stored, ignoring the ingest hour, which files do not have."""
    activities = (aggregate_by_quarter_hour(batch.activity.with_columns(arrived=START)) for batch in (actual, expected))
    event_counts = (
        batch.event_counts.group_by("source", "outcome").agg(pl.col("events").sum()) for batch in (actual, expected)
    )
    assert_frame_equal(*activities, check_row_order=False)
    assert_frame_equal(*event_counts, check_row_order=False)
