"""Conversion of CERT logs to documents that can be indexed."""

import polars as pl

from molehill.sources.files.reader import list_event_files, read_events
from molehill.sources.files.streams import LINE_COLUMN, LineErrors
from molehill.sources.profiles import load_profiles
from molehill.sources.timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP


def iter_ecs_events(directory, start=MIN_TIMESTAMP, end=MAX_TIMESTAMP):
    """Yield ECS events with dotted keys that normalize to the same activity as the logs in `directory`.

    Events are ordered by file, not by time.
    """
    profiles = load_profiles()
    for path in list_event_files([directory]):
        for events in read_events(path, profiles, None, LineErrors(path)):
            time = pl.col("@timestamp")
            events = events.filter(time >= start, time < end)
            events = events.drop(LINE_COLUMN).with_columns(
                time.dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
                pl.col(r"^email\.(to|cc|bcc)\.address$").replace("", None).str.split(";"),
                pl.col(r"^email\.size$").cast(pl.Int64, strict=False),
            )
            for event in events.iter_rows(named=True):
                yield {field: value for field, value in event.items() if value not in (None, "")}
