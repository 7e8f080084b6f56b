"""Render a case report for the terminal or as an HTML page."""

from collections.abc import Iterator
from datetime import datetime
from types import SimpleNamespace

import polars as pl

from molehill.activity import TIME_DTYPE
from molehill.alerts.formatting import describe_context, format_count, format_local_time, format_size
from molehill.documents import AlertDocument, Document
from molehill.investigation.case import TIMELINE_BEFORE
from molehill.investigation.reproduce import get_alert_signature
from molehill.reporting.backtest_report import ReportCase
from molehill.reporting.html import build_risk_chart, render_template
from molehill.times import HOUR

MAX_TEXT_ROWS, MAX_TEXT_TARGETS = 12, 3

MAX_PAGE_ROWS = 300


def iter_reason_sections(report: Document) -> Iterator[tuple[str, AlertDocument]]:
    """Yield (title, document) pairs, where a document is an alert or a detector result of the same shape."""

    def format_time(timestamp: str) -> str:
        return format_local_time(datetime.fromisoformat(timestamp), report["timezone"])

    for alert in report["alerts"]:
        suffix = " (grown worse)" * (alert["molehill"]["sequence"] > 1)
        yield f"Alert of {format_time(alert['@timestamp'])}{suffix}", alert
        if alert["event"]["id"] == report["alert"]:
            yield from (("That hour with today's data", result) for result in report["reproduction"]["now"][:1])
    # A score covers the day up to its hour, so later hours often repeat the same reasons.
    signatures = [*map(get_alert_signature, report["alerts"])]
    for key, title in (("peak", "What set the risk"), ("this_hour", "This hour")):
        if (
            (rescored := report[key])
            and rescored["answers"]
            and get_alert_signature(result := rescored["answers"][0]) not in signatures
        ):
            signatures.append(get_alert_signature(result))
            yield f"{title}, from {format_time(rescored['hour'])}", result


def format_case_lines(report: Document) -> Iterator[str]:
    def format_time(timestamp: str) -> str:
        return format_local_time(datetime.fromisoformat(timestamp), report["timezone"])

    yield f"{report['person']}, in the hour from {format_time(report['hour'])}"
    yield from report["summary"]
    for title, alert in iter_reason_sections(report):
        event = alert["event"]
        yield ""
        yield f"{title}: {event['risk_score']:g} from {alert['rule']['name']}  {event.get('id', '')}".rstrip()
        yield from (f"  {reason['share']:5.1f}  {reason['text']}" for reason in alert["molehill"]["reasons"])
        yield from (f"  {remark}" for remark in describe_context(alert))
        yield from (f"  {weight['text']}" for weight in alert["molehill"].get("weights", ()))
    if rows := [row for row in report["activity"] if row["bears"]]:
        yield ""
        yield "The acts behind it"
        for row in rows[-MAX_TEXT_ROWS:]:
            targets = ", ".join(row["targets"][:MAX_TEXT_TARGETS]) + ", …" * (
                row["distinct_targets"] > MAX_TEXT_TARGETS
            )
            host = f" on {row['host']}" if row["host"] else ""
            yield f"  {format_time(row['first'])}  {row['count']:,} {row['activity']}{host}  {targets}".rstrip()
        if rows[:-MAX_TEXT_ROWS]:
            yield f"  --page and --json hold {format_count(len(rows) - MAX_TEXT_ROWS, 'earlier row')}."
    if report["decisions"]:
        yield ""
        yield "Decisions"
        for decision in report["decisions"]:
            yield f"  {format_time(decision['at'])}  {decision['action']} by {decision['who']}: {decision['reason']}"


def render_case_page(report: Document) -> str:
    parse_time = datetime.fromisoformat
    hour, (start, end) = parse_time(report["hour"]), (parse_time(report["period"][edge]) for edge in ("start", "end"))
    points = [(parse_time(row["hour"]) + HOUR, row["risk"]) for row in report["timeline"]]
    risk = pl.DataFrame(points, {"@timestamp": TIME_DTYPE, "event.risk_score": pl.Float64}, orient="row")
    last_time = max([hour + HOUR, *(timestamp for timestamp, _ in points)])
    rows = report["activity"]
    displayed_rows = (
        rows if len(rows) <= MAX_PAGE_ROWS else ([row for row in rows if row["bears"]] or rows)[-MAX_PAGE_ROWS:]
    )
    return render_template(
        "case.html",
        report=report,
        case=ReportCase(
            1,
            report["alerts"],
            build_risk_chart(risk, min(start, hour - TIMELINE_BEFORE), last_time + HOUR * 12, max_bars=150),
        ),
        period=SimpleNamespace(start=start, end=end),
        sections=list(iter_reason_sections(report)),
        rows=displayed_rows,
        parse_time=parse_time,
        format_size=format_size,
    )
