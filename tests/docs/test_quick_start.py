"""The README's quick start, with its config and commands, against a real cluster."""

import json
import sys
from datetime import UTC, datetime

import pytest
import yaml

from molehill.demo.generator import generate_dataset
from molehill.demo.output import index_demo_events
from molehill.detectors.registry import normalize_detector_names
from molehill.errors import InputError
from molehill.times import floor_to_hour
from support.agent import HOUR, make_exfiltration
from support.manual import ROOT, get_block_commands, get_code_blocks, run_molehill

README = ROOT / "README.md"


def test_the_quick_start_covers_an_alert_a_verdict_a_drill_and_a_custom_detector(
    cluster, index_events, plugin_directory, tmp_path, monkeypatch
):
    now = floor_to_hour(datetime.now(UTC))  # `check` uses the current time
    dataset = generate_dataset(8, 42, end=now, insiders=False)
    insider = dataset.directory["account"][0]
    index_demo_events(cluster, dataset.events)
    index_events("logs-extra", make_exfiltration(now - 3 * HOUR, insider))
    config = yaml.safe_load(get_code_blocks(README, "yaml")[0]) | {"elasticsearch": {"url": cluster.url}}
    (tmp_path / "molehill.yaml").write_text(yaml.safe_dump(config))
    monkeypatch.chdir(tmp_path)

    def run_readme_command(command, *extra_args):
        return run_molehill(*next(line for line in get_block_commands(README) if command in line), *extra_args)

    assert "molehill-alerts" in (output := run_readme_command("setup"))
    assert "molehill run" in output.splitlines()[-1]
    assert "Connected to" in run_readme_command("check")
    assert "Alerts: 0." in run_readme_command("run", "--once", "--now", now - 4 * HOUR)
    assert "Alerts: 0." not in (output := run_readme_command("run", "--once", "--now", now - HOUR))
    assert "molehill status" in output
    assert "0 waiting" in run_molehill("status")
    cluster.call_api("POST", "/molehill-alerts/_refresh")
    alerts = [hit["_source"] for hit in cluster.call_api("GET", "/molehill-alerts/_search")["hits"]["hits"]]
    alert = next(alert["event"]["id"] for alert in alerts if alert["user"]["name"] == insider)
    listed_ids = [line.split()[1] for line in run_molehill("status").splitlines() if f"{insider}:" in line]
    assert alert.startswith(tuple(listed_ids))
    assert insider in run_molehill("explain", listed_ids[0])
    run_molehill("verdict", insider, "true-positive", "--reason", "Confirmed")
    assert "Confirmed" in run_molehill("decisions")
    run_molehill("drill", "--only", "usb-sudden", "--strengths", "2", "--repeats", "1", "--budgets", "1")
    assert "usb-sudden" in json.loads((tmp_path / "molehill-drill/drill.json").read_text())["budgets"][0]["stories"]

    # Training requires the detector's package. Scoring with the trained bundle does not.
    monkeypatch.setenv("MOLEHILL_DETECTORS", "pca")
    with monkeypatch.context() as installed:
        installed.syspath_prepend(plugin_directory)
        run_molehill("train", "--force")
    del sys.modules["my_detectors"]
    with pytest.raises(InputError, match="no detector named 'pca'"):
        normalize_detector_names(["pca"])
    index_events("logs-extra", make_exfiltration(now - HOUR, second_insider := dataset.directory["account"][1]))
    run_molehill("run", "--once", "--now", now)
    assert "pca" in run_molehill("explain", second_insider, "--json")
    status = json.loads(run_molehill("status", "--json"))
    assert [entry["name"] for entry in status["bundle"]["detectors"]] == ["pca"]
    assert status["last_run"]["people_scored"] and not status["last_run"]["error"]
