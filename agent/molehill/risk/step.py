"""The scoring step that every mode shares: it takes state and signals, and returns state, risk and alerts."""

from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from molehill.detectors.base import HARM_WEIGHTS
from molehill.detectors.bundle import Bundle, FittedDetector
from molehill.detectors.daily_features import compute_running_totals
from molehill.detectors.onnx_model import Matrix
from molehill.risk.cases import apply_consecutive_policy, find_due_alerts
from molehill.risk.decay import ALERT, RISK_STATE_SCHEMA, add_risk_columns
from molehill.risk.evidence import EvidenceState, PriorAlerts, accumulate_evidence
from molehill.risk.leaver_rule import LEAVER_RULE, filter_relevant_weights, find_first_uses
from molehill.risk.weights import AppliedWeights, Weight, Weights, build_proportional_scorer
from molehill.signals.catalog import SIGNALS
from molehill.signals.compute import Signals

STATE_TTL = timedelta(days=180)
EPOCH = date(1970, 1, 1)
CAN_ALERT_ALONE = [signal.alone for signal in SIGNALS.values()]
SIGNAL_NAMES = pl.Series(list(SIGNALS))


@dataclass(frozen=True)
class Alert:
    person: str
    hour: datetime  # its start
    row: int  # its index in `Signals.hours`
    score: float
    sequence: int
    first: datetime  # the hour of the case's first alert
    detector: FittedDetector
    evidence: Matrix  # for each signal; for a learner, only an initial estimate
    since: list[date]  # the day on which each signal's evidence began
    weights: tuple[Weight, ...] = ()  # the weights applied to its evidence and score


@dataclass(frozen=True)
class StepResult:
    state: pl.DataFrame  # a row for each person: RISK_STATE_SCHEMA and the accumulated evidence
    hours: pl.DataFrame  # a row for each active hour: RISK_STATE_SCHEMA, `day`, `score` and `risk`
    alerts: list[Alert]
    detector_results: list[Alert] = field(default_factory=list)  # each detector's result for `inspected_hour`


@dataclass(frozen=True)
class DetectorScores:
    evidence: Matrix  # for each hour and signal
    since: NDArray[np.int32]  # for each person-day and signal
    score: Matrix
    evidence_mask: NDArray[np.bool_] | None = None  # where evidence was positive before weights were applied


def run_step(
    state: pl.DataFrame,
    signals: Signals,
    bundle: Bundle,
    prior_alerts: pl.DataFrame,
    live_from: datetime,
    open_from: datetime,
    weights: Weights | None = None,
    *,
    inspected_hour: tuple[str, datetime] | None = None,
) -> StepResult:
    """Score `signals` with the detectors of `bundle`, and return the new state, hourly risk and alerts.

    Alerts are raised for hours from `open_from` on. Activity before `live_from` contributes to no alert. For
    `inspected_hour`, a person and an hour, the result also has each detector's result.
    """
    hours, weights, detectors = signals.hours, weights or Weights(), list(bundle.detectors)
    applied_weights = AppliedWeights.from_weights(weights, hours)
    people = pl.concat([state["person"], hours["person"]]).unique(maintain_order=True).to_frame()
    days = hours.filter("first").join(people.with_row_index("who"), on="person", maintain_order="left")
    is_history = (hours["hour"] < live_from).to_numpy()
    indexed_alerts = prior_alerts.join(days.select("person", "who").unique(), on="person").sort("hour")
    alert_arrays = indexed_alerts["who"].to_numpy(), indexed_alerts["hour"].dt.date().to_physical().to_numpy()
    results = []
    for detector in detectors:
        if detector.manifest.is_learner:
            results.append(score_learner(detector, signals, days, is_history, applied_weights))
            continue
        evidence_state = EvidenceState.create_empty(len(people), len(SIGNALS))
        evidence_state.restore(state, detector.manifest.name)
        results.append(
            score_evidence_detector(
                detector,
                signals,
                evidence_state,
                days,
                is_history,
                applied_weights,
                PriorAlerts(*alert_arrays, detector.calibration),
            )
        )
        if detector.manifest.half_life_days:
            people = people.with_columns(evidence_state.to_columns(detector.manifest.name))
    if leaver_uses := applied_weights and find_first_uses(signals, applied_weights, prior_alerts, open_from):
        detectors.append(LEAVER_RULE)
        results.append(DetectorScores(leaver_uses[1], broadcast_days(days), LEAVER_RULE.calibration(leaver_uses[1])))

    scores = np.stack([result.score for result in results])
    top_detector, top_signal = scores.argmax(axis=0), np.zeros(len(hours), np.int64)
    for index, result in enumerate(results):
        top_signal[top_detector == index] = result.evidence[top_detector == index].argmax(axis=1)
    score = pl.col("score")
    scored = (
        hours.select("person", "hour", "day", "row", "person_day", "first", "days_of_history")
        .with_columns(
            score=pl.Series(scores.max(axis=0), dtype=pl.Float64).round(1), signal=SIGNAL_NAMES.gather(top_signal)
        )
        .with_columns(signal=pl.when(score > 0).then("signal"), rose=pl.col("first") | (score > score.shift()))
    )
    scored = add_risk_columns(scored, state, weights.false_positive_alerts).with_columns(
        due=(score >= ALERT) & pl.col("rose"), status=pl.lit(None, pl.String)
    )
    if (policy := bundle.manifest.escalation).policy == "consecutive":
        scored, recent_scores = apply_consecutive_policy(scored, state, policy)
        evidence_mask = np.choose(top_detector, [result.evidence.any(axis=1) for result in results])
        scored = scored.with_columns(pl.col("due") & pl.Series(evidence_mask & ~is_history))
        people = people.join(recent_scores, on="person", how="left", maintain_order="left")
    if leaver_uses:
        scored = scored.join(leaver_uses[0], on="row", how="left", maintain_order="left")
        scored = scored.with_columns(pl.col("due") | pl.col("left").is_not_null())

    def build_alert(hour: dict[str, Any], index: int) -> Alert:
        since = [EPOCH + timedelta(days=int(day)) for day in results[index].since[hour["person_day"]]]
        alert_fields = {name: hour[name] for name in ("person", "hour", "row", "score", "sequence", "first")}
        row, result = hour["row"], results[index]
        evidence = result.evidence[row]
        alert_weights = (
            applied_weights.get_alert_weights(
                row, evidence > 0 if result.evidence_mask is None else result.evidence_mask[row]
            )
            if applied_weights
            else ()
        )
        alert_weights = filter_relevant_weights(alert_weights, detectors[index], is_first_use=bool(hour.get("left")))
        return Alert(**alert_fields, detector=detectors[index], evidence=evidence, since=since, weights=alert_weights)

    alerts = [
        build_alert(due, top_detector[due["row"]])
        for due in find_due_alerts(scored, prior_alerts, open_from, weights.false_positive_alerts)
    ]
    detector_results = [
        build_alert(hour | {"score": round(float(detector_score), 1), "sequence": 0, "first": hour["hour"]}, index)
        for hour in (
            scored.filter(person=inspected_hour[0], hour=inspected_hour[1]).to_dicts() if inspected_hour else []
        )
        for index, detector_score in enumerate(scores[:, hour["row"]])
    ]

    risk_state = pl.concat([state.select(RISK_STATE_SCHEMA.names()), scored.select(RISK_STATE_SCHEMA.names())]).unique(
        "person", keep="last"
    )
    people = people.join(risk_state, on="person", maintain_order="left")
    people = people.filter(pl.col("hour") > pl.col("hour").max() - STATE_TTL)
    return StepResult(people, scored.drop("left", strict=False), alerts, detector_results)


def broadcast_days(days: pl.DataFrame) -> NDArray[np.int32]:
    """Return `DetectorScores.since` for a detector that does not accumulate: each person-day's own date."""
    return np.broadcast_to(days["day"].to_physical().to_numpy()[:, None], (len(days), len(SIGNALS)))


def score_learner(
    detector: FittedDetector,
    signals: Signals,
    days: pl.DataFrame,
    is_history: NDArray[np.bool_],
    applied_weights: AppliedWeights | None = None,
) -> DetectorScores:
    """Return a learner's scores, which are a column of `signals.hours`, with estimated evidence.

    Scores are capped below ALERT on a day without a signal that can alert alone, and in the live hours of a day that
    had already reached ALERT where `is_history`.
    """
    scores, person_day = (signals.hours[name].to_numpy() for name in (f"{detector.manifest.name}.score", "person_day"))
    is_observed = compute_running_totals(signals) > 0
    is_observed[:, [list(SIGNALS).index(name) for name in detector.manifest.ignores]] = False
    high_history_days = person_day[is_history & (scores >= ALERT)]
    is_capped = ~is_observed[:, CAN_ALERT_ALONE].any(axis=1) | ~is_history & np.isin(person_day, high_history_days)
    estimate = (signals.get_hourly_surprisal("recent") + 0.01) * is_observed * HARM_WEIGHTS * ~is_capped[:, None]
    scores = np.where(is_capped, np.minimum(scores, ALERT - 1), scores)
    if not applied_weights:
        return DetectorScores(estimate, broadcast_days(days), scores)
    evidence_mask = estimate > 0
    applied_weights.apply_weights(
        estimate,
        scores,
        build_proportional_scorer(estimate[applied_weights.rows], scores[applied_weights.rows]),
        accumulates=False,
    )
    return DetectorScores(estimate, broadcast_days(days), scores, evidence_mask)


def score_evidence_detector(
    detector: FittedDetector,
    signals: Signals,
    evidence_state: EvidenceState,
    days: pl.DataFrame,
    is_history: NDArray[np.bool_],
    applied_weights: AppliedWeights | None = None,
    prior_alerts: PriorAlerts | None = None,
) -> DetectorScores:
    """Score each hour on its accumulated evidence. Hours where `is_history` pass no evidence to later hours."""
    evidence = detector.evidence(signals.get_hourly_surprisal(detector.manifest.reads))
    person_day = signals.hours["person_day"].to_numpy()
    last_rows = days["row"].shift(-1, fill_value=len(evidence)).to_numpy() - 1
    if is_history.any():
        history_evidence = np.zeros_like(evidence[last_rows])
        np.maximum.at(history_evidence, person_day[is_history], evidence[is_history])
        evidence[~is_history] -= history_evidence[person_day[~is_history]]
    person_index, day = days["who"].to_numpy(), days["day"].to_physical().to_numpy()
    carryover = (
        applied_weights.get_carryover_evidence(evidence, detector.evidence(np.zeros_like(evidence[:1])))
        if applied_weights
        else evidence
    )
    carried_in, since = accumulate_evidence(
        evidence_state,
        carryover[last_rows] * ~is_history[last_rows, None],
        person_index,
        day,
        detector.manifest.half_life_days,
        prior_alerts,
    )
    evidence += carried_in[person_day]
    scores = detector.calibration(np.maximum(evidence, 0, out=evidence))
    if not applied_weights:
        return DetectorScores(evidence, since, scores)
    evidence_mask = evidence > 0
    applied_weights.apply_weights(
        evidence, scores, detector.calibration, accumulates=detector.manifest.half_life_days > 0
    )
    return DetectorScores(evidence, since, scores, evidence_mask)
