"""With pseudonyms on, no name is stored or printed, detection is unchanged, and only `unmask` reverses them."""

import re
import shutil
from types import SimpleNamespace
from unittest import mock

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from molehill.config import Settings
from molehill.config.models import ElasticsearchSettings
from molehill.crypto.keys import PseudonymKey
from molehill.elastic.client import Cluster
from molehill.errors import InputError
from molehill.evaluation.backtest import run_backtest
from molehill.feedback.audit import list_decisions
from molehill.identity.organization import Organization
from molehill.service.repair import repair_data_directory
from molehill.storage.data_directory import DataDirectory
from support.agent import Agent
from support.cluster_resources import cleanup_cluster, index_events
from support.privacy import (
    INSIDER,
    KEY,
    LIVE_DAY,
    OPERATOR,
    PEOPLE,
    VICTIM,
    CliHarness,
    build_takeover_events,
    find_mentions,
    isolate_agent,
    read_all_stored_data,
    read_stored_files,
)

PSEUDONYMS_ON = {"pseudonyms": True, "key": KEY}
NAMES = ["quillon", "vexley", "zephyrine", "marlowe", "wyndham", OPERATOR]


@pytest.fixture(scope="module", autouse=True)
def log_in_as_operator():
    with mock.patch("molehill.feedback.operator.get_account_name", return_value=OPERATOR):
        yield


@pytest.fixture(scope="module")
def pseudonymized(server_url, tmp_path_factory):
    directory, builder = tmp_path_factory.mktemp("pseudonymized"), build_takeover_events()
    with Cluster(ElasticsearchSettings(url=server_url)) as cluster, cleanup_cluster(cluster):
        index_events(cluster, "logs-office", builder.rows)
        agent = Agent.create(
            cluster, directory, privacy=PSEUDONYMS_ON, people=PEOPLE, files={"sensitive_paths": [f"/home/{INSIDER}"]}
        )
        cli = CliHarness(agent.settings)
        for hour in (0, 6):
            cli("--verbose", "run", "--once", "--now", builder.get_time(LIVE_DAY, hour).isoformat())
        pl.DataFrame(builder.rows, infer_schema_length=None).write_parquet(events := directory / "events.parquet")
        token = PseudonymKey.from_settings(agent.settings).tokenize("person", INSIDER)
        alert = next(alert for alert in agent.get_alerts() if alert["user"]["name"] == token)
        yield SimpleNamespace(agent=agent, builder=builder, cli=cli, events=events, token=token, alert=alert)


@pytest.fixture(scope="module")
def backtest_output(pseudonymized):
    output_directory = pseudonymized.events.parent / "out"
    with pseudonymized.cli.capture_output():
        return run_backtest(
            [pseudonymized.events],
            pseudonymized.builder.get_time(LIVE_DAY, 0),
            output_directory,
            pseudonymized.agent.settings,
        ), output_directory


@pytest.fixture
def isolated_agent(pseudonymized, tmp_path):
    with isolate_agent(pseudonymized.agent, tmp_path / "data") as agent:
        yield agent


def test_no_stored_or_printed_data_contains_a_name(pseudonymized, backtest_output, tmp_path):
    cli, alert_id = pseudonymized.cli, pseudonymized.alert["event"]["id"]
    cli("hold", pseudonymized.token, "--reason", f"Quillon Vexley wrote to {VICTIM}@corp.example, says wyndham.p4")
    explanation = cli("explain", alert_id, "--export", tmp_path / "case")
    assert "Reproduced" in explanation and "file_to_device on host-" in explanation
    assert not (tmp_path / "case/events.ndjson").exists()
    assert find_mentions(read_stored_files(tmp_path), "docx", "home0.example", '"query"', '"url"') == []
    for command in (
        ["hold"],
        ["status", "--json"],
        ["decisions"],
        ["explain", alert_id],
        ["inspect", pseudonymized.events],
    ):
        cli(*command)
    CliHarness(cli.settings)("unmask", INSIDER, "--reason", f"HR asks about CORP\\{INSIDER}")

    texts = (
        read_all_stored_data(pseudonymized.agent) | read_stored_files(backtest_output[1]) | read_stored_files(tmp_path)
    )
    texts["printed"] = cli.output.lower()
    assert find_mentions(texts, *NAMES, KEY) == []
    assert {"ledger.sqlite", "report.html", "printed", "case/case.html"} <= set(
        find_mentions(texts, pseudonymized.token)
    )
    assert find_mentions(texts, "place-") and find_mentions(texts, "host-")


def test_detection_is_the_same_without_pseudonyms(pseudonymized, backtest_output, tmp_path):
    settings = pseudonymized.agent.with_settings(privacy={}).settings
    key = PseudonymKey.from_settings(pseudonymized.agent.settings)
    plain_result = run_backtest([pseudonymized.events], pseudonymized.builder.get_time(LIVE_DAY, 0), tmp_path, settings)
    masked_result = backtest_output[0]

    def summarize_alerts(alerts, token):
        reasons = (
            [(reason["signal"], reason["seen"], reason["share"]) for reason in alert["molehill"]["reasons"]]
            for alert in alerts
        )
        return sorted(
            (token(alert["user"]["name"]), alert["@timestamp"], alert_reasons)
            for alert, alert_reasons in zip(alerts, reasons, strict=True)
        )

    assert (
        summarize_alerts(plain_result.alerts, lambda name: key.tokenize("person", name))
        == summarize_alerts(masked_result.alerts, str)
        != []
    )
    columns = ["molehill.person", "@timestamp", "event.risk_score", "molehill.signal"]
    tokens = plain_result.risk.with_columns(key.tokenize_series("person", plain_result.risk["molehill.person"]))
    assert_frame_equal(tokens.select(columns), masked_result.risk.select(columns), check_row_order=False)


@pytest.mark.parametrize("name", [INSIDER, "stranger"])
def test_known_and_unknown_names_are_rejected_with_the_same_error(pseudonymized, name):
    with pytest.raises(InputError, match=r"^Pseudonyms are on.*molehill unmask") as error:
        Organization.from_settings(pseudonymized.agent.settings).find_person(
            name, pseudonymized.agent.data_directory.activity_store.read_registry()
        )
    assert name not in str(error.value)


def test_unmasking_an_alert_is_audited_and_gives_its_names_and_the_only_query(pseudonymized):
    assert "query" not in pseudonymized.alert["molehill"] and "url" not in pseudonymized.alert["event"]
    alert_id, cli = pseudonymized.alert["event"]["id"], CliHarness(pseudonymized.agent.settings)
    unmasked = dict(line.split("  ", 1) for line in cli("unmask", alert_id, "--reason", "case 7").splitlines())

    assert unmasked[pseudonymized.token].startswith(INSIDER)
    assert set(re.findall(r"(?:host|place|person)-[0-9a-f]+", str(pseudonymized.alert))) <= unmasked.keys()
    body = {"size": 1000, "query": {"query_string": {"query": unmasked["query"], "lenient": True}}}
    hits = pseudonymized.agent.cluster.call_api("POST", "/logs-office/_search", body)["hits"]["hits"]
    assert {hit["_source"]["user.name"] for hit in hits} == {INSIDER}
    [audit] = [
        document
        for document in pseudonymized.agent.get_documents("molehill-audit").values()
        if document["event"]["reason"] == "case 7"
    ]
    assert {alert_id, pseudonymized.token} <= set(audit["molehill"]["subjects"])
    assert cli("unmask", audit["user"]["name"], "--reason", "who looked?").split() == [
        audit["user"]["name"],
        OPERATOR,
    ]


def test_unmasking_works_in_both_directions_and_requires_a_reason(pseudonymized):
    cli, host = CliHarness(pseudonymized.agent.settings), pseudonymized.alert["related"]["hosts"][0]
    assert cli("unmask", INSIDER.upper(), "--reason", "r").startswith(pseudonymized.token)
    assert INSIDER in cli("unmask", pseudonymized.token, "--reason", "r")
    assert "  pc-" in cli("unmask", host, "--reason", "r")
    cli.output, before = "", len(list_decisions(pseudonymized.agent.data_directory))
    with pytest.raises(InputError, match="--reason is empty"):
        cli("unmask", pseudonymized.token, "--reason", " ")
    with pytest.raises(InputError, match="No stored record matches"):
        cli("unmask", "person-" + "0" * 12, "--reason", "r")
    assert (cli.output, len(list_decisions(pseudonymized.agent.data_directory))) == ("", before + 1)


@pytest.mark.parametrize("privacy", [{}, PSEUDONYMS_ON | {"key": "another " * 5}])
def test_a_different_or_missing_key_is_rejected_by_the_data_directory_and_the_indices(pseudonymized, privacy, tmp_path):
    before, now = read_all_stored_data(pseudonymized.agent), pseudonymized.builder.get_time(LIVE_DAY, 8)
    for overrides in ({}, {"data_dir": tmp_path / "new"}):
        with pytest.raises(InputError, match=r"was written with the key \w+, and Molehill now runs with"):
            pseudonymized.agent.with_settings(privacy=privacy, **overrides).run(now)
    assert read_all_stored_data(pseudonymized.agent) == before


def test_the_key_must_exist_be_long_enough_and_be_outside_the_data_directory(tmp_path):
    (tmp_path / "key").write_text(KEY + "\r\n")
    for overrides, message in [
        ({}, "needs privacy.key_file"),
        ({"key": "short"}, "has 5 characters"),
        ({"key_file": tmp_path / "absent"}, "cannot be read"),
        ({"key_file": tmp_path / "data" / "key"}, "inside data_dir"),
    ]:
        with pytest.raises(InputError, match=message):
            DataDirectory.from_settings(Settings(data_dir=tmp_path / "data", privacy={"pseudonyms": True, **overrides}))
    assert PseudonymKey.from_settings(
        Settings(privacy={"pseudonyms": True, "key_file": tmp_path / "key"})
    ) == PseudonymKey.from_settings(Settings(privacy=PSEUDONYMS_ON))


def test_only_a_corrupt_encrypted_file_is_quarantined(pseudonymized, tmp_path):
    shutil.copytree(pseudonymized.agent.settings.data_dir, tmp_path / "data")
    data_directory = pseudonymized.agent.with_settings(data_dir=tmp_path / "data").data_directory
    path = data_directory.activity_store.list_files(day := data_directory.activity_store.list_days()[0])[0]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(OSError, match="is damaged"):
        data_directory.activity_store.scan(day)
    assert [str(path) in repair for repair in repair_data_directory(data_directory, day)] == [True]


def test_erasure_by_name_removes_the_token_without_printing_it(isolated_agent):
    cli = CliHarness(isolated_agent.settings)
    token = PseudonymKey.from_settings(isolated_agent.settings).tokenize("person", VICTIM)
    mention = PseudonymKey.from_settings(isolated_agent.settings).encrypt_name("zephyrine")
    CliHarness(isolated_agent.settings)("unmask", mention, "--reason", "who is meant?")
    assert find_mentions(read_all_stored_data(isolated_agent), token)
    cli("forget", VICTIM, "--reason", "Zephyrine asked", "--yes")
    assert find_mentions(read_all_stored_data(isolated_agent) | {"printed": cli.output}, token, mention, *NAMES) == []
    assert VICTIM not in isolated_agent.data_directory.activity_store.read_registry()["account"]
    assert "Erased" in cli("forget", token, "--reason", "again", "--yes")
