"""A standalone Spark master and its worker processes, on loopback."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyspark

from support.programs import find_free_port

SPARK_BIN = Path(pyspark.__file__).parent / "bin"
SPARK_ENVIRONMENT = {
    "SPARK_LOCAL_IP": "127.0.0.1",
    "PYSPARK_PYTHON": sys.executable,
    "SPARK_HOME": str(SPARK_BIN.parent),
}
FAST_START_JAVA_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"


def submit_job(script, *arguments, master="local[2]", conf=None, **options):
    """Start spark-submit, with all its output in one pipe."""
    spark_conf = {
        "spark.ui.enabled": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.log.level": "WARN",
        **(conf or {}),
    }
    command = [
        SPARK_BIN / "spark-submit",
        "--master",
        master,
        *(f"--conf={key}={value}" for key, value in spark_conf.items()),
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(
        [*command, script, *map(str, arguments)], env=os.environ | SPARK_ENVIRONMENT, **pipes, **options
    )


class StandaloneCluster:
    def __init__(self, directory, workers=2, memory="1g"):
        self.directory, self.worker_count, self.memory = directory, workers, memory
        self.port = find_free_port()
        self.url = f"spark://127.0.0.1:{self.port}"
        self.processes = []

    def __enter__(self):
        self.directory.mkdir(parents=True, exist_ok=True)
        try:
            self._start("master", "master.Master", "--port", self.port)
            self._wait_for_log("I have been elected leader", 1)
            for number in range(self.worker_count):
                worker_options = "--cores", 1, "--memory", self.memory, "--work-dir", self.directory / f"work-{number}"
                self._start(f"worker-{number}", "worker.Worker", *worker_options, self.url)
            self._wait_for_log("Registering worker", self.worker_count)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in self.processes:
            self.kill(process)

    @property
    def workers(self):
        return self.processes[1:]

    def kill(self, process):
        """Kill `process` with its executor and Python workers, to simulate a machine failure."""
        for pid in list_process_tree(process.pid) if process.poll() is None else []:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        process.wait()

    def _start(self, name, role, *arguments):
        command = [
            SPARK_BIN / "spark-class",
            f"org.apache.spark.deploy.{role}",
            "--host",
            "127.0.0.1",
            "--webui-port",
            0,
        ]
        options = f"-Dspark.master.rest.enabled=false {FAST_START_JAVA_OPTIONS}"
        environment = (
            os.environ | SPARK_ENVIRONMENT | {"SPARK_DAEMON_MEMORY": "256m", "SPARK_DAEMON_JAVA_OPTS": options}
        )
        environment["SPARK_LOCAL_DIRS"] = str(self.directory / f"local-{name}")
        with (self.directory / f"{name}.log").open("w") as log:
            arguments = map(str, [*command, *arguments])
            self.processes.append(subprocess.Popen(list(arguments), env=environment, stdout=log, stderr=log))

    def _wait_for_log(self, message, count):
        log, deadline = self.directory / "master.log", time.monotonic() + 180
        while log.read_text().count(message) < count:
            if time.monotonic() > deadline or any(process.poll() is not None for process in self.processes):
                raise RuntimeError(f"Spark did not start; see {self.directory}:\n{log.read_text()[-2000:]}")
            time.sleep(0.1)


def list_process_tree(pid):
    """Return `pid` and the ids of all its descendants."""
    with suppress(psutil.NoSuchProcess):
        return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    return [pid]


def read_event_logs(directory):
    """Return the entries of the Spark event logs in `directory`."""
    return [json.loads(line) for path in directory.iterdir() if path.name[0] != "." for line in path.open()]


def configure_event_log(directory):
    """Create `directory` and return the Spark settings that write an uncompressed event log to it."""
    directory.mkdir(exist_ok=True)
    format_conf = {"spark.eventLog.compress": "false", "spark.eventLog.rolling.enabled": "false"}
    return {"spark.eventLog.enabled": "true", "spark.eventLog.dir": directory.as_uri(), **format_conf}
