"""Decide when an episode opens a case and raises an alert, by the default policy or the `consecutive` one."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

import polars as pl

from molehill.activity import TIME_DTYPE
from molehill.config.models import EscalationSettings
from molehill.risk.decay import WATCH

CASE_COOLDOWN = timedelta(days=7)  # the minimum time for an alert's risk to decay below WATCH
ESCALATION_ODDS_RATIO, ESCALATION_POINTS = 8, 10  # twice the evidence, and visibly more risk
EXCLUDED_DAYS = 30

PRIOR_ALERT_SCHEMA = pl.Schema(
    {
        "id": pl.String(),
        "person": pl.String(),
        "hour": TIME_DTYPE,
        "score": pl.Float64(),
        "sequence": pl.Int64(),
        "since": pl.Date(),
        "after_leaving": pl.Boolean(),  # the alert reported the use of a leaver's account
    }
)
# The alerts of cases that were false positives, valid from the verdict (`since`) until its undo (`ended`).
FALSE_POSITIVE_SCHEMA = pl.Schema(
    {
        "id": pl.String(),
        "person": pl.String(),
        "hour": TIME_DTYPE,
        "score": pl.Float64(),
        "since": TIME_DTYPE,
        "ended": TIME_DTYPE,
        "explains": TIME_DTYPE,  # risk that arose up to this time is dismissed with the case
    }
)

RECENT_SCORES_COLUMN = "consecutive.scores"


def find_due_alerts(
    hours: pl.DataFrame, prior_alerts: pl.DataFrame, open_from: datetime, false_positive_alerts: pl.DataFrame
) -> Iterator[dict[str, Any]]:
    """Yield the `hours` that need an alert, each with its `sequence` and the hour of its case's `first` alert.

    `prior_alerts` is the only state. A prior alert counts even if it is later than the hour being scored, as happens
    with late events, so no alert is repeated. A case in `false_positive_alerts` is closed, and the first use of an
    account whose owner has `left` opens a new one.
    """
    due_hours = hours.filter(pl.col("due"), pl.col("hour") >= open_from)
    alerts = defaultdict(list)
    for alert in prior_alerts.join(due_hours, on="person", how="semi").sort("hour", "sequence").iter_rows(named=True):
        alerts[alert["person"]].append(alert)
    verdicts = false_positive_alerts.rows_by_key("id", named=True)

    def is_active(alert: dict[str, Any], hour: datetime) -> bool:
        return not any(verdict["since"] <= hour < verdict["ended"] for verdict in verdicts.get(alert.get("id"), []))

    for row in due_hours.iter_rows(named=True):
        hour, person_alerts = row["hour"], alerts[row["person"]]
        if row.get("left"):
            case = [alert for alert in person_alerts if alert["hour"] == hour]
        else:
            case = [
                alert
                for alert in person_alerts
                if alert["hour"] >= min(row["episode"], hour - CASE_COOLDOWN) and is_active(alert, hour)
            ]
        if not case or (len(case) == 1 and is_escalation(row, case[0])):
            row |= {"sequence": len(case) + 1, "first": (case or [row])[0]["hour"]}
            alerts[row["person"]].append(row)
            yield row


def is_escalation(row: dict[str, Any], alert: dict[str, Any]) -> bool:
    """Return True if `row` scores high enough above a case's first `alert` to justify a second one."""
    score, prior_score = row["score"], alert["score"]
    is_significant = score >= prior_score + ESCALATION_POINTS and score * (
        100 - prior_score
    ) >= ESCALATION_ODDS_RATIO * prior_score * (100 - score)
    return bool(is_significant and alert["sequence"] == 1 and row["hour"] >= alert["hour"])


def add_state_column(
    hours: pl.DataFrame, prior_alerts: pl.DataFrame, false_positive_alerts: pl.DataFrame
) -> pl.DataFrame:
    """Add `state` to rows that have `person`, `hour`, `risk` and `episode`."""
    alerted = (
        hours.with_row_index("at")
        .filter(pl.col("risk") >= WATCH)
        .join(prior_alerts.select("id", "person", alerted="hour"), on="person")
        .filter(pl.col("alerted").is_between(pl.min_horizontal("episode", pl.col("hour") - CASE_COOLDOWN), "hour"))
    )
    if len(false_positive_alerts):
        dismissed = alerted.join(false_positive_alerts.select("id", "since", "ended"), on="id")
        dismissed = dismissed.filter(pl.col("hour").is_between("since", "ended", "left"))
        alerted = alerted.join(dismissed, on=["at", "id"], how="anti")
    in_case = pl.int_range(pl.len(), dtype=pl.UInt32).is_in(alerted["at"].implode())
    state = pl.when(in_case).then(pl.lit("alert")).when(pl.col("risk") >= WATCH).then(pl.lit("watch"))
    return hours.with_columns(state=state.otherwise(pl.lit("normal")))


def get_baseline_exclusions(prior_alerts: pl.DataFrame) -> pl.DataFrame:
    """Return the date ranges to exclude from baselines: the days that led to each alert, and EXCLUDED_DAYS after."""
    day = pl.col("hour").dt.date()
    return prior_alerts.select("person", "since", until=day + timedelta(days=EXCLUDED_DAYS), decided=day)


def apply_consecutive_policy(
    scored: pl.DataFrame, state: pl.DataFrame, policy: EscalationSettings
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return `scored` with `due` and `status`, and each person's latest scores to store in the state."""
    rows = scored.select("person", "score", new=True)
    if RECENT_SCORES_COLUMN in state:
        rows = pl.concat(
            [state.select("person", score=RECENT_SCORES_COLUMN, new=False).explode("score").drop_nulls(), rows]
        )
    score = pl.col("score") / 100
    is_due = (score.rolling_min(policy.k) > policy.tau).fill_null(False).over("person")
    is_high = score.rolling_mean(policy.windows, min_samples=1).round(6).over("person") > policy.gamma
    status = pl.when(is_due & is_high).then(pl.lit("High Risk")).otherwise(pl.lit("Trusted"))
    policy_columns = rows.select("new", due=is_due, status=status).filter("new").drop("new")
    recent_scores = rows.group_by("person").agg(
        pl.col("score").tail(max(policy.k, policy.windows)).alias(RECENT_SCORES_COLUMN)
    )
    return scored.with_columns(policy_columns), recent_scores
