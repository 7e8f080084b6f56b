"""`molehill run` as a subprocess, against a real cluster."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import pytest
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from molehill.demo.generator import generate_dataset
from molehill.demo.output import index_demo_events
from molehill.storage.data_directory import DataDirectory
from molehill.storage.metadata import MetadataKey
from support.agent import HOUR, make_event
from support.programs import find_free_port

NOW = datetime.now(UTC).replace(minute=0, second=0, microsecond=0)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def wait_until(condition):
    """Poll `condition` until it returns a truthy value, and return that value. Fail after 120 seconds."""
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with suppress(urllib3.exceptions.HTTPError):
            if result := condition():
                return result
        time.sleep(0.05)
    raise AssertionError("the condition was not met within 120 seconds")


class AgentProcess(subprocess.Popen):
    def __init__(self, directory, overrides):
        self.port, self.log = find_free_port(), directory / "log"
        (directory / "m.yaml").write_text(json.dumps({"monitoring": {"port": self.port}} | overrides))
        with self.log.open("w") as log:
            command = [Path(sys.executable).with_name("molehill"), "--config", directory / "m.yaml", "run"]
            super().__init__(command, stderr=log)

    def get(self, path):
        response = urllib3.request("GET", f"http://127.0.0.1:{self.port}{path}", retries=False)
        return response.status, response.data.decode().strip()

    def wait_for_health(self, health):
        wait_until(lambda: self.poll() is not None or self.get("/health")[1] == health)
        assert self.poll() is None, self.log.read_text()

    def get_metrics(self):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return {(s.name.removeprefix("molehill_"), *s.labels.values()): s.value for f in families for s in f.samples}

    def find_trainer_pid(self):
        for status in Path("/proc").glob("[0-9]*/status"):
            with suppress(OSError):
                pid = int(status.parent.name)
                if f"PPid:\t{self.pid}\n" in status.read_text() and os.getpriority(os.PRIO_PROCESS, pid) == 19:
                    return pid
        return None


def has_exited(pid):
    with suppress(OSError):
        return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
    return True


@pytest.fixture
def start_agent(cluster, tmp_path):
    processes = []

    def start(url=cluster.url, **overrides):
        processes.append(AgentProcess(tmp_path, {"elasticsearch": {"url": url, "retries": 0}} | overrides))
        return processes[-1]

    yield start
    for agent in processes:
        agent.kill()
        agent.wait()


@pytest.fixture
def indexed_event(index_events):
    index_events("logs-few", [make_event(NOW - 2 * HOUR, "somebody", "logon")])


def test_the_agent_scores_at_startup_and_its_metrics_contain_no_account_names(
    start_agent, cluster, index_events, tmp_path
):
    dataset, malformed_source = generate_dataset(20, 30, end=NOW, insiders=False), 'odd"} 1\nforged\\'
    index_demo_events(cluster, dataset.events)
    index_events("logs-odd", [make_event(NOW - 2 * HOUR, "somebody", "unheard-of", event_dataset=malformed_source)])
    agent = start_agent()
    agent.wait_for_health("ok")
    metrics = agent.get_metrics()

    assert metrics["events_read_total",] == dataset.events.height + 1
    assert (
        metrics["people_scored",]
        == DataDirectory(tmp_path / "molehill-data").state_database.get_metadata(MetadataKey.LAST_RUN)["people_scored"]
    )
    assert metrics["source_events", "skipped", malformed_source] == 1
    assert 0 <= metrics["lag_seconds",] < 3900
    assert metrics["last_success_timestamp_seconds",] > NOW.timestamp()
    assert (metrics["healthy",], metrics["learning",], metrics["outbox",], metrics["held",]) == (1, 0, 0, 0)
    assert not [account for account in dataset.directory["account"] if account in agent.get("/metrics")[1]]
    assert '"address": "127.0.0.1"' in agent.log.read_text()
    wait_until(lambda: "waiting for the next cycle" in agent.log.read_text())


def test_the_agent_is_unhealthy_but_live_during_a_cluster_outage(start_agent, proxy):
    proxy.on(status=503, times=None)
    agent = start_agent(proxy.url)
    agent.wait_for_health("failing")
    assert (agent.get("/health")[0], agent.get("/live")[0], agent.get_metrics()["cycle_failures_total",]) == (
        503,
        200,
        1,
    )


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_agent_during_a_cycle(start_agent, signal_number):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        unresponsive_server.settimeout(120)
        agent = start_agent(f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}")
        with unresponsive_server.accept()[0]:
            assert agent.get("/health") == (200, "starting")
            agent.send_signal(signal_number)
            assert agent.wait(20) == 0
    assert "Traceback" not in agent.log.read_text()


@linux_only
@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_the_training_process_exits_with_the_agent(start_agent, indexed_event, signal_number, status):
    agent = start_agent()
    trainer_pid = wait_until(agent.find_trainer_pid)
    agent.send_signal(signal_number)
    assert agent.wait(20) == status
    assert has_exited(trainer_pid) if status == 0 else wait_until(lambda: has_exited(trainer_pid))


@linux_only
def test_a_crash_in_training_leaves_scoring_healthy(start_agent, indexed_event):
    agent = start_agent()
    os.kill(wait_until(agent.find_trainer_pid), signal.SIGKILL)
    wait_until(lambda: agent.get_metrics()["training_failures_total",])
    assert agent.get("/health") == (200, "ok")


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [({"url": None}, "No cluster is configured"), ({"detectors": "brust"}, "no detector named")],
)
def test_an_invalid_config_stops_the_agent_at_startup(start_agent, overrides, expected_text):
    agent = start_agent(**overrides)
    assert agent.wait(120) == 2
    assert expected_text in agent.log.read_text()


@pytest.mark.parametrize("enabled", [True, False])
def test_a_port_in_use_is_a_warning_unless_monitoring_is_disabled(start_agent, indexed_event, enabled):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        agent = start_agent(monitoring={"port": listener.getsockname()[1], "enabled": enabled})
        wait_until(lambda: "cycle done" in agent.log.read_text())
    assert ("Address already in use" in agent.log.read_text()) == enabled
