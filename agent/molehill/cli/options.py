"""Options and arguments that several commands share."""

import os
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from molehill.cli.app import get_settings

if TYPE_CHECKING:
    from molehill.config import Settings

PathsArgument = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="PATH", help="Files of ECS events, or a directory of the CERT data set. By default, the cluster."
    ),
]
DetectorsOption = Annotated[
    str | None,
    typer.Option(metavar="A,B", help="Use these detectors, such as burst,iforest, in place of the config's."),
]
LabelsOption = Annotated[
    Path | None,
    typer.Option(metavar="CSV", help="Known insiders to grade against, with the columns person, start, end and type."),
]
ExplainOption = Annotated[
    bool, typer.Option("--explain", help="Also write SHAP, LIME and feature importances. Needs the `explain` extra.")
]


def parse_time_option(text: str) -> datetime:
    """Parse an ISO 8601 date or time, and return it in UTC. Without an offset, `text` is in UTC."""
    try:
        parsed = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a date such as 2026-06-01 or 2026-06-01T14:00Z") from None
    if not 1971 <= parsed.year <= 2200:
        raise typer.BadParameter(f"{text!r} is not between 1971 and 2200")
    return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)


def build_time_option(description: str) -> Any:
    return typer.Option(
        parser=parse_time_option, metavar="TIME", help=f"{description} As 2026-06-01 or 2026-06-01T14:00, in UTC."
    )


def configure_allocator() -> None:
    """Delay jemalloc's release of freed memory, which a replay soon needs again. Call it before importing Polars."""
    os.environ.setdefault("_RJEM_MALLOC_CONF", "dirty_decay_ms:10000,muzzy_decay_ms:10000")


def get_settings_with_overrides(context: typer.Context, detectors: str | None, labels: Path | None = None) -> Settings:
    overrides = {"detectors": None if detectors is None else detectors.split(","), "labels": labels}
    return get_settings(context).model_copy(update={key: value for key, value in overrides.items() if value})
