"""Build signal weights from decisions and leaving dates."""

from collections.abc import Iterator
from datetime import date, timedelta

import polars as pl

from molehill.activity import TIME_DTYPE
from molehill.documents import Document
from molehill.feedback.audit import Decision
from molehill.feedback.decisions import FALSE_POSITIVE, LEAVER, SUPPRESS, WATCH, Feedback, get_detail_time
from molehill.identity.organization import Organization
from molehill.identity.pseudonyms import pseudonymize
from molehill.risk.leaver_rule import AFTER_LEAVING
from molehill.risk.weights import NEVER, WEIGHT_SCHEMA, Weights
from molehill.signals.catalog import SIGNALS

WEIGHT_FACTORS = {FALSE_POSITIVE: 0.5, SUPPRESS: 0.0, WATCH: 1.25, LEAVER: 1.5}
WEIGHT_REASONS = {
    FALSE_POSITIVE: "since that was a false positive",
    SUPPRESS: "since it is suppressed",
    WATCH: "since the person is on a watchlist",
}
NOTICE_PERIOD = timedelta(days=60)  # a contract that ends in two years makes nobody a leaver today
# ATT&CK's exfiltration, and bulk collection from drives, repositories and mail. High volume alone is excluded.
EXFILTRATION_TECHNIQUES = ("T1048", "T1052", "T1537", "T1567", "T1530", "T1213.003", "T1114.003")
EXFILTRATION_SIGNALS = [
    name for name, signal in SIGNALS.items() if signal.attack.startswith(EXFILTRATION_TECHNIQUES) and signal.harm >= 0.7
]
LEAVER_SCHEMA = pl.Schema(
    {"person": pl.String(), "leaving_date": pl.Date(), "since": TIME_DTYPE, "until": TIME_DTYPE, "ended": TIME_DTYPE}
)


def build_weights(feedback: Feedback, organization: Organization) -> Weights:
    rows = [
        row
        for decision in feedback.get_decisions(*WEIGHT_REASONS)
        for row in build_weight_rows(decision, feedback, organization)
    ]
    return Weights(
        pl.concat([pl.DataFrame(rows, WEIGHT_SCHEMA), *build_leaver_weights(feedback, organization)]),
        feedback.get_false_positive_alerts(),
    )


def build_weight_rows(decision: Decision, feedback: Feedback, organization: Organization) -> Iterator[Document]:
    """Yield the weight row of `decision`, or one row per membership interval if it names a group."""
    kind, detail, until = decision.action, decision.detail, get_detail_time(decision, "until")
    signals = [name for name in detail["signals"] if name in SIGNALS] if detail["signals"] else list(SIGNALS)
    signal_text = "an earlier alert's kind" if kind == FALSE_POSITIVE else ", ".join(signals)
    subject_text = f"Evidence of {signal_text}" if detail["signals"] else "All evidence"
    effect_text = f"counts {WEIGHT_FACTORS[kind]:g} times" if WEIGHT_FACTORS[kind] else "does not count"
    row = {
        "kind": kind,
        "person": detail.get("person"),
        "exempt": detail.get("exempt"),
        "signals": signals,
        "since": get_detail_time(decision, "since"),
        "until": until,
        "ended": feedback.get_undo_time(decision),
        "factor": WEIGHT_FACTORS[kind],
        "judged": detail.get("score", 0.0),
        "text": f"{subject_text} {effect_text} until {until:%Y-%m-%d}, {WEIGHT_REASONS[kind]}",
    }
    if not detail.get("group"):
        yield row
        return
    for person, joined_at, left_at in get_group_members(organization, detail["group"]).iter_rows():
        if row["person"] in (None, person):
            yield row | {"person": person, "since": max(row["since"], joined_at), "ended": min(row["ended"], left_at)}


def get_attribute_intervals(organization: Organization, *columns: str) -> pl.DataFrame:
    """Return each person's directory values for `columns`, with their validity from `since` to `ended`."""
    next_since = pl.col("since").shift(-1).over("person").fill_null(pl.lit(NEVER, TIME_DTYPE))
    return pseudonymize(
        organization.attribute_history.get_non_default_changes(list(columns)).with_columns(ended=next_since),
        organization.key,
    )


def get_group_members(organization: Organization, group: str) -> pl.DataFrame:
    """Return `person`, `since` and `ended` for each membership of the role or department `group`."""
    is_member = pl.any_horizontal(pl.col("role", "department").str.to_lowercase() == group.lower())
    return (
        get_attribute_intervals(organization, "role", "department").filter(is_member).select("person", "since", "ended")
    )


def build_leaver_weights(feedback: Feedback, organization: Organization) -> Iterator[pl.DataFrame]:
    """Yield weight tables for declared leavers and those in the directory.

    A leaving date is the last working day in the person's time zone. A later row without one is a rehire.
    """
    declared = [
        (
            decision.detail["person"],
            date.fromisoformat(decision.detail["leaving"]),
            get_detail_time(decision, "since"),
            get_detail_time(decision, "until"),
            feedback.get_undo_time(decision),
        )
        for decision in feedback.get_decisions(LEAVER)
    ]
    from_directory = (
        get_attribute_intervals(organization, "leaving_date")
        .drop_nulls("leaving_date")
        .with_columns(until=pl.lit(NEVER, TIME_DTYPE))
    )
    leavers = pl.concat(
        [from_directory.select(LEAVER_SCHEMA.names()), pl.DataFrame(declared, LEAVER_SCHEMA, orient="row")]
    )
    if leavers.is_empty():
        return
    day, factor = pl.col("leaving_date"), WEIGHT_FACTORS[LEAVER]
    next_midnight = (day + timedelta(days=1)).cast(pl.Datetime("us"))
    zones = organization.add_attributes(leavers.select("person", time=day.cast(TIME_DTYPE)))["zone"]
    for (zone,), zone_leavers in leavers.with_columns(zones).partition_by("zone", as_dict=True).items():
        # In a few zones the clocks change at midnight, which may then not exist.
        candidates = (next_midnight + timedelta(hours=hours) for hours in (0, 1))
        left_at = pl.coalesce(
            local_time.dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")
            for local_time in candidates
        )
        for kind, signals, lead_time, weight, text in [
            (
                LEAVER,
                EXFILTRATION_SIGNALS,
                NOTICE_PERIOD,
                factor,
                f"Data leaving counts {factor:g} times, and no more, since the leaving date is {{}}",
            ),
            (AFTER_LEAVING, list(SIGNALS), timedelta(), 1.0, "The account was used after the leaving date, {}"),
        ]:
            yield zone_leavers.with_columns(
                since=pl.max_horizontal("since", left_at.dt.convert_time_zone("UTC") - lead_time),
                kind=pl.lit(kind),
                exempt=pl.lit(None, WEIGHT_SCHEMA["exempt"]),
                signals=pl.lit(signals),
                factor=weight,
                judged=0.0,
                text=pl.format(text, day),
            ).select(WEIGHT_SCHEMA.names())
