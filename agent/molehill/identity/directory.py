"""Read the directory of people from a CSV file, a directory of dated CSV files, or an index."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import polars as pl

from molehill.config.models import DirectorySettings, PeopleSettings, normalize_time_zone
from molehill.elastic.client import Cluster
from molehill.elastic.search import scroll_hits
from molehill.errors import InputError
from molehill.identity.attributes import DIRECTORY_SCHEMA, MIN_TIME
from molehill.sources.files.csv import read_table
from molehill.sources.files.streams import LINE_COLUMN
from molehill.sources.flatten import flatten_events
from molehill.sources.rules import VALUE_SEPARATOR, get_first_value, match_globs
from molehill.sources.timestamps import parse_times

LOCATION_COLUMN = "_place"

COLUMN_CANDIDATES = {
    "account": ["account", "sAMAccountName", "username", "user_name", "user.name", "login", "uid", "user_id", "user",
                "userPrincipalName", "upn"],
    "domain": ["domain", "user.domain"],
    "email": ["email", "e_mail", "mail", "email_address", "user.email"],
    "role": ["role", "job_title", "jobTitle", "title"],
    "department": ["department", "dept"],
    "manager": ["manager", "supervisor"],
    "time_zone": ["time_zone", "timezone", "zone", "tz"],
    "leaving_date": ["leaving_date", "leave_date", "termination_date", "last_day"],
    "valid_from": ["valid_from", "effective_from", "effective_date"],
}  # fmt: skip


@dataclass(frozen=True)
class ColumnMapping:
    candidates: dict[str, list[str]]  # accepted column names of each attribute, in order of preference
    required: list[str]

    def read_file(self, path: Path) -> pl.DataFrame:
        """Return a string column for each attribute, and each row's LOCATION_COLUMN for error messages."""
        table = read_table(path, self._list_candidates())
        return self._select_attributes(
            table.with_columns((f"{path}:" + pl.col(LINE_COLUMN).cast(pl.String)).alias(LOCATION_COLUMN)), str(path)
        )

    def read_index(self, cluster: Cluster, index: str) -> pl.DataFrame:
        """Read the documents of `index` as `read_file` reads rows. Multiple values are joined by a separator."""
        fields, pages = self._list_candidates(), [pl.DataFrame(schema={LOCATION_COLUMN: pl.String})]
        for hits in scroll_hits(cluster, index, {"_source": fields}):
            page = flatten_events([hit.get("_source", {}) for hit in hits], fields)
            page = page.with_columns(pl.selectors.list().list.join(VALUE_SEPARATOR))
            locations = pl.Series(LOCATION_COLUMN, [f"{hit['_index']}/_doc/{hit['_id']}" for hit in hits])
            pages.append(page.select(pl.all().str.strip_chars().replace("", None), locations))
        return self._select_attributes(pl.concat(pages, how="diagonal"), f"index {index}")

    def _list_candidates(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.candidates.values() for name in names))

    def _select_attributes(self, table: pl.DataFrame, location: str) -> pl.DataFrame:
        columns = {
            attribute: next((n for n in names if n in table), None) for attribute, names in self.candidates.items()
        }
        if missing := [attribute for attribute in self.required if not columns[attribute]]:
            raise InputError(f"{location}: it has no column {self.candidates[missing[0]][0]!r}")
        null_column = pl.lit(None, pl.String)
        return table.select(
            LOCATION_COLUMN, **{attribute: pl.col(name) if name else null_column for attribute, name in columns.items()}
        )


def read_directory(config: PeopleSettings, cluster: Cluster | None) -> pl.DataFrame:
    """Return the directory as DIRECTORY_SCHEMA rows; empty if `config.directory` is not set."""
    if (directory := config.directory) is None:
        return DIRECTORY_SCHEMA.to_frame()
    if unknown := directory.columns.keys() - COLUMN_CANDIDATES.keys():
        raise InputError(f"people.directory.columns: {min(unknown)!r} is not one of {', '.join(COLUMN_CANDIDATES)}")
    configured = {attribute: [name] for attribute, name in directory.columns.items()}
    attributes = {name: [name] for name in [*config.scope.where, *config.scope.unless] if name not in COLUMN_CANDIDATES}
    columns = ColumnMapping(
        COLUMN_CANDIDATES | configured | attributes, required=[*configured, *config.scope.where, *config.scope.unless]
    )

    parts, previous = [], DIRECTORY_SCHEMA.to_frame()
    for location, table, since in _read_snapshots(directory, columns, cluster, ZoneInfo(config.time_zone)):
        entries = _parse_entries(table, location, since, config)
        parts.append(
            entries.join(previous, on=[n for n in DIRECTORY_SCHEMA if n != "since"], how="anti", nulls_equal=True)
        )
        previous = entries.sort("since").unique("account", keep="last")
    return pl.concat(parts).unique(["account", "since"], keep="last", maintain_order=True)


def _read_snapshots(
    directory: DirectorySettings, columns: ColumnMapping, cluster: Cluster | None, zone: ZoneInfo
) -> Iterator[tuple[str, pl.DataFrame, datetime]]:
    """Yield the location, table and effective time of each directory snapshot, oldest first."""
    if (path := directory.path) is None:
        if cluster is None or directory.index is None:
            raise InputError("people.directory.index needs elasticsearch.url")
        yield f"index {directory.index}", columns.read_index(cluster, directory.index), MIN_TIME
    elif path.is_dir():
        files = [file for file in path.iterdir() if file.suffix.lower() == ".csv" and not file.name.startswith(".")]
        if not files:
            raise InputError(f"{path}: people.directory.path contains no CSV file")
        for since, file in sorted((_parse_effective_time(file, zone), file) for file in files):
            yield str(file), columns.read_file(file), since
    else:
        yield str(path), columns.read_file(path), MIN_TIME


def _parse_effective_time(file: Path, zone: ZoneInfo) -> datetime:
    """Return the time from which the snapshot `file` is valid, from the date in its name.

    A monthly snapshot shows the end of its month, so using it earlier would leak future information.
    """
    if match := re.search(r"(\d{4})-(\d\d)(?:-(\d\d))?$", file.stem):
        with suppress(ValueError):
            start = datetime(int(match[1]), int(match[2]), int(match[3] or 1), tzinfo=zone)
            return start if match[3] else (start + timedelta(days=31)).replace(day=1)
    raise InputError(f"{file}: its name must end in the month or day that it shows, as 2025-03 or 2025-03-31")


def _parse_entries(table: pl.DataFrame, location: str, since: datetime, config: PeopleSettings) -> pl.DataFrame:
    if table.is_empty():
        raise InputError(f"{location}: the people directory has no rows")
    table = table.with_columns(
        *(get_first_value(pl.col(name)).alias(name) for name in COLUMN_CANDIDATES),
        _included=pl.all_horizontal(pl.lit(bool(config.scope.where)), *_build_attribute_filters(config.scope.where)),
        _excluded=pl.any_horizontal(pl.lit(False), *_build_attribute_filters(config.scope.unless)),
    )
    name = pl.col("account")
    qualified_name = pl.when(~name.str.contains(r"[\\@]")).then(pl.col("domain") + "\\" + name)
    table = table.with_columns(account=pl.coalesce(qualified_name, name, "email").str.to_lowercase())
    for row_location in table.filter(name.is_null())[LOCATION_COLUMN].head(1):
        raise InputError(
            f"{row_location}: it has neither account nor email; people.directory.columns can name their columns"
        )

    zone = config.time_zone
    dates = _parse_date_columns(table, ["valid_from", "leaving_date"], zone)
    entries = table.select(
        LOCATION_COLUMN, "account", "email", "role", "department", "manager",
        since=dates["valid_from"].fill_null(since.astimezone(UTC)),
        leaving_date=dates["leaving_date"].dt.convert_time_zone(zone).dt.date(),
        zone=_parse_time_zones(table),
        included="_included",
        excluded="_excluded",
    ).unique(DIRECTORY_SCHEMA.names(), keep="first", maintain_order=True)  # fmt: skip
    conflicts = (
        entries.group_by("account", "since", maintain_order=True)
        .agg(LOCATION_COLUMN)
        .filter(pl.col(LOCATION_COLUMN).list.len() > 1)
    )
    for account, _, row_locations in conflicts.head(1).iter_rows():
        raise InputError(
            f"{row_locations[1]}: {account!r} differs from {row_locations[0]}; give each row its own valid_from"
        )
    return entries.select(DIRECTORY_SCHEMA.names())


def _build_attribute_filters(attributes: dict[str, list[str]]) -> Iterator[pl.Expr]:
    for name, values in attributes.items():
        yield match_globs(pl.col(name), [value.strip() for value in values])


def _parse_time_zones(table: pl.DataFrame) -> pl.Expr:
    zones = {}
    first_rows = (
        table.select(LOCATION_COLUMN, "time_zone").drop_nulls().unique("time_zone", keep="first", maintain_order=True)
    )
    for row_location, name in first_rows.iter_rows():
        try:
            zones[name] = normalize_time_zone(name)
        except ValueError as error:
            raise InputError(f"{row_location}: {error}") from None
    return pl.col("time_zone").replace(zones)


def _parse_date_columns(table: pl.DataFrame, names: list[str], zone: str) -> dict[str, pl.Series]:
    """Parse the columns `names` as timestamps, together: one column may show whether another is day-first."""
    cells = table.unpivot(names, index=LOCATION_COLUMN)
    # HR systems write a day in the year 9999 for "never".
    text = cells["value"].str.replace(r".*\b9999\b.*", "").replace("", None)
    try:
        times = parse_times(text, "", zone)
    except InputError as error:
        error_locations = (row_location for row_location, _, value in cells.iter_rows() if repr(value) in str(error))
        raise InputError(f"{next(error_locations, cells[LOCATION_COLUMN][0])}{error}") from None
    for row_location, name, value in cells.filter(text.is_not_null() & times.is_null()).head(1).iter_rows():
        raise InputError(f"{row_location}: {name} is {value!r}, which is not a date; write it as YYYY-MM-DD")
    return {name: times.filter(cells["variable"] == name) for name in names}
