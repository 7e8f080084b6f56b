from datetime import UTC, date, datetime

import polars as pl
import pytest
from pydantic import ValidationError

from molehill.config.models import PeopleSettings
from molehill.errors import InputError
from molehill.identity.accounts import register_accounts
from molehill.identity.organization import Organization
from molehill.identity.resolution import resolve_activity
from support.activity_rows import (
    EMPTY_REGISTRY,
    count_outcomes,
    filter_activity,
    filter_and_resolve,
    load_organization,
    make_activity,
    make_hourly_activity,
    make_table,
    resolve_people,
)

DATED_CSV = """account,email,role,department,time_zone,valid_from
al,Al.Ek@corp.example,Clerk,Sales,Europe/Berlin,2024-01-01
al,Al.Ek@corp.example,clerk,Legal,America/New_York,2025-04-01
al,Al.Ek@corp.example,,Sales,America/New_York,2025-06-01
"""


def make_time(month, day, hour=12):
    return datetime(2025, month, day, hour, tzinfo=UTC)


@pytest.fixture
def write_directory(tmp_path):
    def write(text, **overrides):
        (tmp_path / "people.csv").write_text(text, encoding="utf-8")
        return {"path": tmp_path / "people.csv", **overrides}

    return write


def describe_person(organization, person, *times):
    return organization.add_attributes(pl.DataFrame({"person": person, "time": times}))


def test_a_person_has_the_attributes_valid_at_the_time(write_directory):
    rows = describe_person(
        load_organization(directory=write_directory(DATED_CSV)),
        "al",
        make_time(7, 1),
        make_time(4, 1, 0),
        datetime(2023, 1, 1, tzinfo=UTC),
    )
    assert rows.select("zone", "peers", "peers_since").rows() == [
        ("America/New_York", "Sales", make_time(6, 1, 0)),
        ("America/New_York", "Clerk", None),
        ("UTC", None, None),
    ]


def test_a_person_missing_from_the_directory_has_the_default_zone_and_no_peers(write_directory):
    organization = load_organization(directory=write_directory(DATED_CSV), time_zone="Asia/Tokyo")
    assert describe_person(organization, "bo", make_time(5, 1)).select("zone", "peers", "manager").rows() == [
        ("Asia/Tokyo", None, None)
    ]


def test_activity_has_the_zone_of_its_time_and_an_email_address_resolves_to_its_account(write_directory):
    activity_rows = [
        make_activity("al.ek@corp.example", make_time(3, 31)),
        make_activity("Al.Ek", make_time(4, 2)),
        make_activity("al.ek@mail.example", make_time(4, 3)),
    ]
    assert filter_and_resolve(load_organization(directory=write_directory(DATED_CSV)), activity_rows).select(
        "person", "zone"
    ).rows() == [
        ("al", "Europe/Berlin"),
        ("al", "America/New_York"),
        ("al.ek", "UTC"),
    ]


def test_an_address_does_not_override_another_account_and_a_shared_address_is_no_alias(write_directory):
    directory_config = write_directory(
        "account,email\njsmith,jo@corp.example\njo,\nal,team@corp.example\nbo,team@corp.example\n"
    )
    activity_rows = make_hourly_activity("jo@corp.example", "CORP\\jo", "jo", "team@corp.example")
    assert resolve_people(activity_rows, directory=directory_config) == ["jsmith", "jo", "jo", "team"]


def test_same_named_people_keep_their_attributes_in_any_event_order(write_directory):
    organization = load_organization(
        directory=write_directory("domain,account,zone\nEMEA,al,Europe/Rome\nAPAC,al,Asia/Tokyo\n")
    )
    assert filter_and_resolve(organization, make_hourly_activity("EMEA\\al", "al@apac.corp.example"))[
        "zone"
    ].to_list() == ["Europe/Rome", "Asia/Tokyo"]


def test_a_months_file_takes_effect_in_the_next_month_and_absence_gives_no_leaving_date(tmp_path):
    header = "employee_name,user_id,email,role,department,supervisor\n"
    (tmp_path / "2024-12.csv").write_text(header + "Al,AL1,a@x.example,Clerk,D,Cy\nBo,BO2,b@x.example,Clerk,D,Cy\n")
    (tmp_path / "2025-01.csv").write_text(header + "Al,AL1,a@x.example,Chief,D,Cy\n")
    (tmp_path / "staff-2025-02-10.csv").write_text(header + "Al,AL1,a@x.example,Clerk,D,Cy\n")
    organization = load_organization(directory={"path": tmp_path})
    assert describe_person(organization, "al1", make_time(1, 31), make_time(2, 1), make_time(2, 10))[
        "peers"
    ].to_list() == ["Clerk", "Chief", "Clerk"]
    assert describe_person(organization, "bo2", make_time(3, 1)).select("manager", "leaving_date").rows() == [
        ("Cy", None)
    ]


def test_a_spreadsheet_export_of_the_directory_reads_like_plain_csv(write_directory):
    text = "\ufeffStaff\r\n\r\nUser Name;Job Title;TIME ZONE;Leaving Date\r\n"
    text += " AL ;Clerk;europe/berlin;30.06.2025\r\n;;;\r\n"
    organization = load_organization(directory=write_directory(text + "bo;;;31.12.9999\r\n"), time_zone="Asia/Tokyo")
    attributes = describe_person(organization, ["al", "bo"], make_time(1, 1), make_time(1, 1)).select(
        "role", "zone", "leaving_date"
    )
    assert attributes.rows() == [("Clerk", "Europe/Berlin", date(2025, 6, 30)), (None, "Asia/Tokyo", None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("account,time_zone\nal,UTC\nbo,Mars/Base\n", r"people\.csv:3: 'Mars/Base' is not a time zone"),
        ("account,valid_from\nal,01/01/2025\nbo,03/04/2025\n", r"people\.csv:3: '03/04/2025' is ambiguous"),
        ("account,leaving_date\nal,soon\n", r"people\.csv:2: leaving_date is 'soon'"),
        ("account,role\nal,Clerk\nAL,Chief\n", r"people\.csv:3: 'al' differs from .*people\.csv:2"),
        ("name,role\nAl,Clerk\n", r"people\.csv:2: it has neither account nor email"),
        ("account,role\n", "has no rows"),
    ],
)
def test_a_directory_error_names_the_file_line_and_value(write_directory, text, message):
    with pytest.raises(InputError, match=message):
        load_organization(directory=write_directory(text))


def test_an_unknown_default_zone_is_refused():
    with pytest.raises(ValidationError, match="'Berlin' is not a time zone"):
        load_organization(time_zone="Berlin")


def test_a_directory_can_be_an_index(cluster, index_events):
    employees = [{"user": {"name": f"u{number}", "profile": {"job": "Clerk"}}} for number in range(30)]
    index_events("staff", [*employees, {"user.name": "AL", "Time Zone": "Asia/Tokyo", "user.profile.job": ["Chief"]}])
    config = PeopleSettings(
        directory={"index": "staff", "columns": {"role": "user.profile.job", "time_zone": "Time Zone"}}
    )
    attributes = describe_person(Organization.load(config, cluster), ["al", "u29"], make_time(1, 1), make_time(1, 1))
    assert attributes.select("role", "zone").rows() == [("Chief", "Asia/Tokyo"), ("Clerk", "UTC")]


def test_aliases_can_be_a_file(tmp_path):
    path = tmp_path / "aliases.csv"
    path.write_text("Person;Alias\nal;octo\n\nal;CORP\\adm\n")
    assert resolve_people(make_hourly_activity("octo", "adm@corp.example"), alias_file=path) == ["al", "al"]
    path.write_text("alias,person\nocto,al\nocto,bo\n")
    with pytest.raises(InputError, match=r"aliases\.csv:3: 'octo' maps to both"):
        load_organization(alias_file=path)


def test_only_listed_people_are_stored_under_any_spelling_and_only_from_the_date():
    organization = load_organization(
        scope={"accounts": ["al@corp.example"], "since": "2025-03-03"}, time_zone="America/New_York"
    )
    batch = filter_activity(
        organization,
        [make_activity("al", 4), make_activity("CORP\\Al", 5), make_activity("OTHER\\al", 6), make_activity("bo", 7)],
    )
    assert count_outcomes(batch) == {"understood": 1, "before people.scope.since": 1, "person out of scope": 2}
    assert batch.activity["account"].to_list() == ["CORP\\Al"]


@pytest.mark.parametrize(
    ("scope", "expected"),
    [
        ({"where": {"department": ["sales"]}}, [("al", 3), ("al", 6)]),
        ({"where": {"department": ["Legal"]}, "accounts": ["bo"]}, [("al", 4), ("bo", 7)]),
        ({"unless": {"department": ["Sales"]}}, [("al", 4), ("bo", 7)]),
        ({"accounts": []}, []),
    ],
)
def test_scope_uses_the_attributes_valid_at_the_time_also_for_stored_activity(write_directory, scope, expected):
    organization = load_organization(directory=write_directory(DATED_CSV), scope=scope)
    activity_rows = [
        make_activity("al", make_time(3, 5)),
        make_activity("al", make_time(4, 5)),
        make_activity("al", make_time(6, 5)),
        make_activity("bo", make_time(7, 5)),
    ]
    for rows in (
        filter_and_resolve(organization, activity_rows),
        resolve_activity(organization, make_table(activity_rows), EMPTY_REGISTRY),
    ):
        assert rows.select("person", pl.col("time").dt.month()).rows() == expected


def test_scope_can_use_any_column_but_not_one_that_is_missing(write_directory):
    directory_config = write_directory("account,Works Council\nal,YES\nbo,no\n")
    assert resolve_people(
        make_hourly_activity("al", "bo"), directory=directory_config, scope={"unless": {"works council": ["yes"]}}
    ) == ["bo"]
    with pytest.raises(InputError, match="no column 'country'"):
        load_organization(directory=directory_config, scope={"unless": {"country": ["DE"]}})


@pytest.mark.parametrize(
    "change",
    [
        {"aliases": {"bo": "al"}},
        {"ignore": ["bo"]},
        {"time_zone": "Asia/Tokyo"},
        {"domains": ["corp.example"]},
        {"scope": {"accounts": ["al"]}},
        {"scope": {"since": "2025-03-04"}},
    ],
)
def test_the_fingerprint_changes_with_settings_that_affect_history(change):
    registry = register_accounts(EMPTY_REGISTRY, make_table(make_hourly_activity("al", "OTHER\\bo")))
    before, after = load_organization(), load_organization(**change)
    assert before.fingerprint == load_organization().fingerprint != after.fingerprint
    assert before.compute_fingerprint(make_time(5, 1), registry) != after.compute_fingerprint(make_time(5, 1), registry)


def test_a_backdated_row_changes_the_historical_fingerprint_but_a_new_hire_or_later_row_does_not(write_directory):
    old = [make_activity("al", make_time(3, 3))]
    new = [
        make_activity("cy", make_time(8, 2)),
        make_activity("OTHER\\al", make_time(8, 2)),
        make_activity("X\\al", make_time(8, 2)),
    ]

    def get_fingerprints(rows, activity_rows):
        organization = load_organization(directory=write_directory(DATED_CSV + rows))
        return organization.fingerprint, organization.compute_fingerprint(
            make_time(7, 1), register_accounts(EMPTY_REGISTRY, make_table(activity_rows))
        )

    current, historical = get_fingerprints("", old)
    assert get_fingerprints("cy,,Clerk,,,2025-08-01\nal,,Chief,,America/New_York,2025-08-01\n", old) == (
        current,
        historical,
    )
    assert (
        get_fingerprints("cy,c.y@corp.example,,,Asia/Tokyo,\nal,,,,Asia/Tokyo,2025-08-01\n", old + new)[1] == historical
    )
    assert not {current, historical} & set(get_fingerprints("al,,,,Asia/Tokyo,2025-02-01\n", old))


def test_cert_ldap_files_give_every_person_peers_and_no_leaving_date(shared):
    ldap_directory = shared / "data/cert-population/LDAP"
    accounts = pl.read_csv(ldap_directory / "2009-12.csv")["user_id"].str.to_lowercase()
    people_at = accounts.to_frame("person").with_columns(time=datetime(2010, 12, 15, tzinfo=UTC))
    rows = load_organization(directory={"path": ldap_directory}).add_attributes(people_at)
    assert (rows["peers"].count(), rows["leaving_date"].count()) == (len(accounts), 0)
