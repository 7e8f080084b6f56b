import json
import re
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from molehill.cli.app import app
from molehill.config import Settings
from molehill.config.models import KibanaSettings
from molehill.elastic import roles as privileges
from molehill.errors import InputError
from support.spec import ApiSpec


@pytest.fixture
def run_molehill(proxy, tmp_path):
    def run(*arguments, indices=("logs-*",), **overrides):
        config = {"elasticsearch": {"url": proxy.url}, "indices": indices, "data_dir": str(tmp_path / "data")}
        (tmp_path / "molehill.yaml").write_text(json.dumps(config | overrides))
        return CliRunner().invoke(
            app, ["--config", str(tmp_path / "molehill.yaml"), *arguments], catch_exceptions=False
        )

    return run


def get_finding_lines(result, level):
    return "\n".join(line for line in result.stdout.splitlines() if line.startswith(level))


def test_a_dry_run_sends_no_request_and_prints_roles_for_the_configured_indices(run_molehill, proxy):
    result = run_molehill("setup", "--dry-run", indices=["logs-*,audit", "-logs-noise"])
    assert not proxy.requests
    assert "index template molehill-risk" in result.stdout
    _, _, agent, *_ = re.split(r"PUT _security/role/\S+", result.stdout)
    assert json.loads(agent)["indices"][0]["names"] == ["logs-*", "audit"]


def test_only_the_agent_and_erasure_roles_may_read_the_people_directory_index(run_molehill):
    result = run_molehill("setup", "--dry-run", people={"directory": {"index": "hr-staff"}})
    _, *roles = re.split(r"PUT _security/role/\S+", result.stdout)
    setup, agent, analyst, erasure = (
        [grant["privileges"] for grant in json.loads(role)["indices"] if "hr-staff" in grant["names"]] for role in roles
    )
    assert agent == erasure == [["read", "view_index_metadata"]]
    assert setup == analyst == []


@pytest.fixture
def account_passwords(monkeypatch):
    monkeypatch.setenv("KIBANA_PASSWORD", "kibana-s3cret")
    monkeypatch.setenv("AGENT_PASSWORD", "agent-s3cret")


def test_the_accounts_service_of_compose_creates_only_the_accounts(
    run_molehill, proxy, account_passwords, spec_violations
):
    compose = yaml.safe_load((Path(__file__).parents[2] / "conf/compose.yaml").read_text())
    proxy.on("PUT", "/_security/", status=200, reply={}, times=None)
    result = run_molehill(*compose["services"]["accounts"]["command"], indices=["audit"])
    assert [(request.path, request.json()) for request in proxy.requests] == [
        ("/_security/user/kibana_system/_password", {"password": "kibana-s3cret"}),
        ("/_security/role/molehill-agent", privileges.build_agent_role(Settings(indices=["audit"]))),
        ("/_security/user/molehill", {"password": "agent-s3cret", "roles": ["molehill-agent"]}),
    ]
    assert "s3cret" not in result.output
    # The specification is that of Elastic Cloud Serverless, which has no user API. The role is still validated.
    spec_violations[:] = [
        text for text in spec_violations if not re.fullmatch(".*/_security/user/.*: no such API", text)
    ]


def test_a_dry_run_creates_no_account(run_molehill, proxy, account_passwords):
    assert "user molehill" in run_molehill("setup", "--accounts", "--dry-run").stdout
    assert not proxy.requests


def test_no_account_is_created_if_a_password_is_empty(run_molehill, proxy, account_passwords, monkeypatch):
    monkeypatch.setenv("AGENT_PASSWORD", "")
    with pytest.raises(InputError, match="set AGENT_PASSWORD"):
        run_molehill("setup", "--accounts")
    assert not proxy.requests


def test_the_roles_conform_to_the_elasticsearch_specification(shared):
    kibana = KibanaSettings(url="https://kibana.test")
    for role in (
        privileges.build_setup_role(kibana),
        privileges.build_agent_role(Settings(kibana=kibana)),
        privileges.build_analyst_role(["logs-*"], kibana),
        privileges.build_erasure_role(Settings()),
    ):
        assert ApiSpec(shared / "elastic/spec").find_violations("PUT", "/_security/role/molehill", role) == []


def test_only_erasure_may_delete_an_alert_and_the_agent_only_reads_workflow_status():
    def get_privileges(role, index):
        return {name for grant in role["indices"] if index in grant["names"] for name in grant["privileges"]}

    kibana = KibanaSettings(url="https://kibana.test", space="hr")
    agent = privileges.build_agent_role(Settings(kibana=kibana))
    analyst = privileges.build_analyst_role(["logs-*"], kibana)
    for role in (agent, analyst, privileges.build_setup_role(kibana)):
        assert not get_privileges(role, "molehill-alerts") & {"delete", "index", "write"}
    assert get_privileges(agent, ".alerts-security.alerts-hr") == {"read", "view_index_metadata"}
    assert {"read", "delete", "index"} <= get_privileges(privileges.build_erasure_role(Settings()), "molehill-audit")
    assert [grant["resources"] for role in (agent, analyst) for grant in role["applications"]] == [["space:hr"]] * 2


def test_check_reports_all_problems_together_and_passes_once_they_are_fixed(run_molehill, index_events):
    result = run_molehill("check")
    assert result.exit_code == 1
    assert "Run `molehill setup`" in get_finding_lines(result, "mend")
    assert "matches logs-*" in get_finding_lines(result, "mend")

    logon = {"category": "authentication", "type": "start", "outcome": "success"}
    index_events("logs-test", [{"@timestamp": "2026-01-01T09:00:00Z", "user": {"name": "ann"}, "event": logon}])
    assert run_molehill("setup").exit_code == run_molehill("setup").exit_code == 0
    result = run_molehill("check", indices=["logs-*", "absent-*"])
    assert result.exit_code == 0, result.stdout
    assert "Privileges were not checked" in get_finding_lines(result, "note")
    assert "matches absent" in get_finding_lines(result, "note")


def test_check_names_each_missing_privilege(run_molehill, proxy):
    index_privileges = {
        "logs-*": {"read": False, "view_index_metadata": True},
        "molehill-alerts": {"create_doc": False},
    }
    proxy.on("POST", "_has_privileges", status=200, reply={"cluster": {}, "index": index_privileges})
    assert "lack read on logs-*; create_doc on molehill-alerts." in get_finding_lines(run_molehill("check"), "mend")


def test_check_reports_a_risk_index_created_without_its_template(run_molehill, cluster):
    cluster.call_api("PUT", "/molehill-risk-2026.01.01")
    run_molehill("setup")
    assert "molehill-risk-2026.01.01: not mapped" in get_finding_lines(run_molehill("check"), "mend")


@pytest.mark.parametrize(
    ("failure", "hint"),
    [
        ({"reset": True}, "Check that the cluster is up"),
        ({"status": 401}, "elasticsearch.api_key"),
        ({"status": 404, "reply": b"<html>Not found</html>"}, "elasticsearch.url"),
        ({"status": 404, "reply": {"statusCode": 404, "error": "Not Found"}}, "elasticsearch.url"),
    ],
)
def test_check_stops_at_a_cluster_that_it_cannot_use(run_molehill, proxy, failure, hint):
    proxy.on(times=None, **failure)
    result = run_molehill("check")
    assert result.exit_code == 1
    assert hint in get_finding_lines(result, "mend")
    assert "Connected" not in result.stdout


def test_check_does_not_report_a_connection_under_a_wrong_url_path(run_molehill, proxy):
    result = run_molehill("check", elasticsearch={"url": f"{proxy.url}/wrong"})
    assert "elasticsearch.url" in get_finding_lines(result, "mend")
    assert "Connected" not in result.stdout


def test_a_dry_run_prints_api_key_requests_limited_to_the_printed_roles(run_molehill, shared):
    requests = re.findall(
        r"^(?:PUT|POST) (_security/\S+)\n(\{.*?^\})", run_molehill("setup", "--dry-run").stdout, re.S | re.M
    )
    roles = {path.rpartition("/")[2]: json.loads(body) for path, body in requests if "/role/" in path}
    keys = [json.loads(body) for path, body in requests if path == "_security/api_key"]
    names = ["molehill-setup", "molehill-agent", "molehill-erasure"]
    assert keys == [{"name": name, "role_descriptors": {name: roles[name]}} for name in names]
    spec = ApiSpec(shared / "elastic/spec")
    assert [error for key in keys for error in spec.find_violations("POST", "/_security/api_key", key)] == []


@pytest.mark.parametrize("is_superuser", [True, False])
def test_check_notes_privileges_beyond_the_agents_role(run_molehill, proxy, is_superuser):
    role = privileges.build_agent_role(Settings())
    granted = {
        (name, privilege) for grant in role["indices"] for name in grant["names"] for privilege in grant["privileges"]
    }

    def set_privileges_response(request):
        request_body = request.json()
        by_index = {
            name: {privilege: is_superuser or (name, privilege) in granted for privilege in grant["privileges"]}
            for grant in request_body["index"]
            for name in grant["names"]
        }
        rule.reply = {"cluster": dict.fromkeys(request_body["cluster"], is_superuser), "index": by_index}

    rule = proxy.on("POST", "_has_privileges", status=200, callback=set_privileges_response, times=None)
    result = run_molehill("check")
    assert "every privilege" in get_finding_lines(result, "ok")
    notes = get_finding_lines(result, "note")
    assert [text in notes for text in ("more privileges", "delete on molehill-alerts")] == [is_superuser] * 2


def create_source(cluster, index, **settings):
    body = {"settings": {"number_of_replicas": 0, **settings}}
    cluster.call_api("PUT", f"/{index}", body, {"wait_for_active_shards": 0})


def test_check_names_closed_indices_unless_they_are_excluded(run_molehill, cluster, index_events):
    for index in ("logs-open", "logs-closed", "logs-excluded"):
        index_events(index, [{"@timestamp": "2026-01-01T09:00:00Z"}])
    cluster.call_api("POST", "/logs-closed,logs-excluded/_close")
    result = run_molehill("check", indices=["logs-*", "-logs-excluded"])
    cluster.call_api("DELETE", "/logs-closed,logs-excluded")
    assert "closed, so their events are not read: logs-closed." in get_finding_lines(result, "note")


def test_check_names_an_index_with_unassigned_shards_and_an_exclusion_that_works(run_molehill, cluster, index_events):
    index_events("logs-green", [{"@timestamp": "2026-01-01T09:00:00Z"}])
    create_source(cluster, "logs-red", **{"number_of_shards": 2, "routing.allocation.include._name": "absent"})
    assert re.search(
        'Unassigned shards in: logs-red[.] .* add "-logs-red"', get_finding_lines(run_molehill("check"), "mend")
    )
    assert "Unassigned" not in run_molehill("check", indices=["logs-*", "-logs-red"]).stdout


def test_check_gives_the_oldest_readable_day_and_the_frozen_index_count(run_molehill, cluster, index_events):
    index_events("logs-hot", [{"@timestamp": "2019-03-04T23:30:00-02:00"}, {"@timestamp": "2026-01-01T09:00:00Z"}])
    for index, tiers in {"logs-frozen": "data_frozen", "logs-cold": "data_cold,data_warm"}.items():
        create_source(cluster, index, **{"routing.allocation.include._tier_preference": tiers})
    cluster.call_api("GET", "/_cluster/health", params={"wait_for_status": "green"})
    result = run_molehill("check")
    assert "The oldest readable day is 2019-03-05." in get_finding_lines(result, "ok")
    assert "frozen tier, which are not read: 1." in get_finding_lines(result, "note")
