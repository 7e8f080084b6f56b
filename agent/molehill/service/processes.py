"""Stop on a signal, and run retraining in a child process. It must stay cheap to import."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import structlog
from pydantic import SecretStr

from molehill.config import Settings
from molehill.console import configure_logging
from molehill.errors import MolehillError

log = structlog.get_logger()


class ShutdownHandler:
    """Exits immediately on SIGTERM or SIGINT. No cleanup is needed, since all work is safe to interrupt."""

    def __init__(self) -> None:
        self.child_process: subprocess.Popen[bytes] | None = None
        self.install_signal_handlers()

    def install_signal_handlers(self) -> None:
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, lambda *_: self.exit_process(0))

    def exit_process(self, exit_status: int) -> NoReturn:
        """Kill `child_process` and call `os._exit`, because a normal exit would join the cycle's threads."""
        try:
            if child := self.child_process:
                child.kill()
                child.wait(5)
        finally:
            os._exit(exit_status)


def serialize_settings(settings: Settings) -> str:
    """Return `settings` as one line of JSON, with their secrets in clear."""
    return json.dumps(
        settings.model_dump(),
        default=lambda value: value.get_secret_value() if isinstance(value, SecretStr) else str(value),
    )


def retrain_in_subprocess(settings: Settings, shutdown_handler: ShutdownHandler) -> int:
    """Run the subprocess and return its exit status. `settings` go through a pipe, as they contain secrets."""
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as shutdown_handler.child_process:
        assert shutdown_handler.child_process.stdin
        shutdown_handler.child_process.stdin.write(f"{serialize_settings(settings)}\n".encode())
        shutdown_handler.child_process.stdin.flush()
        return shutdown_handler.child_process.wait()


def main() -> None:
    os.nice(19)  # before the numeric libraries start their threads, which inherit it
    with suppress(OSError):  # if memory runs out, the OOM killer selects this process first
        Path("/proc/self/oom_score_adj").write_text("1000")
    configure_logging()
    settings = Settings.model_validate(json.loads(sys.stdin.buffer.readline()))
    threading.Thread(target=_exit_with_parent, daemon=True).start()

    from molehill.service.retraining import retrain_if_due
    from molehill.storage.data_directory import DataDirectory

    try:
        retrain_if_due(settings, DataDirectory.from_settings(settings))
    except (MolehillError, OSError) as error:
        log.error("no new bundle was trained", because=str(error))
        sys.exit(1)


def _exit_with_parent() -> None:
    """Exit when stdin closes, which happens whenever the parent terminates, even by SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main()
