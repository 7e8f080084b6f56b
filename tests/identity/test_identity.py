import pickle

import pytest

from molehill.errors import InputError
from molehill.identity.accounts import register_accounts
from molehill.identity.resolution import resolve_activity
from support.activity_rows import (
    EMPTY_REGISTRY,
    START,
    count_outcomes,
    filter_activity,
    filter_and_resolve,
    load_organization,
    make_activity,
    make_hourly_activity,
    make_table,
    resolve_people,
)

SID = "S-1-5-21-11-22-33-1105"


def test_case_and_domain_forms_are_one_person_and_the_spellings_are_kept():
    spellings = ["CORP\\Alice", "alice@corp.example.com", "ALICE", "i:0#.f|membership|Alice@Corp.Example.com"]
    assert resolve_people(make_hourly_activity(*spellings)) == ["alice"] * 4
    names = load_organization().list_names(
        register_accounts(
            EMPTY_REGISTRY, filter_activity(load_organization(), make_hourly_activity(*spellings)).activity
        )
    )
    assert names.rows() == [("alice", "alice", "corp", sorted(spellings), START, START)]


def test_administrators_of_different_domains_are_distinct_people():
    activity_rows = make_hourly_activity(
        "EMEA\\Administrator", "APAC\\Administrator", "administrator@apac.corp.example"
    )
    assert resolve_people(activity_rows) == ["administrator", "administrator@apac", "administrator@apac"]
    names = load_organization().list_names(register_accounts(EMPTY_REGISTRY, make_table(activity_rows)))
    assert names.select("name", "domain").rows() == [("administrator", "emea"), ("administrator", "apac")]


@pytest.mark.parametrize(
    ("accounts", "expected"),
    [
        (["al@emea.corp.example", "al@apac.corp.example"], ["al", "al@apac.corp.example"]),
        (["CORP\\al", "al@corp.example", "al@corp.other"], ["al", "al", "al@corp.other"]),
        (["al@ad.contoso.com", "CONTOSO\\al"], ["al", "al"]),
        (["al@corp.com", "COM\\al"], ["al", "al@com"]),
        (["al@a.corp.example", "al@b.corp.example", "CORP\\al"], ["al", "al@b.corp.example", "al@corp"]),
        (["al", "CORP\\al", "al", "OTHER\\al", "al", "CORP\\al"], ["al", "al", "al", "al@other", "al@?", "al"]),
        (["a@b", "a@b@c", "WORKGROUP\\a"], ["a", "a@b@c", "a@?"]),
    ],
)
def test_domains_are_merged_only_when_unambiguous(accounts, expected):
    assert resolve_people(make_hourly_activity(*accounts)) == expected


def test_configured_domains_share_one_namespace_that_excludes_external_accounts():
    activity_rows = make_hourly_activity(
        "al@mail.example", "ACME\\al", "al", "al@acme.example", "al@Brand.example", "al@acme.other"
    )
    expected = ["al@mail.example", "al", "al", "al", "al", "al@acme.other"]
    assert resolve_people(activity_rows, domains=["acme.example", "brand.example"]) == expected


def test_a_local_account_is_a_separate_person_and_does_not_make_the_name_ambiguous():
    activity_rows = [
        make_activity("PC7\\al", 0, host="pc7.corp.example"),
        make_activity("CORP\\al", 1),
        make_activity("PC7\\al", 2, host="pc8"),
        make_activity("al", 3),
    ]
    assert resolve_people(activity_rows) == ["al@pc7", "al", "al@pc7", "al"]


def test_a_mistyped_domain_in_a_failed_logon_does_not_split_a_person():
    assert resolve_people(
        [make_activity("CORP\\al", 0), make_activity("CROP\\al", 1, "logon_failed"), make_activity("al", 2)]
    ) == ["al", "al"]


def test_a_late_event_does_not_reassign_a_person_key():
    late = make_activity("OTHER\\al", 0, arrived=make_activity("", 5)["arrived"])
    assert resolve_people([late, make_activity("CORP\\al", 1)]) == ["al@other", "al"]


def test_a_sid_resolves_to_its_account_once_both_were_seen_together():
    activity_rows = [
        make_activity(SID, 0, sid=SID),
        make_activity("CORP\\al", 1, sid=SID),
        make_activity(SID, 2),
        make_activity("CORP\\renamed", 3, sid=SID),
    ]
    assert resolve_people(activity_rows) == ["al", "al", "al"]
    assert (
        count_outcomes(filter_activity(load_organization(), activity_rows))["SID not yet seen with a person's account"]
        == 1
    )


def test_the_null_sid_merges_no_accounts():
    assert resolve_people([make_activity("al", 0, sid="S-1-0-0"), make_activity("bo", 1, sid="S-1-0-0")]) == [
        "al",
        "bo",
    ]


def test_chained_aliases_resolve_to_one_person():
    aliases = {"Octo-Al": "adm_al", "adm_al": "al", "al@mail.example": "al", "svc_al": "al"}
    assert (
        resolve_people(
            make_hourly_activity("al", "octo-al", "CORP\\ADM_AL", "al@mail.example", "svc_al"), aliases=aliases
        )
        == ["al"] * 5
    )


def test_a_domain_qualified_alias_does_not_apply_to_other_domains():
    activity_rows = make_hourly_activity("admin@corp.example", "OTHER\\admin", "admin")
    assert resolve_people(activity_rows, aliases={"CORP\\admin": "al"}) == ["al", "admin", "admin"]


def test_cyclic_aliases_are_rejected():
    with pytest.raises(InputError, match=r"people\.aliases.*'bo'.*cycle"):
        load_organization(aliases={"al": "bo", "bo": "al"})


@pytest.mark.parametrize(
    ("reason", "accounts"),
    [
        ("machine account", ["PC7$", "CORP\\PC7$", "pc7$@corp.example"]),
        (
            "service account",
            ["SYSTEM", "NT-AUTORITÄT\\NETZWERKDIENST", "DWM-2", "S-1-5-18", "svc_sql", "renovate[bot]"],
        ),
        ("service account", ["3f2504e0-4f89-11d3-9a0c-0305e82c3301", "app@sharepoint", "x@p.iam.gserviceaccount.com"]),
        ("placeholder account", ["Not Available", "N/A", "-", "", " ", "CORP\\", "None", "ANONYMOUS LOGON"]),
        ("account longer than 320 characters", ["x" * 100_000]),
    ],
)
def test_accounts_that_are_not_people_are_dropped_and_counted(reason, accounts):
    batch = filter_activity(load_organization(), make_hourly_activity("al", *accounts))
    assert count_outcomes(batch) == {"understood": 1, reason: len(accounts)}
    assert batch.activity["account"].to_list() == ["al"]


def test_people_whose_names_resemble_services_are_kept():
    accounts = ["na", "systemann", "svcarlson", "root", "o'null"]
    assert resolve_people(make_hourly_activity(*accounts)) == accounts


def test_ignored_accounts_are_dropped_at_ingest_and_from_stored_activity():
    organization = load_organization(ignore=["Backup-*", "LAB\\*"])
    activity_rows = make_hourly_activity("CORP\\backup-7", "al@lab.example", "bo")
    assert count_outcomes(filter_activity(organization, activity_rows)) == {
        "understood": 1,
        "account in people.ignore": 2,
    }
    assert resolve_activity(
        organization, make_table(activity_rows), register_accounts(EMPTY_REGISTRY, make_table(activity_rows))
    )["person"].to_list() == ["bo"]


def test_an_organization_can_be_pickled():
    organization = pickle.loads(pickle.dumps(load_organization(aliases={"octo": "al"}, time_zone="europe/berlin")))
    assert resolve_activity(organization, make_table(make_hourly_activity("octo")), EMPTY_REGISTRY).select(
        "person", "zone"
    ).rows() == [("al", "Europe/Berlin")]


def test_the_same_name_in_another_domain_does_not_reassign_an_established_unqualified_name():
    activity_rows = [
        make_activity("CORP\\al", 0),
        make_activity("al", 1),
        make_activity("al@mail.example", 200, "logon"),
        make_activity("al", 201),
    ]
    assert resolve_people(activity_rows) == ["al", "al", "al@mail.example", "al"]


def test_a_failed_logon_does_not_register_the_name_for_its_domain():
    activity_rows = [
        make_activity("OTHER\\al", 0, "logon_failed"),
        make_activity("CORP\\al", 1),
        make_activity("al", 2),
    ]
    assert resolve_people(activity_rows) == ["al", "al"]


@pytest.mark.parametrize("activity", ["logon_failed", "web", "logoff"])
def test_an_unverified_account_name_is_not_a_person(activity):
    assert resolve_people([make_activity("guess", hour, activity) for hour in range(3)] + [make_activity("al", 3)]) == [
        "al"
    ]


def test_a_name_that_only_browses_is_a_person_from_its_second_day():
    activity_rows = [
        make_activity("al", 0, "web"),
        make_activity("al", 1, "web"),
        make_activity("CORP\\al", 30, "web"),
        make_activity("al", 80, "web"),
    ]
    assert filter_and_resolve(load_organization(), activity_rows)["time"].to_list() == [
        row["time"] for row in activity_rows[2:]
    ]


def test_browsing_counts_from_the_hour_of_the_first_verified_activity():
    activity_rows = [make_activity("al", 0, "web"), make_activity("al", 1, "web"), make_activity("al", 1.5, "logon")]
    assert filter_and_resolve(load_organization(), activity_rows)["time"].to_list() == [
        row["time"] for row in activity_rows[1:]
    ]


def test_activity_of_an_ambiguous_name_is_kept():
    assert (
        resolve_people([*make_hourly_activity("al", "CORP\\al", "OTHER\\al"), make_activity("al", 3, "web")])[-1]
        == "al@?"
    )
