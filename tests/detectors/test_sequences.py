from datetime import UTC, date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from structlog.testing import capture_logs

from molehill.config.models import FileSettings
from molehill.detectors.sequences import events, graphs, sessions
from molehill.detectors.sequences.context import SIGNALS_BY_FEATURE, SequenceContext
from molehill.pipeline.signal_tables import write_windows
from molehill.signals.catalog import SIGNALS
from molehill.signals.windows import aggregate_windows, read_active_hours
from molehill.storage.derived_store import MemoryStore, Table
from molehill.times import DAY

MONDAY = date(2026, 3, 9)
MIDNIGHT = datetime(2026, 3, 9, tzinfo=UTC)
ZONES = {"ann": "UTC", "bo": "UTC", "cy": "Asia/Kolkata", "di": "America/Los_Angeles", "ed": "UTC"}
SAMPLERS = [sessions.build_session_sequences, graphs.build_graph_sequences, events.build_event_sequences]


def make_activity(person, hours, activity, count=1, host="pc"):
    time = MIDNIGHT + timedelta(hours=hours)
    defaults = {"target": "x@else.example", "detail": "corp.example", "bytes": 10, "zone": ZONES[person]}
    return {"person": person, "time": time, "activity": activity, "count": count, "host": host} | defaults


def build_derived_store(activity_rows, by_quarter=True):
    derived_store = MemoryStore()
    write_windows(
        derived_store,
        aggregate_windows(pl.DataFrame(activity_rows), [], FileSettings(), by_quarter),
        lambda rows: rows.with_columns(peers=pl.lit("a")),
    )
    return derived_store


def extract_samples(sampler, derived_store, start_day=MONDAY, end_day=MONDAY + DAY * 7, people=ZONES):
    """Return the (person, hour) key of each sample, and the sample arrays."""
    hours = (
        read_active_hours(derived_store, start_day, end_day).filter(pl.col("person").is_in(list(people))).drop("row")
    )
    if hours.is_empty():
        return [], {}
    rows, get_arrays = sampler(SequenceContext.load(derived_store, hours.with_row_index("row")))
    return hours.select("person", "hour")[rows].rows(), get_arrays(np.arange(len(rows)))


def list_samples(keys, arrays):
    return [(*key, [array[index].tolist() for array in arrays.values()]) for index, key in enumerate(keys)]


ACTIVITY_ROWS = st.builds(
    make_activity,
    st.sampled_from(list(ZONES)),
    st.sampled_from([-250, -170, -30, -3, 8, 11, 22, 24, 33, 47]).flatmap(
        lambda h: st.sampled_from([h, h + 0.75, h + 1])
    ),
    st.sampled_from(["logon", "logoff", "web", "email_sent", "device_connect"]),
    st.integers(1, 9),
    st.sampled_from(["pc", "other"]),
)


@pytest.mark.parametrize("sampler", SAMPLERS)
@settings(derandomize=True, max_examples=20, deadline=None)
@given(
    st.lists(ACTIVITY_ROWS, min_size=30, max_size=80), st.sampled_from([9, 12, 24, 34]), st.sampled_from(list(ZONES))
)
def test_incremental_samples_of_one_person_equal_batch_samples_of_all_people(sampler, activity_rows, hours, person):
    activity_rows, now = [make_activity(person, 8, "logon"), *activity_rows], MIDNIGHT + timedelta(hours=hours)
    live_store = build_derived_store([row for row in activity_rows if row["time"] < now])
    days = [extract_samples(sampler, live_store, day, day + DAY, [person]) for day in (MONDAY, MONDAY + DAY)]
    expected = [
        row
        for row in list_samples(*extract_samples(sampler, build_derived_store(activity_rows)))
        if row[0] == person and row[1] < now
    ]
    assert expected and [row for day in days for row in list_samples(*day)] == expected


def test_quarter_hours_are_stored_only_on_request():
    assert not build_derived_store([make_activity("ann", 9, "logon")], by_quarter=False).list_days(Table.QUARTER_HOURS)


def test_windows_are_half_hours_and_contain_only_the_persons_activity():
    activity_rows = [
        make_activity("ann", 8, "web"),
        make_activity("bo", 9, "logon"),
        make_activity("bo", 9.25, "web", 5),
        make_activity("bo", 9.5, "web", 2),
    ]
    keys, arrays = extract_samples(
        sessions.build_session_sequences,
        build_derived_store([*activity_rows, make_activity("bo", 20, "device_connect")]),
    )
    windows = dict(zip(sessions.SESSION_FEATURES, arrays["windows"][-1].T, strict=True))
    assert len(keys) == 3 and arrays["windows"].shape[1:] == (30, 16)
    assert windows["web_requests"].tolist() == [0] * 27 + [5, 2, 0]
    assert windows["session_minutes"][-3:].tolist() == [30, 60, 690]
    assert windows["night"][-3:].tolist() == windows["devices"][-3:].tolist() == [0, 0, 1]


def test_a_graph_has_the_elapsed_half_day_the_peers_of_that_hour_and_shared_hosts():
    activity_rows = [
        make_activity("ann", 9, "logon"),
        make_activity("ann", 10, "logon", 2, "other"),
        make_activity("ann", 13, "logon"),
    ]
    activity_rows += [make_activity("bo", 10, "logon", 7, "other"), make_activity("ed", 11, "logon", 9)]
    _, arrays = extract_samples(graphs.build_graph_sequences, build_derived_store(activity_rows), people=["ann"])
    logons = graphs.PERSON_FEATURES.index("logons")
    assert arrays["person"][:, -2:, logons].tolist() == [[0, 1], [0, 3], [3, 1]]
    assert arrays["neighbours"][:, -1, :, logons].tolist() == [[0, 0, 0], [7, 0, 0], [0, 0, 0]]
    assert arrays["resources"][:, -1, 0].tolist() == [[1, 0, 0], [2, 1, 1], [1, 1, 1]]


def decode_activities(tokens):
    return [events.ACTIVITY_ORDER[(token - 1) // (2 * events.TIME_BUCKET_COUNT)] for token in tokens if token]


def test_events_of_one_quarter_have_a_fixed_order_and_gaps_are_scaled_by_last_weeks():
    activity_rows = [
        make_activity("ann", -11, "web"),
        make_activity("ann", -1, "web"),
        make_activity("ann", 4, "logoff"),
        make_activity("ann", 4, "web", 100),
    ]
    _, arrays = extract_samples(
        events.build_event_sequences,
        build_derived_store([*activity_rows, make_activity("ann", 4, "logon"), make_activity("ann", 40, "logon")]),
    )
    assert decode_activities(arrays["tokens"][1]) == ["logon", *["web"] * events.MAX_REPEATS, "logoff", "logon"]
    assert arrays["gaps"][1, :7].tolist() == [0.5, 0, 0, 0, 0, 0, 1]
    assert decode_activities(events.mask_event_signals(arrays, {"web_requests"})["tokens"][0]) == ["logon", "logoff"]
    assert decode_activities(
        events.mask_event_signals(arrays, {"web_bytes", "new_sites"})["tokens"][1]
    ) == decode_activities(arrays["tokens"][1])


def test_an_hour_that_fills_a_sequence_loses_no_event():
    keys, arrays = extract_samples(
        events.build_event_sequences,
        build_derived_store([make_activity("ann", quarter / 4, "web", 3) for quarter in range(44)]),
    )
    assert keys[-1] == keys[-2]
    assert (arrays["tokens"][-2:] > 0).sum(axis=1).tolist() == [128, 4]


def test_features_map_to_declared_signals():
    assert {
        signal for signals in [*SIGNALS_BY_FEATURE.values(), *graphs.RESOURCE_SIGNALS.values()] for signal in signals
    } <= set(SIGNALS)


@pytest.mark.parametrize("sampler", [sessions.build_session_sequences, events.build_event_sequences])
def test_a_store_without_quarter_hours_gives_no_samples_and_a_warning(sampler):
    with capture_logs() as logs:
        keys, _ = extract_samples(sampler, build_derived_store([make_activity("ann", 9, "logon")], by_quarter=False))
    assert not keys
    assert "has no input" in logs[0]["event"]
