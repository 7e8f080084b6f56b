"""Read analysts' decisions from the audit trail: which are active, from when, and how they are listed."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, time, timedelta
from typing import Self

import polars as pl

from molehill.detectors.labels import LABEL_SCHEMA
from molehill.documents import Document
from molehill.feedback.audit import Decision, list_decisions
from molehill.risk.cases import FALSE_POSITIVE_SCHEMA, get_baseline_exclusions
from molehill.risk.weights import NEVER
from molehill.signals.baseline import EXCLUSION_SCHEMA
from molehill.signals.periods import Week
from molehill.storage.data_directory import DataDirectory
from molehill.times import DAY, HOUR, floor_to_hour, format_timestamp

FALSE_POSITIVE, TRUE_POSITIVE, IGNORED_CLOSURE = "false_positive", "true_positive", "ignored_closure"
SUPPRESS, WATCH, LEAVER, UNDO = "suppress", "watch", "leaver", "undo"
MASKED_ALERT = "uncovered"  # an alert that a false positive had masked; see `raise_masked_alerts`
UNDOABLE_ACTIONS = FALSE_POSITIVE, TRUE_POSITIVE, SUPPRESS, WATCH, LEAVER
SHORT_ID_LENGTH = 8

IN_FORCE = "in force"


def get_detail_time(decision: Decision, key: str) -> datetime:
    return datetime.fromisoformat(decision.detail[key])


def get_effective_hour(data_directory: DataDirectory, now: datetime) -> datetime:
    """Return the first hour to which a decision made at `now` applies. It is never an already scored hour."""
    hour = floor_to_hour(now)
    return max(hour, data_directory.state_database.checkpoint.scored_until or hour)


@dataclass(frozen=True)
class Feedback:
    """The decisions that affect scoring. Each has `since` in its `detail`, and all but an undo have `until`."""

    decisions: list[Decision] = field(default_factory=list)
    undo_by_id: dict[str, Decision] = field(default_factory=dict)  # keyed by the id of the undone decision

    @classmethod
    def load(cls, data_directory: DataDirectory) -> Self:
        undo_by_id = {
            decision.detail["undoes"]: decision for decision in reversed(list_decisions(data_directory, UNDO))
        }
        return cls(list_decisions(data_directory, *UNDOABLE_ACTIONS, IGNORED_CLOSURE, MASKED_ALERT), undo_by_id)

    def get_decisions(self, *actions: str) -> list[Decision]:
        return [decision for decision in self.decisions if decision.action in actions]

    def get_active_decisions(self, *actions: str) -> list[Decision]:
        """Return the decisions with any of `actions` that have not been undone."""
        return [decision for decision in self.get_decisions(*actions) if decision.id not in self.undo_by_id]

    def get_undo_time(self, decision: Decision) -> datetime:
        """Return the hour from which `decision` is undone, or the maximum time if it is not."""
        return get_detail_time(self.undo_by_id[decision.id], "since") if decision.id in self.undo_by_id else NEVER

    def get_false_positive_alerts(self) -> pl.DataFrame:
        """Return one row per alert with a false-positive verdict.

        A masked alert is listed as if its verdict were undone immediately, which restores its risk.
        """
        spans: list[tuple[Decision, *tuple[datetime, ...]]] = [
            (
                decision,
                get_detail_time(decision, "since"),
                self.get_undo_time(decision),
                get_detail_time(decision, "explains"),
            )
            for decision in self.get_decisions(FALSE_POSITIVE)
        ]
        spans += [
            (decision, *[get_detail_time(decision, "since")] * 3) for decision in self.get_decisions(MASKED_ALERT)
        ]
        rows = [
            (alert_id, decision.detail["person"], datetime.fromisoformat(end) - HOUR, score, *times)
            for decision, *times in spans
            for alert_id, end, score in decision.detail["alerts"]
        ]
        return pl.DataFrame(rows, FALSE_POSITIVE_SCHEMA, orient="row")

    def get_exclusions(self, prior_alerts: pl.DataFrame, week: Week | None = None) -> pl.DataFrame:
        """Return the intervals to exclude from baselines.

        With `week`, use only the verdicts in effect before it began in any time zone; otherwise the current ones.
        """
        as_of = datetime.combine(week.monday - DAY, time(), UTC) if week else NEVER - DAY
        verdicts = [
            decision
            for decision in self.get_decisions(FALSE_POSITIVE, TRUE_POSITIVE)
            if get_detail_time(decision, "since") <= as_of < self.get_undo_time(decision)
        ]
        if not verdicts:
            return get_baseline_exclusions(prior_alerts)
        false_positive_ids = [
            alert[0]
            for decision in verdicts
            if decision.action == FALSE_POSITIVE
            for alert in decision.detail["alerts"]
        ]
        true_positive_rows = [
            (decision.detail["person"], *(get_detail_time(decision, key).date() for key in ("start", "until", "end")))
            for decision in verdicts
            if decision.action == TRUE_POSITIVE
        ]
        alert_exclusions = get_baseline_exclusions(prior_alerts.filter(~pl.col("id").is_in(false_positive_ids)))
        return pl.concat([alert_exclusions, pl.DataFrame(true_positive_rows, EXCLUSION_SCHEMA, orient="row")])

    def get_labels(self) -> pl.DataFrame:
        """Return the active true-positive verdicts as training labels."""
        resolution = timedelta(microseconds=1)  # a label includes its end, and an alert does not
        rows = [
            (
                decision.detail["person"],
                get_detail_time(decision, "start"),
                get_detail_time(decision, "end") - resolution,
                "",
            )
            for decision in self.get_active_decisions(TRUE_POSITIVE)
        ]
        return pl.DataFrame(rows, LABEL_SCHEMA, orient="row")


def build_undo(decision: Decision, reason: str, since: datetime) -> Decision:
    return Decision(UNDO, decision.subjects, reason, {"undoes": decision.id, "since": format_timestamp(since)})


def build_decision_overview(data_directory: DataDirectory, now: datetime, *, include_inactive: bool) -> list[Document]:
    """Return one row per decision, oldest first.

    A verdict stays in force after its weight expires, because it still affects baselines and labels.
    """
    feedback = Feedback.load(data_directory)

    def get_state(decision: Decision) -> str | None:
        if decision.action not in UNDOABLE_ACTIONS:
            return None
        if decision.id in feedback.undo_by_id:
            return "undone"
        return (
            IN_FORCE
            if decision.action in (FALSE_POSITIVE, TRUE_POSITIVE) or now < get_detail_time(decision, "until")
            else "expired"
        )

    rows = [
        vars(decision)
        | {"at": format_timestamp(decision.at), "state": get_state(decision), "about": describe_decision(decision)}
        for decision in list_decisions(data_directory)
    ]
    return [row for row in rows if include_inactive or row["state"] == IN_FORCE]


def describe_decision(decision: Decision) -> str:
    detail = decision.detail
    if "undoes" in detail:
        return f"decision {detail['undoes'][:SHORT_ID_LENGTH]}"
    if "alert" in detail:
        until = f", until {detail['until'][:10]}" * (decision.action in (FALSE_POSITIVE, TRUE_POSITIVE))
        return f"{detail['person']}, alert {detail['alert']}{until}"
    if decision.action not in (SUPPRESS, WATCH, LEAVER):
        return ", ".join(decision.subjects)
    targets = [detail["person"], detail["group"] and f"group {detail['group']}"]
    leaving = f"leaving on {detail['leaving']}" if "leaving" in detail else None
    exempt = [f"except {person}" for person in detail.get("exempt", [])]
    parts = [
        *(targets if any(targets) else ["everybody"]),
        *exempt,
        *detail["signals"],
        leaving,
        f"until {detail['until'][:10]}",
    ]
    return ", ".join(filter(None, parts))
