"""Each person's attributes over time: time zone, peer group, and whether they were monitored."""

from copy import copy
from datetime import UTC, datetime
from typing import Self

import polars as pl

from molehill.activity import TIME_DTYPE
from molehill.config.models import PeopleSettings

MIN_TIME = datetime(1900, 1, 1, tzinfo=UTC)
PERSON_ATTRIBUTES = ["zone", "peers", "peers_since", "role", "department", "manager", "leaving_date"]
DIRECTORY_SCHEMA = pl.Schema(
    {
        "account": pl.String(),
        "since": TIME_DTYPE,
        "email": pl.String(),
        "role": pl.String(),
        "department": pl.String(),
        "manager": pl.String(),
        "zone": pl.String(),
        "leaving_date": pl.Date(),
        "included": pl.Boolean(),  # matches scope.where
        "excluded": pl.Boolean(),  # matches scope.unless
    }
)


class AttributeHistory:
    def __init__(self, entries: pl.DataFrame, people: dict[str, str], config: PeopleSettings) -> None:
        """`people` maps each account in the directory's `entries` and in the scope to its person."""
        scoped_people = pl.Series([people[account] for account in config.scope.accounts or []], dtype=pl.String)
        is_in_scope = pl.col("person").is_in(scoped_people.implode()) | pl.lit(config.scope.includes_everyone)
        self.defaults: dict[str, str | bool] = {"zone": config.time_zone, "monitored": config.scope.includes_everyone}

        entries = entries.with_columns(person=pl.col("account").replace_strict(people, return_dtype=pl.String))
        # If several accounts resolve to one person, prefer the account that contains the person key.
        is_primary_account = pl.col("account").str.to_lowercase().str.contains(pl.col("person"), literal=True)
        entries = entries.sort(~is_primary_account, pl.col("account").str.len_chars(), "account")
        entries = entries.with_columns(pl.col("excluded").any().over("person", "since"))
        initial_rows = (
            pl.concat([scoped_people, entries["person"]])
            .to_frame("person")
            .with_columns(since=pl.lit(MIN_TIME, TIME_DTYPE))
        )
        rows = pl.concat([entries, initial_rows], how="diagonal").unique(["person", "since"], keep="first")

        changed_peer_group = pl.col("peers") != pl.col("peers").forward_fill().shift().over("person")
        self.rows = _select_changed_rows(
            rows.sort("person", "since")
            .with_columns(
                pl.col("zone").fill_null(config.time_zone),
                peers=pl.coalesce("role", "department"),
                monitored=(is_in_scope | pl.col("included").fill_null(False)) & ~pl.col("excluded").fill_null(False),
            )
            .with_columns(pl.col("peers").sort_by("since", "peers").first().over(pl.col("peers").str.to_lowercase()))
            .with_columns(peers_since=pl.when(changed_peer_group).then("since"))
            .with_columns(pl.col("peers_since").forward_fill().over("person")),
            [*PERSON_ATTRIBUTES, "monitored"],
        )

    def with_rows(self, rows: pl.DataFrame) -> Self:
        other = copy(self)
        other.rows = rows
        return other

    def get_non_default_changes(self, columns: list[str]) -> pl.DataFrame:
        """Return the changes of `columns`, for the people who ever had a non-default value in one of them."""
        is_non_default = pl.any_horizontal(pl.col(name).ne_missing(self.defaults.get(name)) for name in columns)
        return _select_changed_rows(self.rows.filter(is_non_default.any().over("person")), columns)

    def join_as_of(self, rows: pl.DataFrame, columns: list[str]) -> pl.DataFrame:
        """Add `columns` with the values that were valid for each row's `person` at its `time`."""
        intervals = self.get_non_default_changes(columns)
        if intervals.is_empty():
            return rows.with_columns(
                pl.lit(self.defaults.get(name), intervals.schema[name]).alias(name) for name in columns
            )
        intervals = intervals.with_columns(_until=pl.col("since").shift(-1).over("person")).rename({"since": "_since"})
        time = pl.col("time").clip(lower_bound=pl.lit(MIN_TIME, TIME_DTYPE))
        return (
            rows.lazy()
            .join(intervals.lazy(), on="person", how="left", maintain_order="left")
            .filter((pl.col("_since") <= time).fill_null(True), (time < pl.col("_until")).fill_null(True))
            .with_columns(pl.col(name).fill_null(self.defaults[name]) for name in columns if name in self.defaults)
            .drop("_since", "_until")
            .collect()
        )


def _select_changed_rows(rows: pl.DataFrame, columns: list[str]) -> pl.DataFrame:
    """Return the `rows`, sorted by person and time, that differ in `columns` from the previous row."""
    differs = pl.any_horizontal(pl.col(name).ne_missing(pl.col(name).shift()) for name in ["person", *columns])
    return rows.filter(differs).select("person", "since", *columns)
