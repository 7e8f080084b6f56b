"""Commands that inspect events, store history and train on it."""

import os
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from molehill.cli.alerts import DEFAULT_REASON
from molehill.cli.app import app, get_settings
from molehill.cli.options import (
    DetectorsOption,
    ExplainOption,
    LabelsOption,
    PathsArgument,
    build_time_option,
    configure_allocator,
    get_settings_with_overrides,
)
from molehill.console import escape_control_characters
from molehill.errors import MolehillError
from molehill.times import floor_to_hour

if TYPE_CHECKING:
    import polars as pl

OUTPUT_BATCH_SIZE = 100_000
INSPECT_COLUMNS = ["time", "person", "activity", "host", "target", "bytes", "count"]
INSPECT_COLUMNS += ["domain", "account", "source", "inferred", "detail"]


@app.command("inspect")
def handle_inspect(
    context: typer.Context,
    paths: Annotated[list[Path], typer.Argument(metavar="PATH", help="Files or directories of ECS or CERT events.")],
) -> None:
    """Show how the events in files are understood, and which are skipped.

    Each activity is a JSON line on stdout. What was skipped, and why, goes to stderr.
    """
    import polars as pl
    from rich.console import Console

    from molehill.activity import ACTIVITY_SCHEMA, ActivityBatch
    from molehill.console import build_event_count_table, track_progress
    from molehill.identity.accounts import REGISTRY_SCHEMA
    from molehill.identity.organization import Organization
    from molehill.identity.resolution import resolve_activity
    from molehill.pipeline.ingest import filter_and_register
    from molehill.sources.files.reader import read_paths
    from molehill.sources.profiles import load_configured_profiles

    settings = get_settings(context)
    organization = Organization.load_offline(settings)
    batch = ActivityBatch.concat(
        track_progress(read_paths(paths, load_configured_profiles(settings), settings.reading.csv_time_zone), "Reading")
    )
    filtered, registry = filter_and_register(
        organization, batch, REGISTRY_SCHEMA.to_frame(), ACTIVITY_SCHEMA.to_frame()
    )
    rows = resolve_activity(organization, filtered.activity, registry, include_unverified=True)
    rows = rows.join(
        organization.list_names(registry).select("person", "name", "domain"), on="person", maintain_order="left"
    )
    _print_ndjson(rows.with_columns(person=pl.col("name")).select(INSPECT_COLUMNS).sort("time", maintain_order=True))

    stderr = Console(stderr=True, highlight=False, width=None if sys.stderr.isatty() else 200)
    event_count = filtered.event_counts["events"].sum()
    stderr.print(build_event_count_table(filtered.event_counts) if event_count else "There are no events.")
    if duplicate_count := int(filtered.activity["count"].sum()) - int(rows["count"].sum()):
        stderr.print(f"Understood but not shown, since another source saw the same activity: {duplicate_count:,}")
    if event_count and rows.is_empty():
        raise MolehillError(
            f"No event was understood as a person's activity, of {event_count:,} read; the table says why."
        )


def _print_ndjson(rows: pl.DataFrame) -> None:
    import polars as pl

    try:
        for chunk in rows.iter_slices(OUTPUT_BATCH_SIZE):
            lines = chunk.with_columns(pl.col("time").dt.to_string("%Y-%m-%dT%H:%M:%S%.fZ")).write_ndjson()
            sys.stdout.buffer.write(lines.encode())
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes stdout again as it exits, which would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit from None


@app.command("backtest")
def handle_backtest(
    context: typer.Context,
    train_until: Annotated[datetime, build_time_option("Learn from the time before this, and score the time after.")],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The directory for the report, alerts, risk and trained detectors.")
    ],
    paths: PathsArgument = None,
    detectors: DetectorsOption = None,
    labels: LabelsOption = None,
    explain: ExplainOption = False,
) -> None:
    """Replay history and show who would have been alerted on. Nothing is written to a cluster."""
    configure_allocator()
    from molehill.evaluation.backtest import run_backtest
    from molehill.reporting.backtest_report import format_backtest_summary

    settings = get_settings_with_overrides(context, detectors, labels)
    print(format_backtest_summary(run_backtest(paths or [], train_until, out, settings, explain=explain), out))


@app.command("backfill")
def handle_backfill(
    context: typer.Context,
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="PATH", help="Files of events. By default, the cluster.")
    ] = None,
    since: Annotated[
        datetime | None, build_time_option("Read from this time; by default as far back as training looks.")
    ] = None,
    until: Annotated[datetime | None, build_time_option("Read up to this time; by default now.")] = None,
    again: Annotated[
        bool, typer.Option("--again", help="Also reread the hours that are stored, as after adding a profile.")
    ] = False,
) -> None:
    """Read past events into the data directory, from files or from the cluster.

    The first `molehill run` reads the cluster's past by itself.
    Use this for logs that only files hold, or for events that came very late.
    Stop the agent first. If it is interrupted, it resumes where it was.
    """
    from molehill.errors import InputError, MolehillError
    from molehill.pipeline.backfill import backfill_cluster, backfill_files
    from molehill.pipeline.training_period import get_earliest_training_day
    from molehill.storage.data_directory import DataDirectory
    from molehill.times import get_midnight

    settings, until = get_settings(context), until or datetime.now(UTC)
    since = floor_to_hour(since or get_midnight(get_earliest_training_day(until)))
    if since >= until:
        raise InputError(f"--since is {since.isoformat()}; it must be before {until.isoformat()}")
    data_directory = DataDirectory.from_settings(settings)
    if paths:
        result = backfill_files(settings, data_directory, paths, since, until, overwrite=again)
    else:
        result = backfill_cluster(settings, data_directory, since, until, overwrite=again)
    print(
        f"Read {result.event_count:,} {'' if paths else 'new '}events, "
        f"and skipped {result.skipped_counts['events'].sum():,} of them."
    )
    for outcome, events in sorted(result.skipped_counts.select("outcome", "events").group_by("outcome").sum().rows()):
        print(escape_control_characters(f"{events:>12,}  {outcome}"))
    if result.event_count == result.skipped_counts["events"].sum():
        print(f"It looked from {since:%Y-%m-%d %H:%M} to {until:%Y-%m-%d %H:%M} UTC. --since and --until change that.")
    if result.is_broken:
        raise MolehillError("No event was understood. Run `molehill check`.")


@app.command("train")
def handle_train(
    context: typer.Context,
    until: Annotated[
        datetime | None, build_time_option("Learn from the time before this; by default from all that is stored.")
    ] = None,
    force: Annotated[
        bool,
        typer.Option("--force", help="Use the result even if it would raise far more alerts than the budget allows."),
    ] = False,
    reason: Annotated[
        str, typer.Option(metavar="TEXT", help="Why it is forced, for the audit trail.")
    ] = DEFAULT_REASON,
) -> None:
    """Train the detectors again now, on the history in the data directory.

    The hourly agent does this by itself, weekly by default.
    The trained detectors and their thresholds are called a bundle.
    The agent uses the new one from its next hour, and `molehill rollback` goes back.
    """
    from molehill.service.retraining import train_on_store
    from molehill.storage.data_directory import DataDirectory

    settings = get_settings(context)
    data_directory = DataDirectory.from_settings(settings)
    bundle = train_on_store(settings, data_directory, until, force=force, reason=reason)
    print(f"Trained on {bundle.manifest.people:,} people since {bundle.manifest.trained_since}.")
    print(f"Bundle now in use: {data_directory.bundle_directory / bundle.name}")
