"""A backtest grades against labels, and every file that a replay writes is private to its owner."""

import os
import stat

import polars as pl
import pytest

from molehill.atomic_write import atomic_write
from molehill.demo import output as demo_output
from molehill.demo.generator import generate_dataset
from molehill.errors import InputError
from support.event_builder import START, EventBuilder
from support.manual import run_molehill
from support.permissions import list_exposed_paths

LIVE_DAY, LAST_DAY = 30, 31


@pytest.fixture(autouse=True)
def permissive_umask():
    previous = os.umask(0)
    yield
    os.umask(previous)


@pytest.fixture(scope="module")
def replay_arguments(tmp_path_factory):
    """Return the events, in which p3 copies files on LAST_DAY (2026-09-03), and the end of training."""
    builder, path = EventBuilder(LAST_DAY + 1), tmp_path_factory.mktemp("events") / "events.parquet"
    builder.add_exfiltration("p3", LAST_DAY, files=300)
    pl.DataFrame(builder.rows, infer_schema_length=None).write_parquet(path)
    return [path, "--train-until", builder.get_time(LIVE_DAY, 0).isoformat()]


@pytest.fixture
def labels_path(tmp_path):
    (path := tmp_path / "labels.csv").write_text("person,start,end\nP3@corp.example,2026-09-03,2026-09-03\n")
    return path


@pytest.mark.parametrize("privacy", ["{}", f"{{pseudonyms: true, key: {'k' * 32}}}"], ids=["clear", "pseudonyms"])
def test_a_backtest_grades_against_configured_labels(privacy, replay_arguments, labels_path, tmp_path):
    (config := tmp_path / "config.yaml").write_text(f"labels: {labels_path.name}\nprivacy: {privacy}")
    output = run_molehill("--config", config, "backtest", *replay_arguments, "--out", tmp_path / "out")
    assert "Caught 1 of 1 known incident" in output


def test_the_labels_option_grades_a_missed_incident(replay_arguments, labels_path, tmp_path):
    labels_path.write_text("person,start,end\np4,2026-09-02,2026-09-02\n")
    output = run_molehill("backtest", *replay_arguments, "--labels", labels_path, "--out", tmp_path / "out")
    assert "Caught 0 of 1 known incident" in output


@pytest.mark.parametrize("command", ["backtest", "compare"])
def test_a_missing_labels_file_is_rejected_before_the_replay(command, replay_arguments, tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv, which does not exist"):
        run_molehill(command, *replay_arguments, "--labels", tmp_path / "absent.csv", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_backtest_replaces_readable_files_with_private_ones(replay_arguments, tmp_path):
    (tmp_path / "bundle").mkdir()
    for name in ("alerts.ndjson", "risk.parquet", "report.html", "bundle/manifest.json"):
        (tmp_path / name).touch()
    run_molehill("backtest", *replay_arguments, "--out", tmp_path)
    assert list_exposed_paths(tmp_path) == []


def test_the_demo_writes_private_files(tmp_path):
    demo_output.create_demo_directory(tmp_path / "demo")
    demo_output.write_dataset(tmp_path / "demo", [generate_dataset(8, 3, end=START, insiders=False)])
    demo_output.write_config(tmp_path / "demo", "http://127.0.0.1:9200", "data")
    assert list_exposed_paths(tmp_path) == []


def test_a_file_is_private_while_it_is_written(tmp_path):
    with atomic_write(tmp_path / "alerts.ndjson") as temp_path:
        temp_path.write_text("{}")
        assert stat.S_IMODE(temp_path.stat().st_mode) == 0o600
