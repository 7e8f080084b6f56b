"""`molehill explain`, on the data directory of an agent that ran against a real cluster."""

import json
import shutil
import stat
import subprocess
from datetime import timedelta

import pytest
import yaml
from playwright.sync_api import sync_playwright
from typer.testing import CliRunner

from molehill.cli.app import app
from molehill.config.models import ElasticsearchSettings
from molehill.elastic.client import Cluster
from molehill.errors import InputError
from molehill.privacy.retention import prune_derived_tables
from molehill.storage.derived_store import Table
from support.agent import HOUR, Agent, make_event
from support.cluster_resources import cleanup_cluster, index_events
from support.event_builder import EventBuilder

MARKUP = '"><img src=x><b id=injected>{{ 7 * 7 }}'
INSIDER = f"eve{MARKUP}"
LIVE_DAY = 35
BUILDER = EventBuilder(days=LIVE_DAY + 3, zone="Europe/Berlin")
NIGHT = BUILDER.get_time(LIVE_DAY + 1, 2)
NOW = BUILDER.get_time(LIVE_DAY + 1, 23)


def build_events():
    builder = EventBuilder(days=LIVE_DAY + 3, zone="Europe/Berlin")
    for day in builder.list_weekdays(0):
        builder.add_workday(INSIDER, day)
    builder.add_events(
        INSIDER, LIVE_DAY + 1, 2, "logon", email_subject="secret", url_full="https://sso.example/?q=secret"
    )
    builder.add_events(INSIDER, LIVE_DAY + 1, 2, "web", url_domain="reading.example")
    builder.add_events(INSIDER, LIVE_DAY + 1, 2, "web", url_domain="union.example")
    builder.add_events(INSIDER, LIVE_DAY + 1, 2.25, "device_connect", 3, user_name=None)
    builder.add_events(
        INSIDER, LIVE_DAY + 1, 2.5, "file_to_device", 40, file_path=f"E:/{MARKUP}.docx", file_size=90_000
    )
    builder.add_exfiltration("p2", LIVE_DAY + 1, files=12)
    builder.add_events("p2", LIVE_DAY + 1, 2, "file_access", 30, file_path="/board/minutes.docx")
    builder.add_events("p4", LIVE_DAY + 1, 12, "print", 6, file_path="/team/slides.pdf")
    return [{key: value for key, value in row.items() if value} for row in builder.rows]


def run_agent(cluster, directory, **overrides):
    overrides = {"people": {"time_zone": "Europe/Berlin"}, "kibana": {"url": "https://kibana.example"}} | overrides
    agent = Agent.create(cluster, directory, **{"privacy": {"protected": ["union.example"]}} | overrides)
    agent.run(BUILDER.get_time(LIVE_DAY, 0))
    agent.run(NIGHT + HOUR)
    return agent


@pytest.fixture(scope="module")
def agent(server_url, tmp_path_factory):
    """Yield an agent that saw two exfiltrations in one night. More of p2's events arrive hours after the alert."""
    with Cluster(ElasticsearchSettings(url=server_url)) as cluster, cleanup_cluster(cluster):
        index_events(cluster, "logs-office", build_events())
        agent = run_agent(cluster, tmp_path_factory.mktemp("agent"))
        late_event = make_event(
            NIGHT, "p2", "file_to_device", NIGHT + 9 * HOUR, host_name="pc-p2", file_path="E:/late.docx"
        )
        index_events(cluster, "logs-laptop", [late_event] * 25)
        agent.run(NOW)
        yield agent


@pytest.fixture
def explain(agent, tmp_path):
    def explain(*args, agent=agent, **overrides):
        config = agent.settings.model_dump(mode="json", exclude_unset=True, exclude={"privacy": {"key"}}) | overrides
        (tmp_path / "molehill.yaml").write_text(yaml.safe_dump(config))
        arguments = ["--config", str(tmp_path / "molehill.yaml"), "explain", *map(str, args)]
        output = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
        return json.loads(output) if "--json" in args else output

    return explain


def get_alert(agent, name):
    return next(alert for alert in agent.get_alerts() if alert["user"]["name"] == name)


def test_an_alert_s_query_returns_its_events_and_no_other_person_s(agent):
    query = {"query_string": {"query": get_alert(agent, INSIDER)["molehill"]["query"]}}
    hits = agent.cluster.call_api("POST", "/logs-*/_search", {"size": 500, "query": query})["hits"]["hits"]
    assert len(hits) == 45  # all but the visit to the protected site
    assert {hit["_source"].get("user.name") for hit in hits} == {INSIDER, None}


def test_a_past_alert_is_reproduced_while_the_agent_holds_the_lock_and_no_file_is_modified(agent, explain):
    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in agent.settings.data_dir.rglob("*.parquet")}

    alert, before = get_alert(agent, INSIDER), get_modification_times()
    with agent.data_directory.acquire_lock():
        report = explain(alert["event"]["id"].upper(), "--json")

    assert report["alerts"] == [alert]
    assert (report["reproduction"]["reproduced"], report["reproduction"]["changed"]) == (True, False)
    assert get_modification_times() == before


def test_late_events_are_excluded_to_reproduce_an_alert_and_are_reported(explain):
    report = explain("P2", "--json")
    reproduction = report["reproduction"]

    def get_usb_file_count(alert):
        return next(reason["seen"] for reason in alert["molehill"]["reasons"] if reason["signal"] == "usb_files")

    assert (reproduction["reproduced"], reproduction["changed"], reproduction["late_events"]) == (True, True, 25)
    assert (get_usb_file_count(report["alerts"][0]), get_usb_file_count(reproduction["now"][0])) == (12, 37)
    assert "25 late events changed the picture" in report["summary"][1]


def test_an_alert_is_reproduced_after_visits_are_pruned_and_a_config_change_is_reported(agent, explain, tmp_path):
    older = agent.with_settings(data_dir=shutil.copytree(agent.settings.data_dir, tmp_path / "copy"))
    derived_store = older.data_directory.derived_store
    derived_store.put(
        Table.KNOWN_ENTITIES,
        NOW.date() + timedelta(days=60),
        derived_store.get_latest(Table.KNOWN_ENTITIES, NOW.date()),
    )
    prune_derived_tables(derived_store, NOW.date() - timedelta(days=100), NOW.date() + timedelta(days=60))
    assert not derived_store.list_days(Table.VISITS)
    assert explain("p2", "--json", agent=older)["reproduction"]["reproduced"]

    changed = explain("p2", "--json", agent=older, files={"decoys": ["E:/*"]})["reproduction"]
    assert (changed["reproduced"], changed["config_changed"]) == (False, True)
    assert "config" in changed["text"]


def test_without_an_alert_the_report_gives_the_points_to_alert_and_the_peak_hour(explain):
    report = explain("p4", "--at", NOW - HOUR, "--json")
    assert (report["alert"], report["active"]) == (None, False)
    assert 0 < report["risk"] == pytest.approx(50 - report["points_to_alert"])
    assert report["peak"]["answers"][0]["molehill"]["reasons"][0]["signal"] == "print_jobs"
    assert "/team/slides.pdf" in str(report["activity"])


@pytest.mark.parametrize(
    ("at", "expected_text"),
    [
        ("2020-01-01", "was not scored"),
        ("2030-01-01", "not been scored yet"),
        (BUILDER.get_time(LIVE_DAY, 9), "No alert"),
    ],
)
def test_unscored_future_and_normal_hours_each_get_an_explanation(explain, tmp_path, at, expected_text):
    assert expected_text in explain("p1", "--at", at, "--page", tmp_path / "case.html")


@pytest.mark.parametrize(
    ("subject", "expected_text"), [("nobody", "Nobody is known"), ("0" * 24, "No alert has the id")]
)
def test_an_unknown_person_or_alert_is_rejected(explain, subject, expected_text):
    with pytest.raises(InputError, match=expected_text):
        explain(subject)


def test_an_export_is_complete_private_verifiable_and_audited(agent, explain, tmp_path):
    output = explain(INSIDER, "--export", export_path := tmp_path / "case", "--reason", "for HR")
    hits = [json.loads(line)["_source"] for line in (export_path / "events.ndjson").read_text().splitlines()]
    audited = [
        document
        for document in agent.get_documents("molehill-audit").values()
        if document["event"]["reason"] == "for HR"
    ]
    verification = subprocess.run(
        ["sha256sum", "-c", "SHA256SUMS"], cwd=export_path, capture_output=True, text=True, check=True
    )

    assert "40 files copied to USB" in output
    assert verification.stdout.split()[::2] == ["alerts.ndjson:", "case.html:", "case.json:", "events.ndjson:"]
    assert [hit["event.action"] for hit in hits] == ["logon", "web", *["device_connect"] * 3, *["file_to_device"] * 40]
    assert "secret" not in str(hits)
    assert not any(b"union.example" in path.read_bytes() for path in export_path.iterdir())
    assert {stat.S_IMODE(path.stat().st_mode) for path in (export_path, *export_path.iterdir())} == {0o700, 0o600}
    assert sorted(document["event"]["action"] for document in audited) == ["explain", "export"]
    with pytest.raises(InputError, match="already exists"):
        explain(INSIDER, "--export", export_path)


def test_an_export_searches_the_agent_s_indices_regardless_of_their_timestamp_mapping(agent, explain, tmp_path):
    def get_exported_indices(**reading):
        explain("p2", "--export", export_path := tmp_path / str(len(reading)), reading=reading)
        return {json.loads(line)["_index"] for line in (export_path / "events.ndjson").read_text().splitlines()}

    copy_event = make_event(NIGHT + HOUR / 2, "p2", "file_to_device", NIGHT, host_name="pc-p2", file_path="E:/old.docx")
    with cleanup_cluster(agent.cluster):
        # OpenSearch has no tiers; an ordinary `_tier` field matches the same query.
        index_events(agent.cluster, "logs-frozen", [copy_event | {"_tier": "data_frozen"}])
        index_events(agent.cluster, "logs-text", [copy_event], {"properties": {"@timestamp": {"type": "keyword"}}})
        assert get_exported_indices() == {"logs-office", "logs-laptop", "logs-text"}
        assert "logs-frozen" in get_exported_indices(include_frozen=True)


def test_an_export_includes_logons_from_sources_unrelated_to_the_alert_s_reasons(agent, explain, tmp_path):
    time = {"@timestamp": NIGHT + HOUR / 2}
    okta = time | {"event.dataset": "okta.system", "event.action": "user.session.start", "event.outcome": "success"}
    windows = time | {"event.dataset": "system.security", "event.code": "4624", "winlog.logon.type": "Interactive"}
    portal = time | {"event.action": "login", "url.domain": "sso.example"}
    logons = [okta | {"okta.actor.alternate_id": "p2"}, windows | {"user.name": "p2"}, portal | {"user.name": "p2"}]
    others = [okta | {"okta.actor.alternate_id": "p3"}, time | {"user.name": "p2", "url.domain": "reading.example"}]
    with cleanup_cluster(agent.cluster):
        index_events(agent.cluster, "logs-logons", logons)
        index_events(agent.cluster, "logs-others", others)
        explain("p2", "--export", tmp_path / "case")
    indices = [json.loads(line)["_index"] for line in (tmp_path / "case/events.ndjson").read_text().splitlines()]
    assert (indices.count("logs-logons"), indices.count("logs-others")) == (3, 0)


def test_in_a_browser_the_page_shows_the_files_and_markup_is_escaped(explain, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    explain(INSIDER, "--page", path := tmp_path / "case.html")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        tab, browser_events = browser.new_page(viewport={"width": 360, "height": 700}), []
        tab.on("request", lambda request: browser_events.append(request.url))
        tab.on("console", lambda message: browser_events.append(message.text))
        tab.goto(path.as_uri())
        assert browser_events == [path.as_uri()]
        assert tab.locator("img, script, #injected").count() == 0
        assert tab.locator("h1").inner_text().strip() == INSIDER
        assert f"E:/{MARKUP}.docx" in tab.locator("#activity code").all_inner_texts()
        assert tab.locator(".timeline .bars.alert").count() == 1
        assert tab.evaluate("document.documentElement.scrollWidth") == 360
