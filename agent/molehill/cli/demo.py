"""The demo command."""

import shlex
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from molehill.cli.app import app, get_settings
from molehill.times import floor_to_hour

if TYPE_CHECKING:
    from molehill.config.models import ElasticsearchSettings
    from molehill.demo.generator import DemoDataset

DEMO_END = datetime(2026, 10, 19, tzinfo=UTC)  # fixed, so that the demo gives the same result on any day


@app.command("demo")
def handle_demo(
    context: typer.Context,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory to write to.")] = Path("molehill-demo"),
    people: Annotated[int, typer.Option(min=20, max=50_000, metavar="N", help="People in the company.")] = 200,
    days: Annotated[
        int, typer.Option(min=45, max=730, metavar="N", help="Days of logs. Insiders act in the last third.")
    ] = 120,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Another number invents another company.")] = 0,
    load: Annotated[
        str | None, typer.Option(metavar="URL", help="Load the events into this server instead of scoring them.")
    ] = None,
) -> None:
    """Invent a company with a few insiders, learn from its past and report on the rest."""
    from molehill.console import track_progress
    from molehill.demo.generator import PEOPLE_PER_CHUNK, generate_chunks

    end = DEMO_END if load is None else floor_to_hour(datetime.now(UTC))
    train_until = end - timedelta(days - days * 2 // 3)
    chunks = generate_chunks(people, days, end=end, seed=seed, insiders_from=train_until)
    tracked_chunks = track_progress(chunks, "Inventing a company", total=-(-people // PEOPLE_PER_CHUNK))
    if load is None:
        print(_backtest_demo(tracked_chunks, out, train_until))
    else:
        print(_load_demo(tracked_chunks, out, train_until, _get_demo_server(load, get_settings(context).elasticsearch)))


def _backtest_demo(chunks: Iterable[DemoDataset], output_directory: Path, train_until: datetime) -> str:
    """Write the demo data to `output_directory`, backtest it, and return the summary."""
    from molehill.config import Settings
    from molehill.demo import output
    from molehill.evaluation.backtest import run_backtest
    from molehill.reporting.backtest_report import format_backtest_summary

    output.create_demo_directory(output_directory)
    incidents = output.write_dataset(output_directory, chunks)
    # The user's config and environment describe their own company, so neither is read.
    settings = Settings.model_construct(people=output.build_people_config(output_directory))
    return format_backtest_summary(
        run_backtest([output_directory / output.EVENTS_FILE], train_until, output_directory, settings, incidents),
        output_directory,
    )


def _get_demo_server(url: str, configured: ElasticsearchSettings) -> ElasticsearchSettings:
    """Return the connection settings for `url`. Credentials are kept only if it is the `configured` URL."""
    from molehill.config.models import ElasticsearchSettings

    return configured if (configured.url or "").rstrip("/") == url.rstrip("/") else ElasticsearchSettings(url=url)


def _load_demo(
    chunks: Iterable[DemoDataset], output_directory: Path, train_until: datetime, server: ElasticsearchSettings
) -> str:
    """Index the demo events on `server`, write a config for them, and return the next steps."""
    import polars as pl

    from molehill.console import track_progress
    from molehill.demo import output
    from molehill.demo.output import BATCH_SIZE, DEMO_INDEX, delete_demo_index, index_demo_events
    from molehill.elastic.client import Cluster

    with Cluster(server) as cluster:
        output.create_demo_directory(output_directory)
        delete_demo_index(cluster)  # an earlier data set has another end time, and would mix with this one
        incidents = output.write_dataset(output_directory, chunks)
        events = pl.scan_parquet(output_directory / output.EVENTS_FILE)
        event_count = events.select(pl.len()).collect().item()
        for offset in track_progress(range(0, event_count, BATCH_SIZE), "Loading events"):
            index_demo_events(cluster, events.slice(offset, BATCH_SIZE).collect())
    config_path = output.write_config(output_directory, cluster.url, data_dir=f"data-{datetime.now(UTC):%Y%m%dT%H%M%S}")
    command = f"molehill --config {shlex.quote(str(config_path))}"
    return "\n".join(
        [
            f"Loaded {event_count:,} events into {DEMO_INDEX} on {cluster.url}. Delete that index to remove them.",
            f"The invented insiders are {', '.join(incident.person for incident in incidents)}.",
            f"\nWrote {config_path}; add credentials if the server needs them:\n",
            config_path.read_text(encoding="utf-8"),
            "Go on with:\n",
            f"{command} setup",
            f"{command} run --once --now {train_until:%Y-%m-%dT%H:%M:%SZ}  # learns from the time before",
            f"{command} run --once  # scores the time since",
            f"{command} status",
        ]
    )
