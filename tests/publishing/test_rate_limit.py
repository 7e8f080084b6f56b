"""Outages are reported, and alert volume is rate-limited."""

import polars as pl
import pytest

from molehill.alerts.outages import find_outages
from molehill.config.models import BudgetSettings
from molehill.demo.output import index_demo_events
from molehill.errors import InputError
from molehill.feedback.audit import list_decisions
from molehill.publishing.rate_limit import get_daily_limit, release_deferred_alerts
from support.agent import DAY, HOUR, LIVE_FROM, NIGHT, generate_benign_organization, make_event, make_exfiltration


def test_a_backlog_of_one_week_raises_one_alert_per_case(agent, index_events, sample_account):
    index_events(
        "logs-extra",
        [attack_event for day in range(3) for attack_event in make_exfiltration(NIGHT + day * DAY, sample_account)],
    )
    run = agent.run(LIVE_FROM + 8 * DAY + HOUR / 2)

    assert agent.get_alerted_users() == [sample_account]
    assert agent.get_alerts()[0]["@timestamp"] == "2026-10-21T02:00:00Z"
    assert (run.quiet_sources, agent.get_health_documents("heartbeat")[-1]["molehill"]["lag_hours"]) == ([], 0.5)
    hours = [LIVE_FROM + hour * HOUR for hour in range(8 * 24)]
    assert not [outage for hour in hours for outage in find_outages(agent.data_directory.ingest_counts, hour)], (
        "nights and weekends"
    )


def test_a_source_outage_is_reported_once_and_its_recovery_raises_no_alert(agent, cluster):
    time, source = pl.col("@timestamp"), pl.col("event.dataset")
    is_in_outage = (source == "demo.proxy") & time.is_between(LIVE_FROM, LIVE_FROM + 7 * DAY)
    index_demo_events(
        cluster, generate_benign_organization().events.filter(time >= LIVE_FROM - 8 * DAY, ~is_in_outage), "logs-gap"
    )
    agent = agent.with_settings(indices=["logs-gap"])

    for day in (2, 3):
        assert agent.run(LIVE_FROM + day * DAY).quiet_sources == ["demo.proxy"]
    assert (
        agent.get_status()["quiet_sources"]
        == agent.get_health_documents("heartbeat")[-1]["molehill"]["quiet_sources"]
        != []
    )
    assert agent.run(LIVE_FROM + 10 * DAY).quiet_sources == []
    assert [notice["message"].split()[0] for notice in agent.get_health_documents("notice")] == ["demo.proxy"]
    alerted_signals = {reason["signal"] for alert in agent.get_alerts() for reason in alert["molehill"]["reasons"]}
    assert len(agent.get_alerts()) <= 2  # within the test's large budget for this period
    assert not alerted_signals & {"web_requests", "web_bytes", "new_sites"}


@pytest.mark.parametrize("action", ["badge_entry", "file_to_device"], ids=["new source", "company-wide change"])
def test_an_organization_wide_change_raises_few_alerts(agent, index_events, people, action):
    time, person = pl.col("@timestamp"), pl.col("user.name")
    workday_events = generate_benign_organization().events.filter(
        time.is_between(LIVE_FROM, LIVE_FROM + 3 * DAY), person.is_in(people)
    )
    middays = workday_events.group_by(person, day=time.dt.date()).agg(time.get(pl.len() // 2))
    events = [
        make_event(timestamp, person, action, file_path=f"/share/{n}.docx")
        for person, _, timestamp in middays.rows()
        for n in range(30)
    ]
    index_events("logs-new", events)
    agent.run(LIVE_FROM + 3 * DAY)
    # The few people for whom the hour is unusual get no peer correction, so they still alert.
    assert len(agent.get_alerts()) <= len(people) // 5
    assert all("unusual hours" in alert["event"]["reason"] for alert in agent.get_alerts())


@pytest.fixture
def rate_limited_agent(agent, index_events, people, monkeypatch):
    """An agent with three cases on one day and `daily_ceiling` 1."""
    monkeypatch.setattr("molehill.publishing.rate_limit.CRITICAL", None)
    index_events(
        "logs-extra",
        [attack_event for n in range(3) for attack_event in make_exfiltration(NIGHT + n * HOUR, people[n])],
    )
    agent = agent.with_settings(budget={"daily_ceiling": 1})
    agent.run(NIGHT + 5 * HOUR)
    return agent


def test_alerts_over_the_rate_limit_are_deferred_by_score_with_one_notice(rate_limited_agent, people):
    rate_limited_agent.run(NIGHT + 6 * HOUR)
    deferred, (sent,) = rate_limited_agent.get_status()["held"], rate_limited_agent.get_alerts()
    scores = [sent["event"]["risk_score"], *(alert["risk_score"] for alert in deferred)]
    assert len(scores) == 3
    assert scores == sorted(scores, reverse=True)
    assert len(rate_limited_agent.get_health_documents("notice")) == 1
    assert rate_limited_agent.get_documents("molehill-people")[deferred[0]["person"]]["molehill"]["state"] == "held"

    rate_limited_agent.run(NIGHT + DAY)
    assert rate_limited_agent.get_alerted_users() == sorted([sent["user"]["name"], deferred[0]["person"]])
    with pytest.raises(InputError, match="No alert is held for 'nobody'"):
        release_deferred_alerts(rate_limited_agent.data_directory, ["nobody"], "why")
    release_deferred_alerts(rate_limited_agent.data_directory, [], "the cause is known")
    rate_limited_agent.run(NIGHT + DAY)
    assert rate_limited_agent.get_alerted_users() == sorted(people[:3])


def test_deferred_alerts_and_decisions_are_recovered_into_a_new_data_directory(rate_limited_agent, tmp_path):
    first, *rest = rate_limited_agent.get_status()["held"]
    release_deferred_alerts(rate_limited_agent.data_directory, [first["person"].upper()], "HR asked")
    rate_limited_agent.run(NIGHT + 6 * HOUR)
    alerts = rate_limited_agent.get_hits("molehill-alerts")
    rate_limited_agent.get_hits("molehill-health,molehill-audit")

    recovered_agent = rate_limited_agent.with_settings(data_dir=tmp_path / "new")
    recovered_agent.run(NIGHT + 7 * HOUR)
    assert recovered_agent.get_hits("molehill-alerts") == alerts
    assert recovered_agent.get_status()["held"] == rest
    assert [
        (decision.subjects, decision.reason) for decision in list_decisions(recovered_agent.data_directory, "release")
    ] == [([first["id"]], "HR asked")]


@pytest.mark.parametrize(("people", "ceiling"), [(20, 10), (10_000, 10), (100_000, 100)])
def test_the_default_rate_limit_scales_with_budget_and_headcount(people, ceiling):
    assert get_daily_limit(BudgetSettings(), people) == ceiling
