"""Verdicts, suppressions and watchlists on a real cluster, with a mock of Kibana's alert index."""

import base64
import hashlib
import json

import pytest
from typer.testing import CliRunner

from molehill.cli.app import app
from molehill.errors import InputError
from molehill.feedback.audit import list_decisions
from molehill.feedback.decisions import FALSE_POSITIVE, TRUE_POSITIVE, Feedback
from molehill.feedback.kibana_sync import KibanaVerdictSync, WorkflowStatusChange
from molehill.identity.organization import Organization
from molehill.publishing.publisher import Publisher
from molehill.publishing.reconcile import reconcile_with_cluster
from molehill.service.retraining import train_on_store
from molehill.storage.data_directory import DataDirectory
from molehill.times import format_timestamp
from support.agent import DAY, HOUR, LIVE_FROM, NIGHT, make_event, make_exfiltration

ALIAS = ".alerts-security.alerts-molehill"
INDEX = f".internal{ALIAS}-000001"
WORKFLOW_PREFIX = "kibana.alert.workflow_"
KEYWORD_FIELDS = [
    "kibana.alert.ancestors.id",
    *(WORKFLOW_PREFIX + name for name in ("status", "reason", "tags", "user")),
]


def make_profile_uid(username):
    return f"u_{base64.urlsafe_b64encode(hashlib.sha256(username.encode()).digest()).decode().rstrip('=')}_0"


@pytest.fixture
def analyst(people):
    """A person whose Kibana username equals their account in the logs, so `kibana.users` is not needed."""
    return people[-1]


@pytest.fixture
def set_workflow(cluster, analyst):
    """Yield `update(alert, timestamp, **workflow)`, which indexes `alert` as a Kibana alert with `workflow` fields."""
    fields = dict.fromkeys(KEYWORD_FIELDS, "keyword") | {f"{WORKFLOW_PREFIX}status_updated_at": "date"}
    mappings = {"dynamic": False, "properties": {name: {"type": field_type} for name, field_type in fields.items()}}
    settings = {"hidden": True, "number_of_replicas": 0}
    cluster.call_api("PUT", f"/{INDEX}", {"settings": settings, "mappings": mappings, "aliases": {ALIAS: {}}})

    def update(alert, timestamp, **workflow):
        alert_id, updated_at = alert["event"]["id"], timestamp.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        workflow = {"status": "closed", "user": make_profile_uid(analyst), "status_updated_at": updated_at} | workflow
        ancestors = {
            "kibana.alert.ancestors": [{"id": alert_id, "index": "molehill-alerts", "type": "event", "depth": 0}]
        }
        promoted = alert | ancestors | {WORKFLOW_PREFIX + name: value for name, value in workflow.items()}
        cluster.call_api("PUT", f"/{INDEX}/_doc/{alert_id}", promoted, {"refresh": True})

    yield update
    cluster.call_api("DELETE", f"/{INDEX}")


def run_cli(agent, *arguments):
    config = agent.settings.data_dir.with_name("molehill.yaml")
    config.write_text(
        json.dumps({"elasticsearch": {"url": agent.cluster.url}, "data_dir": str(agent.settings.data_dir)})
    )
    return CliRunner().invoke(app, ["--config", str(config), *map(str, arguments)], catch_exceptions=False).stdout


def list_active_decisions(agent, now):
    return [
        (decision["action"], *decision["subjects"][:1])
        for decision in json.loads(run_cli(agent, "decisions", "--json", "--now", now))
    ]


def make_cloud_exfiltration(timestamp, user):
    return [
        make_event(timestamp, user, action, file_path="/cloud/a.docx")
        for action in ["cloud_upload", "file_share_outside"] * 300
    ]


def test_a_kibana_verdict_changes_the_weights_of_the_next_alert(agent, index_events, set_workflow, people, analyst):
    cleared, duplicate, self_closed, anonymous, bulk_closed = insiders = people[2:7]
    index_events(
        "logs-extra", [attack_event for person in insiders for attack_event in make_exfiltration(NIGHT, person)]
    )
    agent.run(NIGHT + 2 * HOUR)
    first_alerts, closed_at = {alert["user"]["name"]: alert for alert in agent.get_alerts()}, NIGHT + 2.5 * HOUR
    set_workflow(first_alerts[cleared], closed_at, reason="false_positive")
    set_workflow(first_alerts[duplicate], closed_at + HOUR / 60, reason="duplicate", tags=["False Positive"])
    set_workflow(
        first_alerts[self_closed], closed_at + HOUR / 30, reason="false_positive", user=make_profile_uid(self_closed)
    )
    set_workflow(first_alerts[anonymous], closed_at + HOUR / 20, reason="false_positive", user=None)
    for alert in (first_alerts[bulk_closed], {"event": {"id": "of-another-rule"}}):
        set_workflow(alert, closed_at + HOUR / 10, reason="false_positive")
    sync_run = agent.run(now := NIGHT + 3 * HOUR)

    assert list_active_decisions(agent, now) == [("false_positive", cleared)]
    assert [fragment in " ".join(sync_run.warnings) for fragment in ("in bulk", "whom it is about", "who closed")] == [
        True
    ] * 3
    person_documents = agent.get_documents("molehill-people")
    assert [person_documents[person]["molehill"]["state"] for person in insiders] == ["normal", *["alert"] * 4]

    repeat_events = [
        attack_event
        for person in (cleared, duplicate)
        for attack_event in make_exfiltration(NIGHT + DAY, person) + make_cloud_exfiltration(NIGHT + DAY, person)
    ]
    index_events("logs-extra", repeat_events)
    later_run = agent.run(now := NIGHT + DAY + HOUR)
    assert "closure" not in " ".join(later_run.warnings)
    [new_alert] = [
        alert
        for alert in agent.get_alerts()
        if alert["molehill"]["sequence"] == 1 and alert not in first_alerts.values()
    ]
    assert new_alert["user"]["name"] == cleared
    assert [(entry["kind"], entry["factor"]) for entry in new_alert["molehill"]["weights"]] == [("false_positive", 0.5)]
    assert "since that was a false positive" in new_alert["event"]["reason"]

    set_workflow(first_alerts[cleared], now, status="open")
    set_workflow(new_alert, now + HOUR / 2, tags=["True Positive"])
    agent.run(now := now + HOUR)
    assert list_active_decisions(agent, now) == [("true_positive", cleared)]
    audit = sorted(
        (entry["event"]["action"], entry["user"]["name"]) for entry in agent.get_documents("molehill-audit").values()
    )
    assert [action for action, _ in audit] == ["false_positive", *["ignored_closure"] * 3, "true_positive", "undo"]
    assert audit[0][1] == make_profile_uid(analyst)


def test_a_person_cannot_withdraw_a_verdict_on_themselves_under_any_alias(
    agent, index_events, set_workflow, sample_account
):
    index_events("logs-extra", make_exfiltration(LIVE_FROM, sample_account))
    agent.run(now := LIVE_FROM + HOUR)
    [alert] = agent.get_alerts()
    (aliases := agent.settings.data_dir.with_name("aliases.csv")).write_text(f"alias,person\nu4711,{sample_account}\n")
    people = agent.settings.people.model_copy(update={"alias_file": aliases})
    settings = agent.settings.model_copy(update={"people": people})

    def sync_workflow(minute, **workflow):
        set_workflow(alert, now + HOUR * minute / 60, **workflow)
        verdict_sync = KibanaVerdictSync(
            settings, agent.data_directory, agent.cluster, Organization.from_settings(settings), now + HOUR
        )
        return len(verdict_sync.sync() + verdict_sync.sync()), [
            action for action, _ in list_active_decisions(agent, now)
        ]

    assert sync_workflow(1, reason="true_positive") == (0, ["true_positive"])
    assert sync_workflow(2, status="open", user=make_profile_uid(sample_account)) == (1, ["true_positive"])
    assert sync_workflow(3, reason="false_positive", user=make_profile_uid("u4711")) == (1, ["true_positive"])
    assert sync_workflow(4, status="open") == (0, [])


def test_status_changes_under_single_sign_on_count_only_once_their_user_is_mapped(
    agent, index_events, set_workflow, people, analyst
):
    subject, subject_id, analyst_id = people[2], "1234567890", "2345678901"
    index_events(
        "logs-extra", [*make_exfiltration(LIVE_FROM, subject), make_event(LIVE_FROM, subject_id, "logon")]
    )  # as Elastic's audit log has it
    agent.run(now := LIVE_FROM + HOUR)
    [alert] = agent.get_alerts()

    def synchronize(minute=None, users=None, **workflow):
        """Return the warnings of two cycles and the active verdicts."""
        if minute:
            set_workflow(alert, now + HOUR * minute / 60, **workflow)
        settings = agent.with_settings(kibana={"users": users or {}}).settings
        verdict_sync = KibanaVerdictSync(
            settings, agent.data_directory, agent.cluster, Organization.from_settings(settings), now + HOUR
        )
        return verdict_sync.sync() + verdict_sync.sync(), [
            decision.action
            for decision in Feedback.load(agent.data_directory).get_active_decisions(FALSE_POSITIVE, TRUE_POSITIVE)
        ]

    [warning], verdicts = synchronize(1, reason="false_positive", user=make_profile_uid(subject_id))
    assert (f"{make_profile_uid(subject_id)}, to an account in kibana.users" in warning, verdicts) == (True, [])
    [warning], verdicts = synchronize(users={subject_id: subject.upper()})
    assert ("whom it is about" in warning, verdicts) == (True, [])

    assert synchronize(2, reason="true_positive", user=make_profile_uid(analyst_id)) == ([], [TRUE_POSITIVE])
    for minute, user in [(3, make_profile_uid(subject_id)), (4, None)]:
        [warning], verdicts = synchronize(minute, status="open", user=user)
        assert ("leaves its verdict" in warning, verdicts) == (True, [TRUE_POSITIVE])

    [warning], verdicts = synchronize(5, reason="false_positive", user=make_profile_uid(analyst_id))
    assert verdicts == [TRUE_POSITIVE]
    assert synchronize(users={make_profile_uid(analyst_id): analyst}) == ([], [FALSE_POSITIVE])
    assert synchronize() == ([], [FALSE_POSITIVE])


def test_an_alert_recreated_after_its_deletion_keeps_its_verdict(agent, index_events, set_workflow, sample_account):
    index_events("logs-extra", make_exfiltration(LIVE_FROM, sample_account))
    agent.run(now := LIVE_FROM + HOUR)
    [alert] = agent.get_alerts()
    verdict_sync = KibanaVerdictSync(
        agent.settings, agent.data_directory, agent.cluster, Organization.from_settings(agent.settings), now + HOUR
    )
    for workflow in ({"reason": "false_positive"}, {"status": "open", "status_updated_at": None, "user": None}):
        set_workflow(alert, now, **workflow)
        assert (verdict_sync.sync(), list_active_decisions(agent, now)) == ([], [("false_positive", sample_account)])


def test_a_different_exfiltration_during_a_case_alerts_after_a_false_positive_verdict(agent, index_events, people):
    masked, repeater = people[2:4]
    attack_events = [attack_event for person in (masked, repeater) for attack_event in make_exfiltration(NIGHT, person)]
    index_events(
        "logs-extra",
        attack_events
        + make_cloud_exfiltration(NIGHT + DAY, masked)[:40]
        + make_exfiltration(NIGHT + DAY, repeater) * 2,
    )
    agent.run(now := NIGHT + 2 * DAY)
    assert agent.get_alerted_users() == sorted([masked, repeater])
    earlier_alerts = agent.get_alerts()
    for person in (masked, repeater):
        run_cli(agent, "verdict", person, "false-positive", "--reason", "a backup", "--now", now)
    assert [agent.run(now + HOUR).alerts_raised for _ in range(2)] == [1, 0]

    [new_alert] = [alert for alert in agent.get_alerts() if alert not in earlier_alerts]
    assert (new_alert["user"]["name"], new_alert["event"]["end"]) == (masked, format_timestamp(NIGHT + DAY + HOUR))
    assert {"cloud_uploads", "outside_shares"} & {reason["signal"] for reason in new_alert["molehill"]["reasons"]}
    person_documents = agent.get_documents("molehill-people")
    assert [person_documents[person]["molehill"]["state"] for person in (masked, repeater)] == ["alert", "normal"]
    assert "Reproduced" in run_cli(agent, "explain", new_alert["event"]["id"])


def test_list_commands_work_while_the_agent_runs_and_are_recovered_into_a_new_data_directory(
    agent, index_events, people, tmp_path
):
    suppressed, undone = people[2:4]
    with agent.data_directory.acquire_lock():
        run_cli(agent, "suppress", suppressed.upper(), "--reason", "a migration", "--days", 3, "--now", LIVE_FROM)
        decision_id = run_cli(agent, "suppress", undone, "--reason", "a migration", "--now", LIVE_FROM).split()[0]
        run_cli(agent, "undo", decision_id, "--reason", "the wrong person", "--now", LIVE_FROM + HOUR)
    agent.cluster.call_api("POST", "/molehill-audit/_refresh")
    (new_directory := DataDirectory(tmp_path / "new")).initialize()
    reconcile_with_cluster(agent.cluster, new_directory, LIVE_FROM)
    original, recovered = Feedback.load(agent.data_directory), Feedback.load(new_directory)
    assert (sorted(recovered.decisions, key=repr), recovered.undo_by_id) == (
        sorted(original.decisions, key=repr),
        original.undo_by_id,
    )

    index_events("logs-extra", make_exfiltration(NIGHT, suppressed) + make_exfiltration(NIGHT, undone))
    agent.run(NIGHT + HOUR)

    assert agent.get_alerted_users() == [undone]
    assert (list_active_decisions(agent, NIGHT), list_active_decisions(agent, LIVE_FROM + 3 * DAY)) == (
        [("suppress", suppressed)],
        [],
    )
    assert "(undone)" in run_cli(agent, "decisions", "--all")
    run_cli(agent, "verdict", agent.get_alerts()[0]["event"]["id"], "true-positive", "--reason", "seen", "--now", NIGHT)
    run_cli(agent, "verdict", undone, "False Positive", "--reason", "a backup after all", "--now", NIGHT)
    assert list_active_decisions(agent, LIVE_FROM + 3 * DAY) == [("false_positive", undone)]
    assert list_decisions(agent.data_directory, "false_positive")[0].detail["since"] == "2026-10-21T02:00:00Z", (
        "never backdated"
    )

    bundle = train_on_store(agent.settings, agent.data_directory, None, force=True, reason="a new office")
    assert [(decision.subjects, decision.reason) for decision in list_decisions(agent.data_directory, "force")] == [
        ([bundle.name], "a new office")
    ]


def test_an_alert_index_that_is_missing_or_forbidden_fails_no_cycle(agent, index_events, sample_account, proxy):
    index_events("logs-extra", make_exfiltration(LIVE_FROM, sample_account))
    agent.run(LIVE_FROM + HOUR)
    assert not [warning for warning in agent.run(LIVE_FROM + HOUR).warnings if "Kibana" in warning]
    error_reply = {"error": {"type": "security_exception", "reason": "unauthorized"}}
    proxy.on("POST", "alerts-security", status=403, reply=error_reply, times=None)
    assert [warning for warning in agent.with_proxy(proxy).run(LIVE_FROM + HOUR).warnings if "Kibana" in warning]


def test_with_no_verdict_risk_halves_weekly_and_the_return_to_normal_is_written(agent, index_events, sample_account):
    index_events("logs-extra", make_exfiltration(LIVE_FROM, sample_account))
    agent.run(LIVE_FROM + HOUR)
    names = Organization.from_settings(agent.settings).list_names(agent.data_directory.activity_store.read_registry())
    person_documents = []
    for days in (0, 7, 15):
        Publisher(agent.cluster, agent.data_directory, agent.settings).publish_risk(
            names, "bundle", LIVE_FROM + HOUR + days * DAY
        )
        person_documents.append(agent.get_documents("molehill-people")[sample_account])
    assert person_documents[1]["event"]["risk_score"] == pytest.approx(
        person_documents[0]["event"]["risk_score"] / 2, abs=0.1
    )
    assert [document["molehill"]["state"] for document in person_documents] == ["alert", "alert", "normal"]


def test_an_invalid_decision_is_rejected_with_its_cause(agent, sample_account, monkeypatch):
    monkeypatch.setenv("SUDO_USER", sample_account)
    for arguments, cause in [
        (["suppress"], "Name a person"),
        (["suppress", ""], "Nobody is known"),
        (["suppress", sample_account], "Somebody else must decide"),
        (["suppress", "--signal", "usb"], "no signal 'usb'"),
        (["suppress", "--group", "sales"], "no role or department 'sales'"),
        (["watch", sample_account, "--days", 366], "from 1 to 365"),
        (["watch", sample_account, "--until", "2020-01-01"], "not within the next 365 days"),
        (["watch", sample_account, "--leaving", "2199-01-01"], "would expire before"),
        (["verdict", sample_account, "false-positive"], "no alert on"),
        (["verdict", sample_account, "maybe"], "is no verdict"),
        (["undo", "0"], "not the id of one decision"),
    ]:
        with pytest.raises(InputError, match=cause):
            run_cli(agent, *arguments, "--reason", "a test")
    assert list_decisions(agent.data_directory) == []


@pytest.mark.parametrize(
    ("status", "reason", "tags", "verdict"),
    [
        ("closed", ["benign_positive"], ["False Positive", "VIP"], "false_positive"),
        ("closed", ["other"], ["true-positive"], "true_positive"),
        ("closed", ["true_positive"], ["False Positive"], None),
        ("closed", [], ["True Positive", "False Positive"], None),
        ("closed", [], ["False Positive", "Further investigation required"], None),
        ("closed", ["automated_closure"], ["False Positive"], None),
        ("closed", [], [], None),
        ("acknowledged", [], ["False Positive"], None),
    ],
)
def test_only_an_unambiguous_closed_status_is_a_verdict(status, reason, tags, verdict):
    fields = {f"{WORKFLOW_PREFIX}status": [status], f"{WORKFLOW_PREFIX}reason": reason, f"{WORKFLOW_PREFIX}tags": tags}
    assert WorkflowStatusChange.from_fields("id", fields).verdict == verdict


def test_the_closing_user_is_matched_by_either_form_of_profile_uid():
    profile_uids = ["u_ann_lee_cloud", make_profile_uid("ann_lee"), make_profile_uid("ann"), None]
    assert [WorkflowStatusChange("id", None, None, profile_uid).is_by({"ann_lee"}) for profile_uid in profile_uids] == [
        True,
        True,
        False,
        False,
    ]
