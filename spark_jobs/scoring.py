"""spark-submit scoring.py --config FILE"""

import typer

from molehill.cli.app import PANEL_BY_COMMAND, app, get_settings
from molehill.cli.jobs import submit
from molehill.pipeline.incremental import score_store
from molehill.storage.data_directory import DataDirectory


def scoring(context: typer.Context) -> None:
    """Score the stored hours since training with the bundle's ONNX graphs. `molehill run` delivers risk and alerts."""
    settings = get_settings(context)
    print(f"New alerts: {score_store(settings, DataDirectory.from_settings(settings)):,}.")


if __name__ == "__main__":
    PANEL_BY_COMMAND["scoring"] = "Spark jobs"
    app.command()(scoring)
    submit("scoring")
