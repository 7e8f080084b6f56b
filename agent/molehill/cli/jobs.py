"""Run a command as a spark-submit job."""

import os
import sys

from molehill.cli import main


def submit(command: str) -> None:
    """Run `molehill COMMAND` on Spark, whatever engine the config names."""
    os.environ["MOLEHILL_ENGINE"] = "spark"
    sys.argv.insert(1, command)
    main()
