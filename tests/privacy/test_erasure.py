"""Erasure and legal holds. Each test has its own copy of the data."""

import shutil
from types import SimpleNamespace

import polars as pl
import pytest

from molehill.config.models import ElasticsearchSettings, RetentionSettings
from molehill.elastic.client import Cluster
from molehill.errors import InputError, MolehillError
from molehill.feedback.audit import Decision
from molehill.pipeline.aggregate import WindowAggregator
from molehill.pipeline.backfill import backfill_cluster
from molehill.privacy.erasure import erase_person
from molehill.privacy.retention import apply_retention
from molehill.storage.derived_store import Table
from support.agent import DAY, Agent
from support.cluster_resources import cleanup_cluster, index_events
from support.privacy import (
    BYSTANDER,
    INSIDER,
    LIVE_DAY,
    PEOPLE,
    VICTIM,
    CliHarness,
    build_takeover_events,
    find_mentions,
    isolate_agent,
    read_all_stored_data,
)
from support.proxy import Proxy


@pytest.fixture(scope="module")
def original(server_url, tmp_path_factory):
    directory, builder = tmp_path_factory.mktemp("erasure"), build_takeover_events()
    with Cluster(ElasticsearchSettings(url=server_url)) as cluster, cleanup_cluster(cluster):
        index_events(cluster, "logs-office", builder.rows)
        agent = Agent.create(cluster, directory, people=PEOPLE)
        agent.run(builder.get_time(LIVE_DAY, 0))
        agent.run(now := builder.get_time(LIVE_DAY, 20))
        cli = CliHarness(agent.settings)
        cli("verdict", INSIDER, "true-positive", "--reason", "He owned up")
        cli("watch", VICTIM, "--reason", "Quillon Vexley used her machine")
        cli("suppress", INSIDER, "--signal", "logons", "--reason", "owned up")
        cli("watch", INSIDER, "--leaving", now.date() + 200 * DAY, "--reason", "owned up", "--now", now.isoformat())
        Decision("release", [alert["event"]["id"] for alert in agent.get_alerts()], "both").record(agent.data_directory)
        cli("hold", BYSTANDER, "--reason", "a claim")
        yield SimpleNamespace(agent=agent, now=now)


@pytest.fixture
def scenario(original, tmp_path):
    with isolate_agent(original.agent, tmp_path / "data") as agent:
        yield SimpleNamespace(agent=agent, now=original.now, cli=CliHarness(agent.settings))


def read_activity(agent):
    return agent.data_directory.activity_store.scan(*agent.data_directory.activity_store.list_days()).collect()


def test_erasure_is_refused_for_an_unknown_person_a_legal_hold_a_running_agent_or_missing_privileges(
    scenario, monkeypatch
):
    agent, before = scenario.agent, read_all_stored_data(scenario.agent)
    for raw_input in ("stranger", f"{INSIDER}@elsewhere.example"):
        with pytest.raises(InputError, match="Nobody is known"):
            erase_person(agent.settings, raw_input, "asked", scenario.now)
    with pytest.raises(InputError, match="legal hold"):
        erase_person(agent.settings, BYSTANDER, "asked", scenario.now)
    with agent.data_directory.acquire_lock(), pytest.raises(MolehillError, match="Stop it, and forget again"):
        erase_person(agent.settings, INSIDER, "asked", scenario.now)
    with Proxy(agent.cluster.url) as proxy:
        proxy.on(
            "POST",
            "_has_privileges",
            status=200,
            reply={"cluster": {}, "index": {"molehill-alerts": {"delete": False}}},
        )
        proxy.on(
            "POST", "_delete_by_query", status=403, reply={"error": {"type": "security_exception", "reason": "no"}}
        )
        for message in ("lack delete on molehill-alerts", "Nothing was erased"):
            with pytest.raises(MolehillError, match=message):
                erase_person(agent.with_proxy(proxy).settings, INSIDER, "asked", scenario.now)
    with pytest.raises(InputError, match="Pass --yes"):
        scenario.cli("forget", INSIDER, "--reason", "asked")
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("typer.confirm", lambda *_, **__: False)
    with pytest.raises(MolehillError, match="Nothing was erased"):
        scenario.cli("forget", INSIDER, "--reason", "asked")
    assert before.items() <= read_all_stored_data(agent).items()


def test_a_hold_is_listed_and_lifted(scenario):
    assert scenario.cli("hold").startswith(BYSTANDER)
    scenario.cli("hold", BYSTANDER, "--lift", "--reason", "settled")
    assert scenario.cli("hold").startswith("Nobody")
    with pytest.raises(InputError, match="under no legal hold"):
        scenario.cli("hold", BYSTANDER, "--lift", "--reason", "again")


def test_an_interrupted_erasure_can_be_retried_and_leaves_no_identifier(scenario):
    agent = scenario.agent
    scenario.cli("hold", BYSTANDER, "--lift", "--reason", "settled")
    other_event_count = read_activity(scenario.agent).filter(pl.col("account") != INSIDER)["count"].sum()
    assert INSIDER in str(next(alert for alert in agent.get_alerts() if alert["user"]["name"] == VICTIM))
    for leftover_path in ("damaged/2026-09-01/file", ".reading-x/file", "activity/2026-08-03/.a.draft"):
        (path := agent.settings.data_dir / leftover_path).parent.mkdir(exist_ok=True)
        path.write_text(INSIDER)
    for nth in (2, 3):
        with Proxy(agent.cluster.url) as proxy, pytest.raises(MolehillError):
            proxy.on("POST", "_delete_by_query", nth=nth, times=None, drop_reply=True)
            erase_person(agent.with_proxy(proxy, retries=0).settings, INSIDER, "Quillon asked", scenario.now)
    erase_person(agent.settings, f"CORP\\{INSIDER}", "Mr Vexley asked", scenario.now)

    assert find_mentions(read_all_stored_data(agent), "quillon", "vexley", "owned up") == []
    assert read_activity(agent)["count"].sum() == other_event_count
    assert agent.get_alerted_users() == [VICTIM]
    assert {hit["_version"] for hit in agent.get_hits("molehill-alerts").values()} == {1}, (
        "a new version would alert again in Kibana"
    )
    assert "forgotten signed in" in scenario.cli("explain", VICTIM, "--json")
    actions = {
        document["event"]["action"]: document["molehill"] for document in agent.get_documents("molehill-audit").values()
    }
    assert actions.keys() == {"watch", "release", "hold", "lift", "forget", "explain"}
    assert actions["release"]["subjects"] == [alert["event"]["id"] for alert in agent.get_alerts()]


def test_erased_activity_is_not_restored_by_a_backup_or_a_backfill(scenario, tmp_path):
    backup = shutil.copytree(scenario.agent.settings.data_dir, tmp_path / "backup")
    erase_person(scenario.agent.settings, INSIDER, "asked", scenario.now)
    restored_agent = scenario.agent.with_settings(data_dir=backup)
    restored_agent.run(scenario.now)
    assert INSIDER not in {
        *read_activity(restored_agent)["account"],
        *restored_agent.data_directory.activity_store.read_registry()["account"],
    }
    assert restored_agent.get_alerted_users() == [VICTIM]

    new_agent = scenario.agent.with_settings(data_dir=tmp_path / "new")
    backfill_cluster(new_agent.settings, new_agent.data_directory, scenario.now - 3 * DAY, scenario.now, overwrite=True)
    assert VICTIM in read_activity(new_agent)["account"]
    assert find_mentions(read_all_stored_data(new_agent), "quillon") == []


def test_activity_after_an_erasure_is_stored_and_no_other_alert_repeats(scenario):
    erase_person(scenario.agent.settings, INSIDER, "asked", scenario.now)
    before = scenario.agent.get_alerts()
    scenario.agent.run(scenario.now + DAY)
    assert read_activity(scenario.agent).filter(account=INSIDER)["time"].min() > scenario.now
    assert scenario.agent.get_alerts() == before


def test_the_command_lists_the_data_it_cannot_erase(scenario):
    output = scenario.cli("forget", INSIDER, "--reason", "asked", "--yes")
    assert all(message in output for message in ("logs-*", ".alerts-security", "Snapshots", "Exported", "backtests"))


def test_a_legal_hold_overrides_retention_until_it_is_lifted(scenario):
    """A date 400 days later simulates the expiry of the retention period."""
    agent, later = scenario.agent, (scenario.now + 400 * DAY).date()
    settings = agent.settings.model_copy(update={"retention": RetentionSettings()})
    scenario.cli("hold", BYSTANDER, "--lift", "--reason", "settled")
    agent.data_directory.derived_store.drop_table(
        Table.RISK_STATE
    )  # retention keeps the alerts of people with open risk
    scenario.cli("hold", VICTIM, "--reason", "a claim")
    activity_rows = read_activity(agent).filter(account=VICTIM)
    risk = agent.get_risk().filter(pl.col("user.name") == VICTIM)

    apply_retention(settings, agent.data_directory, agent.cluster, WindowAggregator.from_settings(settings), later)
    assert read_activity(agent).sort(pl.all()).equals(activity_rows.sort(pl.all()))
    assert (
        set(agent.data_directory.activity_store.read_registry()["account"])
        == set(agent.get_documents("molehill-people"))
        == {VICTIM}
    )
    assert len(agent.get_risk()) == len(risk) > 0
    assert agent.data_directory.state_database.get_alerts("passed")

    scenario.cli("hold", VICTIM, "--lift", "--reason", "settled")
    apply_retention(settings, agent.data_directory, agent.cluster, WindowAggregator.from_settings(settings), later)
    assert (
        agent.data_directory.activity_store.list_days()
        == agent.data_directory.state_database.get_alerts("passed")
        == []
    )
    assert agent.cluster.call_api("POST", "/molehill-risk-*,molehill-people/_count")["count"] == 0
