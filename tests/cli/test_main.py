"""Behavior common to all commands."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from molehill.publishing.health import LastRun
from molehill.storage.data_directory import DataDirectory
from molehill.storage.metadata import MetadataKey
from support.agent import LIVE_FROM

MOLEHILL = Path(sys.executable).with_name("molehill")


def run_molehill(*arguments, stdout=subprocess.PIPE, **variables):
    environment = os.environ | {"PYTHONUNBUFFERED": ""} | variables
    return subprocess.run([MOLEHILL, *arguments], stdout=stdout, stderr=subprocess.PIPE, text=True, env=environment)


def test_version_prints_the_package_version():
    assert run_molehill("--version").stdout == f"molehill {version('molehill')}\n"


def test_help_imports_no_numeric_library():
    result = run_molehill("--help", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert result.stdout.index(" demo ") < result.stdout.index(" setup ") < result.stdout.index(" rollback ")
    assert not imported & {"numpy", "polars", "pandas", "pyarrow", "scipy", "sklearn", "onnx", "onnxruntime", "pyspark"}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_gives_a_one_line_error():
    with Path("/dev/full").open("w") as full_device:
        result = run_molehill("--version", stdout=full_device)
    assert (result.returncode, result.stderr) == (1, "No space left on device\n")


def test_a_file_that_cannot_be_opened_is_named_in_one_line(tmp_path):
    (tmp_path / "agent.lock").mkdir()
    result = run_molehill("run", "--once", MOLEHILL_DATA_DIR=str(tmp_path))
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert f"{tmp_path}/agent.lock" in result.stderr


def test_a_closed_pipe_prints_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    assert run_molehill("--version", stdout=writer).stderr == ""
    os.close(writer)


def test_status_escapes_control_characters_from_logs(tmp_path):
    run = LastRun(now=LIVE_FROM, skipped={"\x1b]0;x\x07\nforged: no account": 1}, error="\x9b2J", warnings=["a\rb"])
    DataDirectory(tmp_path).initialize()
    DataDirectory(tmp_path).state_database.set_metadata(MetadataKey.LAST_RUN, run.model_dump(mode="json"))
    output = run_molehill("status", MOLEHILL_DATA_DIR=str(tmp_path)).stdout
    assert r"1 from \x1b]0;x\x07\nforged" in output
    assert r"Warning   a\rb" in output
    assert output.replace("\n", "").isprintable()
