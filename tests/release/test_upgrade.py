"""Data stored by a released version loads completely, and the agent resumes from it. See write_fixtures.py."""

import json
import tarfile
from dataclasses import dataclass
from pathlib import Path

import polars as pl
import pytest

from molehill.config.models import ElasticsearchSettings
from molehill.elastic.bulk import index_documents
from molehill.elastic.client import Cluster
from molehill.errors import InputError
from molehill.feedback.decisions import build_decision_overview
from molehill.identity.organization import Organization
from molehill.investigation.case import build_case_report
from molehill.investigation.records import CaseRepository
from molehill.privacy.erasure import erase_person
from molehill.publishing.health import LastRun
from release.write_fixtures import FIRST_RUN, LAST_RUN, VARIANTS, generate_ordinary_events
from support.agent import DAY, HOUR, Agent, make_exfiltration
from support.cluster_resources import cleanup_cluster, index_events

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))
EXFILTRATION_TIME, NEXT_RUN = LAST_RUN + DAY, LAST_RUN + DAY + 12 * HOUR


@dataclass
class Upgrade:
    agent: Agent
    directory: Path
    new_event_count: int
    run: LastRun

    def read_json(self, name):
        return json.loads((self.directory / name).read_text())

    def get_released_documents(self, index):
        hits = [hit for hit in self.read_json("cluster.json")["documents"] if hit["_index"].startswith(index)]
        for hit in hits:
            hit["_source"]["event"].pop("ingested", None)
        return {hit["_id"]: hit["_source"] for hit in hits}

    def get_person_id(self, name):
        return Organization.from_settings(self.agent.settings).get_person_key(name)


def restore_cluster(cluster, dump):
    for name, pipeline in dump["pipelines"].items():
        cluster.call_api("PUT", f"/_ingest/pipeline/{name}", pipeline)
    for template in dump["templates"]:
        cluster.call_api("PUT", f"/_index_template/{template['name']}", template["index_template"])
    for index in dump["indices"]:
        cluster.call_api("PUT", f"/{index}")
    rows = [(hit["_index"], hit["_id"], json.dumps(hit["_source"])) for hit in dump["documents"]]
    assert index_documents(cluster, pl.DataFrame(rows, ["index", "id", "json"], orient="row"), create=True).is_empty()
    cluster.call_api("POST", "/molehill-*/_refresh")


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name)
def upgrade(request, server_url, tmp_path_factory):
    """Run the current code's first cycle, in which three people exfiltrate data. Tests must not change its state."""
    directory, variant = tmp_path_factory.mktemp("release"), request.param.name.split("-")[1].split(".")[0]
    with tarfile.open(request.param) as archive:
        archive.extractall(directory)
    with Cluster(ElasticsearchSettings(url=server_url)) as cluster, cleanup_cluster(cluster):
        restore_cluster(cluster, json.loads((directory / "cluster.json").read_text()))
        exfiltration_events = [
            event
            for name in ("held", "suppressed", "clerk0")
            for event in make_exfiltration(EXFILTRATION_TIME, name, EXFILTRATION_TIME)
        ]
        new_events = [*generate_ordinary_events(2, 4), *exfiltration_events]
        index_events(cluster, "logs-office", json.loads((directory / "events.json").read_text()) + new_events)
        agent = Agent.create(cluster, directory, data_dir=directory / "molehill-data", **VARIANTS[variant])
        yield Upgrade(agent, directory, len(new_events), agent.run(NEXT_RUN))


def test_no_checkpoint_is_reset(upgrade):
    checkpoint = upgrade.agent.data_directory.state_database.checkpoint
    assert (checkpoint.live_from, checkpoint.scored_until) == (FIRST_RUN, NEXT_RUN)
    assert (upgrade.run.events_read, upgrade.run.warnings) == (upgrade.new_event_count, [])


def test_every_event_is_stored_once_except_those_of_the_erased_person(upgrade):
    store, events = upgrade.agent.data_directory.activity_store, pl.DataFrame(upgrade.read_json("events.json"))
    activity = store.scan(*store.list_days()).filter(pl.col("time") < LAST_RUN).collect()
    expected = events.filter(pl.col("user.name") != "erased").group_by("user.name").len()
    assert dict(activity.group_by("account").agg(pl.col("count").sum()).rows()) == dict(expected.rows())


@pytest.mark.parametrize("index", ["molehill-alerts", "molehill-audit"])
def test_earlier_documents_are_unchanged(upgrade, index):
    expected, actual = upgrade.get_released_documents(index), upgrade.agent.get_documents(index)
    assert len(expected) >= 2
    assert {id_: actual.get(id_) for id_ in expected} == expected


def test_earlier_risk_documents_are_kept(upgrade):
    expected = upgrade.get_released_documents("molehill-risk-").keys()
    assert expected
    assert expected <= upgrade.agent.get_documents("molehill-risk-*").keys()


def test_only_the_new_insider_and_the_leaver_open_a_case(upgrade):
    released_alerts = upgrade.get_released_documents("molehill-alerts")
    new_alerts = [alert for alert in upgrade.agent.get_alerts() if alert["event"]["id"] not in released_alerts]
    case_subjects = [alert["molehill"]["person"] for alert in new_alerts if alert["molehill"]["sequence"] == 1]
    assert case_subjects == [upgrade.get_person_id(name) for name in ("watched", "clerk0")]


def test_the_released_bundle_stays_in_use(upgrade):
    assert len({alert["molehill"]["bundle"] for alert in upgrade.agent.get_alerts()}) == 1


def test_decisions_are_listed_as_before(upgrade):
    expected = upgrade.read_json("decisions.json")
    assert {row["action"] for row in expected} >= {"false_positive", "suppress", "leaver", "hold", "forget"}
    assert (
        build_decision_overview(upgrade.agent.data_directory, LAST_RUN, include_inactive=True)[: len(expected)]
        == expected
    )


def test_the_false_positive_still_ends_its_case(upgrade):
    people = upgrade.agent.get_documents("molehill-people")
    states = [people[upgrade.get_person_id(name)]["molehill"]["state"] for name in ("cleared", "held")]
    assert states == ["normal", "alert"]


def test_the_legal_hold_still_prevents_erasure(upgrade):
    with pytest.raises(InputError, match="legal hold"):
        erase_person(upgrade.agent.settings, "held", "Request", NEXT_RUN)


def test_the_erased_person_does_not_return(upgrade):
    people = {document["molehill"].get("person") for document in upgrade.agent.get_documents("molehill-*").values()}
    assert upgrade.get_person_id("held") in people
    assert upgrade.get_person_id("erased") not in people


def test_an_earlier_alert_is_explained(upgrade):
    repository = CaseRepository.from_settings(upgrade.agent.settings, upgrade.agent.data_directory)
    alerts = upgrade.get_released_documents("molehill-alerts")
    [alert_id] = [id_ for id_, alert in alerts.items() if alert["molehill"]["person"] == upgrade.get_person_id("held")]
    report = build_case_report(repository, *repository.resolve_subject(alert_id, None))
    assert (report["alert"], report["state"]) == (alert_id, "alert")
