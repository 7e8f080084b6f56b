"""The command line. Commands import what they need when they run, so that `--help` is instant."""

import atexit
import gc
import os
import sys
from typing import NoReturn

from molehill.cli import agent, alerts, data, demo, evaluation, privacy, setup  # noqa: F401  (each adds its commands)
from molehill.cli.app import app
from molehill.console import escape_control_characters
from molehill.errors import MolehillError


def main() -> None:
    atexit.register(gc.freeze)  # the final garbage collection takes a sixth of a short command's time
    try:
        try:
            app()
        finally:
            print(end="", flush=True)  # at exit, a failure to write would be a traceback
    except MolehillError as error:
        _exit_with_error(str(error), error.exit_status)
    except BrokenPipeError:
        _exit_with_error("", 1)
    except OSError as error:
        _exit_with_error(": ".join(str(part) for part in (error.filename, error.strerror or error) if part), 1)


def _exit_with_error(message: str, status: int) -> NoReturn:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python would flush stdout again at exit
    for line in message.splitlines():
        print(escape_control_characters(line), file=sys.stderr)
    sys.exit(status)
