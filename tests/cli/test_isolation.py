"""The test suite ignores the invoking user's configuration."""

import os
import subprocess
import sys
from pathlib import Path

from support.programs import find_free_port

TESTS = Path(__file__).parents[1]
INNER_TEST = """
import os, subprocess, sys
from pathlib import Path
from urllib.request import proxy_bypass

from molehill.config import Settings

AT_IMPORT = Settings()

def test_settings_at_import():
    assert AT_IMPORT == Settings.model_construct()

def test_subprocess():
    command = [Path(sys.executable).with_name("molehill"), "run", "--once"]
    assert "No cluster is configured" in subprocess.run(command, capture_output=True, text=True).stderr

def test_proxies():
    assert [bool(proxy_bypass(host)) for host in ("127.0.0.1:9200", "mine.test", "other.test")] == [True, True, False]

def test_own_variables():
    assert os.environ["MOLEHILL_TEST_OPENSEARCH"] == "2.19.1"
"""


def test_exported_variables_and_a_config_in_the_working_directory_reach_no_test(tmp_path):
    unused_url = f"http://127.0.0.1:{find_free_port()}"
    (working_directory := tmp_path / "operator").mkdir()
    (config := working_directory / "molehill.yaml").write_text(f"elasticsearch: {{url: '{unused_url}'}}")
    (tmp_path / "test_inner.py").write_text(INNER_TEST)
    environment = os.environ | {
        "MOLEHILL_CONFIG": str(config),
        "MOLEHILL_DATA_DIR": str(working_directory / "data"),
        "molehill_elasticsearch__url": unused_url,
        "MOLEHILL_TEST_OPENSEARCH": "2.19.1",
        "http_proxy": unused_url,
        "no_proxy": "mine.test",
        "PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path]),
    }
    command = [sys.executable, "-m", "pytest", "-p", "conftest", "--basetemp", tmp_path / "temp", "../test_inner.py"]
    result = subprocess.run(command, cwd=working_directory, env=environment, capture_output=True, text=True)
    assert "4 passed" in result.stdout, result.stdout + result.stderr
    assert list(working_directory.iterdir()) == [config]
