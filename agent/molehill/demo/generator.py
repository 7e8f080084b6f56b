"""Generate an invented company's events, as plain ECS."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl

from molehill.activity import TIME_DTYPE
from molehill.demo.behavior import (
    Sampler,
    generate_benign_anomalies,
    generate_normal_activity,
    generate_service_activity,
)
from molehill.demo.insiders import generate_insider_activity
from molehill.demo.population import DOMAIN, build_people_directory, generate_staff, generate_work_periods
from molehill.detectors.labels import Incident
from molehill.errors import InputError

# activity: dataset, event.category, event.type
ECS_CATEGORIZATION = {
    "logon": ("demo.auth", "authentication", "start"),
    "logon_failed": ("demo.auth", "authentication", "start"),
    "logoff": ("demo.auth", "authentication", "end"),
    "web": ("demo.proxy", "web", "access"),
    "email_sent": ("demo.mail", "email", "info"),
    "device_connect": ("demo.device", "host", "start"),
    "device_disconnect": ("demo.device", "host", "end"),
    "file_access": ("demo.file", "file", "access"),
    "file_write": ("demo.file", "file", "change"),
    "file_delete": ("demo.file", "file", "deletion"),
    "file_to_device": ("demo.file", "file", "creation"),
    "print": ("demo.print", "file", "info"),
    "cloud_download": ("demo.drive", "file", "access"),
    "cloud_upload": ("demo.drive", "file", "creation"),
    "file_share": ("demo.drive", "file", "change"),
    "file_share_outside": ("demo.drive", "file", "change"),
    "repo_clone": ("demo.code", "file", "access"),
    "privilege_use": ("demo.admin", "iam", "admin"),
    "account_change": ("demo.admin", "iam", "change"),
    "audit_clear": ("demo.admin", "configuration", "deletion"),
}

PEOPLE_PER_CHUNK = 250


def build_ecs_events(activity_rows: pl.DataFrame, id_prefix: str) -> pl.DataFrame:
    """Return one ECS event per row of `activity_rows`, with dotted columns and ids that start with `id_prefix`."""
    activity, target, size = pl.col("activity"), pl.col("target"), pl.col("bytes")
    dataset, category, type_ = (
        activity.replace_strict(
            {name: values[index] for name, values in ECS_CATEGORIZATION.items()}, return_dtype=pl.String
        )
        for index in range(3)
    )
    web, mail, file, iam = (pl.when(pl.col("category") == name) for name in ("web", "email", "file", "iam"))
    fields = {
        "@timestamp": ((pl.col("at") * 1000).cast(pl.Int64) * 1000).cast(TIME_DTYPE),
        "event.id": pl.format(id_prefix + "-{}", pl.int_range(pl.len())),
        "event.kind": pl.lit("event"),
        "event.dataset": dataset,
        "event.category": pl.col("category"),
        "event.type": type_,
        "event.action": activity,
        "event.outcome": pl.when(activity == "logon_failed").then(pl.lit("failure")).otherwise(pl.lit("success")),
        "user.name": pl.col("account"),
        "user.target.name": iam.then(target),
        "host.name": pl.col("host"),
        "source.geo.country_iso_code": pl.when(activity.is_in(["logon", "logon_failed"])).then("country"),
        "url.domain": web.then(target),
        "http.request.bytes": web.then(size),
        "email.from.address": mail.then(pl.col("account") + f"@{DOMAIN}"),
        "email.to.address": mail.then(target).str.split(";"),
        "email.attachments.file.size": mail.then(size),
        "file.path": file.then(target),
        "file.size": file.then(size),
        "device.id": pl.when(pl.col("category") == "host").then(target),
    }
    return activity_rows.lazy().with_columns(category=category).select(**fields).collect()


@dataclass(frozen=True)
class DemoDataset:
    events: pl.DataFrame  # ECS with dotted columns, sorted by time
    directory: pl.DataFrame
    incidents: list[Incident]
    start: datetime
    end: datetime


def generate_dataset(
    people: int = 200,
    days: int = 120,
    *,
    end: datetime,
    seed: int = 0,
    insiders: bool = True,
    insiders_from: datetime | None = None,
) -> DemoDataset:
    """Generate a data set, deterministically. `insiders_from` defaults to two thirds of the way through `days`."""
    chunks = list(generate_chunks(people, days, end=end, seed=seed, insiders=insiders, insiders_from=insiders_from))
    return DemoDataset(
        events=pl.concat(chunk.events for chunk in chunks).sort("@timestamp", maintain_order=True),
        directory=pl.concat(chunk.directory for chunk in chunks),
        incidents=[incident for chunk in chunks for incident in chunk.incidents],
        start=chunks[0].start,
        end=chunks[0].end,
    )


def generate_chunks(
    people: int = 200,
    days: int = 120,
    *,
    end: datetime,
    seed: int = 0,
    insiders: bool = True,
    insiders_from: datetime | None = None,
) -> Iterator[DemoDataset]:
    """Yield the data of `generate_dataset` in chunks of `PEOPLE_PER_CHUNK` people, to bound memory use."""
    if people < 2 or days < 1 or seed < 0:
        raise InputError(f"a company needs 2 people, 1 day and a seed from 0; got {people}, {days} and {seed}")
    if end.tzinfo is None:
        raise InputError(f"end is {end}, which has no time zone")
    end = end.astimezone(UTC)
    start = end - timedelta(days)
    insider_start = insiders_from or start + timedelta(days * 2 // 3)
    # Add a day at each end: in some office's time zone, a working day always crosses the boundary.
    dates = [start.date() + timedelta(day) for day in range(-1, days + 2)]
    for first_number in range(0, people, PEOPLE_PER_CHUNK):
        sampler = Sampler(np.random.default_rng([seed, first_number]), people)
        staff = generate_staff(
            sampler.rng, range(first_number, min(first_number + PEOPLE_PER_CHUNK, people)), len(dates)
        )
        periods = generate_work_periods(sampler.rng, staff, dates)
        activity_rows = pl.concat(
            [
                *generate_normal_activity(sampler, periods),
                *generate_benign_anomalies(sampler, periods),
                *(generate_service_activity(sampler, dates) if first_number == 0 else ()),
            ]
        )
        incidents = []
        for scenario, insider_rows in (
            generate_insider_activity(sampler, periods, insider_start.timestamp(), end.timestamp())
            if insiders and first_number == 0
            else ()
        ):
            incidents.append(incident := _build_incident(scenario.name, insider_rows))
            if scenario.is_leaver:
                activity_rows = activity_rows.filter(
                    (pl.col("account") != incident.person) | (pl.col("at") < _get_departure_time(incident))
                )
            activity_rows = pl.concat([activity_rows, insider_rows])
        activity_rows = activity_rows.filter(pl.col("at").is_between(start.timestamp(), end.timestamp(), closed="left"))
        events = build_ecs_events(activity_rows.sort("at", maintain_order=True), f"{seed}-{end:%y%m%d}-{first_number}")
        yield DemoDataset(events, build_people_directory(staff, dates[0]), incidents, start, end)


def _build_incident(scenario: str, activity_rows: pl.DataFrame) -> Incident:
    person = activity_rows["account"][0]
    start, end = (
        datetime.fromtimestamp(int(seconds * 1000) / 1000, UTC)
        for seconds in activity_rows["at"].sort().gather([0, -1])
    )
    return Incident(scenario, person, start, end, accounts={})


def _get_departure_time(incident: Incident) -> float:
    """Return the epoch time from which a leaver has no activity: 10 hours after the end of `incident`."""
    return (incident.end + timedelta(hours=10)).timestamp()
