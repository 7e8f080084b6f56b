"""Cases, decisions, holds, erasures and index documents follow a person through aliases, merges and splits."""

import json
import shutil
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from molehill.errors import InputError
from molehill.feedback.audit import Decision, list_decisions
from molehill.feedback.legal_holds import get_legal_holds
from molehill.identity.accounts import register_accounts
from molehill.identity.organization import Organization
from molehill.pipeline.identity_tracking import track_identities
from molehill.privacy.erasure import erase_person
from molehill.privacy.legal_holds import lift_legal_hold, place_legal_hold
from molehill.storage.data_directory import DataDirectory
from release.write_fixtures import FIRST_RUN, VARIANTS, generate_ordinary_events
from support.activity_rows import EMPTY_REGISTRY, load_organization, make_hourly_activity, make_table
from support.agent import DAY, HOUR, Agent, make_exfiltration
from support.privacy import CliHarness

ACCOUNTS = ["al", "bo", "cy"]


def create_data_directory(path):
    data_directory = DataDirectory(path)
    data_directory.initialize()
    data_directory.activity_store.write_registry(
        register_accounts(EMPTY_REGISTRY, make_table(make_hourly_activity(*ACCOUNTS)))
    )
    track_identities(data_directory, load_organization())
    return data_directory


@pytest.fixture
def data_directory(tmp_path):
    return create_data_directory(tmp_path / "data")


def apply_aliases(data_directory, **aliases):
    track_identities(data_directory, organization := load_organization(aliases=aliases))
    return organization


def suppress(data_directory, person):
    Decision("suppress", [person], "a reason", {"person": person}).record(data_directory)


def list_suppressed(data_directory):
    return [decision.detail["person"] for decision in list_decisions(data_directory, "suppress")]


def test_a_decision_follows_each_new_alias_and_its_removal(data_directory):
    apply_aliases(data_directory, al="first")
    suppress(data_directory, "first")
    apply_aliases(data_directory, al="second")
    assert list_suppressed(data_directory) == ["second"]
    apply_aliases(data_directory)
    assert list_suppressed(data_directory) == ["al"]


def test_a_merge_that_is_undone_returns_each_decision_to_its_person(data_directory):
    suppress(data_directory, "al")
    apply_aliases(data_directory, al="bo")
    suppress(data_directory, "bo")
    assert list_suppressed(data_directory) == ["bo", "bo"]
    apply_aliases(data_directory)
    assert list_suppressed(data_directory) == ["al", "bo"]


def test_a_key_reassigned_to_another_person_carries_no_decision(data_directory):
    suppress(data_directory, "al")
    apply_aliases(data_directory, al="former", **{"bo": "new"})
    apply_aliases(data_directory, al="new")
    suppress(data_directory, "bo")
    assert list_suppressed(data_directory) == ["new", "bo"]


def test_a_hold_covers_both_people_of_a_split_until_each_is_lifted(data_directory):
    place_legal_hold(data_directory, apply_aliases(data_directory, al="bo"), "bo", "a claim")
    organization = apply_aliases(data_directory)
    assert get_legal_holds(data_directory).keys() == {"al", "bo"}
    lift_legal_hold(data_directory, organization, "bo", "settled")
    assert get_legal_holds(data_directory).keys() == {"al"}


def test_a_merge_does_not_let_one_persons_lift_end_anothers_hold(data_directory):
    for action, person in [(place_legal_hold, "al"), (place_legal_hold, "bo"), (lift_legal_hold, "bo")]:
        action(data_directory, load_organization(), person, "a claim")
    organization = apply_aliases(data_directory, al="bo")
    assert get_legal_holds(data_directory).keys() == {"bo"}
    lift_legal_hold(data_directory, organization, "bo", "settled")
    assert get_legal_holds(data_directory) == {}


def test_a_hold_without_recorded_accounts_follows_an_alias_that_came_with_the_upgrade(tmp_path):
    (data_directory := DataDirectory(tmp_path / "data")).initialize()
    data_directory.activity_store.write_registry(
        register_accounts(EMPTY_REGISTRY, make_table(make_hourly_activity(*ACCOUNTS)))
    )
    Decision("hold", ["al"], "a claim").record(data_directory)
    apply_aliases(data_directory, al="new")
    assert get_legal_holds(data_directory).keys() == {"new"}


ALIASES = st.fixed_dictionaries(
    {}, optional={"al": st.sampled_from(["bo", "x", "y"]), "bo": st.sampled_from(["cy", "x"])}
)


@settings(max_examples=15)
@given(st.lists(ALIASES, min_size=2, max_size=5), st.sampled_from(ACCOUNTS))
def test_no_sequence_of_aliases_takes_an_account_out_of_its_hold(tmp_path_factory, configs, account):
    data_directory = create_data_directory(tmp_path_factory.mktemp("data"))
    place_legal_hold(data_directory, apply_aliases(data_directory, **configs[0]), account, "a claim")
    for aliases in configs[1:]:
        assert apply_aliases(data_directory, **aliases).resolve_account(
            account, data_directory.activity_store.read_registry()
        ) in get_legal_holds(data_directory)


@pytest.mark.parametrize("variant", VARIANTS)
def test_alerts_risk_holds_and_erasure_follow_a_new_alias(cluster, index_events, tmp_path, variant):
    night, agent = FIRST_RUN + DAY + HOUR, Agent.create(cluster, tmp_path, **VARIANTS[variant])
    index_events(
        "logs-office",
        [*generate_ordinary_events(-35, 3), *make_exfiltration(night, "held"), *make_exfiltration(night + DAY, "held")],
    )
    old_key, new_key = map(Organization.from_settings(agent.settings).get_person_key, ["held", "renamed"])
    agent.run(FIRST_RUN)
    agent.run(night + HOUR)
    CliHarness(agent.settings)("hold", old_key, "--reason", "a claim")
    [alert], risk_count = agent.get_alerts(), len(agent.get_risk().filter(**{"molehill.person": old_key}))
    backup = shutil.copytree(agent.settings.data_dir, tmp_path / "backup")

    agent = agent.with_settings(people={"aliases": {"held": "renamed"}})
    cli = CliHarness(agent.settings)
    assert json.loads(cli("explain", alert["event"]["id"], "--json"))["state"] == "alert"
    with pytest.raises(InputError, match="legal hold"):
        erase_person(agent.settings, "held", "a request", night + HOUR)
    agent.run(night + HOUR)
    assert len(agent.get_risk().filter(**{"molehill.person": new_key})) == risk_count
    assert old_key not in json.dumps(agent.get_documents("molehill-people,molehill-risk-*"))
    assert agent.get_documents("molehill-people")[new_key]["molehill"]["state"] == "alert"
    assert json.loads(cli("explain", alert["event"]["id"], "--json"))["person"] == new_key

    agent.run(night + DAY + HOUR)
    assert [document for document in agent.get_alerts() if document["molehill"]["sequence"] == 1] == [alert]

    cli("hold", new_key, "--lift", "--reason", "settled")
    erase_person(agent.settings, "renamed", "a request", night + 2 * DAY)
    for remaining in (agent, agent.with_settings(data_dir=backup)):
        remaining.run(night + 2 * DAY)
        stored = json.dumps(
            [agent.get_documents("molehill-*"), remaining.data_directory.state_database.list_documents()]
        )
        assert [key for key in (old_key, new_key) if f'"{key}"' in stored.replace('"held": 0', "")] == []


def test_a_lift_between_a_split_and_the_next_cycle_ends_only_that_persons_hold(data_directory):
    place_legal_hold(data_directory, apply_aliases(data_directory, al="bo"), "bo", "a claim")
    lift_legal_hold(data_directory, load_organization(), "bo", "settled")
    apply_aliases(data_directory)
    assert get_legal_holds(data_directory).keys() == {"al"}


def test_a_decision_on_a_person_who_is_newer_than_a_backup_follows_an_alias(data_directory):
    suppress(data_directory, "di")  # as read back from the cluster
    store = data_directory.activity_store
    store.write_registry(register_accounts(store.read_registry(), make_table(make_hourly_activity("di"))))
    apply_aliases(data_directory, di="new")
    assert list_suppressed(data_directory) == ["new"]


def test_an_erasure_after_a_split_leaves_the_other_person_held_and_unsuppressed(cluster, index_events, tmp_path):
    index_events("logs-office", list(generate_ordinary_events(-1, 0)))
    merged = Agent.create(cluster, tmp_path, people={"aliases": {"clerk0": "erased"}})
    merged.run(FIRST_RUN)
    for command in ("hold", "suppress"):
        CliHarness(merged.settings)(command, "erased", "--reason", "a claim")
    agent = merged.with_settings(people={})
    CliHarness(agent.settings)("hold", "erased", "--lift", "--reason", "settled")
    agent.run(FIRST_RUN)
    snapshot = agent.get_documents("molehill-audit")
    erase_person(agent.settings, "erased", "a request", datetime.now(UTC))

    assert "erased" not in agent.data_directory.activity_store.read_registry()["account"]
    assert '"erased"' not in json.dumps(agent.get_documents("molehill-audit"))
    assert (get_legal_holds(agent.data_directory).keys(), list_suppressed(agent.data_directory)) == ({"clerk0"}, [])

    [suppression] = [document for document in snapshot.values() if document["event"]["action"] == "suppress"]
    cluster.call_api("PUT", f"/molehill-audit/_doc/{suppression['event']['id']}", suppression, {"refresh": True})
    assert "Repeat `molehill forget`" in agent.run(FIRST_RUN).warnings[0]
    assert list_suppressed(agent.data_directory) == []
