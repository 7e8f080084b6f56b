"""Daily rate limit of alerts. Those beyond `budget.daily_ceiling` are deferred to a ranked queue, with one notice."""

import math
from datetime import datetime

from molehill.alerts.notices import build_notice
from molehill.config.models import BudgetSettings
from molehill.documents import CRITICAL, AlertDocument
from molehill.elastic.indices import ALERTS_INDEX, HEALTH_INDEX
from molehill.errors import InputError
from molehill.feedback.audit import Decision, list_decisions
from molehill.publishing.publisher import build_risk_snapshot
from molehill.storage.data_directory import DataDirectory

DEFERRED_DATASET = "molehill.held"
MIN_DEFAULT_LIMIT = 10
CRITICAL_FACTOR = 3  # critical alerts beyond this multiple of the daily limit indicate a data error


def get_daily_limit(budget: BudgetSettings, person_count: int) -> int:
    """Return `budget.daily_ceiling`, by default the budget of two weeks but at least `MIN_DEFAULT_LIMIT`."""
    return budget.daily_ceiling or max(
        MIN_DEFAULT_LIMIT, math.ceil(round(2 * budget.get_rate_per_person(person_count) * person_count, 6))
    )


def rank_alerts(alerts: list[AlertDocument]) -> list[AlertDocument]:
    return sorted(alerts, key=lambda alert: (-alert["event"]["risk_score"], alert["@timestamp"], alert["event"]["id"]))


def apply_rate_limit(data_directory: DataDirectory, daily_limit: int, until: datetime) -> None:
    """Queue alerts in the outbox up to this UTC day's `daily_limit`, highest score first, and defer the rest."""
    state_database, today = data_directory.state_database, until.date()
    queue_released_alerts(data_directory)
    new_alerts, backlog = state_database.get_alerts("new"), state_database.get_alerts("held")
    if backlog:
        people_in_alert = set(build_risk_snapshot(data_directory, until, shadow=False).filter(state="alert")["person"])
        backlog = [alert for alert in backlog if alert["molehill"]["person"] in people_in_alert]

    def get_limit(alert: AlertDocument) -> int:
        if alert in backlog:
            return math.ceil(daily_limit / 2)  # reserve the other half for new alerts
        return (
            CRITICAL_FACTOR * max(daily_limit, MIN_DEFAULT_LIMIT)
            if alert["event"]["severity"] == CRITICAL
            else daily_limit
        )

    queued: list[AlertDocument] = []
    queued_count = state_database.count_queued_alerts(today)
    for alert in rank_alerts(new_alerts) + rank_alerts(backlog):
        if queued_count + len(queued) < get_limit(alert):
            queued.append(alert)
    data_directory.outbox.enqueue(ALERTS_INDEX, queued)
    if deferred := [alert for alert in new_alerts if alert not in queued]:
        message = (
            f"More alerts were raised on {today} than the daily ceiling of {daily_limit}, so some are held. Look for a "
            "common cause. `molehill held` lists them by rank, and `molehill release` sends them."
        )
        data_directory.outbox.enqueue(
            HEALTH_INDEX, [build_notice("ceiling", str(today), until, message), *map(to_deferred_document, deferred)]
        )
    state_database.record_rate_limit_result([alert["event"]["id"] for alert in queued], today)


def to_deferred_document(alert: AlertDocument) -> AlertDocument:
    """Return a copy of `alert` for the cluster that no detection rule matches as an alert."""
    return {**alert, "event": {**alert["event"], "kind": "event", "dataset": DEFERRED_DATASET}}


def to_alert_document(deferred: AlertDocument) -> AlertDocument:
    return {**deferred, "event": {**deferred["event"], "kind": "alert", "dataset": "molehill.alerts"}}


def release_deferred_alerts(data_directory: DataDirectory, requested: list[str], reason: str) -> list[AlertDocument]:
    """Queue the deferred alerts whose id or person is in `requested`, or all if it is empty, and return them."""
    deferred = rank_alerts(data_directory.state_database.get_alerts("held"))
    identifiers = [{alert["event"]["id"], alert["user"]["name"], alert["molehill"]["person"]} for alert in deferred]
    requested_names = {name.strip().lower() for name in requested}
    if unknown := requested_names.difference(*identifiers):
        raise InputError(f"No alert is held for {min(unknown)!r}. `molehill held` lists those that are.")
    selected = [
        alert
        for alert, names in zip(deferred, identifiers, strict=True)
        if not requested_names or names & requested_names
    ]
    if selected:
        Decision("release", [alert["event"]["id"] for alert in selected], reason).record(data_directory)
        queue_released_alerts(data_directory)
    return selected


def queue_released_alerts(data_directory: DataDirectory) -> None:
    released_ids = {
        alert_id for decision in list_decisions(data_directory, "release") for alert_id in decision.subjects
    }
    if alerts := [
        alert for alert in data_directory.state_database.get_alerts("held") if alert["event"]["id"] in released_ids
    ]:
        data_directory.outbox.enqueue(ALERTS_INDEX, alerts)
        data_directory.state_database.mark_alerts_queued([alert["event"]["id"] for alert in alerts])
