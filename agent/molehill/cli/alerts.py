"""Commands for analysts: explain an alert, record a decision, and release held alerts. None takes the agent's lock."""

import json
import sys
from collections.abc import Callable
from datetime import UTC, date, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from molehill.cli.app import app, get_settings
from molehill.cli.options import build_time_option, parse_time_option
from molehill.console import escape_control_characters
from molehill.errors import InputError, MolehillError

if TYPE_CHECKING:
    from molehill.config import Settings
    from molehill.feedback.audit import Decision
    from molehill.identity.organization import Organization
    from molehill.storage.data_directory import DataDirectory

ReasonOption = Annotated[str, typer.Option(metavar="TEXT", help="Why, for the audit trail.")]
DEFAULT_REASON = "none given"
PERSON_HELP = "The name of any of their accounts."

PersonArgument = Annotated[str | None, typer.Argument(metavar="PERSON", help=PERSON_HELP)]
GroupOption = Annotated[str | None, typer.Option(metavar="NAME", help="A role or department in the directory.")]
SignalsOption = Annotated[
    list[str] | None,
    typer.Option("--signal", metavar="NAME", help="Only this signal, such as usb_files. May be repeated."),
]
DaysOption = Annotated[
    int | None, typer.Option(metavar="N", help="How many days it lasts: 30 by default, at most 365.")
]
UntilOption = Annotated[datetime | None, build_time_option("When it ends, in place of --days.")]
NowOption = Annotated[datetime | None, build_time_option("Act as if it were this time, to match `run --once --now`.")]


@app.command("rollback")
def handle_rollback(context: typer.Context, reason: ReasonOption = DEFAULT_REASON) -> None:
    """Go back to the detectors as they were before the last training."""
    from molehill.service.retraining import roll_back_bundle
    from molehill.storage.data_directory import DataDirectory

    settings = get_settings(context)
    data_directory = DataDirectory.from_settings(settings)
    print(f"Bundle now in use: {data_directory.bundle_directory / roll_back_bundle(data_directory, reason).name}")
    try_flush_outbox(settings, data_directory)


@app.command("held")
def handle_held(context: typer.Context) -> None:
    """List the alerts that were held back because a day had too many, the riskiest first."""
    from molehill.service.status import get_status
    from molehill.storage.data_directory import DataDirectory

    settings = get_settings(context)
    queue = get_status(settings, DataDirectory.from_settings(settings))["held"]
    for line in ["{id}  {time}  {risk_score:5.1f}  {message}".format(**alert) for alert in queue] or [
        "No alert is held back."
    ]:
        print(escape_control_characters(line))


@app.command("release")
def handle_release(
    context: typer.Context,
    targets: Annotated[
        list[str] | None, typer.Argument(metavar="PERSON|ID", help="People or alerts, as `molehill held` shows them.")
    ] = None,
    release_all: Annotated[bool, typer.Option("--all", help="Release every held alert.")] = False,
    reason: ReasonOption = DEFAULT_REASON,
) -> None:
    """Send alerts that were held back."""
    from molehill.publishing.rate_limit import release_deferred_alerts
    from molehill.storage.data_directory import DataDirectory

    if bool(targets) == release_all:
        raise InputError("Either name people or alerts, or pass --all. `molehill held` lists what is held.")
    settings = get_settings(context)
    data_directory = DataDirectory.from_settings(settings)
    with data_directory.translate_storage_errors():
        released = release_deferred_alerts(data_directory, targets or [], reason)
    print(f"Alerts released: {len(released)}.")
    if released:
        try_flush_outbox(settings, data_directory)


def try_flush_outbox(settings: Settings, data_directory: DataDirectory) -> None:
    """Try once to deliver the outbox. On failure, print a warning: the next run delivers it."""
    from molehill.elastic.client import Cluster
    from molehill.elastic.indices import ensure_installed
    from molehill.publishing.publisher import flush_outbox, raise_on_rejected_documents

    try:
        with (
            data_directory.translate_storage_errors(),
            Cluster(settings.elasticsearch.model_copy(update={"retries": 0})) as cluster,
        ):
            ensure_installed(cluster)
            flush_outbox(cluster, data_directory)
            raise_on_rejected_documents(data_directory)
    except MolehillError as error:
        print(
            f"It is recorded in the data directory, and reaches the cluster with the next run. {error}", file=sys.stderr
        )


def parse_date_option(text: str) -> date:
    """Return the date in `text` without converting it to UTC, ignoring any time and offset."""
    parse_time_option(text)
    return datetime.fromisoformat(text.strip().upper()).date()


@app.command("verdict")
def handle_verdict(
    context: typer.Context,
    alert: Annotated[
        str, typer.Argument(metavar="ALERT", help="An id from `molehill status`, or a person for their latest alert.")
    ],
    verdict_name: Annotated[
        str, typer.Argument(metavar="VERDICT", help="false-positive, benign-positive or true-positive.")
    ],
    reason: ReasonOption,
    now: NowOption = None,
) -> None:
    """Say whether an alert was right. A false positive ends its case and quietens its pattern."""
    from molehill.feedback.verdicts import record_verdict

    _record_decision(
        context,
        lambda data_directory, organization: record_verdict(
            data_directory, organization, alert, verdict_name, reason, now or datetime.now(UTC)
        ),
    )


@app.command("suppress")
def handle_suppress(
    context: typer.Context,
    reason: ReasonOption,
    person: PersonArgument = None,
    group: GroupOption = None,
    signals: SignalsOption = None,
    days: DaysOption = None,
    until: UntilOption = None,
    now: NowOption = None,
) -> None:
    """For a time, ignore a person, a group, a signal, or one signal of theirs."""
    from molehill.feedback.watchlists import ListEntryRequest

    request = ListEntryRequest(person, group, signals or [], days, until, reason)
    _record_decision(
        context,
        lambda data_directory, organization: request.add_suppression(
            data_directory, organization, now or datetime.now(UTC)
        ),
    )


@app.command("watch")
def handle_watch(
    context: typer.Context,
    reason: ReasonOption,
    person: PersonArgument = None,
    group: GroupOption = None,
    signals: SignalsOption = None,
    leaving: Annotated[
        date | None,
        typer.Option(
            parser=parse_date_option, metavar="DATE", help="Their last working day. The watch ends 90 days later."
        ),
    ] = None,
    days: DaysOption = None,
    until: UntilOption = None,
    now: NowOption = None,
) -> None:
    """For a time, alert sooner on a person or a group, such as somebody who is leaving."""
    from molehill.feedback.watchlists import ListEntryRequest

    request = ListEntryRequest(person, group, signals or [], days, until, reason)
    _record_decision(
        context,
        lambda data_directory, organization: request.add_to_watchlist(
            data_directory, organization, now or datetime.now(UTC), leaving
        ),
    )


@app.command("decisions")
def handle_decisions(
    context: typer.Context,
    include_all: Annotated[bool, typer.Option("--all", help="List the whole audit trail.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON array.")] = False,
    now: NowOption = None,
) -> None:
    """List the verdicts, suppressions and watches that are in force."""
    from molehill.feedback.decisions import SHORT_ID_LENGTH, build_decision_overview
    from molehill.storage.data_directory import DataDirectory

    data_directory = DataDirectory.from_settings(get_settings(context))
    with data_directory.translate_storage_errors():
        rows = build_decision_overview(data_directory, now or datetime.now(UTC), include_inactive=include_all)
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    for row in rows:
        state = f" ({row['state']})" if include_all and row["state"] else ""
        print(
            escape_control_characters(
                f"{row['id'][:SHORT_ID_LENGTH]}  {row['at'][:10]}  {row['action']}{state}: {row['about']}"
            )
        )
        print(escape_control_characters(f"{'':{SHORT_ID_LENGTH}}  by {row['who']}: {row['reason']}"))
    if not rows:
        print("Nothing has been decided." if include_all else "No decision is in force.")


@app.command("undo")
def handle_undo(
    context: typer.Context,
    decision_id: Annotated[str, typer.Argument(metavar="ID", help="As `molehill decisions` shows it.")],
    reason: ReasonOption,
    now: NowOption = None,
) -> None:
    """Undo a verdict, a suppression or a watch, from now on."""
    from molehill.feedback.verdicts import undo_decision

    _record_decision(
        context,
        lambda data_directory, organization: undo_decision(
            data_directory, organization, decision_id, reason, now or datetime.now(UTC)
        ),
    )


def _record_decision(context: typer.Context, make_decision: Callable[[DataDirectory, Organization], Decision]) -> None:
    """Call `make_decision`, print the decision, and deliver its audit record."""
    from molehill.feedback.decisions import SHORT_ID_LENGTH, describe_decision
    from molehill.identity.organization import Organization
    from molehill.pipeline.identity_tracking import preview_identities
    from molehill.storage.data_directory import DataDirectory

    settings = get_settings(context)
    data_directory = DataDirectory.from_settings(settings)
    data_directory.initialize()
    with data_directory.translate_storage_errors():
        try:
            preview_identities(data_directory, organization := Organization.load_offline(settings))
            decision = make_decision(data_directory, organization)
        except InputError as error:
            if data_directory.state_database.checkpoint.read_until:
                raise
            raise InputError(
                f"{error}\n{data_directory.path.absolute()} holds no history yet. Run `molehill run` first."
            ) from None
    print(
        escape_control_characters(f"{decision.id[:SHORT_ID_LENGTH]}  {decision.action}: {describe_decision(decision)}")
    )
    try_flush_outbox(settings, data_directory)


@app.command("explain")
def handle_explain(
    context: typer.Context,
    target: Annotated[
        str, typer.Argument(metavar="PERSON|ID", help="An account, or an alert's id from `molehill status`.")
    ],
    at: Annotated[
        datetime | None, build_time_option("A time in the hour to explain; by default the last scored.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    page: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a case page, as HTML.")] = None,
    export: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write the whole case, with its events, to a new directory.")
    ] = None,
    reason: ReasonOption = DEFAULT_REASON,
) -> None:
    """Say why a person was alerted on, or how far they were from it."""
    from molehill.atomic_write import write_private_text
    from molehill.feedback.audit import Decision
    from molehill.investigation.case import build_case_report
    from molehill.investigation.export import export_case
    from molehill.investigation.records import CaseRepository
    from molehill.investigation.render import format_case_lines, render_case_page
    from molehill.storage.data_directory import DataDirectory

    if page and page.exists() and not page.is_file():
        raise InputError(f"--page is {page}, which is not a regular file. Pass a path such as case.html.")
    settings = get_settings(context)
    data_directory = DataDirectory.from_settings(settings)
    with data_directory.translate_storage_errors():
        repository = CaseRepository.from_settings(settings, data_directory)
        report = build_case_report(repository, *repository.resolve_subject(target, at))
        subjects, detail = [report["person"], *filter(None, [report["alert"]])], {"hour": report["hour"]}
        Decision("explain", subjects, reason, detail | {"page": bool(page)}).record(data_directory)
    try:
        if export:
            with export_case(repository, report, export) as export_summary, data_directory.translate_storage_errors():
                Decision("export", subjects, reason, detail | export_summary).record(data_directory)
            events = (
                "none, as pseudonyms are on" if export_summary["events"] is None else f"{export_summary['events']:,}"
            )
            print(escape_control_characters(f"Exported to {export}. Source events: {events}."), file=sys.stderr)
        if page:
            write_private_text(page, render_case_page(report))
            print(escape_control_characters(f"Page: {page}"), file=sys.stderr)
        print(
            json.dumps(report, indent=2)
            if as_json
            else "\n".join(str(escape_control_characters(line)) for line in format_case_lines(report))
        )
    finally:
        try_flush_outbox(settings, data_directory)
