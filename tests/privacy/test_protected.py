"""Content and protected destinations never appear in files, model requests or output."""

import json

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from molehill.activity import ACCEPTED, ACTIVITY_SCHEMA
from molehill.config import Settings
from molehill.config.models import PrivacySettings, SiteSettings
from molehill.elastic.indices import ALERTS_INDEX
from molehill.errors import InputError
from molehill.identity.organization import Organization
from molehill.identity.resolution import resolve_activity
from molehill.identity.tombstones import Tombstones
from molehill.pipeline.backfill import backfill_files, partition_paths
from molehill.pipeline.executor import EmbeddedExecutor
from molehill.pipeline.staging import stage_events
from molehill.privacy.erasure import SubjectIdentifiers
from molehill.storage.data_directory import DataDirectory
from molehill.storage.person_keys import PersonKeyMap
from molehill.url_categories.categories import map_categories_to_labels
from molehill.url_categories.protected import PrivacyFilter
from support.agent import DAY, HOUR, LIVE_FROM, Agent, make_event
from support.chat import ChatServer
from support.normalization import load_builtin_profiles, normalize_event
from support.privacy import KEY, CliHarness, find_mentions, read_all_stored_data, read_stored_files

PRIVACY_CONFIG = {"protected": ["https://www.Union.example/", "doctor@gp.example"]}
CONTENT = {"message": "secret", "http_response_body_content": "<p>secret</p>", "email_subject": "secret"}
SECRETS = ["union.example", "doctor", "clinic", "secret"]
EVENTS = [
    make_event(LIVE_FROM, "ann", "web", url_full="https://news.example/a?q=secret#secret", **CONTENT),
    make_event(LIVE_FROM, "ann", "web", url_full="https://join.union.example/now"),
    make_event(LIVE_FROM, "ann", "web", url_full="https://clinic.example/visit", rule_category=["Business", "Health"]),
    make_event(LIVE_FROM, "ann", "web", url_domain="reunion.test"),
    make_event(LIVE_FROM, "ann", "email_sent", email_to_address="doctor@gp.example", **CONTENT),
    make_event(LIVE_FROM, "ann", "email_sent", email_to_address=["rep@union.example", "ann@home.example"]),
    make_event(LIVE_FROM, "ann", "cloud_upload", file_path="https://files.union.example/claim.pdf"),
    make_event(LIVE_FROM, "ann", "cloud_download", file_path="https://ann:secret@drive.example/plan.docx?token=secret"),
]
UNPROTECTED_TARGETS = {"news.example", "reunion.test", "ann@home.example", "https://drive.example/plan.docx"}


@pytest.fixture
def events_path(tmp_path):
    (path := tmp_path / "events.ndjson").write_text("\n".join(map(json.dumps, EVENTS)))
    return path


def filter_target(target, activity="file_access", destinations=()):
    rows = pl.concat(
        [ACTIVITY_SCHEMA.to_frame(), pl.DataFrame({"target": [target], "activity": activity})], how="diagonal"
    )
    return PrivacyFilter(tuple(destinations)).filter_activity(rows)["target"].to_list()


def test_protected_destinations_and_content_are_never_stored_printed_counted_or_staged(events_path, tmp_path):
    with ChatServer() as chat_server:
        settings = Settings(data_dir=tmp_path / "data", privacy=PRIVACY_CONFIG, sites=chat_server.settings(pages=True))
        data_directory, cli = DataDirectory.from_settings(settings), CliHarness(settings)
        result = backfill_files(
            settings, data_directory, [events_path], LIVE_FROM - DAY, LIVE_FROM + DAY, overwrite=False
        )
        (staging_directory := tmp_path / "data" / "scratch").mkdir()
        stage_events(
            EmbeddedExecutor(),
            partition_paths(settings, [events_path], EmbeddedExecutor()),
            staging_directory,
            LIVE_FROM - DAY,
        )
        printed_targets = {json.loads(line)["target"] for line in cli("inspect", events_path).splitlines()}
    assert (
        printed_targets
        == set(data_directory.activity_store.scan(LIVE_FROM.date()).collect()["target"])
        == UNPROTECTED_TARGETS
    )
    assert find_mentions(read_stored_files(data_directory.path) | {"printed": cli.output}, *SECRETS, "health") == []
    assert {address.partition("/")[0] for address in chat_server.requested_addresses} == {
        "news.example",
        "reunion.test",
    }
    assert result.event_counts.select("outcome", "events").rows() == [(ACCEPTED, len(EVENTS))]


def test_a_dlp_match_or_transfer_is_protected_by_its_destination(tmp_path):
    def make_zscaler_event(rule, site, category="Business"):
        fields = {"zscaler_zia.web.dlp.engine": rule, "zscaler_zia.web.url.category.sub": category}
        return make_event(LIVE_FROM, "ann", "allowed", event_dataset="zscaler_zia.web", url_domain=site) | fields

    def make_o365_event(rule, *recipients):
        fields = {"event_dataset": "o365.audit", "user_id": "ann@corp.example", "email_to_address": recipients}
        return make_event(LIVE_FROM, "ann", "DlpRuleMatch", rule_name=rule, **fields)

    events = [
        make_zscaler_event("kept", "a.example"),
        make_zscaler_event("secret", "join.union.example"),
        make_zscaler_event("secret", "clinic.example", "Health"),
        make_o365_event("kept", "doctor@gp.example", "ann@home.example"),
        make_o365_event("secret", "doctor@gp.example"),
        make_event(
            LIVE_FROM, "ann", "dlp_match", rule_name="kept", rule_category="Health records", url_domain="a.example"
        ),
        make_event(LIVE_FROM, "ann", "cloud_upload", file_path="/secret.pdf", url_domain="union.example"),
    ]
    (path := tmp_path / "events.ndjson").write_text("\n".join(map(json.dumps, events)))
    data_directory = DataDirectory.from_settings(
        settings := Settings(data_dir=tmp_path / "data", privacy=PRIVACY_CONFIG)
    )
    backfill_files(settings, data_directory, [path], LIVE_FROM, LIVE_FROM + DAY, overwrite=False)
    assert data_directory.activity_store.scan(LIVE_FROM.date()).collect()["target"].to_list() == ["kept"] * 3


def test_pending_sites_and_staging_files_are_encrypted(events_path, tmp_path):
    with ChatServer(lambda _: 500) as chat_server:
        settings = Settings(
            data_dir=tmp_path / "data", privacy={"pseudonyms": True, "key": KEY}, sites=chat_server.settings()
        )
        backfill_files(
            settings,
            data_directory := DataDirectory.from_settings(settings),
            [events_path],
            LIVE_FROM - DAY,
            LIVE_FROM + DAY,
            overwrite=False,
        )
    stage_events(
        EmbeddedExecutor(),
        partition_paths(settings, [events_path], EmbeddedExecutor()),
        data_directory.path,
        LIVE_FROM - DAY,
    )
    texts = read_stored_files(data_directory.path)
    assert any("waiting" in location for location in texts)
    assert find_mentions(texts, "news.example", "home.example") == []


def test_a_newly_protected_destination_is_hidden_immediately_and_erased_by_the_next_cycle(
    cluster, index_events, proxy, tmp_path
):
    index_events("logs-a", EVENTS)
    agent = Agent.create(cluster, tmp_path)
    agent.run(LIVE_FROM + HOUR)
    alert = {
        "@timestamp": LIVE_FROM.isoformat(),
        "event": {"id": "a"},
        "molehill": {"examples": ["join.union.example", "a.example"]},
    }
    agent.data_directory.outbox.enqueue(ALERTS_INDEX, [alert])
    agent.run(LIVE_FROM + HOUR)
    assert {"molehill-alerts/a", "ledger.sqlite"} < set(find_mentions(read_all_stored_data(agent), "union.example"))

    agent, store = agent.with_settings(privacy=PRIVACY_CONFIG), agent.data_directory.activity_store
    assert (
        set(
            resolve_activity(
                Organization.from_settings(agent.settings),
                store.scan(LIVE_FROM.date()).collect(),
                store.read_registry(),
            )["target"]
        )
        == UNPROTECTED_TARGETS
    )
    proxy.on(
        "POST",
        "_bulk",
        reply={"items": [{"index": {"status": 403, "error": {"type": "security_exception"}}}]},
        status=200,
    )
    [warning] = agent.with_proxy(proxy).run(LIVE_FROM + HOUR).warnings
    assert "with the erasure role added" in warning
    assert agent.run(LIVE_FROM + HOUR).warnings == []
    assert find_mentions(read_all_stored_data(agent), *SECRETS) == []
    assert agent.get_hits(ALERTS_INDEX)["a"]["_version"] == 1
    assert agent.get_documents(ALERTS_INDEX)["a"]["molehill"]["examples"] == ["(withheld)", "a.example"]
    with pytest.raises(InputError, match="was written with pseudonyms off"):
        agent.with_settings(privacy={"pseudonyms": True, "key": KEY}).run(LIVE_FROM + HOUR)


def test_no_profile_reads_a_body_or_keeps_a_query_string():
    """Each rule gets a matching event with a URL in every field that its target may come from."""
    content_suffixes = ("message", "body", "content", "subject", "query", "command_line", "args", "event.original")
    assert [field for field in load_builtin_profiles().fields if field.lower().endswith(content_suffixes)] == []
    tested_profiles = set()
    for profile in load_builtin_profiles():
        for rule in (rule for rule in profile.rules if rule.activity and rule.target):
            fields = {name: "https://x.example/a?q=secret" for value in rule.target for name in value.fields}
            fields |= {name: "ann" for value in rule.account for name in value.fields}
            fields |= {name: globs[0].replace("*", "x") for name, globs in rule.when[0].items() if name not in fields}
            dataset = [*profile.spec.datasets, "other"][0].replace("*", "x")
            if isinstance(row := normalize_event({"event.dataset": dataset} | fields), dict) and row["target"]:
                tested_profiles.add(profile.name)
                assert "secret" not in str([filter_target(row["target"], row["activity"]), row["detail"]]), profile.name
    assert len(tested_profiles) >= 15


@pytest.mark.parametrize(
    "name", ["Why?.docx", "https://a.example/C# notes.docx", r"\\?\C:\a=b", "_??_USBSTOR#Disk&Ven"]
)
def test_a_name_that_resembles_a_query_string_is_unchanged(name):
    assert filter_target(name) == [name]


@pytest.mark.parametrize(
    "path", ["/share/C#v=2/plan.docx", "/share/what?a=b.txt", r"\\nas\a#b=c.xlsx", "report.final#v=2.docx", "a/b?c=d"]
)
def test_a_file_path_has_no_query(path):
    assert filter_target(path) == [path]


@given(st.sampled_from(["https://a.example/b?", "a.example/b?k=", "Report - http://a.example/#k="]), st.text())
def test_every_query_string_is_removed(prefix, query):
    assert filter_target(prefix + query) == [prefix.rstrip("?#k=")]


def test_categories_are_protected_by_default_and_by_the_operator():
    protected = ["health-and-medicine", "TRADITIONAL_RELIGION", "Trade Unions", "legal", "Whistleblowing", "Dating"]
    ordinary = ["Illegal or Questionable", "Credit Unions", "Culture", "Medical Suppliers"]
    sites_config = SiteSettings(categories={"medical suppliers": "other"})
    assert (
        map_categories_to_labels(pl.Series(protected + ordinary), sites_config, ["dating"]).to_list()
        == ["protected"] * 6 + ["other"] * 4
    )


def test_a_destination_with_a_path_is_refused():
    with pytest.raises(ValueError, match="without a path"):
        PrivacySettings(protected=["intranet.example/works-council"])


def test_erasure_keeps_the_same_name_in_another_domain(tmp_path):
    events = [
        make_event(LIVE_FROM + n * HOUR, "ann", "print", user_domain=domain)
        for n, domain in enumerate(["EAST", "WEST"])
    ]
    (path := tmp_path / "events.ndjson").write_text("\n".join(map(json.dumps, events)))
    data_directory = DataDirectory.from_settings(settings := Settings(data_dir=tmp_path / "data"))
    backfill_files(settings, data_directory, [path], LIVE_FROM, LIVE_FROM + DAY, overwrite=False)
    identifiers = SubjectIdentifiers.collect(
        "east\\ann",
        Organization.from_settings(settings),
        data_directory.activity_store,
        PersonKeyMap(),
        LIVE_FROM + DAY,
    )
    tombstones = Tombstones().with_erasures([{"digests": identifiers.digests, "until": identifiers.until.isoformat()}])
    (data_directory.path / "forgotten.json").write_text(tombstones.to_json())

    remaining = resolve_activity(
        Organization.from_settings(settings),
        data_directory.activity_store.scan(LIVE_FROM.date()).collect(),
        data_directory.activity_store.read_registry(),
    )
    assert identifiers.has_namesake and remaining["account"].to_list() == ["WEST\\ann"]
    assert identifiers.redact_text("EAST\\ann met WEST\\ann") == "forgotten met WEST\\ann"
