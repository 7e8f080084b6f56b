"""A restored backup, a deleted index and a wrong clock are repaired or reported."""

import shutil

import pytest

from molehill.errors import MolehillError
from molehill.feedback.audit import list_decisions
from support.agent import DAY, HOUR, LIVE_FROM, NIGHT, make_exfiltration
from support.privacy import CliHarness

NOW = NIGHT + 2 * HOUR
RESULT_INDICES = "molehill-alerts,molehill-audit,molehill-people,molehill-risk-*"


@pytest.fixture
def alerted_agent(agent, index_events, people):
    """An agent with one alert and one legal hold."""
    index_events("logs-extra", make_exfiltration(NIGHT, people[3]))
    agent.run(NOW)
    CliHarness(agent.settings)("hold", people[3], "--reason", "a claim")
    agent.get_hits("molehill-*")
    return agent


def restore_backup(agent, backup):
    agent.get_hits("molehill-*")
    shutil.rmtree(agent.settings.data_dir)
    shutil.copytree(backup, agent.settings.data_dir)


def test_a_restored_backup_applies_later_decisions(agent, index_events, people, tmp_path):
    cli, now_option = CliHarness(agent.settings), ("--now", LIVE_FROM.isoformat())
    decision_id = cli("suppress", people[3], "--reason", "wrong person", *now_option).split()[0]
    backup = shutil.copytree(agent.settings.data_dir, tmp_path / "backup")
    cli("undo", decision_id, "--reason", "meant another", *now_option)
    cli("suppress", people[4], "--reason", "archiving", *now_option)
    restore_backup(agent, backup)
    index_events("logs-extra", make_exfiltration(NIGHT, people[3]) + make_exfiltration(NIGHT, people[4]))

    assert "were read back: 2." in agent.run(NOW).warnings[0]
    assert agent.get_alerted_users() == [people[3]]


def test_a_restored_backup_repeats_no_alert_and_restores_every_document(agent, index_events, sample_account, tmp_path):
    backup = shutil.copytree(agent.settings.data_dir, tmp_path / "backup")
    index_events("logs-extra", make_exfiltration(NIGHT, sample_account))
    agent.run(NOW)
    expected = agent.get_documents(RESULT_INDICES)
    restore_backup(agent, backup)

    assert agent.run(NOW).alerts_raised == 0
    assert agent.get_documents(RESULT_INDICES) == expected


def test_deleted_indices_are_repopulated(alerted_agent):
    expected = alerted_agent.get_documents(RESULT_INDICES)
    alerted_agent.cluster.call_api("DELETE", f"/{RESULT_INDICES}")
    warnings = alerted_agent.run(NOW).warnings

    assert warnings[0].endswith("are sent again: 2.")
    assert warnings[1].startswith("Risk indices were deleted")
    assert expected.items() <= alerted_agent.get_documents(RESULT_INDICES).items()
    assert alerted_agent.run(NOW).warnings == []


def test_documents_deleted_by_age_are_not_restored(alerted_agent, index_events, people):
    index_events("logs-extra", make_exfiltration(NIGHT + DAY, people[4]))
    alerted_agent.run(NOW + DAY)
    oldest_index = min(hit["_index"] for hit in alerted_agent.get_hits("molehill-risk-*").values())
    alerted_agent.cluster.call_api("DELETE", f"/{oldest_index}")
    alerted_agent.cluster.call_api(
        "DELETE", f"/molehill-alerts/_doc/{alerted_agent.get_alerts()[0]['event']['id']}?refresh=true"
    )

    assert alerted_agent.run(NOW + DAY).warnings == []
    assert alerted_agent.get_alerted_users() == [people[4]]
    assert oldest_index not in {hit["_index"] for hit in alerted_agent.get_hits("molehill-risk-*").values()}


def test_a_person_out_of_scope_is_removed_from_the_people_index(agent, people):
    agent.run(LIVE_FROM)
    assert people[3] in agent.get_documents("molehill-people")
    scoped_agent = agent.with_settings(
        people={"scope": {"accounts": [person for person in people if person != people[3]]}}
    )
    scoped_agent.run(NOW)
    assert people[3] not in agent.get_documents("molehill-people")
    assert people[4] in agent.get_documents("molehill-people")


def test_a_first_run_with_the_clock_ahead_suppresses_no_later_alert(new_agent, index_events, sample_account):
    first_run = new_agent.run(LIVE_FROM + 40 * DAY)  # the events end on the tenth day
    index_events("logs-extra", make_exfiltration(NIGHT + 11 * DAY, sample_account))
    corrected_run = new_agent.run(NOW + 12 * DAY)

    assert not first_run.is_healthy
    assert "An earlier run's clock was ahead" in corrected_run.warnings[0]
    assert new_agent.get_alerted_users() == [sample_account]
    assert len(new_agent.get_health_documents("heartbeat")) == 1


def test_a_clock_that_is_behind_is_reported_and_does_not_move_live_from(agent):
    assert "is behind the stored activity" in agent.run(LIVE_FROM - 5 * DAY).warnings[0]
    assert agent.data_directory.state_database.checkpoint.live_from == LIVE_FROM


def test_an_agent_with_a_bundle_but_no_baseline_history_fails(agent):
    scoped_agent = agent.with_settings(people={"scope": {"since": LIVE_FROM.date()}})
    with pytest.raises(MolehillError, match="Nobody is scored"):
        scoped_agent.run(NOW)
    assert agent.get_health_documents("heartbeat")[-1]["event"]["outcome"] == "failure"


def test_an_agent_that_has_scored_nobody_for_days_is_unhealthy(agent):
    agent.run(LIVE_FROM + 16 * DAY)
    [heartbeat] = agent.get_health_documents("heartbeat")
    assert (heartbeat["event"]["outcome"], "Nobody has been scored" in heartbeat["message"]) == ("failure", True)


def test_decisions_of_a_lost_data_directory_are_recovered_without_a_warning(alerted_agent):
    shutil.rmtree(alerted_agent.settings.data_dir)
    assert alerted_agent.run(NOW).warnings == []
    assert [decision.action for decision in list_decisions(alerted_agent.data_directory)] == ["hold"]
