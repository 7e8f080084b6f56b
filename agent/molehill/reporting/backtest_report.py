"""A backtest's report, as an HTML page and as a summary for the terminal."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import polars as pl

from molehill.activity import INVALID_SIZE, SCORED_OUTCOMES
from molehill.alerts.formatting import format_count, format_date
from molehill.atomic_write import write_private_text
from molehill.documents import AlertDocument, get_alert_time
from molehill.reporting.grading import GRACE_PERIOD, BacktestResult, IncidentResult, grade_backtest
from molehill.reporting.html import MAX_TABLE_ROWS, RiskChart, build_risk_chart, render_template

MAX_CASES, MAX_NEAR_MISSES = 100, 10
CHART_BEFORE, CHART_AFTER = timedelta(days=14), timedelta(days=10)
PERSON_FIELD, SCORE_FIELD = "molehill.person", "event.risk_score"


@dataclass(frozen=True)
class ReportCase:
    number: int
    alerts: list[AlertDocument]  # sorted by time
    chart: RiskChart


@dataclass(frozen=True)
class RankedPerson:
    name: str
    domain: str | None
    peak: float
    peak_at: datetime
    signal: str | None  # the strongest signal at the peak
    chart: RiskChart
    cases: list[ReportCase]


@dataclass(frozen=True)
class Ranking:
    alerted: list[RankedPerson]
    near_misses: list[RankedPerson]
    people_scored: int
    people_alerted: int
    omitted_case_count: int


def build_ranking(backtest: BacktestResult) -> Ranking:
    cases = _group_into_cases(backtest.alerts)
    cases_by_person = defaultdict(list)
    for alerts in cases[:MAX_CASES]:
        cases_by_person[alerts[0]["molehill"]["person"]].append(alerts)
    alerted = list({alerts[0]["molehill"]["person"] for alerts in cases})
    peaks = (
        backtest.risk.group_by(PERSON_FIELD)
        .agg(pl.col(SCORE_FIELD).max())
        .sort(SCORE_FIELD, PERSON_FIELD, descending=[True, False])
    )
    near_misses = (
        peaks.filter(~pl.col(PERSON_FIELD).is_in(alerted), pl.col(SCORE_FIELD) >= 1)[PERSON_FIELD]
        .head(MAX_NEAR_MISSES)
        .to_list()
    )
    risks = backtest.risk.filter(pl.col(PERSON_FIELD).is_in([*cases_by_person, *near_misses])).partition_by(
        PERSON_FIELD, as_dict=True
    )
    numbers = iter(range(1, MAX_CASES + 1))

    def build_person(key: str) -> RankedPerson:
        risk = risks[key,]
        peak_row = risk.row(risk[SCORE_FIELD].arg_max() or 0, named=True)
        person_cases = [
            ReportCase(next(numbers), alerts, _build_case_chart(alerts, risk, backtest))
            for alerts in cases_by_person.get(key, [])
        ]
        period_chart = build_risk_chart(risk, backtest.train_until, backtest.until, max_bars=62)
        return RankedPerson(
            peak_row["user.name"],
            peak_row["user.domain"],
            peak_row[SCORE_FIELD],
            peak_row["@timestamp"],
            peak_row["molehill.signal"],
            period_chart,
            person_cases,
        )

    return Ranking(
        alerted=[
            build_person(key) for key in peaks.filter(pl.col(PERSON_FIELD).is_in(list(cases_by_person)))[PERSON_FIELD]
        ],
        near_misses=[build_person(key) for key in near_misses],
        people_scored=peaks.height,
        people_alerted=len(alerted),
        omitted_case_count=max(len(cases) - MAX_CASES, 0),
    )


def _group_into_cases(alerts: list[AlertDocument]) -> list[list[AlertDocument]]:
    """Group `alerts` by person and case, and sort the cases by descending peak score."""
    cases = defaultdict(list)
    for alert in sorted(alerts, key=get_alert_time):
        cases[alert["molehill"]["person"], alert["molehill"]["case"]].append(alert)
    return sorted(cases.values(), key=lambda case: -max(alert["event"]["risk_score"] for alert in case))


def _build_case_chart(alerts: list[AlertDocument], risk: pl.DataFrame, backtest: BacktestResult) -> RiskChart:
    start = min(datetime.fromisoformat(alerts[0]["event"]["start"]), get_alert_time(alerts[0]) - CHART_BEFORE)
    end = get_alert_time(alerts[-1]) + CHART_AFTER
    return build_risk_chart(risk, max(start, backtest.train_until), min(end, backtest.until), max_bars=150)


def format_backtest_summary(backtest: BacktestResult, output_directory: Path) -> str:
    people = format_count(backtest.risk["molehill.person"].n_unique(), "person", "people")
    alerted = {alert["molehill"]["person"] for alert in backtest.alerts}
    lines = [
        f"Scored {people} from {format_date(backtest.train_until)} to {format_date(backtest.until)}.",
        f"Raised {format_count(len(backtest.alerts), 'alert')} on {format_count(len(alerted), 'person', 'people')}.",
    ]
    if event_count := int(backtest.event_counts.filter(outcome=INVALID_SIZE)["events"].sum()):
        lines.append(f"Scored {format_count(event_count, 'event')} with an invalid size as 0 bytes.")
    if grade := grade_backtest(backtest):
        lines.append(
            f"Caught {len(grade.detected)} of {format_count(len(grade.incident_results), 'known incident')}"
            f" ({grade.in_time_count} by the last act), with {format_count(len(grade.false_alerts), 'false alert')}."
        )
    return "\n".join([*lines, f"Report: {output_directory / 'report.html'}"])


def write_report(path: Path, backtest: BacktestResult) -> None:
    ranking, grade = build_ranking(backtest), grade_backtest(backtest)
    results = (
        sorted(grade.incident_results, key=lambda result: (bool(result.alerts), result.incident.start)) if grade else []
    )
    cases = [case for person in ranking.alerted for case in person.cases]
    html = render_template(
        "page.html",
        backtest=backtest,
        ranking=ranking,
        grade=grade,
        incident_results=[
            (result, _get_peak_risk(backtest, result) if not result.alerts else None)
            for result in results[:MAX_TABLE_ROWS]
        ],
        case_numbers={alert["event"]["id"]: case.number for case in cases for alert in case.alerts},
        incidents_by_alert={alert["event"]["id"]: result.incident for result in results for alert in result.alerts},
        false_ids={alert["event"]["id"] for alert in grade.false_alerts} if grade else set(),
        weeks=max(backtest.until - backtest.train_until, timedelta(hours=1)) / timedelta(weeks=1),
        sources=_summarize_sources(backtest.event_counts),
    )
    write_private_text(path, html)


def _get_peak_risk(backtest: BacktestResult, result: IncidentResult) -> Any:
    """Return the person's highest risk during a missed incident, or None if they had no activity then."""
    incident = result.incident
    in_period = pl.col("@timestamp").is_between(incident.start, incident.end + GRACE_PERIOD)
    risk = backtest.risk.lazy().filter(
        in_period, pl.any_horizontal(pl.col("user.name", "molehill.person") == incident.person)
    )
    return risk.select(pl.col("event.risk_score").max()).collect().item()


def _summarize_sources(event_counts: pl.DataFrame) -> list[dict[str, Any]]:
    """Return the total, accepted and skipped event counts of each source, largest first."""
    events, is_accepted = pl.col("events"), pl.col("outcome").is_in(SCORED_OUTCOMES)
    totals = (
        event_counts.group_by("source", "outcome").agg(events.sum()).sort("events", "outcome", descending=[True, False])
    )
    sources = totals.group_by("source").agg(
        events.sum(),
        understood=events.filter(is_accepted).sum(),
        skipped=pl.struct("outcome", "events").filter(~is_accepted),
    )
    return sources.sort("events", "source", descending=[True, False]).to_dicts()
