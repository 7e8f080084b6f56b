"""Installation into a mock Kibana, and the findings of `check`."""

import json
import ssl
from datetime import UTC, datetime

import pytest
import trustme

from molehill.config import Settings, load_settings
from molehill.config.models import KibanaSettings
from molehill.diagnostics.kibana_checks import check_kibana
from molehill.errors import InputError, MolehillError
from molehill.kibana.client import KibanaSpace
from molehill.kibana.install import install_kibana_components
from molehill.kibana.rules import build_rules
from support.kibana import MockKibana

RULE_KEY = "molehill", build_rules()["alerts"]["rule_id"]


@pytest.fixture
def kibana():
    with MockKibana() as mock:
        yield mock


def build_kibana_settings(kibana, cluster=None, indices=("logs-*",), **overrides):
    cluster = {"username": "mole", "password": "s3cret", "backoff_seconds": 0} | (cluster or {})
    return Settings.model_validate(
        {"elasticsearch": cluster, "indices": indices, "kibana": {"url": kibana.url, **overrides}}
    )


def run_install(kibana, **overrides):
    settings = build_kibana_settings(kibana, **overrides)
    with KibanaSpace(settings.kibana, settings.elasticsearch) as space:
        install_kibana_components(space, settings.indices)


def get_findings_text(kibana, level, **overrides):
    return "\n".join(text for kind, text in check_kibana(build_kibana_settings(kibana, **overrides)) if kind == level)


def test_reinstalling_restores_the_rule_and_keeps_its_actions_and_exceptions(kibana):
    run_install(kibana)
    installed = dict(kibana.objects)
    kibana.rules[RULE_KEY] |= {"enabled": False, "actions": ["mail"], "exceptions_list": ["one"]}
    run_install(kibana)
    assert kibana.rules[RULE_KEY] == build_rules()["alerts"] | {"actions": ["mail"], "exceptions_list": ["one"]}
    assert (list(kibana.spaces), len(kibana.rules), kibana.objects) == (["molehill"], 3, installed)
    assert {space for space, _ in installed.values()} == {"molehill"}


def test_kibana_gets_the_clusters_credentials_unless_it_has_its_own(kibana, tmp_path):
    run_install(kibana, cluster={"ca_certs": tmp_path / "only-for-https.pem"})
    assert {headers["authorization"] for *_, headers in kibana.requests} == {"Basic bW9sZTpzM2NyZXQ="}
    run_install(kibana, api_key="b3du")
    assert kibana.requests[-1][2]["authorization"] == "ApiKey b3du"
    with pytest.raises(InputError, match=r"kibana\.api_key_file cannot be read"):
        run_install(kibana, api_key_file=tmp_path / "absent")


def test_kibanas_certificate_is_verified(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    with MockKibana(context) as kibana:
        with pytest.raises(MolehillError, match=r"Name Kibana's CA in kibana\.ca_certs"):
            run_install(kibana)
        assert not kibana.requests
        run_install(kibana, ca_certs=ca)
        run_install(kibana, cluster={"ca_certs": ca})
    assert len(kibana.rules) == 3


def test_requests_are_retried_while_kibana_starts(kibana):
    kibana.replies = {"/_import": [(503, b"Kibana server is not ready yet")] * 2}
    run_install(kibana)
    assert not get_findings_text(kibana, "mend")


@pytest.mark.parametrize(
    ("path", "status", "reply", "expected_error"),
    [
        ("rules POST", 400, {"message": "invalid query", "status_code": 400}, "status 400 .invalid query"),
        ("objects/_import", 200, {"success": False, "errors": [{"id": "r", "error": {"message": "no"}}]}, "r: .*no"),
        ("objects/_import", 200, {"success": True, "errors": [{"id": "d", "error": {"type": "gone"}}]}, "d: .*gone"),
        ("objects/_import", 200, {}, "refused the import"),
        ("rules", 500, {"message": "missing encryption key"}, r"missing encryption key.*encryptionKey in kibana\.yml"),
        ("spaces/space", 403, {"message": "Unauthorized to create spaces"}, "create spaces.*prints the roles"),
        ("molehill", 401, {"message": "bad password s3cret"}, r"status 401\. Kibana is sent"),
        ("molehill", 302, b"", r"final address in kibana\.url"),
        ("molehill", 200, b"<html>Sign in</html>", r"kibana\.url names Kibana"),
        ("molehill", 400, {"error": "no handler found for uri"}, r"kibana\.url names Kibana"),
    ],
)
def test_every_kibana_failure_raises_an_error_with_its_cause(kibana, path, status, reply, expected_error):
    kibana.replies = {path: [(status, reply)]}
    with pytest.raises(MolehillError, match=expected_error):
        run_install(kibana)


@pytest.mark.parametrize("existing", [None, ["VIP", "False Positive"]])
def test_setup_adds_the_verdict_tags_to_the_existing_ones(kibana, existing):
    kibana.settings["molehill"] = {"securitySolution:alertTags": existing}
    run_install(kibana)
    run_install(kibana)
    expected_tags = existing or ["Duplicate", "False Positive", "Further investigation required"]
    assert kibana.settings["molehill"]["securitySolution:alertTags"] == [
        *expected_tags,
        "Benign Positive",
        "True Positive",
    ]


def test_setup_succeeds_without_the_settings_route(kibana):
    kibana.replies = {"settings": [(404, {"message": "Not Found"})]}
    run_install(kibana)
    assert (len(kibana.rules), kibana.settings) == (3, {})


def count_rule_creations(kibana):
    return sum(method == "POST" and "/rules" in path for method, path, _ in kibana.requests)


def test_a_rule_whose_response_is_lost_is_not_sent_again(kibana):
    kibana.lost_replies = 2
    run_install(kibana)
    assert count_rule_creations(kibana) == len(kibana.rules) == 3


def test_a_rule_that_does_not_appear_after_a_timeout_stops_setup(kibana):
    kibana.replies = {"rules POST": [(504, b"Gateway Timeout")]}
    with pytest.raises(MolehillError, match="may still appear"):
        run_install(kibana)
    assert count_rule_creations(kibana) == 1


def test_a_rule_created_since_the_lookup_is_no_error(kibana):
    run_install(kibana)
    kibana.replies = {"rules GET": [(404, {})]}
    run_install(kibana)
    assert (count_rule_creations(kibana), len(kibana.rules)) == (4, 3)


def test_check_counts_the_copies_of_a_rule_and_names_the_newer(kibana):
    run_install(kibana)
    kibana.duplicate_rules = [
        ("molehill", build_rules()["alerts"] | {"id": "newer", "created_at": "2026-02-01T00:00:00Z"})
    ]
    assert 'conduct" is installed 2 times' in get_findings_text(kibana, "mend")
    assert "(id newer)" in get_findings_text(kibana, "mend")


def test_object_ids_used_in_another_space_are_an_error(kibana):
    run_install(kibana, space="old")
    with pytest.raises(MolehillError, match="new ids to molehill-events"):
        run_install(kibana)


def test_check_reports_each_kibana_problem(kibana):
    assert "has no Kibana space molehill" in get_findings_text(kibana, "mend")
    run_install(kibana)
    assert not get_findings_text(kibana, "mend")
    assert "covers logs-*, not `indices`" in get_findings_text(kibana, "mend", indices=["audit-*"])

    for execution, level, expected_text in [
        ({}, "ok", 'conduct" is enabled and runs'),
        ({"status": "partial failure", "message": "may not read"}, "mend", "may not read"),
        ({"status": "failed", "message": "unauthorized on [.entities.v2.latest]"}, "mend", "Upgrade to 9.4.1"),
        ({"date": "2026-01-01T00:00:00.000Z"}, "mend", "has not run since 2026-01-01"),
    ]:
        execution = {"status": "succeeded", "date": datetime.now(UTC).isoformat(), "message": ""} | execution
        kibana.rules[RULE_KEY]["execution_summary"] = {"last_execution": execution}
        assert expected_text in get_findings_text(kibana, level)

    kibana.rules[RULE_KEY]["enabled"] = False
    del kibana.rules["molehill", build_rules()["heartbeat"]["rule_id"]], kibana.objects["dashboard", "molehill-queue"]
    for expected_text in (
        'conduct" is disabled',
        'heartbeat" is not installed',
        "Not in Kibana: dashboard molehill-queue.",
    ):
        assert expected_text in get_findings_text(kibana, "mend")


def test_check_passes_without_privileges_in_kibana_but_not_without_kibana():
    with MockKibana() as kibana:
        kibana.replies = {"molehill": [(403, {"message": "Forbidden"})]}
        assert "could not be checked" in get_findings_text(kibana, "note")
    assert "Check that Kibana is up, and kibana.url" in get_findings_text(kibana, "mend")


@pytest.mark.parametrize(
    "base", ["https://kb.test:5601", "http://[::1]:5601/ops/kibana", "https://kb.test/apps", "https://kb.test/a@b"]
)
@pytest.mark.parametrize("page", ["", "/ ", "/app/home#/", "/s/molehill/app/discover?a=(b:c)", "/login?next=%2F"])
def test_a_browser_url_is_trimmed_to_the_kibana_base_url(base, page):
    assert Settings.model_validate({"kibana": {"url": base + page}}).kibana.url == base


@pytest.mark.parametrize("url", ["kb.test:5601", "https://mole:s3cret@kb.test", "https://kb.test:99999", "ftp://kb"])
def test_an_invalid_url_is_rejected_without_being_printed(url, tmp_path):
    (config := tmp_path / "molehill.yaml").write_text(json.dumps({"kibana": {"url": url}}))
    with pytest.raises(InputError, match=r"kibana\.url: it must look like https://HOST:5601") as caught:
        load_settings(config)
    assert url not in str(caught.value)


def test_a_password_that_resembles_a_port_and_path_is_rejected():
    with pytest.raises(ValueError, match="may end a password") as caught:
        KibanaSettings(url="https://mole:12/s3cret@kb.test")
    assert "s3cret" not in str(caught.value)
