"""Reproduce a past alert from its bundle and point-in-time data, and compare it with the result on current data."""

from dataclasses import dataclass, field
from datetime import datetime
from zoneinfo import ZoneInfo

import polars as pl

from molehill.alerts.formatting import format_count
from molehill.documents import AlertDocument, get_alert_hour
from molehill.errors import MolehillError
from molehill.identity.resolution import resolve_activity
from molehill.investigation.records import CaseRepository
from molehill.pipeline.rescore import PointInTimeView, score_hour_by_detector
from molehill.storage.derived_store import Table

MAX_CUTOFFS = 6


@dataclass(frozen=True)
class Reproduction:
    reproduced: bool
    text: str
    config_changed: bool
    late_events: int = 0  # this person's events that are known to have arrived after the alert
    changed: bool = False  # whether the result differs on current data
    now: list[AlertDocument] = field(default_factory=list)  # if `changed`, the current detector results


def reproduce_alert(repository: CaseRepository, alert: AlertDocument) -> Reproduction:
    """Rescore the hour of `alert`, first on current data and then without late events, until the result matches."""
    person, hour, name = alert["molehill"]["person"], get_alert_hour(alert), alert["molehill"]["bundle"]
    config_changed = alert["molehill"].get("config") != repository.alert_builder.config_digest
    view = PointInTimeView(repository.pipeline, hour, hour.astimezone(ZoneInfo(alert["event"]["timezone"])).date())
    if (
        hour.date() not in repository.data_directory.derived_store.list_days(Table.WINDOWS)
        or not repository.data_directory.state_database.checkpoint.history_start
    ):
        return Reproduction(False, "Not reproduced: its data is past retention, or is being rebuilt.", config_changed)
    try:
        bundle = repository.load_bundle(name)
    except MolehillError:
        return Reproduction(False, f"Not reproduced: its bundle, {name}, is gone or no longer fits.", config_changed)

    results = score_hour_by_detector(view, person, bundle)
    if get_alert_signature(alert) in map(get_alert_signature, results):
        config_note = " The config has changed since, to no effect here." * config_changed
        return Reproduction(
            True, f"Reproduced from bundle {name}, and it holds with today's data.{config_note}", config_changed
        )

    current_note = f"With today's data the hour scores {results[0]['event']['risk_score'] if results else 0:g}."
    late_rows = resolve_activity(
        repository.aggregator.organization, view.late_activity, repository.alert_builder.registry
    ).filter(person=person)
    for cutoff in _get_arrival_cutoffs(view, late_rows):
        if get_alert_signature(alert) in map(get_alert_signature, score_hour_by_detector(view, person, bundle, cutoff)):
            count = int(late_rows.filter(pl.col("arrived") >= cutoff)["count"].sum())
            subject = format_count(count, "late event") if count else "Other people's late events"
            text = (
                f"Reproduced from bundle {name} and the data of its time. {subject} changed the picture. {current_note}"
            )
            return Reproduction(True, text, config_changed, count, True, results)
    cause = (
        "the config under `people` or `files` has changed since"
        if config_changed
        else "the data has changed since, through the directory, a backfill, or late events whose arrival is not known"
    )
    return Reproduction(False, f"Not reproduced: {cause}. {current_note}", config_changed, 0, True, results)


def get_alert_signature(alert: AlertDocument) -> tuple[object, ...]:
    """Return the detector, score and reasons of `alert`, as a key for comparing results."""
    reasons = [[reason["signal"], reason["share"], reason["seen"]] for reason in alert["molehill"]["reasons"]]
    return alert["rule"]["name"], alert["event"]["risk_score"], reasons


def _get_arrival_cutoffs(view: PointInTimeView, late_rows: pl.DataFrame) -> list[datetime]:
    """Return up to `MAX_CUTOFFS` arrival times to try as the point at which the alert was raised.

    An alert stores no creation time, so that a backtest yields identical documents. Late events may have triggered it.
    """
    if view.late_activity.is_empty():
        return []
    arrivals = view.late_activity["arrived"].unique().sort()
    candidates = {*late_rows["arrived"].unique()} or {*arrivals}
    return sorted({*candidates, arrivals[0]})[:MAX_CUTOFFS]
