from datetime import UTC, date, datetime, timedelta

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from molehill.activity import TIME_DTYPE
from molehill.config import Settings
from molehill.errors import InputError
from molehill.evaluation.drill.dataset import choose_split_day, open_drill_dataset
from molehill.evaluation.drill.injection import ASSIGNMENT_SCHEMA, GRACE_PERIOD, inject_scenarios
from molehill.evaluation.drill.results import get_min_detected_strength, grade_assignments
from molehill.evaluation.drill.scenario import load_scenarios
from molehill.signals.peer_correction import MIN_AFFECTED_PEERS
from molehill.storage.derived_store import MemoryStore
from support.event_builder import EventBuilder

ZONE = "Asia/Tokyo"
SCENARIOS = {scenario.name: scenario for scenario in load_scenarios()}
LOCAL_HOUR = pl.col("time").dt.convert_time_zone(ZONE).dt.hour()


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ground")
    pl.DataFrame(EventBuilder(zone=ZONE).rows, infer_schema_length=None).write_parquet(directory / "events.parquet")
    with open_drill_dataset(
        [directory / "events.parquet"], None, directory, Settings(people={"time_zone": ZONE})
    ) as dataset:
        yield dataset


def build_injections(dataset, names=SCENARIOS, strength=1.0, repeats=2, seed=0):
    trials = [(SCENARIOS[name], strength) for name in names] * repeats
    return list(inject_scenarios(dataset.profiles, trials, dataset.training_period.until, dataset.end, seed))


def get_injected_rows(injections):
    return pl.concat(
        injection.rows.join(injection.assignments.with_row_index("part"), on="part") for injection in injections
    )


@pytest.fixture(scope="module")
def injections(dataset):
    return build_injections(dataset)


def test_injections_lie_between_the_training_period_and_the_final_grace_period(dataset, injections):
    times = get_injected_rows(injections)["time"]
    assert dataset.training_period.until < times.min() and times.max() + GRACE_PERIOD <= dataset.end


def test_only_activities_present_in_the_logs_are_injected(dataset, injections):
    rows = get_injected_rows(injections)
    assert set(rows["activity"]) == {"logon", "logoff", "file_access", "print", "device_connect"}
    assert rows["bytes"].sum() == 0
    assert dataset.profiles.get_unsupported_reason(SCENARIOS["mail-slow"]) == "the logs hold no email_sent"
    assert not rows["story"].str.starts_with("mail").any()


def test_scenarios_use_the_persons_usual_hours_and_existing_hosts(injections):
    rows, is_own_host = get_injected_rows(injections), pl.col("host") == "pc-" + pl.col("person")
    assert rows.filter(story="print-slow").select((LOCAL_HOUR.is_between(9, 17) & is_own_host).all()).item()
    assert rows.filter(story="usb-night").select((~LOCAL_HOUR.is_between(5, 21) & is_own_host).all()).item()
    visits = rows.filter(story="snooping-slow")
    assert len(visits) and visits.select((~is_own_host & pl.col("host").str.contains(r"^pc-p\d+$")).all()).item()


def test_a_stolen_account_is_used_on_its_owners_host_and_attributed_to_the_insider(injections):
    borrowed = get_injected_rows(injections).filter(pl.col("account") != pl.col("person"))
    assert set(borrowed["story"]) == {"stolen-by-colleague"}
    assert (borrowed["host"] == "pc-" + borrowed["account"]).all()


def test_each_person_has_at_most_one_scenario_and_insiders_form_no_peer_anomaly(dataset):
    injections = build_injections(dataset, ["print-slow", "print-sudden"], repeats=10)
    assert sum(len(injection.assignments) for injection in injections) == 20
    for injection in injections:
        assert injection.assignments["person"].is_unique().all()
        concurrent = injection.rows.group_by("activity", pl.col("time").dt.date()).agg(pl.col("account").n_unique())
        assert concurrent["account"].max() < MIN_AFFECTED_PEERS / 2


def test_strength_multiplies_the_amount(dataset):
    weak, strong = (
        get_injected_rows(build_injections(dataset, ["print-slow"], strength, 4))["count"].sum()
        for strength in (0.5, 2)
    )
    assert strong / weak == pytest.approx(4, rel=0.2)


def test_injections_are_deterministic_for_a_seed(dataset, injections):
    assert_frame_equal(get_injected_rows(build_injections(dataset)), get_injected_rows(injections))
    assert (
        build_injections(dataset, seed=1)[0].assignments["person"].to_list()
        != injections[0].assignments["person"].to_list()
    )


def test_reaggregating_only_the_insiders_equals_aggregating_all_activity(dataset, injections):
    full_store, patched_store = MemoryStore(), dataset.apply_injection(injections[0])
    dataset.aggregator.aggregate(full_store, pl.concat([*dataset.activity, injections[0].activity]), dataset.registry)
    for table in ("hours", "windows", "visits"):
        tables = (
            pl.concat(derived_store.get(table, day) for day in derived_store.list_days(table))
            for derived_store in (full_store, patched_store)
        )
        assert_frame_equal(*tables, check_row_order=False)


@pytest.mark.parametrize(
    ("alerts", "baseline_alerts", "hours"),
    [([-1], [], None), ([0], [], 0.5), ([5, 9], [], 5.5), ([33], [], 33.5), ([34], [], None), ([5], [7], None)],
)
def test_a_detection_is_a_new_alert_from_the_first_activity_until_a_day_after_the_last(alerts, baseline_alerts, hours):
    start, hour = datetime(2026, 1, 5, tzinfo=UTC), timedelta(hours=1)
    assignments = pl.DataFrame(
        [("story", 1.0, "p1", "p1", start + hour / 2, start + 10 * hour)], ASSIGNMENT_SCHEMA, orient="row"
    )
    tables = (
        pl.DataFrame(
            [("p2", start), *(("p1", start + n * hour) for n in offsets)],
            {"person": str, "hour": TIME_DTYPE},
            orient="row",
        )
        for offsets in (alerts, baseline_alerts)
    )
    assert grade_assignments(assignments, *tables)["hours"].to_list() == [hours]


def test_the_minimum_detected_strength_is_the_last_before_a_majority_is_missed():
    rows = [{"strength": strength, "planted": 4, "caught": n} for strength, n in [(0.25, 3), (0.5, 1), (1, 2), (2, 4)]]
    assert get_min_detected_strength(rows) == 1
    assert get_min_detected_strength(rows[:2]) is None


def test_the_history_split_leaves_enough_days_for_training_and_scenarios():
    first = date(2026, 1, 1)
    training_days = {
        days: (choose_split_day(first, first + timedelta(days)) - first).days for days in (38, 60, 120, 200, 400)
    }
    assert training_days == {38: 31, 60: 31, 120: 78, 200: 100, 400: 218}
    with pytest.raises(InputError, match="30 days of history, and a drill needs 38"):
        choose_split_day(first, first + timedelta(30))
