import json
import subprocess
import sys

import polars as pl

from molehill.cli.demo import _get_demo_server
from molehill.config import load_settings
from molehill.config.models import ElasticsearchSettings
from molehill.demo.output import DEMO_INDEX


def run_demo(*arguments):
    command = [sys.executable, "-c", "from molehill.cli import main; main()", "demo", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_demo_detects_insiders_and_writes_the_backtest_output_files(tmp_path):
    result = run_demo("--out", tmp_path, "--people", 50, "--days", 75)
    assert result.returncode == 0, result.stderr
    expected_files = {"events.parquet", "directory.csv", "alerts.ndjson", "risk.parquet", "bundle", "report.html"}
    assert expected_files <= {path.name for path in tmp_path.iterdir()}
    alerts = [json.loads(line) for line in (tmp_path / "alerts.ndjson").read_text().splitlines()]
    assert f"Raised {len(alerts)} alert" in result.stdout
    assert "of 5 known incidents" in result.stdout
    assert "Caught 0" not in result.stdout


def test_an_existing_user_file_is_not_overwritten(tmp_path):
    (tmp_path / "directory.csv").write_text("mine")
    result = run_demo("--out", tmp_path)
    assert (result.returncode, (tmp_path / "directory.csv").read_text()) == (2, "mine")
    assert "directory.csv was not written by the demo" in result.stderr


def test_loading_replaces_the_previous_dataset_and_writes_a_valid_config(cluster, tmp_path):
    for seed in (0, 1):
        result = run_demo("--out", tmp_path, "--people", 20, "--days", 45, "--seed", seed, "--load", cluster.url)
        assert result.returncode == 0, result.stderr
    assert (
        cluster.call_api("GET", f"/{DEMO_INDEX}/_count")["count"] == pl.read_parquet(tmp_path / "events.parquet").height
    )
    settings = load_settings(tmp_path / "molehill.yaml")
    assert (settings.elasticsearch.url, settings.indices) == (cluster.url, [DEMO_INDEX])
    assert settings.people.directory.path.is_file()


def test_configured_credentials_are_sent_only_to_the_configured_server():
    configured = ElasticsearchSettings(url="https://search.example.com:9200", api_key="secret")
    assert _get_demo_server("https://search.example.com:9200/", configured) is configured
    assert _get_demo_server("http://search.example.com:9200", configured).api_key is None
