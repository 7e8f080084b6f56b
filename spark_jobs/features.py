"""spark-submit features.py --config FILE"""

import typer

from molehill.cli.app import PANEL_BY_COMMAND, app, get_settings
from molehill.cli.jobs import submit
from molehill.pipeline.incremental import aggregate_store
from molehill.storage.data_directory import DataDirectory


def features(context: typer.Context) -> None:
    """Roll stored activity up into each person's hourly windows."""
    settings = get_settings(context)
    print(f"Rolled up until {aggregate_store(settings, DataDirectory.from_settings(settings)):%Y-%m-%d %H:%M} UTC.")


if __name__ == "__main__":
    PANEL_BY_COMMAND["features"] = "Spark jobs"
    app.command()(features)
    submit("features")
