"""Which activity raises an alert, and which must not."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from molehill.errors import InputError
from support.event_builder import LIVE_DAY, EventBuilder, get_alerted_users, get_person_risk


def test_normal_activity_raises_no_alert(tmp_path):
    result = EventBuilder().backtest(tmp_path)
    assert get_alerted_users(result) == []
    assert result.risk["user.name"].n_unique() == 30


def test_one_extreme_hour_alerts_immediately_with_the_baseline_and_local_time(tmp_path):
    builder = EventBuilder(zone="Europe/Berlin")
    builder.add_exfiltration("p1", 65, hour=22)
    [alert] = builder.backtest(tmp_path).alerts

    assert (alert["user"]["name"], alert["@timestamp"]) == ("p1", "2026-10-07T21:00:00Z")
    expected_text = (
        "40 files copied to USB between 22:00 and 23:00 Europe/Berlin on 2026-10-07; usually none, peers none."
    )
    assert expected_text in alert["event"]["reason"]
    assert sum(reason["share"] for reason in alert["molehill"]["reasons"]) == pytest.approx(
        alert["event"]["risk_score"]
    )


@pytest.mark.parametrize("action, event_count", [("file_to_device", 300), ("web", 20_000), ("logon_failed", 300)])
def test_one_extreme_hour_on_one_channel_alerts_even_if_a_colleague_once_had_one(tmp_path, action, event_count):
    builder = EventBuilder(days=35)
    for day in builder.list_weekdays(0):
        for number in range(30):
            builder.add_events(
                f"p{number}",
                day,
                11,
                action,
                builder.rng.poisson(8 if action == "web" else 0.1),
                url_domain="a.example",
            )
    for person, day in (("p1", 15), ("p2", 30)):
        builder.add_events(person, day, 11, action, event_count, url_domain="a.example")
    assert get_alerted_users(builder.backtest(tmp_path, live_day=28)) == ["p2"]


def test_a_small_change_alerts_only_if_it_persists_across_weekends(tmp_path):
    once, persistent = EventBuilder(), EventBuilder()
    once.add_events("p0", 64, 11, "device_connect", 5)
    for day in persistent.list_weekdays(64)[::2]:
        persistent.add_events("p0", day, 11, "device_connect", 5)
    first = persistent.backtest(tmp_path / "always").alerts[0]

    assert get_alerted_users(once.backtest(tmp_path / "once")) == []
    assert (first["user"]["name"], first["rule"]["name"]) == ("p0", "drift")
    assert first["molehill"]["reasons"][0]["days"] >= 5


def test_an_episode_gives_one_alert_and_a_second_only_if_it_escalates(tmp_path):
    builder = EventBuilder()
    for day in (64, 66):
        builder.add_exfiltration("p1", day, files=0)
    builder.add_exfiltration("p1", 70, files=300, host_name="pc-p2")
    builder.add_events("p1", 70, 2, "file_delete", 300)
    builder.add_events("p1", 70, 2, "cloud_upload", 300)
    builder.add_exfiltration("p1", 72, files=3000)
    first, second = builder.backtest(tmp_path, detectors=["burst"]).alerts

    assert [alert["@timestamp"][:10] for alert in (first, second)] == ["2026-10-06", "2026-10-12"]
    assert second["molehill"]["case"] == first["event"]["id"]


def test_an_alert_names_the_colleagues_host(tmp_path):
    builder = EventBuilder()
    builder.add_events("p1", 65, 9, "logon")
    builder.add_exfiltration("p1", 65, hour=11, files=5, host_name="pc-p2")
    assert builder.backtest(tmp_path).alerts[0]["related"]["hosts"] == ["pc-p2"]


def test_risk_halves_every_week_and_a_later_episode_opens_a_new_case(tmp_path):
    builder = EventBuilder(days=105)
    builder.add_exfiltration("p1", 64, hour=9)
    builder.add_exfiltration("p1", 99, hour=2)
    result = builder.backtest(tmp_path, detectors=["burst"])
    risk = dict(get_person_risk(result, "p1").select("@timestamp", "event.risk_score").iter_rows())

    assert risk[builder.get_time(78, 18)] == pytest.approx(risk[builder.get_time(71, 18)] / 2, abs=0.1)
    assert get_person_risk(result, "p1")["molehill.state"].rle().struct["value"].to_list()[:4] == [
        "normal",
        "alert",
        "normal",
        "alert",
    ]
    assert [alert["molehill"]["sequence"] for alert in result.alerts] == [1, 1]


def test_later_events_change_no_earlier_risk_or_alert(tmp_path):
    builder = EventBuilder()
    builder.add_exfiltration("p1", 65)
    for person in range(2, 9):
        builder.add_exfiltration(f"p{person}", 65, hour=20)
    complete = builder.backtest(tmp_path / "whole")
    builder.rows = [row for row in builder.rows if row["@timestamp"] < builder.get_time(65, 12)]
    truncated = builder.backtest(tmp_path / "part")

    assert truncated.alerts == complete.alerts[:1]
    earlier = complete.risk.filter(pl.col("@timestamp") <= builder.get_time(65, 12))
    assert_frame_equal(truncated.risk, earlier, check_row_order=False, check_exact=True)


@pytest.mark.parametrize("zone, day", [("Europe/Berlin", 83), ("Australia/Sydney", 62)])
def test_a_day_of_25_or_23_hours_raises_no_alert(tmp_path, zone, day):
    builder = EventBuilder(zone=zone)
    for day_index in range(builder.days):
        builder.add_workday("watchman", day_index, start=0)
    result = builder.backtest(tmp_path, live_day=56)

    assert builder.get_time(day + 1, 0) - builder.get_time(day, 0) != builder.get_time(1, 0) - builder.get_time(0, 0)
    assert result.risk.filter(pl.col("molehill.signal").str.contains("unusual")).is_empty()
    assert get_alerted_users(result) == []


def test_leave_a_holiday_a_new_hire_and_a_reassigned_laptop_raise_no_alert(tmp_path):
    builder = EventBuilder()
    builder.remove_events("p1", 50, 72)
    builder.remove_events("p2", 65)
    builder.remove_events("p3", 66)
    for day in builder.list_weekdays(66):
        builder.add_workday("p3", day, host_name="pc-p2")
        builder.add_workday("newcomer", day, start=22)
    for number in range(30):
        builder.remove_events(f"p{number}", 77, 78)
    assert get_alerted_users(builder.backtest(tmp_path)) == []


def test_a_weekend_logon_does_not_make_a_colleagues_host_a_usual_host(tmp_path):
    builder = EventBuilder()
    saturday = next(day for day in range(62, 69) if day not in builder.list_weekdays(0))
    builder.add_events("p1", saturday, 3, "logon", host_name="pc-p2")
    for day in builder.list_weekdays(saturday)[:8]:
        builder.add_events("p1", day, 11, "logon", 3, host_name="pc-p2")
    alert = builder.backtest(tmp_path).alerts[0]
    assert (alert["user"]["name"], alert["molehill"]["reasons"][0]["signal"]) == ("p1", "others_machine_logons")


def test_a_new_hire_is_compared_with_peers(tmp_path):
    builder = EventBuilder()
    builder.add_workday("newcomer", 65)
    for action in ("print", "file_access", "file_delete", "cloud_upload"):
        builder.add_events("newcomer", 65, 11, action, 200)
    [alert] = builder.backtest(tmp_path).alerts
    assert "no past of their own yet, peers" in alert["event"]["reason"]


def test_a_person_who_changes_role_is_compared_with_the_new_peer_group(tmp_path):
    builder = EventBuilder()
    for day in builder.list_weekdays(0):
        for person in [*(f"p{number}" for number in range(20, 30)), *["p1"] * (day >= 65)]:
            builder.add_events(person, day, 10, "repo_clone", builder.rng.poisson(6), url_path="/code")
    roles = [f"p{number},{'engineer' if number >= 20 else 'clerk'},2026-01-01" for number in range(30)]
    (tmp_path / "people.csv").write_text("\n".join(["account,role,valid_from", *roles, "p1,engineer,2026-10-07"]))

    assert "p1" in get_alerted_users(builder.backtest(tmp_path / "unknown"))
    assert (
        get_alerted_users(builder.backtest(tmp_path / "known", people={"directory": {"path": tmp_path / "people.csv"}}))
        == []
    )


@pytest.mark.parametrize("action, rate", [("cloud_download", 20), ("print", 20), ("print", 3)])
def test_an_organization_wide_change_raises_no_alert(tmp_path, action, rate):
    builder = EventBuilder()
    for day in builder.list_weekdays(65):
        for number in range(30):
            builder.add_events(f"p{number}", day, 10 + number % 4, action, builder.rng.poisson(rate))
    assert get_alerted_users(builder.backtest(tmp_path)) == []


def test_sensitive_paths_and_decoys_are_named_in_the_config(tmp_path):
    builder = EventBuilder()
    builder.add_events("p1", 65, 11, "file_access", file_path=r"\\FS1\Board\Salaries (all).xlsx")
    builder.add_events("p1", 65, 11, "file_access", 3, file_path=r"\\FS1\Board\minutes.docx")
    builder.add_events("p2", 65, 11, "file_access", 4, file_path=r"\\FS1\Boardgames\rules.docx")
    files = {"sensitive_paths": ["//fs1/board/"], "decoys": ["*/salaries (all).xlsx"]}
    [alert] = builder.backtest(tmp_path, files=files).alerts

    observed = {reason["signal"]: reason["seen"] for reason in alert["molehill"]["reasons"]}
    assert (alert["user"]["name"], observed["decoy_files"], observed["sensitive_files"]) == ("p1", 1, 4)


def test_accounts_with_only_failed_logons_are_not_scored(tmp_path):
    builder = EventBuilder()
    builder.add_events("oracle", 65, 3, "logon_failed", 5000)
    assert "oracle" not in builder.backtest(tmp_path).risk["user.name"]


def test_training_needs_28_days_and_the_error_gives_the_shortfall(tmp_path):
    builder = EventBuilder(days=35)
    builder.add_exfiltration("p1", 30)
    assert get_alerted_users(builder.backtest(tmp_path, live_day=28)) == ["p1"]

    builder.add_events("p1", -100, 9, "logon")
    builder.rows = [
        row for row in builder.rows if not builder.get_time(0, 0) <= row["@timestamp"] < builder.get_time(1, 0)
    ]
    with pytest.raises(InputError, match="20 days of history before 2026-08-24, and training needs 28: 8 more"):
        builder.backtest(tmp_path, live_day=21)


def test_a_larger_budget_lowers_the_thresholds(tmp_path):
    builder = EventBuilder()
    builder.add_events("p1", LIVE_DAY + 1, 11, "print", 9)
    risks = [
        get_person_risk(builder.backtest(tmp_path, budget=budget), "p1")["event.risk_score"].max()
        for budget in ({}, {"false_alerts_per_week": 5}, {"false_alerts_per_week": 1, "per": "company"})
    ]
    assert risks == sorted(set(risks))
