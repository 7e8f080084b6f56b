from datetime import UTC, datetime

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from molehill.activity import ACTIVITY_SCHEMA, ACTIVITY_TYPES, EVENT_COUNTS_SCHEMA
from molehill.sources.flatten import flatten_events
from molehill.sources.normalize import normalize_events
from support.normalization import (
    TIMESTAMP,
    assert_normalizes_to,
    count_outcomes,
    get_sorted_rows,
    load_builtin_profiles,
    normalize_event,
)

ANN = {"user.name": "ann", "host.name": "pc1"}
MAIL = {"event.category": "email", "email.from.address": "Ann@Corp.example"}
ACTIVITY_EXAMPLES = [
    ("logon", {"event.category": "authentication"}),
    ("logon", {"event.category": ["session", "authentication"], "event.type": "start", "event.outcome": "success"}),
    ("logon", {"event.action": "login"}),
    ("logon_failed", {"event.category": "authentication", "event.outcome": "failure"}),
    ("logon_failed", {"event.category": "authentication", "event.action": "logon-failed"}),
    ("logon_failed", {"event.action": "logon", "event.outcome": "failure"}),
    ("logoff", {"event.category": "authentication", "event.type": "end"}),
    ("logoff", {"event.category": "authentication", "event.action": "logged-out"}),
    ("web", {"event.category": ["network", "web"], "event.outcome": "failure"}),
    ("web", {"url.full": "https://a.example/"}),
    ("file_access", {"event.category": "file", "event.type": "access"}),
    ("file_write", {"event.category": "file", "event.type": "creation"}),
    ("file_delete", {"event.category": "file", "event.type": "deletion"}),
    ("file_to_device", {"event.category": "file", "event.type": "creation", "file.Ext.device.bus_type": "Usb"}),
    ("file_to_device", {"event.category": "file", "event.action": "copy_to_usb"}),
    ("file_access", {"event.category": "file", "event.type": "access", "file.Ext.device.bus_type": "Usb"}),
    ("device_connect", {"event.category": "host", "event.action": "connect"}),
    ("device_connect", {"event.category": ["volume_device"], "event.action": ["mount"], "volume.removable": True}),
    ("device_connect", {"event.category": "driver", "event.action": "USB-Inserted"}),
    ("device_connect", {"event.category": "device", "event.type": "start"}),
    ("device_disconnect", {"event.category": "host", "event.action": "usb_disconnect"}),
    ("device_disconnect", {"event.category": "device", "event.action": "unmount"}),
    ("logon", {"event.action": "user_login"}),
    ("logon_failed", {"event.action": "login", "event.outcome": "failure"}),
    ("logon_failed", {"event.category": "authentication", "event.type": "denied"}),
    ("logon_failed", {"event.category": "authentication", "event.outcome": "Failed"}),
    ("file_delete", {"event.category": "file", "event.action": "file-deleted"}),
    ("device_connect", {"event.category": "file", "event.action": "usb_connect"}),
    ("device_disconnect", {"event.category": "host", "event.action": "usb_unplugged"}),
    ("device_disconnect", {"event.category": "host", "event.action": "removable-media-disconnected"}),
    ("account_change", {"event.category": "iam", "event.type": ["user", "creation"]}),
]


def normalize_batch(events):
    return normalize_events(flatten_events(events, load_builtin_profiles().fields), load_builtin_profiles())


@pytest.mark.parametrize(("activity", "event"), ACTIVITY_EXAMPLES)
def test_common_ecs_forms_of_an_activity_are_recognized(activity, event):
    assert_normalizes_to(ANN | event, {"activity": activity, "account": "ann", "host": "pc1", "inferred": False})


@pytest.mark.parametrize("activity", ACTIVITY_TYPES)
def test_an_action_named_as_an_activity_is_that_activity(activity):
    assert_normalizes_to(
        ANN | {"event.action": activity, "event.category": "file"}, {"activity": activity, "account": "ann"}
    )


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        ({"event.category": "authentication", "event.module": "molehill"}, "written by Molehill"),
        ({"event.category": "file", "event.outcome": "failure"}, "the act failed"),
        ({"event.category": "file", "event.action": "usb_write_blocked"}, "the act failed"),
        ({"event.category": "authentication", "event.action": "password-change"}, "not a kind of event"),
        ({"event.category": "network", "event.action": "connect"}, "not a kind of event"),
        ({"event.category": "host", "event.action": "mount", "volume.removable": False}, "not a removable device"),
        (MAIL | {"email.direction": "inbound"}, "mail received"),
        ({"event.category": "web", "user.name": "-"}, "names no account"),
        ({"event.category": "web", "@timestamp": "yesterday"}, "no readable time"),
    ],
)
def test_a_skipped_event_is_counted_under_its_reason(event, reason):
    assert_normalizes_to(ANN | event, reason)


@pytest.mark.parametrize(
    ("user", "account"),
    [
        ({"name": "Ann", "domain": "CORP"}, "CORP\\Ann"),
        ({"name": "CORP\\Ann", "domain": "CORP"}, "CORP\\Ann"),
        ({"name": "ann@corp.example", "domain": "corp.example"}, "ann@corp.example"),
        ({"name": "", "email": "ann@corp.example"}, "ann@corp.example"),
        ({"id": "S-1-5-21-1-2-3-1001"}, "S-1-5-21-1-2-3-1001"),
    ],
)
def test_an_account_keeps_its_spelling_and_its_domain(user, account):
    assert_normalizes_to({"event.category": "authentication", "user": user}, {"account": account})


@pytest.mark.parametrize(
    "url",
    [
        "https://ann:secret@Site.example:8443/cv.pdf?token=1#a",
        "site.example:443",
        "site.example./a@b",
        "site.example?a=b",
    ],
)
def test_only_the_site_of_a_url_is_kept(url):
    assert_normalizes_to(ANN | {"event.category": "web", "url.original": url}, {"target": "site.example"})


def test_a_url_that_is_only_a_path_names_no_site():
    assert_normalizes_to(ANN | {"event.category": "web", "url.original": "/private/page?a=b"}, {"target": None})


def test_recipients_are_lower_case_sorted_and_unique():
    recipients = {"email.to.address": ["Zed@b.example", "Al <al@a.example>"], "email.bcc.address": "zed@B.example"}
    sizes = {"email.attachments": [{"file": {"size": 5}}, {"file": {"size": 5}}]}
    expected = {"account": "Ann@Corp.example", "target": "al@a.example;zed@b.example", "detail": "corp.example"}
    assert_normalizes_to(MAIL | recipients | sizes, expected | {"bytes": 10})


def test_a_mount_by_the_system_is_attributed_by_host():
    event = {"event.category": "host", "event.action": "mount", "user.name": "SYSTEM", "user.id": "S-1-5-18"}
    assert_normalizes_to(event | {"host.name": "pc1"}, {"account": None, "sid": None, "host": "pc1", "inferred": True})
    assert_normalizes_to(event, "names no account")


@pytest.mark.parametrize(
    "time",
    [
        "2025-03-04T10:11:12.345000001Z",
        "2025-03-04T12:11:12.345+02:00",
        "2025-03-04 10:11:12.345",
        1741083072345,
        "1741083072345",
        1741083072.345,
    ],
)
def test_a_timestamp_keeps_its_precision_in_any_format(time):
    row = normalize_event(ANN | {"event.category": "web", "@timestamp": time})
    assert row["time"] == datetime(2025, 3, 4, 10, 11, 12, 345000, UTC)
    assert row["arrived"] == datetime(2025, 3, 4, 10, tzinfo=UTC)


def test_a_bucket_counts_as_its_events():
    arrived = datetime(2025, 3, 5, 7, tzinfo=UTC)
    bucket = {"@timestamp": 1741083072000, "user.name": "ann", "http.request.bytes": 900.0, "_arrived": arrived}
    buckets = [bucket | {"event.category": "web", "_count": 3}, bucket | {"event.category": "process", "_count": 4}]
    batch = normalize_events(pl.DataFrame(buckets), load_builtin_profiles())
    assert batch.activity.select("count", "bytes", "arrived").rows() == [(3, 900, arrived)]
    assert count_outcomes(batch) == {"understood": 3, "not a kind of event that Molehill uses": 4}


@pytest.mark.parametrize("code", [4624, 4624.0, "4624", [4624], ["4624"]])
def test_a_number_means_the_same_as_its_text(code):
    events = pl.DataFrame([{"@timestamp": TIMESTAMP, "event.dataset": "system.security", "event.code": code, **ANN}])
    assert normalize_events(events, load_builtin_profiles()).activity["activity"].to_list() == ["logon"]


FIELD_VALUES = [
    "web",
    "file",
    "email",
    "authentication",
    "end",
    "failure",
    "mount",
    "host",
    "a@b.example",
    "C@d.example",
    "-",
    "",
]
FIELDS = ["event.category", "event.type", "event.action", "event.outcome", "user.name", "host.name", "email.to.address"]
EVENT_LISTS = st.lists(
    st.dictionaries(st.sampled_from(FIELDS), st.lists(st.sampled_from(FIELD_VALUES), max_size=3)), max_size=12
)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(EVENT_LISTS)
def test_order_and_repeats_within_a_field_change_nothing(events):
    original = normalize_batch([{"@timestamp": TIMESTAMP, **event} for event in events])
    reordered = normalize_batch(
        [
            {"@timestamp": TIMESTAMP} | {name: values[::-1] + values for name, values in event.items()}
            for event in events
        ]
    )
    assert (get_sorted_rows(original), count_outcomes(original)) == (
        get_sorted_rows(reordered),
        count_outcomes(reordered),
    )


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.data())
def test_every_event_is_counted_once_for_any_field_values(data):
    profile = data.draw(st.sampled_from(list(load_builtin_profiles())))
    patterns = [pattern for rule in profile.rules for _, globs in rule.predicates for pattern in globs] or ["x"]
    values = st.sampled_from(patterns) | st.text(max_size=4) | st.floats() | st.integers() | st.booleans() | st.none()
    fields = st.sampled_from([*profile.fields, "@timestamp"])
    events = data.draw(st.lists(st.dictionaries(fields, values | st.lists(values, max_size=2)), max_size=10))
    base_event = {"@timestamp": TIMESTAMP, "event.dataset": [*profile.spec.datasets, "other"][0]}
    batch = normalize_batch([base_event | event for event in events])
    assert batch.event_counts["events"].sum() == len(events)
    assert count_outcomes(batch).get("understood", 0) == len(batch.activity)
    assert (batch.activity.schema, batch.event_counts.schema) == (ACTIVITY_SCHEMA, EVENT_COUNTS_SCHEMA)
