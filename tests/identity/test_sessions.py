import pytest

from molehill.activity import aggregate_by_quarter_hour
from molehill.identity.accounts import normalize_hosts
from support.activity_rows import (
    count_outcomes,
    filter_activity,
    filter_and_resolve,
    load_organization,
    make_activity,
    make_table,
)


def make_usb_connect(hour):
    return make_activity(None, hour, "device_connect", host="PC7")


def make_logon(account, hour, host="pc7.corp.example"):
    return make_activity(account, hour, "logon", host=host)


def make_logoff(account, hour):
    return make_activity(account, hour, "logoff", host="pc7")


@pytest.mark.parametrize(
    ("logons", "expected"),
    [
        ([make_logon("al", 8)], ["al"]),
        ([make_logon("al", 13.2)], ["al"]),
        ([make_logon("CORP\\al", 8), make_logon("al@corp.example", 9)], ["al"]),
        ([make_logon("al", 8), make_logon("PC7$", 9), make_logon("SYSTEM", 9)], ["al"]),
        ([make_logon("bo", 7), make_logoff("bo", 8), make_logon("al", 9)], ["al"]),
        ([make_logon("al", 8), make_logon("al", 10), make_logoff("al", 10.01)], ["al"]),
        ([make_logon("al", 8), make_logoff("al", 14), make_logon("bo", 15)], ["al"]),
        ([make_logon("al", 8), make_logoff("al", 12)], []),
        ([make_logon("al", 8), make_logoff("al", 13.05)], []),
        ([make_logon("al", 10), make_logoff("al", 10.1)], []),
        ([make_logon("al", 0.5)], []),
        ([make_logon("al", 14)], []),
        ([make_logon("al", 8), make_logon("bo", 9)], []),
        ([make_logon("al", 8), make_logon("bo", 13), make_logoff("bo", 13.2)], []),
        ([make_logon("al", 8, host="pc8")], []),
    ],
)
def test_activity_without_an_account_is_attributed_to_the_only_user_of_its_host(logons, expected):
    rows = filter_and_resolve(load_organization(), [*logons, make_usb_connect(13.1)]).filter(activity="device_connect")
    assert rows.select("person", "inferred").rows() == [(person, True) for person in expected]


def test_a_stored_logon_is_used_for_attribution():
    batch = filter_activity(
        load_organization(),
        [make_usb_connect(13)],
        logons=aggregate_by_quarter_hour(make_table([make_logon("CORP\\Al", 8.1)])),
    )
    assert batch.activity["account"].to_list() == ["CORP\\Al"]


def test_different_ip_addresses_are_different_hosts():
    activity_rows = [make_logon("al", 8, host="10.0.0.1"), make_activity(None, 9, "device_connect", host="10.0.0.2")]
    assert count_outcomes(filter_activity(load_organization(), activity_rows)) == {
        "understood": 1,
        "no account, and no sole user of the host": 1,
    }


def test_a_restricted_scope_disables_attribution_unless_session_hours_is_set():
    activity_rows, scope = [make_logon("al", 8), make_usb_connect(9)], {"accounts": ["al"]}
    assert filter_activity(load_organization(scope=scope), activity_rows).activity.height == 1
    assert filter_activity(load_organization(scope=scope, session_hours=8), activity_rows).activity.height == 2


@pytest.mark.parametrize(
    ("expected", "spellings"),
    [
        ("pc-2", ["pc-2", "PC-2.corp.example", "pc-2.", "pc-2.corp.example.", " PC-2 ", "\\\\PC-2", "pc-2.site1"]),
        ("10.0.0.1", ["10.0.0.1", "10.0.0.1."]),
        ("::ffff:10.0.0.1", ["::FFFF:10.0.0.1"]),
        (None, [None]),
    ],
)
def test_all_spellings_of_a_host_have_one_name(expected, spellings):
    activity = normalize_hosts(make_table([make_activity("al", host=spelling) for spelling in spellings]))
    assert activity["host"].to_list() == [expected] * len(spellings)


def test_stored_spellings_of_a_host_resolve_to_one_name():
    activity_rows = [make_logon("al", hour, host) for hour, host in enumerate(["pc-2", "PC-2.corp.example", "pc-2."])]
    assert filter_and_resolve(load_organization(), activity_rows)["host"].to_list() == ["pc-2"] * 3
