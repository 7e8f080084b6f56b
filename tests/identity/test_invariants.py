import polars as pl
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from molehill.activity import aggregate_by_quarter_hour
from molehill.identity.accounts import register_accounts
from molehill.identity.resolution import resolve_activity
from support.activity_rows import (
    EMPTY_ACTIVITY,
    EMPTY_REGISTRY,
    count_outcomes,
    filter_activity,
    filter_and_resolve,
    load_organization,
    make_activity,
    make_hourly_activity,
    make_table,
)

SID = "S-1-5-21-1-2-3-1105"
ACCOUNTS = ["al", "CORP\\al", "OTHER\\Al", "al@corp.example", "al@corp.other", "PC7\\al", "bo", "octo", "PC7$", SID]
ORGANIZATIONS = st.sampled_from(
    [load_organization(), load_organization(domains=["corp.example"], aliases={"octo": "al"}, ignore=["bo"])]
)
ACTIVITY_ROWS = st.lists(
    st.builds(
        make_activity,
        st.sampled_from([*ACCOUNTS, None]),
        st.builds(lambda quarter, day: quarter / 4 + 24 * day, st.integers(0, 11), st.sampled_from([0, 0, 0, 1, 2, 9])),
        st.sampled_from(["logon", "logoff", "logon_failed", "web"]),
        sid=st.sampled_from([None, None, SID]),
        host=st.sampled_from([None, "pc7", "pc8"]),
        target=st.sampled_from([None, "x", "y"]),
        source=st.sampled_from("abc"),
        count=st.integers(1, 3),
    ).map(lambda row: row if row["account"] else {**row, "sid": None, "activity": "device_connect"}),
    min_size=4,
    max_size=25,
)


def assert_same_rows(left, right):
    assert_frame_equal(left, right, check_row_order=False)


@given(ACTIVITY_ROWS, st.data())
def test_registration_is_order_independent_and_idempotent(activity_rows, data):
    shuffled = data.draw(st.permutations(activity_rows))
    registry = EMPTY_REGISTRY
    for chunk in (shuffled[:3], shuffled[3:], shuffled[:5]):
        registry = register_accounts(registry, aggregate_by_quarter_hour(make_table(chunk)))
    assert_frame_equal(registry, register_accounts(EMPTY_REGISTRY, make_table(activity_rows)))


@given(ORGANIZATIONS, ACTIVITY_ROWS, st.data())
def test_resolution_is_independent_of_event_order(organization, activity_rows, data):
    assert_same_rows(
        filter_and_resolve(organization, activity_rows),
        filter_and_resolve(organization, data.draw(st.permutations(activity_rows))),
    )


@given(ORGANIZATIONS, ACTIVITY_ROWS)
def test_incremental_resolution_equals_batch_resolution(organization, activity_rows):
    registry, stored, results = EMPTY_REGISTRY, EMPTY_ACTIVITY, []
    for hour in sorted({row["arrived"] for row in activity_rows}):
        new_rows = aggregate_by_quarter_hour(
            filter_activity(
                organization, [row for row in activity_rows if row["arrived"] == hour], registry, stored
            ).activity
        )
        registry, stored = register_accounts(registry, new_rows), pl.concat([stored, new_rows])
        results.append(resolve_activity(organization, new_rows, registry))
    assert_same_rows(pl.concat(results), filter_and_resolve(organization, activity_rows))


@given(ORGANIZATIONS, ACTIVITY_ROWS)
def test_every_event_is_stored_or_counted_under_a_reason(organization, activity_rows):
    batch = filter_activity(organization, activity_rows)
    assert batch.event_counts["events"].sum() == sum(row["count"] for row in activity_rows)
    assert count_outcomes(batch).get("understood", 0) == batch.activity["count"].sum()


@given(ORGANIZATIONS, ACTIVITY_ROWS)
def test_deduplication_loses_no_activity_and_every_person_has_a_name(organization, activity_rows):
    stored = filter_activity(organization, activity_rows).activity
    registry = register_accounts(EMPTY_REGISTRY, stored)
    rows = resolve_activity(organization, stored, registry)
    unmerged = resolve_activity(organization, stored.with_columns(source=pl.lit("a")), registry)
    assert_same_rows(*(frame.select("person", "activity", "time").unique() for frame in (rows, unmerged)))
    assert set(rows["person"]) <= set(organization.list_names(registry)["person"])


@given(st.lists(st.text(max_size=12) | st.text("a@\\.$*[| ", max_size=6), min_size=1, max_size=6))
def test_any_text_as_an_account_is_a_named_person_or_counted(accounts):
    organization = load_organization()
    batch = filter_activity(organization, make_hourly_activity(*accounts))
    registry = register_accounts(EMPTY_REGISTRY, batch.activity)
    assert batch.event_counts["events"].sum() == len(accounts)
    assert resolve_activity(organization, batch.activity, registry).height == batch.activity.height
    assert all(organization.list_names(registry)["name"])
