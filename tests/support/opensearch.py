"""A temporary OpenSearch on loopback. From the shell: PYTHONPATH=tests python -m support.opensearch [HEAP]"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import urllib3

from support import programs

VERSION = os.environ.get("MOLEHILL_TEST_OPENSEARCH") or "3.5.0"
NOBODY_UID = 65534
START_TIMEOUT_SECONDS = 300
FAST_START_JAVA_OPTIONS = ["-XX:TieredStopAtLevel=1", "-XX:-UseG1GC", "-XX:+UseSerialGC"]


def install(version=VERSION):
    java_packages = ["openjdk=21"] if version.startswith("2.") else []
    prefix = programs.install(f"opensearch-{version}", f"opensearch={version}", *java_packages)
    (prefix / "libexec/opensearch/plugins").mkdir(exist_ok=True)
    return prefix


class OpenSearch:
    """`with OpenSearch(heap="4g") as server:` serves `server.url`, and deletes its data on exit.

    `fast_start` trades peak throughput for startup time, which suits tests but would distort a benchmark.
    """

    def __init__(self, heap="1g", *, fast_start=False, version=VERSION):
        self._prefix = install(version)
        self._home = self._prefix / "libexec/opensearch"
        self._java_options = [f"-Xms{heap}", f"-Xmx{heap}", *(FAST_START_JAVA_OPTIONS if fast_start else [])]
        self._port = programs.find_free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self.process = None

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="molehill-opensearch-"))
        try:
            self._configure()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory)

    def start(self):
        environment = {
            "PATH": programs.get_search_path(),
            "OPENSEARCH_JAVA_HOME": self._prefix / "lib/jvm",
            "OPENSEARCH_PATH_CONF": self.directory / "config",
            "OPENSEARCH_TMPDIR": self.directory,
            "OPENSEARCH_JAVA_OPTS": " ".join(self._java_options),
        }
        user = {"user": NOBODY_UID, "group": NOBODY_UID, "extra_groups": []} if os.getuid() == 0 else {}
        with (self.directory / "output").open("w") as output:
            self.process = subprocess.Popen(
                [self._home / "bin/opensearch"],
                env=environment,
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                **user,
            )
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(urllib3.exceptions.HTTPError):
                health_url = f"{self.url}/_cluster/health?wait_for_status=yellow&timeout=2s"
                if urllib3.request("GET", health_url, retries=False, timeout=5).status == 200:
                    return
            time.sleep(0.25)
        raise RuntimeError(f"OpenSearch did not start:\n{(self.directory / 'output').read_text()[-4000:]}")

    def stop(self):
        """Kill the server to simulate a crash. Acknowledged writes are present after `start`."""
        if self.process:
            self.process.kill()
            self.process.wait()

    def restart(self):
        self.stop()
        self.start()

    def _configure(self):
        config = shutil.copytree(self._home / "config", self.directory / "config")
        settings = {
            "discovery.type": "single-node",
            "network.host": "127.0.0.1",
            "http.port": self._port,
            "transport.port": 0,
            "path.data": str(self.directory / "data"),
            "path.logs": str(self.directory / "logs"),
            "cluster.routing.allocation.disk.threshold_enabled": False,
        }
        (config / "opensearch.yml").write_text(json.dumps(settings, indent=1))
        # These would write into the installation, which servers share.
        options = (config / "jvm.options").read_text().splitlines()
        retained_options = [line for line in options if "logs/" not in line and "HeapDump" not in line]
        (config / "jvm.options").write_text("\n".join(retained_options))
        if os.getuid() == 0:
            for path in [self.directory, *self.directory.rglob("*")]:
                os.chown(path, NOBODY_UID, NOBODY_UID)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), OpenSearch(*sys.argv[1:2]) as server:
        print(server.url, flush=True)
        server.process.wait()
