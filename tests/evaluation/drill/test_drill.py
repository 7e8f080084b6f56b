import json
import re
from datetime import timedelta

import polars as pl
import pytest
import yaml
from typer.testing import CliRunner

from molehill.cli.app import app
from molehill.config import Settings
from molehill.detectors.bundle import Bundle, BundleRegistry
from molehill.errors import InputError
from molehill.evaluation.drill.training import activate_drill_bundle
from molehill.pipeline.backfill import backfill_files
from molehill.service.retraining import train_on_store
from molehill.storage.data_directory import DataDirectory
from support import cluster_resources
from support.agent import Agent, make_event
from support.event_builder import START, EventBuilder
from support.permissions import list_exposed_paths

DAYS = 63
STRONG_SCENARIO = """
title: Prints everything at night
source: A test
attack: [T1052]
days: 1
needs: [print]
scenes:
  - when: night
    acts: [{do: print, count: 400}, {do: device_connect, count: 20}, {do: file_access, count: 400, target: others}]
"""
WEAK_SCENARIO = STRONG_SCENARIO.split("  - when")[0] + "  - acts: [{do: print, fixed: true}]"


@pytest.fixture(scope="module")
def drill_directory(tmp_path_factory):
    directory, builder = tmp_path_factory.mktemp("drill"), EventBuilder(days=DAYS)
    builder.add_exfiltration("p7", 31, files=400)
    builder.remove_events("p7", 32)  # otherwise a scenario could be injected into p7's open case
    pl.DataFrame(builder.rows, infer_schema_length=None).write_parquet(directory / "events.parquet")
    (directory / "stories").mkdir()
    for name, text in {"blatant": STRONG_SCENARIO, "brazen": STRONG_SCENARIO, "faint": WEAK_SCENARIO}.items():
        (directory / "stories" / f"{name}.yaml").write_text(text)
    return directory


def run_drill_command(directory, output_directory, *args, **overrides):
    (config := output_directory / "molehill.yaml").write_text(yaml.safe_dump(overrides or {"shadow": False}))
    base_args = [
        "--config",
        config,
        "drill",
        "--out",
        output_directory,
        "--stories",
        directory / "stories",
        "--strengths",
        "1",
    ]
    output = CliRunner().invoke(app, [str(arg) for arg in (*base_args, *args)], catch_exceptions=False).stdout
    return output, json.loads((output_directory / "drill.json").read_text())


def get_caught_counts(budget):
    return {name: scenario["strengths"][0]["caught"] for name, scenario in budget["stories"].items()}


def backfill_events(directory, **overrides):
    settings, end = Settings(**overrides), EventBuilder(days=1).get_time(DAYS, 0)
    backfill_files(
        settings, DataDirectory.from_settings(settings), [directory / "events.parquet"], START, end, overwrite=False
    )
    return settings


@pytest.fixture(scope="module")
def drill_output(drill_directory):
    return run_drill_command(
        drill_directory,
        drill_directory,
        drill_directory / "events.parquet",
        "--only",
        "blatant,faint,mail-slow,usb-creep",
    )


def test_a_strong_scenario_is_detected_quickly_and_a_weak_one_is_missed_at_every_budget(drill_output):
    budgets = drill_output[1]["budgets"]
    assert [budget["false_alerts_per_week"] for budget in budgets] == [0.5, 1, 5]
    for budget in budgets:
        assert get_caught_counts(budget) == {"blatant": 4, "faint": 0}
        assert budget["stories"]["blatant"]["strengths"][0]["median_hours"] <= 2
        assert budget["unplanted_alerts"] >= 1  # p7, whose exfiltration is in the events
    assert drill_output[1]["replays"] == 2


def test_the_drill_lists_skipped_scenarios_with_the_reason(drill_output):
    output, result = drill_output
    assert "mail-slow: the logs hold no email_sent" in output
    assert "usb-creep: it takes 40 working days" in output
    assert result["too_long_for_history"] == {"usb-creep": 40}


def test_the_drill_outputs_no_account_names_and_leaves_no_copy_of_history(drill_directory, drill_output):
    assert not re.search(r"\bp\d+\b", drill_output[0] + json.dumps(drill_output[1]))
    assert {path.name for path in drill_directory.iterdir()} == {
        "events.parquet",
        "stories",
        "molehill.yaml",
        "drill.json",
    }


def test_the_result_file_is_private(drill_directory, drill_output):
    assert "drill.json" not in list_exposed_paths(drill_directory)


def test_the_drill_reads_an_encrypted_and_locked_data_directory_without_modifying_it(drill_directory, tmp_path):
    overrides = {"data_dir": str(tmp_path / "data"), "privacy": {"pseudonyms": True, "key": "k" * 32}}
    data_directory = DataDirectory.from_settings(backfill_events(drill_directory, **overrides))
    with data_directory.acquire_lock():
        before = {path: path.stat().st_mtime_ns for path in data_directory.path.rglob("*")}
        _, result = run_drill_command(drill_directory, tmp_path, "--only", "blatant", "--budgets", "0.5", **overrides)
        assert {path: path.stat().st_mtime_ns for path in data_directory.path.rglob("*")} == before
    assert get_caught_counts(result["budgets"][0]) == {"blatant": 4}


def test_a_supervised_detector_is_drilled_with_cleartext_labels_under_pseudonyms(drill_directory, tmp_path):
    (labels := tmp_path / "labels.csv").write_text(
        f"person,start,end\np7,{(day := EventBuilder(days=1).get_time(31, 0).date())},{day}"
    )
    overrides = {
        "detectors": ["random-forest"],
        "labels": str(labels),
        "privacy": {"pseudonyms": True, "key": "k" * 32},
    }
    args = "--only", "faint", "--budgets", "0.5", "--repeats", "1", "--train-until", str(day + timedelta(days=22))
    assert run_drill_command(drill_directory, tmp_path, drill_directory / "events.parquet", *args, **overrides)[1][
        "detectors"
    ] == ["random-forest"]


def test_a_drill_trained_bundle_is_graded_on_held_out_scenarios_and_used_by_the_agent(
    drill_directory, tmp_path, cluster, index_events
):
    overrides = {"detectors": ["random-forest"], "budget": {"false_alerts_per_week": 20}}
    args = "--only", "blatant,brazen", "--train", "random-forest", "--budgets", "20"
    output, result = run_drill_command(
        drill_directory, tmp_path, drill_directory / "events.parquet", *args, **overrides
    )
    assert output.startswith("Drill-trained random-forest")
    (training_scenario,), (test_scenario,) = result["drill_trained_on"], get_caught_counts(result["budgets"][0])
    assert {training_scenario, test_scenario} == {"blatant", "brazen"}
    assert get_caught_counts(result["budgets"][0])[test_scenario] >= 3
    assert (bundle := Bundle.load(tmp_path / "bundle")).name.endswith("-drill-trained")

    agent = Agent.create(cluster, tmp_path, **overrides)
    train_on_store(backfill_events(drill_directory, data_dir=agent.settings.data_dir), agent.data_directory, None)
    activate_drill_bundle(tmp_path / "bundle", agent.settings)
    night, morning = (EventBuilder(days=1).get_time(DAYS + 1, hour) for hour in (2, 6))
    index_events(
        "logs-test",
        [make_event(night, "p3", action) for action in ["logon", *["print", "device_connect", "file_access"] * 300]],
    )
    agent.run(morning)
    assert BundleRegistry(agent.data_directory.bundle_directory).load_active().name == bundle.name
    assert {(alert["user"]["name"], alert["molehill"]["bundle"]) for alert in agent.get_alerts()} == {
        ("p3", bundle.name)
    }

    retrained = train_on_store(agent.settings, agent.data_directory, None)
    assert retrained.manifest.trained_until > bundle.manifest.trained_until
    assert (retrained.manifest.detectors, retrained.manifest.drill_stories) == (
        bundle.manifest.detectors,
        [training_scenario],
    )
    with pytest.raises(InputError, match="drill --train"):
        train_on_store(agent.with_settings(budget={"false_alerts_per_week": 1}).settings, agent.data_directory, None)


def test_without_stored_history_the_drill_reads_the_cluster_and_writes_nothing(
    drill_directory, tmp_path, cluster, index_events
):
    events = pl.read_parquet(drill_directory / "events.parquet").filter(
        pl.col("event.action").is_in(["logon", "print"])
    )
    rows = events.select("@timestamp", "user.name", "event.action").rows()
    index_events("logs-test", [make_event(*row) for row in rows])
    before = cluster_resources.list_resource_paths(cluster)
    overrides = {"elasticsearch": {"url": cluster.url}, "data_dir": str(tmp_path / "data")}
    args = "--only", "blatant", "--budgets", "0.5", "--train-until", "2026-09-14"
    assert get_caught_counts(run_drill_command(drill_directory, tmp_path, *args, **overrides)[1]["budgets"][0]) == {
        "blatant": 4
    }
    assert cluster_resources.list_resource_paths(cluster) == before
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "no history to drill on"),
        (["--budgets", "1,nan"], "--budgets is '1,nan'"),
        (["--train", "burst"], "learns without labels"),
    ],
)
def test_invalid_arguments_are_rejected_with_the_cause(drill_directory, tmp_path, args, message):
    with pytest.raises(InputError, match=message):
        run_drill_command(drill_directory, tmp_path, *args, data_dir=str(tmp_path / "data"))
