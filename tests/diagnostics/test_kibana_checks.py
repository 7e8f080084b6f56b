"""`setup` and `check --end-to-end`, with a real cluster and a mock Kibana whose rules run whenever `check` waits."""

import json
import re

import pytest
from typer.testing import CliRunner

from molehill.cli.app import app
from molehill.config.models import ElasticsearchSettings, KibanaSettings
from molehill.diagnostics import kibana_checks
from molehill.elastic.client import Cluster
from molehill.elastic.indices import install_cluster_components
from molehill.kibana.objects import build_saved_objects
from molehill.kibana.rules import build_rules
from support.cluster_resources import cleanup_cluster, index_events
from support.kibana import MockKibana

RULE = build_rules()["alerts"]


@pytest.fixture(scope="module")
def server(server_url):
    with Cluster(ElasticsearchSettings(url=server_url)) as cluster, cleanup_cluster(cluster):
        install_cluster_components(cluster)
        yield cluster


@pytest.fixture
def kibana(server, monkeypatch):
    server.call_api("POST", "/molehill-alerts/_refresh")
    server.call_api("POST", "/molehill-alerts/_delete_by_query", {"query": {"match_all": {}}}, {"refresh": True})
    with MockKibana() as mock:
        monkeypatch.setattr(kibana_checks, "POLL_INTERVAL_SECONDS", 90)
        monkeypatch.setattr(kibana_checks, "sleep", lambda _: mock.run_rules(server))
        yield mock
    for space in {space for space, _ in mock.rules}:
        server.call_api("DELETE", f"/.alerts-security.alerts-{space}", ignore=[404])


@pytest.fixture
def run_molehill(server, tmp_path):
    def run(*arguments, **overrides):
        config = {"elasticsearch": {"url": server.url}, "indices": ["logs-*"], "data_dir": "data", **overrides}
        (file := tmp_path / "molehill.yaml").write_text(json.dumps(config))
        return CliRunner().invoke(app, ["--config", str(file), *map(str, arguments)], catch_exceptions=False)

    return run


def get_promotion_finding(cluster):
    return " ".join(list(kibana_checks.check_promotion(cluster, KibanaSettings()))[-1])


def test_after_setup_a_test_alert_without_a_user_is_promoted_once(run_molehill, kibana, server):
    logon = {"category": "authentication", "type": "start", "outcome": "success"}
    index_events(server, "logs-test", [{"@timestamp": "2026-01-01T09:00:00Z", "user": {"name": "ann"}, "event": logon}])
    assert "Would install in" in run_molehill("setup", "--dry-run", kibana={"url": kibana.url}).stdout
    assert not kibana.requests
    assert run_molehill("setup", kibana={"url": kibana.url}).exit_code == 0

    assert "Connected to Kibana" in run_molehill("check", kibana={"url": kibana.url}).stdout
    result = run_molehill("check", "--end-to-end", kibana={"url": kibana.url})
    assert result.exit_code == 0, result.stdout
    assert "promoted once" in result.stdout
    [hit] = server.call_api("POST", "/molehill-alerts/_search")["hits"]["hits"]
    query = {"query_string": {"query": hit["_source"]["molehill"].pop("query")}}
    assert server.call_api("POST", "/logs-test/_search", {"query": query})["hits"]["hits"] == []
    assert hit["_source"]["event"]["url"].startswith(f"{kibana.url}/s/molehill/app/discover#/")
    assert hit["_source"]["molehill"] == {"format": 1, "test": True}
    assert "user" not in hit["_source"]


def test_without_kibana_or_with_kibana_files_setup_writes_the_files_and_import_instructions(
    run_molehill, kibana, tmp_path
):
    run_molehill("setup", "--dry-run")
    assert not (tmp_path / "data").exists()
    for directory, result in {
        tmp_path / "data/kibana": run_molehill("setup"),
        tmp_path / "out": run_molehill("setup", "--kibana-files", tmp_path / "out", kibana={"url": kibana.url}),
    }.items():
        for name, content in {
            "rules": [*build_rules().values()],
            "saved-objects": build_saved_objects(["logs-*"]),
        }.items():
            assert f"import {directory / name}.ndjson" in result.stdout
            assert [*map(json.loads, (directory / f"{name}.ndjson").read_text().splitlines())] == content
    assert not kibana.requests


def test_setup_succeeds_if_the_data_directory_cannot_be_created(run_molehill):
    result = run_molehill("setup", data_dir="molehill.yaml/data")
    assert result.exit_code == 0
    assert "--kibana-files DIR" in result.stdout


@pytest.mark.parametrize(
    ("installed", "expected_text"),
    [
        ([], "no rule has ever raised an alert in the space molehill"),
        ([("molehill", {}), ("molehill", {"rule_id": "copy"})], "promoted 2 times"),
        ([("molehill", {}), ("default", {})], "promoted 2 times"),
        ([("default", {})], "in the space default, not by Molehill's rule"),
        ([("molehill", {"severity_mapping": []})], "severity medium and risk score 1"),
        ([("molehill", {"risk_score_mapping": []})], "severity low and risk score 47"),
    ],
)
def test_each_promotion_failure_has_a_distinct_message(server, kibana, installed, expected_text):
    kibana.rules = {(space, (RULE | changes)["rule_id"]): RULE | changes for space, changes in installed}
    assert re.match(f"mend .*{expected_text}", get_promotion_finding(server))


def test_a_rule_that_duplicates_alerts_or_is_disabled_is_detected(server, kibana, monkeypatch):
    def run_rules_without_state(_):
        kibana.rules = {("molehill", RULE["rule_id"]): dict(RULE)}
        kibana.run_rules(server)

    monkeypatch.setattr(kibana_checks, "sleep", run_rules_without_state)
    assert get_promotion_finding(server).startswith("mend The test alert was promoted 2 times")
    monkeypatch.setattr(kibana_checks, "sleep", lambda _: None)
    assert f'see that the rule "{RULE["name"]}" is enabled' in get_promotion_finding(server)


def test_a_cluster_problem_is_reported_without_waiting(server, proxy):
    with Cluster(proxy.settings()) as cluster:
        index_privileges = {".alerts-security.alerts-molehill": {"read": False}}
        proxy.on("POST", "_has_privileges", status=200, reply={"cluster": {}, "index": index_privileges})
        assert "lack read on .alerts-security.alerts-molehill" in get_promotion_finding(cluster)
        proxy.on("GET", "_mapping", status=200, reply={})
        assert "not set up. Run `molehill setup`" in get_promotion_finding(cluster)
        assert "PUT" not in {request.method for request in proxy.requests}
        proxy.on("GET", "_doc", status=200, reply={"_source": {"event": {}}})
        assert "got no event.ingested" in get_promotion_finding(cluster)
