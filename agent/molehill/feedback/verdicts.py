"""Record a verdict on an alert's case, or undo a decision."""

from dataclasses import replace
from datetime import datetime

from molehill.documents import AlertDocument
from molehill.errors import InputError
from molehill.feedback.audit import Decision, list_decisions
from molehill.feedback.conflicts import reject_operator_group, reject_operator_subject
from molehill.feedback.decisions import (
    FALSE_POSITIVE,
    SHORT_ID_LENGTH,
    TRUE_POSITIVE,
    UNDOABLE_ACTIONS,
    WATCH,
    Feedback,
    build_undo,
    get_effective_hour,
)
from molehill.identity.organization import Organization
from molehill.signals.catalog import SIGNALS
from molehill.storage.data_directory import DataDirectory
from molehill.times import DAY, format_timestamp

VERDICT_DURATION = DAY * 60  # the older baseline lags by a month, and then needs another to absorb new behavior
VERDICT_ACTIONS = {FALSE_POSITIVE: FALSE_POSITIVE, "benign_positive": FALSE_POSITIVE, TRUE_POSITIVE: TRUE_POSITIVE}


def normalize_verdict_label(label: str) -> str:
    """Convert `label` to snake case. Kibana writes `false_positive` as a reason and `False Positive` as a tag."""
    return "_".join(label.lower().replace("-", " ").split())


def list_reviewable_alerts(data_directory: DataDirectory) -> list[AlertDocument]:
    """Return all stored alerts, including shadow alerts, except test alerts."""
    return [
        alert
        for alert in data_directory.state_database.get_prior_alerts(shadow=True)
        if not alert["molehill"].get("test")
    ]


def build_verdict(
    alert: AlertDocument, alerts: list[AlertDocument], action: str, reason: str, since: datetime
) -> Decision:
    """Build the verdict `action` on `alert`, effective from `since`. `alerts` must include the rest of its case."""
    event, molehill_fields = alert["event"], alert["molehill"]
    case_events = [other["event"] for other in alerts if other["molehill"]["case"] == molehill_fields["case"]]
    # Reasons name only the strongest signal of a family. The others would alert on the same activity.
    reason_signals = {reason["signal"] for reason in molehill_fields["reasons"]}
    families = {signal.family for name, signal in SIGNALS.items() if name in reason_signals}
    # The verdict clears risk up to `since`. If there is a later case, it clears only up to a day after `case_end`.
    case_end = max(other["end"] for other in case_events)
    has_later_case = any(
        other["molehill"]["person"] == molehill_fields["person"] and other["event"]["end"] > case_end
        for other in alerts
    )
    detail = {
        "person": molehill_fields["person"],
        "alert": event["id"],
        "case": molehill_fields["case"],
        "alerts": [[other["id"], other["end"], other["risk_score"]] for other in case_events],
        "signals": [name for name, signal in SIGNALS.items() if signal.family in families or name in reason_signals],
        "score": max(other["risk_score"] for other in case_events),
        "start": event["start"],
        "end": event["end"],
        "explains": format_timestamp(datetime.fromisoformat(case_end) + DAY if has_later_case else since),
        "since": format_timestamp(since),
        "until": format_timestamp(since + VERDICT_DURATION),
    }
    return Decision(action, [molehill_fields["person"], event["id"]], reason, detail)


def find_conflicting_verdict(verdict: Decision, feedback: Feedback) -> Decision | None:
    """If `verdict` is a false positive, return an active true positive on another alert of its case, if any."""
    true_positives = (
        other
        for other in feedback.get_active_decisions(TRUE_POSITIVE)
        if other.detail["alert"] != verdict.detail["alert"]
    )
    return next(
        (
            other
            for other in true_positives
            if verdict.action == FALSE_POSITIVE and other.detail["case"] == verdict.detail["case"]
        ),
        None,
    )


def build_superseding_undos(verdict: Decision, feedback: Feedback) -> list[Decision]:
    """Return undos for earlier verdicts on the same alert, and for those on its case that `verdict` overrides."""
    detail, reason = verdict.detail, "A later verdict takes its place."
    return [
        replace(build_undo(other, reason, datetime.fromisoformat(detail["since"])), who=verdict.who)
        for other in feedback.get_active_decisions(FALSE_POSITIVE, TRUE_POSITIVE)
        if other.detail["alert"] == detail["alert"]
        or (other.detail["case"], other.action, verdict.action) == (detail["case"], FALSE_POSITIVE, TRUE_POSITIVE)
    ]


def record_verdict(
    data_directory: DataDirectory, organization: Organization, raw_input: str, label: str, reason: str, now: datetime
) -> Decision:
    """Record a verdict on the alert whose id is `raw_input`, or on the latest alert of that person."""
    if (action := VERDICT_ACTIONS.get(normalize_verdict_label(label))) is None:
        raise InputError(f"{label!r} is no verdict; choose from {', '.join(VERDICT_ACTIONS).replace('_', '-')}.")
    alerts = list_reviewable_alerts(data_directory)
    if not (matches := [alert for alert in alerts if alert["event"]["id"] == raw_input.strip().lower()]):
        try:
            person = organization.find_person(raw_input, data_directory.activity_store.read_registry())
        except InputError as error:
            raise InputError(f"No alert has the id {raw_input!r}. {error}") from None
        if not (matches := [alert for alert in alerts if alert["molehill"]["person"] == person]):
            raise InputError(f"There is no alert on {raw_input!r}.")
    alert, feedback = max(matches, key=lambda alert: alert["@timestamp"]), Feedback.load(data_directory)
    reject_operator_subject(alert["molehill"]["person"], organization, data_directory)
    verdict = build_verdict(alert, alerts, action, reason, get_effective_hour(data_directory, now))
    if conflict := find_conflicting_verdict(verdict, feedback):
        raise InputError(f"Another alert of that case is a true positive. First `molehill undo {conflict.id}`.")
    for decision in [*build_superseding_undos(verdict, feedback), verdict]:
        decision.record(data_directory)
    return verdict


def undo_decision(
    data_directory: DataDirectory, organization: Organization, raw_input: str, reason: str, now: datetime
) -> Decision:
    """Undo the decision whose id starts with `raw_input`, and return the undo decision."""
    undone, id_prefix = Feedback.load(data_directory).undo_by_id, raw_input.strip().lower()
    matches = (
        [candidate for candidate in list_decisions(data_directory) if candidate.id.startswith(id_prefix)]
        if len(id_prefix) >= SHORT_ID_LENGTH
        else []
    )
    if len(matches) != 1:
        raise InputError(f"{raw_input!r} is not the id of one decision. `molehill decisions` lists them.")
    [decision] = matches
    if decision.id in undone:
        raise InputError(f"Decision {id_prefix} was undone on {undone[decision.id].at:%Y-%m-%d}.")
    if decision.action not in UNDOABLE_ACTIONS:
        raise InputError(f"Decision {id_prefix} ({decision.action}) is not a verdict, suppression or watch.")
    reject_operator_subject(decision.detail["person"], organization, data_directory)
    since = get_effective_hour(data_directory, now)
    if decision.action == WATCH:
        reject_operator_group(decision, since, organization, data_directory)
    (undo := build_undo(decision, reason, since)).record(data_directory)
    return undo
