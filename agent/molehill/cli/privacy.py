"""Commands to reidentify, retain or erase a person's data. Each takes a reason and is written to the audit trail."""

import sys
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from molehill.cli.alerts import PERSON_HELP, ReasonOption, try_flush_outbox
from molehill.cli.app import app, get_settings
from molehill.console import escape_control_characters
from molehill.errors import InputError, MolehillError

if TYPE_CHECKING:
    from molehill.privacy.erasure import ErasurePlan


@app.command("unmask")
def handle_unmask(
    context: typer.Context,
    identifier: Annotated[
        str,
        typer.Argument(
            metavar="TOKEN|ID|PERSON",
            help="A token, for what it stands for; an alert's id, for its names and query; a person, for their token.",
        ),
    ],
    reason: ReasonOption,
) -> None:
    """With pseudonyms on, reveal the real names behind tokens."""
    from molehill.privacy.reidentification import reidentify
    from molehill.storage.data_directory import DataDirectory

    settings = get_settings(context)
    data_directory = DataDirectory.from_settings(settings)
    with data_directory.translate_storage_errors():
        matches = reidentify(settings, data_directory, identifier, reason)
    try_flush_outbox(settings, data_directory)
    if not matches:
        raise InputError(f"No stored record matches {identifier!r}. It may be past retention, or forgotten.")
    for label, value in matches:
        print(escape_control_characters(f"{label}  {value}"))


@app.command("hold")
def handle_hold(
    context: typer.Context,
    person: Annotated[str | None, typer.Argument(metavar="PERSON", help="With none, list the legal holds.")] = None,
    reason: ReasonOption = "",
    lift: Annotated[bool, typer.Option("--lift", help="End the legal hold.")] = False,
) -> None:
    """Put a person under a legal hold, so that neither retention nor `forget` erases their data."""
    from molehill.feedback.legal_holds import get_legal_holds
    from molehill.identity.organization import Organization
    from molehill.pipeline.identity_tracking import preview_identities
    from molehill.privacy import legal_holds
    from molehill.storage.data_directory import DataDirectory

    settings = get_settings(context)
    data_directory = DataDirectory.from_settings(settings)
    with data_directory.translate_storage_errors():
        if person is None:
            if lift or reason:
                raise InputError("--lift and --reason require PERSON.")
            lines = [
                f"{held_person}  since {decision.at:%Y-%m-%d}  by {decision.who}  {decision.reason}"
                for held_person, decision in get_legal_holds(data_directory).items()
            ]
            print(*map(escape_control_characters, lines or ["Nobody is under a legal hold."]), sep="\n")
            return
        preview_identities(data_directory, organization := Organization.load_offline(settings))
        held_person = (legal_holds.lift_legal_hold if lift else legal_holds.place_legal_hold)(
            data_directory, organization, person, reason
        )
    print(
        escape_control_characters(
            f"The legal hold on {held_person} is lifted." if lift else f"{held_person} is under a legal hold."
        )
    )
    try_flush_outbox(settings, data_directory)


@app.command("forget")
def handle_forget(
    context: typer.Context,
    person: Annotated[str, typer.Argument(metavar="PERSON", help=PERSON_HELP)],
    reason: ReasonOption,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
) -> None:
    """Erase a person's past from the data directory and Molehill's indices, permanently. Stop the agent first."""
    from molehill.privacy.erasure import erase_person, list_remaining_copies

    if not (yes or sys.stdin.isatty()):
        raise InputError("There is no terminal to ask on, so nothing was erased. Pass --yes to erase without asking.")
    settings = get_settings(context)

    def confirm_erasure(erasure: ErasurePlan) -> None:
        subject = "this person" if settings.privacy.pseudonyms else ", ".join(sorted(erasure.identifiers.spellings))
        question = (
            f"Erase the past of {subject}, with {len(erasure.document_ids)} alerts and decisions? It cannot be undone."
        )
        if not yes and not typer.confirm(str(escape_control_characters(question)), err=True):
            raise MolehillError("Nothing was erased.")

    erasure = erase_person(settings, person, reason, datetime.now(UTC), confirm_erasure)
    print(
        f"Erased: activity, risk, and {len(erasure.document_ids)} alerts and decisions. "
        "The next run rebuilds baselines."
    )
    print("What they do from now on is watched, unless people.ignore or people.scope leaves them out.")
    print(
        "Out of Molehill's reach:",
        *(escape_control_characters(f"- {copy}") for copy in list_remaining_copies(settings, erasure)),
        sep="\n",
    )
