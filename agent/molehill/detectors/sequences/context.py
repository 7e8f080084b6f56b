"""The two weeks of context, and the features, that all sequence inputs are built from.

It starts on a Monday whichever days are requested, so an hourly run and a backtest build the same sequences.
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from typing import Self, cast

import numpy as np
import polars as pl
import structlog
from numpy.typing import NDArray

from molehill.detectors.inputs import Arrays, Index
from molehill.signals.catalog import SIGNALS, Signal
from molehill.signals.windows import QUARTER_HOUR_SCHEMA, read_active_hours
from molehill.storage.derived_store import DerivedReader, Table
from molehill.times import DAY

# Each sequence's row in the scored hours, and a function that builds a batch: all at once would not fit in memory.
Sequences = tuple[Index, Callable[[Index], Arrays]]

WORKING_HOURS = (7, 18)  # the first and the last, in the person's local time

SIGNAL_GROUPS = {  # rare signals are grouped with similar ones
    "logons": ["logons"],
    "failed_logons": ["failed_logons"],
    "files": ["files_opened", "files_changed", "files_deleted", "cloud_downloads", "repo_clones"],
    "usb_files": ["usb_files"],
    "files_out": ["cloud_uploads", "outside_shares", "print_jobs"],
    "sensitive_files": ["sensitive_files", "decoy_files", "usb_programs", "dlp_matches"],
    "web_requests": ["web_requests"],
    "risky_sites": ["sharing_sites", "hacking_sites"],
    "mails": ["mails"],
    "outside_mails": ["outside_mails", "forwarding_rules"],
    "mails_read": ["new_mailboxes"],
    "devices": ["usb_connects"],
    "privileges": ["privilege_uses", "account_changes", "audit_clears", "repos_deleted"],
}
SIGNALS_BY_FEATURE = SIGNAL_GROUPS | {
    "session_minutes": ["logons"],
    "outside_bytes": ["outside_mail_bytes"],
    "active_hours": [],
    "night": ["unusual_hours"],
    "weekend": ["unusual_hours"],
}
OFF_HOURS_FEATURES = {"night": ~pl.col("clock").is_between(*WORKING_HOURS), "weekend": pl.col("day").dt.weekday() > 5}


@dataclass(frozen=True)
class SequenceContext:
    derived_store: DerivedReader
    monday: date  # of the week that is scored
    hours: pl.DataFrame  # all people's, by person and time, indexed by `hour_index`; `row` is null if not scored

    @classmethod
    def load(cls, derived_store: DerivedReader, scored_hours: pl.DataFrame) -> Self:
        """Load the context of `scored_hours`, which are active hours of one week."""
        last_day = cast(date, scored_hours["day"].max())
        monday = last_day - DAY * last_day.weekday()
        hours = read_active_hours(derived_store, monday - DAY * 7, last_day + DAY).rename({"row": "hour_index"})
        rows = scored_hours.select("person", "hour", "row")
        hours = hours.join(rows, on=["person", "hour"], how="left", maintain_order="left")
        return cls(derived_store, monday, hours.with_columns(person_index=pl.col("person").rle_id()))

    def read_table(self, table: Table, schema: pl.Schema) -> pl.DataFrame:
        """Return the rows of `table` for the context's UTC days."""
        return self.derived_store.read_range(
            table, self.monday - DAY * 8, cast(date, self.hours["day"].max()) + DAY * 2, schema
        )

    def read_quarter_hours(self) -> pl.LazyFrame:
        if (quarters := self.read_table(Table.QUARTER_HOURS, QUARTER_HOUR_SCHEMA)).is_empty():
            structlog.get_logger().warning("a detector of the bundle has no input, as `detectors` no longer names it")
        return self.join_hours(quarters)

    def join_hours(self, rows: pl.DataFrame) -> pl.LazyFrame:
        """Return the `rows` that belong to the context's hours, each with its hour's index `hour_index`."""
        return rows.lazy().join(self.hours.lazy().select("person", "hour", "hour_index"), on=["person", "hour"])


def get_trailing_indices(person_index: Index, end_indices: Index, length: int) -> Index:
    """Return the `length` indices that end at each of `end_indices`, with -1 before that person's first row."""
    indices = end_indices.astype(np.int32)[:, None] + np.arange(1 - length, 1, dtype=np.int32)
    return np.where(indices >= np.searchsorted(person_index, person_index[end_indices])[:, None], indices, -1)


def append_zero_row(table: NDArray[np.number]) -> NDArray[np.float32]:
    """Return `table` with a final row of zeros, which the index -1 selects."""
    return np.concatenate([table, np.zeros((1, *table.shape[1:]), np.float32)], dtype=np.float32)


def matches_signal(signal: Signal) -> pl.Expr:
    return pl.col("activity").is_in(signal.of) & (pl.col("marks") & int(signal.flags) == int(signal.flags))


COUNT_FEATURES = {
    name: pl.col("count") * pl.any_horizontal(matches_signal(SIGNALS[signal]) for signal in group)
    for name, group in SIGNAL_GROUPS.items()
}


def build_feature_mask(features: list[str], masked_signals: set[str]) -> NDArray[np.bool_]:
    """Return a mask of the `features` that represent none of `masked_signals`."""
    return np.array([masked_signals.isdisjoint(SIGNALS_BY_FEATURE[feature]) for feature in features])
