"""A new user's first commands, including common mistakes."""

import os
import sys
from datetime import UTC, datetime

import pytest
import typer

from molehill.cli.app import app, move_config_option_first
from molehill.cli.options import parse_time_option
from molehill.config import Settings
from molehill.diagnostics.data_checks import check_config
from molehill.errors import InputError
from support.manual import run_molehill


@pytest.fixture(autouse=True)
def use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MOLEHILL_CONFIG", raising=False)


def test_the_config_option_overrides_the_default_file_before_or_after_the_command(tmp_path, monkeypatch):
    for name in ("molehill", "variable", "named"):
        (tmp_path / f"{name}.yaml").write_text(f"data_dir: {name}-folder")
    assert f"{tmp_path}/molehill-folder" in run_molehill("status")
    monkeypatch.setenv("MOLEHILL_CONFIG", "variable.yaml")
    assert "variable-folder" in run_molehill("status")
    for line in ("--config named.yaml status", "status --config named.yaml", "status --config=named.yaml --json"):
        assert "named-folder" in run_molehill(*line.split())


@pytest.mark.parametrize("line", ["explain -- --config x", "status --config", "status --configs x"])
def test_arguments_without_a_config_option_keep_their_order(line):
    assert move_config_option_first(line.split()) == line.split()


def test_another_users_config_is_loaded_only_when_specified_explicitly(tmp_path, monkeypatch):
    (path := tmp_path / "molehill.yaml").write_text("data_dir: theirs")
    if os.geteuid() == 0:
        os.chown(path, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    with pytest.raises(InputError, match="belongs to another user"):
        run_molehill("status")
    assert "theirs" in run_molehill("status", "--config", path)


def test_a_verdict_before_the_first_run_reports_that_there_is_no_history():
    with pytest.raises(InputError, match=r"molehill-data holds no history yet\. Run `molehill run`"):
        run_molehill("verdict", "ann", "false-positive", "--reason", "Too early")


def get_config_problems(settings):
    return [finding for finding in check_config(settings) if finding.level == "mend"]


def test_check_reports_an_unknown_detector_and_missing_spark_and_java(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "pyspark", None)
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    problems = get_config_problems(Settings(engine="spark", detectors=["brust"]))
    for finding, expected_text in zip(
        problems, ["no detector named 'brust'", "molehill[spark]", "no Java"], strict=True
    ):
        assert expected_text in finding.text
    assert not get_config_problems(Settings())


def test_check_notes_the_effect_of_a_missing_people_directory():
    [note] = check_config(Settings())
    assert "whoever changes job" in note.text
    assert not [*check_config(Settings(people={"directory": {"index": "staff"}}))]


def test_check_requires_the_train_extra_only_if_retraining_is_enabled(monkeypatch):
    for module in ("xgboost", "xgboost.sklearn"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "molehill.detectors.gradient_boosting", raising=False)
    [finding] = get_config_problems(Settings(detectors=["xgboost"]))
    assert "molehill[train]" in finding.text
    assert not get_config_problems(Settings(detectors=["xgboost"], retraining={"enabled": False}))


@pytest.mark.parametrize("text", ["2026-06-01t14:00z", "2026-06-01 14:00", "2026-06-01T16:00+02:00"])
def test_a_time_argument_accepts_several_formats(text):
    assert parse_time_option(text) == datetime(2026, 6, 1, 14, tzinfo=UTC)


def test_every_argument_and_option_has_help():
    commands = typer.main.get_command(app).commands
    assert not [
        (name, parameter.name)
        for name, command in commands.items()
        for parameter in command.params
        if not parameter.help
    ]
