"""Build the report for one person and hour: why there was an alert, or how far the risk was from one."""

from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from typing import cast
from zoneinfo import ZoneInfo

import polars as pl

from molehill.alerts.event_query import get_alert_period
from molehill.alerts.formatting import format_local_time
from molehill.documents import AlertDocument, Document, get_alert_hour
from molehill.errors import MolehillError
from molehill.feedback.audit import list_decisions
from molehill.feedback.decisions import Feedback
from molehill.feedback.weights import build_weights
from molehill.identity.resolution import resolve_activity
from molehill.investigation.records import CaseRepository
from molehill.investigation.reproduce import reproduce_alert
from molehill.pipeline.rescore import PointInTimeView, score_hour_by_detector
from molehill.risk.cases import CASE_COOLDOWN
from molehill.risk.decay import ALERT, HALF_LIFE_HOURS, WATCH, compute_current_risk, decode_risk, encode_peak
from molehill.risk.leaver_rule import AFTER_LEAVING
from molehill.risk.weights import Weights
from molehill.signals.catalog import SIGNALS, Signal
from molehill.storage.state_database import Checkpoint
from molehill.times import DAY, HOUR, format_timestamp, get_midnight, iter_dates

MAX_TARGETS_PER_ROW = 20  # per hour, activity and host
SITE_CATEGORIES = {"job_search", "file_sharing", "hacking_tools"}
GROUP_COLUMNS = ["hour", "activity", "host"]

DELIVERY_NOTES = {
    "held": " It is held past the daily ceiling; `molehill release` sends it.",
    "shadow": " It was raised in shadow mode, and was not sent.",
}

REPORT_FORMAT = 1
RISK_LOOKBACK = timedelta(weeks=8)  # after this, the maximum risk has decayed below 0.5
TIMELINE_BEFORE, TIMELINE_AFTER = timedelta(days=14), timedelta(days=10)
READ_ONLY_ACTIONS = ("explain", "export")


def get_case_activity(
    repository: CaseRepository, person: str, start: datetime, end: datetime, signals: list[str]
) -> pl.DataFrame:
    """Return the activity of `person` from `start` to `end`, by hour, activity and host.

    Rows pass through `Organization.resolve`, so they are pseudonymized if configured. The column `bears` marks rows
    that are inputs of `signals`.
    """
    filters = [pl.col("time").is_between(start.astimezone(UTC), end.astimezone(UTC), "left")]
    if not repository.settings.privacy.pseudonyms:
        filters.append(pl.col("account").is_in(repository.alert_builder.list_accounts(person, end)))
    organization = repository.aggregator.organization
    registry = repository.alert_builder.registry
    store = repository.data_directory.activity_store
    days = iter_dates(start.astimezone(UTC).date(), end.astimezone(UTC).date() + DAY)
    activity_rows = pl.concat(
        resolve_activity(organization, store.scan(day).filter(filters).collect(), registry).filter(person=person)
        for day in days
    )
    is_relevant = pl.any_horizontal(
        pl.lit(False), *(_build_relevance_filter(SIGNALS[name]) for name in signals if name in SIGNALS)
    ).fill_null(False)
    target = pl.col("target")
    return (
        activity_rows.with_columns(
            pl.when(is_relevant).then(target), bears=is_relevant, hour=pl.col("time").dt.truncate("1h")
        )
        .group_by(*GROUP_COLUMNS, "bears")
        .agg(
            pl.col("count", "bytes").sum(),
            pl.col("inferred").any(),
            first=pl.col("time").min(),
            targets=target.drop_nulls().unique().sort().head(MAX_TARGETS_PER_ROW),
            distinct_targets=target.drop_nulls().n_unique(),
        )
        .sort("first", pl.col("activity") != "logon", *GROUP_COLUMNS, "bears")
    )


def _build_relevance_filter(signal: Signal) -> pl.Expr:
    """Return a filter for the activity rows that `signal` counts.

    A signal over several activity types excludes `web`: an unusual hour does not justify listing browsing history.
    """
    is_input = pl.col("activity").is_in(signal.of)
    if categories := SITE_CATEGORIES.intersection(signal.only):
        return is_input & pl.col("detail").is_in(sorted(categories))
    return is_input & (pl.col("activity") != "web") if len(signal.of) > 1 else is_input


def get_primary_alert(report: Document) -> AlertDocument | None:
    """Return the alert whose id is `report["alert"]`, or None."""
    return next((alert for alert in report["alerts"] if alert["event"]["id"] == report["alert"]), None)


def summarize_report(report: Document, checkpoint: Checkpoint) -> list[str]:
    return list(_iter_summary_sentences(report, checkpoint))


def _iter_summary_sentences(report: Document, checkpoint: Checkpoint) -> Iterator[str]:
    def format_time(timestamp: str | datetime) -> str:
        return format_local_time(
            datetime.fromisoformat(timestamp) if isinstance(timestamp, str) else timestamp, report["timezone"]
        )

    hour, risk, alert = datetime.fromisoformat(report["hour"]), report["risk"], get_primary_alert(report)
    if checkpoint.scored_since and hour.date() < checkpoint.scored_since and not report["active"]:
        yield f"This hour was not scored: scoring began on {checkpoint.scored_since}."
        return
    if checkpoint.scored_until and hour >= checkpoint.scored_until:
        yield f"This hour has not been scored yet: scoring has reached {format_time(checkpoint.scored_until)}."
    if alert:
        score, delivery_note = alert["event"]["risk_score"], DELIVERY_NOTES.get(report["delivery"], "")
        yield f"An alert was raised on {format_time(alert['@timestamp'])}, with a score of {score:g}.{delivery_note}"
        yield report["reproduction"]["text"]
        if datetime.fromisoformat(alert["event"]["end"]) <= hour:
            case_note = " An open case alerts once more at most, if it grows clearly worse." * (
                report["state"] == "alert"
            )
            yield f"Risk in this hour is {risk:g}.{case_note}"
    elif risk < ALERT:
        yield f"No alert: risk is {risk:g}, and an alert takes {report['points_to_alert']:g} points more."
    else:
        yield f"No alert, although risk is {risk:g}: {_get_no_alert_reason(report, checkpoint)}."
    if (peak := report["peak"]) and not (alert and peak["score"] == alert["event"]["risk_score"]):
        decay_note = f"risk halves every {HALF_LIFE_HOURS // 24} days"
        yield (
            f"Risk was last raised in the hour from {format_time(peak['hour'])}, which scored {peak['score']:g}; "
            f"{decay_note}."
        )
    if this_hour := report["this_hour"]:
        yield (
            f"This hour scored {this_hour['score']:g}."
            if this_hour["answers"]
            else "Nothing in this hour counted as unusual."
        )
    elif not report["active"]:
        yield "No activity of this account was scored in this hour."
    yield from (f"{weight['text']}." for weight in report["weights"] if weight["kind"] != AFTER_LEAVING)


def _get_no_alert_reason(report: Document, checkpoint: Checkpoint) -> str:
    """Return why no alert was raised although the risk reached `ALERT`."""
    hour = datetime.fromisoformat((report["peak"] or report)["hour"])
    if checkpoint.live_from and hour < checkpoint.live_from:
        return "the acts were done before Molehill went live"
    return (
        "the events came later than `late_hours`, the hour was scored again under a later bundle or config, or the "
        "escalation policy asks for more"
    )


def build_case_report(repository: CaseRepository, person: str, hour: datetime) -> Document:
    """Return the report that the terminal output, `--json` and the page show. docs/alerts.md describes its keys."""
    scored = repository.get_risk(person, hour - RISK_LOOKBACK, hour + TIMELINE_AFTER)
    risk_history = scored.filter(pl.col("hour") <= hour).with_columns(
        left=decode_risk(pl.lit(hour), _build_peak_expression())
    )
    weights = build_weights(Feedback.load(repository.data_directory), repository.aggregator.organization)
    zone = _get_time_zone(repository, person, hour)
    current_risk = compute_current_risk(
        risk_history.tail(1).select("person", "hour", peak=_build_peak_expression()),
        pl.lit(hour),
        weights.false_positive_alerts,
    )
    risk = current_risk["risk"][0] if len(current_risk) else 0.0
    person_alerts = [alert for alert in repository.alerts if alert["molehill"]["person"] == person]
    case = _get_open_case_alerts(person_alerts, risk_history, hour, risk)
    alert = next((alert for alert in reversed(case) if get_alert_hour(alert) <= hour), None)

    # Risk is rounded, so several hours may match the current level; take the first.
    peak_row = risk_history.filter((pl.col("left") - risk).abs() < 0.15, pl.lit(risk >= 1)).head(1)
    active = risk_history.filter(hour=hour)
    alert_hours = [get_alert_hour(item) for item in case]
    this_hour = _rescore_hour(repository, person, active.filter(~pl.col("hour").is_in(alert_hours)))
    peak_hour = _rescore_hour(repository, person, peak_row.filter(~pl.col("hour").is_in([hour, *alert_hours])))

    displayed = _select_displayed_results(
        [item for item in case if get_alert_hour(item) <= hour], [peak_hour, this_hour]
    )
    periods = [*map(get_alert_period, displayed)] or [(get_midnight(hour.astimezone(zone).date(), zone), hour + HOUR)]
    start, end = min(start for start, _ in periods), max(end for _, end in periods)
    signals = list(dict.fromkeys(reason["signal"] for item in displayed for reason in item["molehill"]["reasons"]))
    ids = {person, *(item["event"]["id"] for item in person_alerts)}
    deliveries = {
        item["event"]["id"]: delivery
        for delivery in ("held", "shadow")
        for item in repository.data_directory.state_database.get_alerts(delivery)
    }
    report = {
        "format": REPORT_FORMAT,
        "person": person,
        "user": alert["user"] if alert else repository.alert_builder.get_user_fields(person, hour + HOUR),
        "timezone": zone.key,
        "hour": format_timestamp(hour),
        "active": bool(len(active)),
        "risk": risk,
        "state": "alert" if alert and risk >= WATCH else "watch" if risk >= WATCH else "normal",
        "points_to_alert": round(max(ALERT - risk, 0), 1),
        "alert": alert["event"]["id"] if alert else None,
        "delivery": deliveries.get(alert["event"]["id"], "passed") if alert else None,
        "alerts": case,
        "reproduction": asdict(reproduce_alert(repository, alert)) if alert else None,
        "this_hour": this_hour,
        "peak": peak_hour,
        "weights": _get_active_weights(weights, person, hour, zone),
        "decisions": [
            {
                "at": format_timestamp(item.at),
                "action": item.action,
                "who": item.who,
                "reason": item.reason,
                "detail": item.detail,
            }
            for item in list_decisions(repository.data_directory)
            if item.action not in READ_ONLY_ACTIONS and ids.intersection(item.subjects)
        ],
        "period": {"start": format_timestamp(start), "end": format_timestamp(end), "signals": signals},
        "activity": _serialize_rows(get_case_activity(repository, person, start, end, signals)),
        "timeline": _serialize_rows(
            scored.filter(pl.col("hour") >= min(start, hour - TIMELINE_BEFORE).astimezone(UTC))["hour", "risk"]
        ),
    }
    return {"summary": summarize_report(report, repository.data_directory.state_database.checkpoint)} | report


def _build_peak_expression() -> pl.Expr:
    return encode_peak(pl.col("risk"), pl.col("hour"))


def _get_time_zone(repository: CaseRepository, person: str, hour: datetime) -> ZoneInfo:
    attributes = repository.aggregator.organization.add_attributes(pl.DataFrame({"person": [person], "time": [hour]}))
    return ZoneInfo(attributes["zone"][0])


def _get_open_case_alerts(
    person_alerts: list[AlertDocument], risk_history: pl.DataFrame, hour: datetime, risk: float
) -> list[AlertDocument]:
    """Return the alerts of the case that is open at `hour`: for a week, and then until risk falls below `WATCH`."""
    if not (last_alert := next((alert for alert in reversed(person_alerts) if get_alert_hour(alert) <= hour), None)):
        return []
    prior_risk = decode_risk(pl.col("hour"), _build_peak_expression().shift())
    has_decayed = risk < WATCH or len(
        risk_history.filter(prior_risk < WATCH, pl.col("hour") > get_alert_hour(last_alert))
    )
    if has_decayed and hour - get_alert_hour(last_alert) > CASE_COOLDOWN:
        return []
    return [alert for alert in person_alerts if alert["molehill"]["case"] == last_alert["molehill"]["case"]]


def _rescore_hour(repository: CaseRepository, person: str, scored: pl.DataFrame) -> Document | None:
    """Return each detector's result for the single hour in `scored`, or None if it is empty or there is no history."""
    if scored.is_empty() or not repository.data_directory.state_database.checkpoint.history_start:
        return None
    hour, day = scored.select("hour", "day").row(0)
    try:
        bundle = repository.load_bundle(repository.get_bundle_name(hour))
    except MolehillError:  # the bundle was trained on the signals of an earlier release
        bundle = repository.load_bundle(repository.get_bundle_name(datetime.now(UTC)))
    results = score_hour_by_detector(PointInTimeView(repository.pipeline, hour, day), person, bundle)
    for result in cast(list[Document], results):  # a detector result is an alert without these keys
        del result["event"]["id"], result["event"]["severity"], result["molehill"]["case"]
        result["event"]["kind"] = "event"
    score = results[0]["event"]["risk_score"] if results else 0
    return {"hour": format_timestamp(hour), "score": score, "bundle": bundle.name, "answers": results}


def _select_displayed_results(
    alerts: list[AlertDocument], rescored_hours: list[Document | None]
) -> list[AlertDocument]:
    """Return `alerts`, plus the first top result in `rescored_hours` if it scores higher than all of them."""
    top_results = [rescored["answers"][0] for rescored in rescored_hours if rescored and rescored["answers"]]
    return alerts + [
        result for result in top_results[:1] if all(_get_score(result) > _get_score(alert) for alert in alerts)
    ]


def _get_score(alert: AlertDocument) -> float:
    return float(alert["event"]["risk_score"])


def _get_active_weights(weights: Weights, person: str, hour: datetime, zone: ZoneInfo) -> list[Document]:
    """Return the weights on `person` at `hour`. Detector results list theirs, but full suppression leaves no result."""
    query_row = pl.DataFrame({"row": 0, "person": person, "hour": [hour], "clock": hour.astimezone(zone).hour})
    return weights.match_hours(query_row).select("kind", "factor", "text").unique().sort("kind", "text").to_dicts()


def _serialize_rows(rows: pl.DataFrame) -> list[Document]:
    """Return `rows` as dictionaries, with ISO 8601 strings for timestamps."""
    return rows.with_columns(pl.selectors.datetime().dt.strftime("%FT%TZ")).to_dicts()
