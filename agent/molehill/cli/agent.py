"""Commands of the hourly agent."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from molehill.cli.app import app, get_settings
from molehill.cli.options import build_time_option
from molehill.console import escape_control_characters
from molehill.errors import InputError


@app.command("run")
def handle_run(
    context: typer.Context,
    once: Annotated[bool, typer.Option("--once", help="Score the hours that have ended, and stop.")] = False,
    now: Annotated[datetime | None, build_time_option("With --once, run as if it were this time.")] = None,
) -> None:
    """Run the agent: every hour it reads new events, scores them, and writes risk and alerts.

    The first run learns from the past, of which it needs 28 days, and raises no alert for it.
    `molehill backtest` shows who would have been alerted on.
    """
    if now and not once:
        raise InputError("--now sets the time of a single cycle; add --once.")
    if once:
        _run_once(context, now)
    else:
        _run_hourly(context)


def _run_hourly(context: typer.Context) -> None:
    from molehill.service.processes import ShutdownHandler

    stop_handler = ShutdownHandler()  # before the slow imports, during which a signal may come

    from molehill.service.scheduler import CycleScheduler
    from molehill.storage.data_directory import DataDirectory

    settings = get_settings(context)
    with DataDirectory.from_settings(settings).acquire_lock():
        CycleScheduler(settings, stop_handler).run_forever()


def _run_once(context: typer.Context, now: datetime | None) -> None:
    from molehill.service.cycle import run_cycle
    from molehill.storage.data_directory import DataDirectory

    settings = get_settings(context)
    data_directory = DataDirectory.from_settings(settings)
    with data_directory.acquire_lock():
        last_run = run_cycle(settings, data_directory, now or datetime.now(UTC))
    print(_format_run_counts(last_run.model_dump()))
    if last_run.alerts_raised and not settings.shadow:
        print("`molehill status` lists the latest alerts, and `molehill explain ID` shows the details of one.")
    if last_run.learning:
        print(escape_control_characters(f"Still learning. {last_run.learning}"))
    if last_run.quiet_sources:
        print(escape_control_characters(f"Quiet sources: {', '.join(last_run.quiet_sources)}."))
    if deferred := data_directory.state_database.get_alerts("held"):
        print(f"Alerts held past the daily ceiling: {len(deferred):,}. `molehill held` lists them.")
    if settings.shadow and last_run.alerts_raised:
        for alert in data_directory.state_database.get_alerts("shadow")[-last_run.alerts_raised :]:
            print(escape_control_characters(f"Would have alerted at {alert['@timestamp']}: {alert['message']}"))


@app.command("status")
def handle_status(
    context: typer.Context, as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False
) -> None:
    """Show the last run, the latest alerts, and whatever needs attention."""
    from molehill.service.status import get_status
    from molehill.storage.data_directory import DataDirectory

    settings = get_settings(context)
    status_report = get_status(settings, DataDirectory.from_settings(settings))
    if as_json:
        print(json.dumps(status_report, indent=2))
    else:
        print(
            *(escape_control_characters(f"{label:<10}{text}") for label, text in _format_status_lines(status_report)),
            sep="\n",
        )


def _format_status_lines(status_report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the (label, text) lines of `molehill status`."""
    last_run, bundle, alerts = status_report["last_run"], status_report["bundle"], status_report["alerts"]
    yield "Folder", status_report["data_dir"]
    if not last_run:
        yield "Last run", "none yet; try `molehill run`"
    else:
        yield "Last run", f"{_format_minute(last_run['now'])}, {last_run['seconds']} s. {_format_run_counts(last_run)}"
        yield from (("Skipped", f"{events:,} from {outcome}") for outcome, events in last_run["skipped"].items())
        for label in ("Learning", "Error"):
            yield from ((label, line) for line in (last_run[label.lower()] or "").splitlines())
    if status_report["lag_hours"] is not None:
        yield "Lag", f"{status_report['lag_hours']:,.1f} hours"
    yield "Bundle", f"{bundle['name']}: detectors trained on {bundle['people']:,} people" if bundle else "none in use"
    yield (
        "Outbox",
        "; ".join([f"{status_report['outbox']} waiting to be sent to the cluster", *status_report["outbox_errors"]]),
    )
    yield from (("Warning", warning) for warning in status_report["warnings"])
    if alerts["weeks"] or alerts["raised"]:
        yield "Alerts", "{raised} in {weeks} weeks; the budget allows {budget} false ones".format(**alerts)
    for label, key in (("Alert", "latest_alerts"), ("Shadow", "would_have_alerted")):
        yield from (
            (label, f"{alert['id']}  {_format_minute(alert['time'])}  {alert['message']}")
            for alert in status_report[key]
        )


def _format_minute(timestamp: str) -> str:
    return f"{datetime.fromisoformat(timestamp).astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def _format_run_counts(last_run: dict[str, Any]) -> str:
    return (
        "Events read: {events_read:,} ({events_skipped:,} skipped, {events_too_late:,} too late to score). "
        "People scored: {people_scored:,}. Alerts: {alerts_raised:,}."
    ).format(**last_run)
