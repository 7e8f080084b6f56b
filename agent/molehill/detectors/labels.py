"""Ground truth: the labels that supervised detectors learn from, and the incidents that alerts are graded against."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Self

import polars as pl
import structlog

from molehill.activity import TIME_DTYPE
from molehill.config import Settings
from molehill.crypto.keys import PERSON_TOKEN_PATTERN, PseudonymKey
from molehill.errors import InputError
from molehill.identity.organization import Organization
from molehill.sources.files.cert import CERT_DATE_FORMAT, parse_cert_times
from molehill.sources.files.csv import iter_csv_rows, read_table
from molehill.sources.files.streams import LINE_COLUMN
from molehill.sources.timestamps import DATE_FORMAT_HINT, parse_times
from molehill.times import DAY, HOUR

INSIDER_COLUMNS = ("scenario", "details", "user", "start", "end")

LABEL_SCHEMA = pl.Schema({"person": pl.String(), "start": TIME_DTYPE, "end": TIME_DTYPE, "type": pl.String()})
CERT_LABEL_TYPES = {"3": "sabotage"}  # by scenario; all others are exfiltration
MICROSECOND = timedelta(microseconds=1)

log = structlog.get_logger()


@dataclass(frozen=True)
class Incident:
    scenario: str
    person: str
    start: datetime
    end: datetime
    accounts: dict[str, datetime]  # other people's accounts that the insider logged on to, with the first logon time


@dataclass(frozen=True)
class GroundTruth:
    """The configured labels, or else the answers of the first CERT directory in `paths`, which are read on demand."""

    configured_labels: pl.DataFrame | None
    paths: list[Path]
    key: PseudonymKey | None

    @classmethod
    def load(cls, settings: Settings, paths: list[Path]) -> Self:
        if settings.labels and not settings.labels.exists():
            raise InputError(f"labels is {settings.labels}, which does not exist.")
        labels = read_labels(settings.labels, settings.people.time_zone) if settings.labels else None
        return cls(labels, paths, PseudonymKey.from_settings(settings))

    def resolve_people(self, organization: Organization, registry: pl.DataFrame) -> Self:
        """Return the ground truth with stored person keys in place of the spellings in the configured labels."""
        if self.configured_labels is None:
            return self
        return replace(self, configured_labels=resolve_labels(self.configured_labels, organization, registry))

    @cached_property
    def labels(self) -> pl.DataFrame | None:
        if self.configured_labels is not None:
            return self.configured_labels
        labels = next((labels for labels in map(read_cert_labels, self.paths) if labels is not None), None)
        return None if labels is None else pseudonymize_labels(labels, self.key)

    @cached_property
    def incidents(self) -> list[Incident] | None:
        if self.configured_labels is not None:
            return group_incidents(self.configured_labels)
        incidents = next(filter(None, map(read_incidents, self.paths)), None)
        return incidents and pseudonymize_incidents(incidents, self.key)


def read_incidents(directory: Path) -> list[Incident] | None:
    """Return the incidents in `answers/` of the CERT `directory`, or None if it has no insiders.csv."""
    path = directory / "answers" / "insiders.csv"
    if not path.is_file():
        return None
    table = read_table(path, INSIDER_COLUMNS)
    if missing := [name for name in INSIDER_COLUMNS if name not in table]:
        raise InputError(f"{path}: it has no column {missing[0]}")
    table = table.with_columns(start=parse_cert_times(table["start"], path), end=parse_cert_times(table["end"], path))
    detail_paths = {detail_path.name: detail_path for detail_path in path.parent.rglob("*.csv")}
    incidents = []
    for line, scenario, name, user, start, end in table.select(LINE_COLUMN, *INSIDER_COLUMNS).rows():
        if None in (scenario, user, start, end):
            raise InputError(f"{path}:{line}: it needs a scenario, a user, and a readable start and end")
        accounts = _read_first_logons(detail_paths[name]) if name in detail_paths else {}
        accounts.pop(user.lower(), None)
        incidents.append(Incident(scenario, user.lower(), start.astimezone(UTC), end.astimezone(UTC), accounts))
    return incidents


def read_labels(path: Path, zone: str) -> pl.DataFrame:
    """Read a table of person, start, end and optional type. An end without a time of day includes that whole day."""
    table = read_table(path, LABEL_SCHEMA.names())
    if missing := [name for name in ("person", "start", "end") if name not in table]:
        raise InputError(f"{path}: it has no column {missing[0]}; labels need person, start and end")
    times = parse_times(pl.concat([table["start"], table["end"]]), str(path), zone)
    start, end = times[: len(table)], times[len(table) :]
    labels = table.select(
        LINE_COLUMN,
        person=pl.col("person").str.to_lowercase(),
        start=start,
        end=pl.when(pl.col("end").str.contains(r"\d:\d")).then(end).otherwise(end + (DAY - MICROSECOND)),
        type=pl.col("type").str.to_lowercase() if "type" in table else None,
    ).with_columns(pl.col("type").cast(pl.String).fill_null(""))
    for (line_number, person, start_time, end_time, _), raw_times in zip(
        labels.rows(), table.select("start", "end").rows(), strict=True
    ):
        if person is None:
            raise InputError(f"{path}:{line_number}: person is empty")
        if None in (start_time, end_time):
            raise InputError(
                f"{path}:{line_number}: {raw_times[start_time is not None] or ''!r} is no date or time; "
                f"{DATE_FORMAT_HINT}"
            )
        if end_time < start_time:
            raise InputError(f"{path}:{line_number}: its end, {raw_times[1]}, is before its start, {raw_times[0]}")
    return labels.drop(LINE_COLUMN)


def read_cert_labels(directory: Path) -> pl.DataFrame | None:
    """Return a label for each event in a CERT directory's answers whose log file is present, or None if no answers."""
    if (incidents := read_incidents(directory)) is None:
        return None
    types = {incident.person: CERT_LABEL_TYPES.get(incident.scenario, "exfiltration") for incident in incidents}
    log_names = {path.name.lower().partition(".")[0] for path in directory.iterdir()}
    parts = [LABEL_SCHEMA.to_frame()]
    for path in sorted((directory / "answers").rglob("*.csv")):
        events = [(row[3].lower(), row[2]) for _, row in iter_csv_rows(path) if len(row) > 3 and row[0] in log_names]
        if label_type := next((types[person] for person, _ in events if person in types), None):
            people, raw_times = map(pl.Series, zip(*events, strict=True))
            times = parse_cert_times(raw_times, path)
            parts.append(pl.select(person=people, start=times, end=times, type=pl.lit(label_type)))
    return pl.concat(parts)


def add_label_columns(hours: pl.DataFrame, labels: pl.DataFrame) -> pl.DataFrame:
    """Add whether a label overlaps the hour (`acted`), the day up to that hour (`so_far`) and the day (`type`).

    `type` is null on an unlabeled day. `last` marks a day's last active hour, by which all its labeled activity is
    assumed to have happened.
    """
    hour, start, end = pl.col("hour"), pl.col("start"), pl.col("end")
    midnight = hour - pl.duration(hours="clock")
    label_matches = (
        hours.select("row", "person", "hour", "clock")
        .join(labels, on="person")
        .filter(start < midnight + DAY, end >= midnight)
        .group_by("row")
        .agg(
            pl.col("type").max(),
            so_far=(start < hour + HOUR).any(),
            acted=((start < hour + HOUR) & (end >= hour)).any(),
        )
    )
    return (
        hours.join(label_matches, on="row", how="left", maintain_order="left")
        .with_columns(last=pl.col("first").shift(-1, fill_value=True))
        .with_columns((pl.col("so_far") | pl.col("last") & pl.col("type").is_not_null()), pl.col("acted"))
        .with_columns(pl.col("so_far", "acted").fill_null(False))
    )


def resolve_labels(labels: pl.DataFrame, organization: Organization, registry: pl.DataFrame) -> pl.DataFrame:
    """Replace each `person`, which may be any spelling of an account or a token, with the person's stored key."""
    matches = {
        spelling: spelling
        if PERSON_TOKEN_PATTERN.fullmatch(spelling)
        else organization.resolve_account(spelling, registry)
        for spelling in labels["person"].unique()
    }
    people = {spelling: person or organization.get_person_key(spelling) for spelling, person in matches.items()}
    if unknown := sorted(set(people.values()) - set(organization.list_names(registry)["person"])):
        log.warning("labels name people without any activity", count=len(unknown), examples=unknown[:5])
    return labels.with_columns(pl.col("person").replace(people))


def group_incidents(labels: pl.DataFrame) -> list[Incident]:
    """Return one incident for all the labels of one person and type."""
    spans = labels.group_by("type", "person", maintain_order=True).agg(pl.col("start").min(), pl.col("end").max())
    return [Incident(kind or "unspecified", person, start, end, {}) for kind, person, start, end in spans.rows()]


def pseudonymize_labels(labels: pl.DataFrame, key: PseudonymKey | None) -> pl.DataFrame:
    tokens = {person: get_person_token(person, key) for person in labels["person"].unique()}
    return labels.with_columns(pl.col("person").replace(tokens))


def pseudonymize_incidents(incidents: list[Incident], key: PseudonymKey | None) -> list[Incident]:
    def pseudonymize_incident(incident: Incident) -> Incident:
        accounts = {get_person_token(account, key): since for account, since in incident.accounts.items()}
        return replace(incident, person=get_person_token(incident.person, key), accounts=accounts)

    return [pseudonymize_incident(incident) for incident in incidents]


def get_person_token(person: str, key: PseudonymKey | None) -> str:
    """Return the token of `person`, or `person` unchanged if it is already a token or `key` is None."""
    return key.tokenize("person", person) if key and not PERSON_TOKEN_PATTERN.fullmatch(person) else person


def _read_first_logons(path: Path) -> dict[str, datetime]:
    first_logons: dict[str, datetime] = {}
    for line, row in iter_csv_rows(path):
        if row[:1] == ["logon"]:
            try:
                first_logons.setdefault(row[3].lower(), datetime.strptime(row[2], CERT_DATE_FORMAT).replace(tzinfo=UTC))
            except IndexError, ValueError:
                raise InputError(f"{path}:{line}: it is not logon,id,date,user: {','.join(row[:4])}") from None
    return first_logons
