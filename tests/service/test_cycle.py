"""The hourly cycle, against a real cluster."""

import json

import polars as pl
import pytest

from molehill.activity import ACCEPTED
from molehill.elastic.indices import get_field_mappings
from molehill.evaluation.backtest import run_backtest
from molehill.pipeline.backfill import backfill_cluster
from molehill.service.retraining import train_on_store
from molehill.service.status import get_status
from molehill.storage.derived_store import Table
from support.agent import DAY, HOUR, LIVE_FROM, NIGHT, Agent, make_event, make_exfiltration
from support.data_directories import read_derived_table


def test_the_first_run_trains_on_history_and_raises_no_alert_for_it(new_agent, index_events, sample_account):
    index_events(
        "logs-extra",
        [
            *make_exfiltration(LIVE_FROM - 22 * HOUR, sample_account),
            *make_exfiltration(LIVE_FROM + HOUR, sample_account),
        ],
    )
    first_run = new_agent.run(LIVE_FROM + 5 * HOUR)
    new_agent.run(LIVE_FROM + 3 * DAY)

    assert first_run.people_scored > 10
    assert new_agent.get_alerts() == []
    assert new_agent.get_documents("molehill-people")[sample_account]["molehill"]["state"] == "watch"


@pytest.mark.parametrize("has_ingest_time", [True, False])
def test_late_events_count_once_and_still_raise_an_alert(agent, index_events, sample_account, has_ingest_time):
    agent.run(NIGHT + 9 * HOUR)
    late_events = make_exfiltration(NIGHT, sample_account, ingested=NIGHT + 9.5 * HOUR if has_ingest_time else None)
    index_events("logs-laptop", late_events[:200])
    agent.run(NIGHT + 10 * HOUR)
    first_alerts = agent.get_alerts()
    index_events("logs-laptop", late_events[200:])
    second_run = agent.run(NIGHT + 10 * HOUR)

    assert second_run.events_read == len(late_events) - 200
    assert agent.data_directory.activity_store.scan(NIGHT.date()).filter(source="test").collect()["count"].sum() == len(
        late_events
    )
    assert [(alert["user"]["name"], alert["@timestamp"]) for alert in first_alerts] == [
        (sample_account, "2026-10-21T02:00:00Z")
    ]
    assert [alert for alert in agent.get_alerts() if alert["molehill"]["sequence"] == 1] == first_alerts


def test_a_laptop_that_was_offline_for_two_weeks_is_scored_when_it_reports(agent, index_events, sample_account):
    reconnected = NIGHT + 14 * DAY + 12 * HOUR
    agent.run(reconnected)
    index_events("logs-laptop", make_exfiltration(NIGHT, sample_account, ingested=reconnected))
    assert agent.run(reconnected + HOUR).events_too_late == 0
    assert agent.get_alerted_users() == [sample_account]


def test_events_later_than_late_hours_are_stored_and_counted_but_not_scored(agent, index_events, sample_account):
    agent = agent.with_settings(late_hours=72)
    agent.run(NIGHT + 6 * DAY)
    index_events("logs-laptop", late_events := make_exfiltration(NIGHT, sample_account, ingested=NIGHT + 6 * DAY))
    assert agent.run(NIGHT + 6 * DAY + HOUR).events_too_late == len(late_events)
    assert agent.get_alerts() == []
    assert f"not scored: {len(late_events)}." in agent.run(NIGHT + 7 * DAY).warnings[0]
    assert [document["molehill"]["kind"] for document in agent.get_health_documents("notice")] == ["too_late"]


def test_repeating_a_run_writes_nothing_new(agent, index_events, sample_account):
    index_events("logs-extra", make_exfiltration(NIGHT, sample_account))
    agent.run(LIVE_FROM + 2 * DAY)
    written = agent.get_hits("molehill-alerts,molehill-risk-*,molehill-people")

    assert agent.run(LIVE_FROM + 2 * DAY).events_read == 0
    assert agent.get_hits("molehill-alerts,molehill-risk-*,molehill-people") == written
    assert len(agent.get_alerts()) == 1


def test_every_field_that_is_written_is_mapped(agent, index_events, sample_account):
    index_events("logs-extra", make_exfiltration(NIGHT, sample_account))
    agent.run(LIVE_FROM + 2 * DAY)

    def get_field_paths(value, path):
        if isinstance(value, dict):
            return {name for key, child in value.items() for name in get_field_paths(child, [*path, key])}
        return (
            {name for child in value for name in get_field_paths(child, path)}
            if isinstance(value, list)
            else {".".join(path)}
        )

    for index in ("molehill-alerts", "molehill-risk-*", "molehill-people"):
        written = get_field_paths(list(agent.get_documents(index).values()), [])
        assert {"user.name", "event.risk_score"} <= written <= set(get_field_mappings(index))


def test_shadow_mode_shows_who_would_have_been_alerted_and_sends_no_alert(agent, index_events, sample_account):
    agent.settings = agent.settings.model_copy(update={"shadow": True})
    index_events("logs-extra", make_exfiltration(NIGHT, sample_account))
    agent.run(LIVE_FROM + 2 * DAY)

    assert agent.get_alerts() == []
    assert [alert["person"] for alert in get_status(agent.settings, agent.data_directory)["would_have_alerted"]] == [
        sample_account
    ]


def test_a_backtest_of_the_cluster_writes_nothing_to_it(new_agent, index_events, sample_account, tmp_path):
    index_events("logs-extra", make_exfiltration(NIGHT, sample_account))
    run_backtest([], LIVE_FROM, tmp_path / "out", new_agent.settings)

    assert json.loads((tmp_path / "out/alerts.ndjson").read_text())["user"]["name"] == sample_account
    assert new_agent.cluster.call_api("GET", "/_resolve/index/molehill-*")["indices"] == []
    assert not new_agent.settings.data_dir.exists()


def test_the_agent_resumes_after_backfill_and_train_and_keeps_first_seen_entities_across_restarts(
    new_agent, index_events, sample_account
):
    logons = [(LIVE_FROM - 20 * DAY, "old"), (LIVE_FROM + HOUR, "old"), (LIVE_FROM + HOUR, "new"), (NIGHT, "new")]
    index_events(
        "logs-extra",
        make_exfiltration(NIGHT, sample_account)
        + [make_event(timestamp, "ann", "logon", host_name=host) for timestamp, host in logons],
    )
    assert (
        backfill_cluster(
            new_agent.settings, new_agent.data_directory, LIVE_FROM - 60 * DAY, LIVE_FROM, overwrite=False
        ).event_count
        > 5000
    )
    assert (
        backfill_cluster(
            new_agent.settings, new_agent.data_directory, LIVE_FROM - 60 * DAY, LIVE_FROM - 9 * DAY, overwrite=False
        ).event_count
        == 0
    )
    bundle = train_on_store(new_agent.settings, new_agent.data_directory, None)
    for now in (LIVE_FROM + 2 * HOUR, LIVE_FROM + 2 * DAY):  # runs share no state except the data directory
        new_agent.run(now)

    first_seen = read_derived_table(new_agent.data_directory, "firsts").filter(
        pl.col("hour") >= LIVE_FROM, person="ann", signal="new_machines"
    )
    assert first_seen.select("hour", "place").rows() == [(LIVE_FROM + HOUR, "new")]
    assert [(alert["user"]["name"], alert["molehill"]["bundle"]) for alert in new_agent.get_alerts()] == [
        (sample_account, bundle.name)
    ]


def test_a_corrected_alias_needs_no_backfill_and_repeats_no_alert(agent, index_events, sample_account):
    index_events(
        "logs-extra", [*make_exfiltration(NIGHT, sample_account), make_event(LIVE_FROM - DAY, "octocat", "repo_clone")]
    )
    agent.run(LIVE_FROM + 2 * DAY)
    alerts = agent.get_alerts()
    corrected = Agent.create(
        agent.cluster, agent.settings.data_dir.parent, people={"aliases": {"octocat": sample_account}}
    )

    assert corrected.run(LIVE_FROM + 2 * DAY).events_read == 0
    assert (
        "octocat"
        not in corrected.data_directory.derived_store.get(Table.DAILY_TOTALS, (LIVE_FROM - DAY).date())["person"]
    )
    assert corrected.get_alerts() == alerts


def test_insufficient_history_reports_the_missing_days_and_scoring_starts_automatically(new_agent):
    assert new_agent.run(LIVE_FROM - 10 * DAY).learning.endswith("needs 28: 8 more.")
    assert new_agent.run(LIVE_FROM).people_scored > 10


def test_many_new_people_are_all_scored_in_one_row_each_and_marked_new(agent, index_events, sample_account):
    new_people = [f"newcomer{number}" for number in range(500)]  # 25 times the training population
    index_events(
        "logs-extra",
        [make_event(LIVE_FROM + hour * HOUR, name, "logon") for name in new_people for hour in (10, 11, 34)],
    )
    index_events("logs-theft", make_exfiltration(NIGHT, "thief"))
    run = agent.run(LIVE_FROM + 2 * DAY)

    person_fields = {
        person: document["molehill"] for person, document in agent.get_documents("molehill-people").items()
    }
    assert {person_fields[name]["maturity"] for name in new_people} == {"new"}
    assert person_fields[sample_account]["maturity"] == "mature"
    assert person_fields["thief"]["state"] != "normal" == person_fields[new_people[0]]["state"], (
        "scored against the peer baseline only"
    )
    assert run.people_scored > len(new_people)
    assert agent.data_directory.ingest_counts.get_since(LIVE_FROM).filter(source="test")[
        "outcome"
    ].unique().to_list() == [ACCEPTED]
    state = agent.data_directory.derived_store.get_latest(Table.RISK_STATE, run.now.date())
    assert sorted(state["person"]) == sorted(person_fields)
    assert not [name for name, dtype in state.schema.items() if dtype == pl.List], "no unbounded list columns"


def test_the_consecutive_policy_counts_across_runs_and_shows_its_status(agent, index_events, people):
    agent = agent.with_settings(escalation={"policy": "consecutive", "windows": 3})
    train_on_store(agent.settings, agent.data_directory, None)
    index_events(
        "logs-extra",
        [attack_event for hour in range(3) for attack_event in make_exfiltration(LIVE_FROM + hour * HOUR, people[3])],
    )
    for hours, expected, alerted in [(2, "Trusted", []), (3, "High Risk", [people[3]])]:
        agent.run(LIVE_FROM + hours * HOUR)
        assert agent.get_documents("molehill-people")[people[3]]["molehill"]["status"] == expected
        assert agent.get_alerted_users() == alerted
