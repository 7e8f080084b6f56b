"""Grade a drill's alerts, and summarize the result."""

from typing import Any

import polars as pl
from rich.console import Group
from rich.table import Table
from rich.text import Text

from molehill.alerts.formatting import format_count
from molehill.evaluation.drill.injection import GRACE_PERIOD
from molehill.times import HOUR

GRADE_SCHEMA = pl.Schema(
    {"story": pl.String(), "strength": pl.Float64(), "hours": pl.Float64(), "in_time": pl.Boolean()}
)
GRADE_AGGREGATES = {
    "planted": pl.len(),
    "caught": pl.col("hours").count(),
    "by_last_act": pl.col("in_time").sum(),
    "median_hours": pl.col("hours").median(),
}

Json = dict[str, Any]


def grade_assignments(assignments: pl.DataFrame, alerts: pl.DataFrame, control_alerts: pl.DataFrame) -> pl.DataFrame:
    """Return, per assignment, the `hours` from its first activity to its first alert, or null.

    An assignment is not detected if `control_alerts`, from the replay without injection, has an alert on the person
    in the same period, even if the injection causes an earlier one.
    """
    assignments, alert_time = assignments.with_row_index("part"), pl.col("hour") + HOUR

    def find_first_alerts(alerts: pl.DataFrame) -> pl.DataFrame:
        in_period = alert_time.is_between("first", pl.col("last") + GRACE_PERIOD, "right")
        return assignments.join(alerts, on="person").filter(in_period).group_by("part").agg(pl.col("hour").min())

    detected = find_first_alerts(alerts).join(find_first_alerts(control_alerts), on="part", how="anti")
    return assignments.join(detected, on="part", how="left").select(
        "story",
        "strength",
        hours=(alert_time - pl.col("first")).dt.total_minutes() / 60,
        in_time=pl.col("hour") <= pl.col("last"),
    )


def aggregate_by_strength(grades: pl.DataFrame) -> list[dict[str, Any]]:
    return grades.group_by("strength").agg(**GRADE_AGGREGATES).sort("strength").to_dicts()


def get_min_detected_strength(strengths: list[dict[str, Any]]) -> float | None:
    """Return the lowest strength such that it and all higher strengths have a detection rate of at least 50%."""
    min_strength = None
    for row in reversed(strengths):
        if row["caught"] * 2 < row["planted"]:
            break
        min_strength = row["strength"]
    return min_strength


def summarize_grades(grades: pl.DataFrame) -> dict[str, Any]:
    strengths = aggregate_by_strength(grades)
    return {"strengths": strengths, "holds_down_to": get_min_detected_strength(strengths)}


def format_drill_result(result: Json) -> Group:
    kind = "Drill-trained" if result["drill_trained_on"] else "Trained"
    start, end = result["trained_until"][:10], result["drilled_until"][:10]
    parts: list[Table | str] = [
        f"{kind} {', '.join(result['detectors'])} on {format_count(result['people'], 'person', 'people')} from "
        f"{result['trained_since']} to {start}, and replayed the time until {end} "
        f"{format_count(result['replays'], 'time')} (seed {result['seed']}).",
        "The stories are invented and went to people chosen by chance. Nothing here says anything about anybody.",
    ]
    if training_scenarios := result["drill_trained_on"]:
        parts.append(
            f"It learnt from {', '.join(training_scenarios)}, and is graded on the other stories and on other people."
        )
    if (primary := result["budgets"][0])["stories"]:
        parts += [
            f"\nCaught, by strength (1 is ordinary), at a budget of {primary['false_alerts_per_week']:g}:",
            build_strength_table("story", primary["stories"] | {"all": primary}),
            "Holds to: the weakest strength at which half are still caught. Delay: the median, from the first act.",
        ]
    unit = "for the company" if result["budget_per"] == "company" else "per 1,000 people"
    budgets = sorted(result["budgets"], key=lambda budget: budget["false_alerts_per_week"])
    alerts = [f"{budget['unplanted_alerts']} ({budget['alerts_allowed']:g})" for budget in budgets]
    parts += [
        f"\nAll stories, by budget of false alerts a week {unit}:",
        build_strength_table("budget", {f"{budget['false_alerts_per_week']:g}": budget for budget in budgets}, alerts),
        "Unplanted: alerts on history as it was, and what the budget allows. They are false, unless some are real.",
    ]
    if unsupported := result["cannot_show"]:
        parts += ["\nThese logs cannot show:", *(f"  {name}: {reason}" for name, reason in unsupported.items())]
    if too_long := result["too_long_for_history"]:
        parts.append(f"\nThe history after {start} is too short for these, so they were not tried:")
        parts += [f"  {name}: it takes {format_count(days, 'working day')}" for name, days in too_long.items()]
    return Group(*(Text(part) if isinstance(part, str) else part for part in parts))


def build_strength_table(heading: str, rows: dict[str, Json], alerts: list[str] | None = None) -> Table:
    """Return a table with one row per entry of `rows` and one column of detection counts per strength."""
    strengths = sorted({entry["strength"] for row in rows.values() for entry in row["strengths"]})
    reference = min(strengths, key=lambda strength: abs(strength - 1), default=1)
    table = Table(box=None, pad_edge=False)
    table.add_column(heading, no_wrap=True)
    for name in [
        *(f"{strength:g}" for strength in strengths),
        "holds to",
        f"delay at {reference:g}",
        *["unplanted"] * bool(alerts),
    ]:
        table.add_column(name, justify="right", overflow="fold")
    for index, (name, row) in enumerate(rows.items()):
        entries = {entry["strength"]: entry for entry in row["strengths"]}
        cells = [
            f"{entries[strength]['caught']}/{entries[strength]['planted']}" if strength in entries else "-"
            for strength in strengths
        ]
        min_strength = f"{row['holds_down_to']:g}" if row["holds_down_to"] else "-"
        delay = format_delay(entries.get(reference, {}).get("median_hours"))
        table.add_row(Text(name), *cells, min_strength, delay, *([alerts[index]] if alerts else []))
    return table


def format_delay(hours: float | None) -> str:
    if hours is None:
        return "-"
    return f"{max(hours, 1):.0f} h" if hours < 48 else f"{hours / 24:.0f} days"
