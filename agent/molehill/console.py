"""Terminal output: progress bars, escaped text and the table of event counts."""

import logging
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

import structlog
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    import polars as pl

MAX_SOURCES = 200  # that are listed by name


def configure_logging(*, verbose: bool = False) -> None:
    """Log readable lines to a terminal, and JSON lines to anything else."""
    renderer = structlog.dev.ConsoleRenderer() if sys.stderr.isatty() else structlog.processors.JSONRenderer()
    structlog.configure(
        processors=[structlog.processors.add_log_level, structlog.processors.TimeStamper("iso"), renderer],
        wrapper_class=structlog.make_filtering_bound_logger(logging.DEBUG if verbose else logging.INFO),
        logger_factory=lambda *_: structlog.PrintLogger(sys.stderr),
    )


def track_progress[T](items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Iterate over `items`, with a progress bar if stderr is a terminal."""
    if not sys.stderr.isatty():
        return items
    return track(items, description, total=total, console=Console(stderr=True), transient=True)


def build_event_count_table(event_counts: pl.DataFrame) -> Table:
    """Return a table of `event_counts` by source and outcome. Sources beyond MAX_SOURCES are grouped."""
    import polars as pl

    from molehill.activity import ACCEPTED, INVALID_SIZE, SCORED_OUTCOMES

    name, reason, count = pl.col("source"), pl.col("outcome"), pl.col("events")
    sources = event_counts.group_by("source").agg(count.sum()).sort(-count, "source")["source"]
    if len(others := sources[MAX_SOURCES:]):
        event_counts = event_counts.with_columns(name.replace(others, f"({len(others):,} more sources)"))
    invalid_sizes = event_counts.filter(outcome=INVALID_SIZE)
    totals = pl.concat([event_counts.with_columns(reason.replace(INVALID_SIZE, ACCEPTED)), invalid_sizes])
    totals = totals.group_by("source", "outcome").agg(count.sum())
    totals = totals.sort("source", reason != ACCEPTED, ~reason.is_in(SCORED_OUTCOMES), -count, "outcome")
    labels = {ACCEPTED: ACCEPTED, INVALID_SIZE: "of these: size is invalid, scored without it"}
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    table.add_column("source", overflow="fold")
    table.add_column("events", justify="right", no_wrap=True)
    table.add_column("outcome", overflow="fold")
    for source, outcome, events in totals.iter_rows():
        label = labels.get(outcome, f"skipped: {outcome}")
        table.add_row(escape_control_characters(source or ""), f"{events:,}", escape_control_characters(label))
    return table


def escape_control_characters(text: str) -> Text:
    """Return untrusted `text` safe for a terminal: markup is not parsed, and control characters are escaped."""
    return Text("".join(character if character.isprintable() else ascii(character)[1:-1] for character in text))
