"""The result of a backtest, and its alerts graded against known incidents.

An incident is graded if its last activity lies in the period. It is detected by an alert on the insider from the UTC
day of the first activity, or on an account that they took over from the first logon to it, until one day after the
last activity. Up to two alerts per incident and account are true positives; all others in the period are false.
"""

from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from statistics import median

import polars as pl

from molehill.detectors.labels import Incident
from molehill.documents import AlertDocument, get_alert_time

GRACE_PERIOD = timedelta(hours=24)
MAX_TRUE_ALERTS = 2
LEAD_TIMES = {"1": timedelta(days=14)}  # by scenario; CERT scenario 1 starts before its first labeled event


@dataclass(frozen=True)
class IncidentResult:
    """A known incident and the alerts that detected it."""

    incident: Incident
    alerts: list[AlertDocument]  # sorted by time

    @property
    def delay(self) -> timedelta:
        return get_alert_time(self.alerts[0]) - self.incident.start

    @property
    def is_in_time(self) -> bool:
        """Whether the first alert was raised no later than the incident's last activity."""
        return bool(self.alerts) and get_alert_time(self.alerts[0]) <= self.incident.end

    @property
    def is_victim_only(self) -> bool:
        """Whether all alerts are on accounts that were taken over, and none on the insider."""
        return bool(self.alerts) and all(self.incident.person not in get_names(alert) for alert in self.alerts)


@dataclass(frozen=True)
class Grade:
    incident_results: list[IncidentResult]
    false_alerts: list[AlertDocument]

    @property
    def detected(self) -> list[IncidentResult]:
        return [result for result in self.incident_results if result.alerts]

    @property
    def in_time_count(self) -> int:
        return sum(result.is_in_time for result in self.incident_results)

    @property
    def median_delay(self) -> timedelta | None:
        delays = [result.delay.total_seconds() for result in self.detected]
        return timedelta(seconds=median(delays)) if delays else None

    @property
    def counts_by_scenario(self) -> dict[str, tuple[int, int]]:
        """The (detected, total) incident counts of each scenario."""
        groups = defaultdict(list)
        for result in self.incident_results:
            groups[result.incident.scenario].append(bool(result.alerts))
        return {scenario: (sum(detected), len(detected)) for scenario, detected in sorted(groups.items())}


def grade_alerts(alerts: list[AlertDocument], incidents: list[Incident], start: datetime, end: datetime) -> Grade:
    """Match `alerts` to `incidents`, and return the results and false alerts from `start` to `end`."""
    alerts = sorted(alerts, key=get_alert_time)
    by_account = defaultdict(list)
    for alert in alerts:
        for name in get_names(alert):
            by_account[name].append(alert)
    results, true_ids = [], set[int]()
    for incident in incidents:
        matches: list[AlertDocument] = []
        for account, window_start in _get_window_starts(incident).items():
            in_window = [
                alert
                for alert in by_account[account]
                if window_start <= get_alert_time(alert) <= incident.end + GRACE_PERIOD
            ]
            matches += in_window[:MAX_TRUE_ALERTS]
        true_ids.update(map(id, matches))
        if start <= incident.end < end:
            results.append(IncidentResult(incident, sorted(matches, key=get_alert_time)))
    return Grade(
        results, [alert for alert in alerts if start <= get_alert_time(alert) <= end and id(alert) not in true_ids]
    )


def get_names(alert: AlertDocument) -> set[str]:
    """Return the names by which an incident may refer to the alert's person. They differ only for namesakes."""
    return {alert["user"]["name"], alert.get("molehill", {}).get("person")} - {None}


def _get_window_starts(incident: Incident) -> dict[str, datetime]:
    """Return, per account of `incident`, the earliest time at which an alert counts as a detection."""
    midnight = incident.start.astimezone(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    return incident.accounts | {incident.person: midnight - LEAD_TIMES.get(incident.scenario, timedelta())}


def grade_backtest(backtest: BacktestResult) -> Grade | None:
    """Grade the alerts of `backtest`, or return None if it has no ground truth."""
    if backtest.incidents is None:
        return None
    return grade_alerts(backtest.alerts, backtest.incidents, backtest.train_until, backtest.until)


@dataclass(frozen=True)
class BacktestResult:
    """Risk, alerts and event counts for the scored period from `train_until` to `until`."""

    title: str
    train_until: datetime
    until: datetime
    risk: pl.DataFrame  # the risk documents, with dotted columns
    alerts: list[AlertDocument]  # the alert documents, nested
    event_counts: pl.DataFrame  # by hour, source and outcome
    facts: dict[str, str]  # run metadata to display, by label
    signals_without_data: list[str]  # display labels
    incidents: list[Incident] | None  # None without ground truth
