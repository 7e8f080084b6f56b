"""Helpers that normalize an event or read a file, and compare the result."""

from functools import cache

import polars as pl

from molehill.activity import ActivityBatch
from molehill.sources.files.reader import read_paths
from molehill.sources.flatten import flatten_events
from molehill.sources.normalize import normalize_events
from molehill.sources.profiles import load_profiles

TIMESTAMP = "2025-03-04T10:11:12.345Z"
load_builtin_profiles = cache(load_profiles)


def normalize_event(event, profiles=None):
    """Return the activity row of `event`, or its skip reason."""
    profiles = profiles or load_builtin_profiles()
    batch = normalize_events(flatten_events([{"@timestamp": TIMESTAMP, **event}], profiles.fields), profiles)
    assert batch.event_counts["events"].sum() == 1
    return batch.activity.row(0, named=True) if len(batch.activity) else batch.event_counts["outcome"].item()


def assert_normalizes_to(event, expected):
    """Assert that `event` has the columns of the dict `expected`, or a skip reason containing the string `expected`."""
    actual = normalize_event(event)
    if isinstance(expected, str):
        assert isinstance(actual, str) and expected in actual, actual
    else:
        assert isinstance(actual, dict), actual
        assert {name: actual[name] for name in expected} == expected


def read_batch(*paths, **options):
    return ActivityBatch.concat(read_paths(paths, load_builtin_profiles(), **options))


def get_sorted_rows(batch):
    return batch.activity.sort(pl.all()).rows()


def count_outcomes(batch):
    return dict(batch.event_counts.group_by("outcome").agg(pl.col("events").sum()).rows())
