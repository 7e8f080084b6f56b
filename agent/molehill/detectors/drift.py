"""Drift: detects a sustained, moderate excess over the person's older baseline.

A day's evidence is the log-likelihood ratio of "some days are elevated" to "nothing has changed". It is negative on a
normal day, so its running sum, which escalation maintains, grows only while the change persists.
"""

import numpy as np
from numpy.typing import NDArray

from molehill.detectors.base import HARM_WEIGHTS, EvidenceDetectorSpec, build_validation_rows
from molehill.detectors.bundle import DetectorSpec
from molehill.detectors.onnx_export import Graph
from molehill.detectors.onnx_model import Matrix, Model
from molehill.detectors.tail_correction import TAIL_START, TailCorrection, compute_person_maxima
from molehill.signals.catalog import PROFILE_FLAGS, SIGNALS

ELEVATED_FRACTION = 0.5  # of days, during a change
ELEVATED_EXPONENT = 0.5  # on an elevated day the tail probability p has density 0.5 * p ** (0.5 - 1)
NORMAL_WEIGHT = 1 - ELEVATED_FRACTION
ELEVATED_WEIGHT = ELEVATED_FRACTION * ELEVATED_EXPONENT
SLOPE = 1 - ELEVATED_EXPONENT
MAX_DAILY_EVIDENCE = 4.0  # so that one spike does not persist for months
ROLE_DEPENDENT_WEIGHT = 0.25
DRIFT_WEIGHTS = np.minimum(HARM_WEIGHTS, 1) * np.array(
    [ROLE_DEPENDENT_WEIGHT if signal.duty else 1 for signal in SIGNALS.values()], np.float32
)

# A busy day raises every total. This fraction of each volume signal's surprisal, capped at TAIL_START, is subtracted
# from all signals that do not depend on usage profiles.
VOLUME_DISCOUNT = 0.1
VOLUME_COLUMNS = [column for column, signal in enumerate(SIGNALS.values()) if signal.routine]
VOLUME_DISCOUNTS = np.array(
    [[VOLUME_DISCOUNT * (not signal.flags & PROFILE_FLAGS) for signal in SIGNALS.values()]] * len(VOLUME_COLUMNS), "f"
)

DAMPING_FRACTION, DAMPING_MIN_PEOPLE, MAX_COMMON_DRIFT = 0.004, 4, 2


def fit_drift(surprisal: Matrix, person_index: NDArray[np.integer]) -> Model:
    tail_correction = TailCorrection.fit(surprisal, person_index)

    def compute_log_ratio(rows: Matrix) -> Matrix:
        residual = np.maximum(
            tail_correction(rows) - np.minimum(rows[:, VOLUME_COLUMNS], TAIL_START) @ VOLUME_DISCOUNTS, 0
        )
        return np.asarray(
            np.minimum(np.log(NORMAL_WEIGHT + ELEVATED_WEIGHT * np.exp(residual * SLOPE)), MAX_DAILY_EVIDENCE)
        )

    # High-harm signals are not damped: several people who drift there may all be exfiltrating data.
    weights = DRIFT_WEIGHTS * np.where(
        HARM_WEIGHTS < 1, compute_drift_damping(compute_log_ratio(surprisal) * DRIFT_WEIGHTS, person_index), 1
    )
    graph = Graph(len(weights))
    volume_discount = graph(
        "MatMul", graph("Min", graph("Gather", "input", VOLUME_COLUMNS, axis=1), float(TAIL_START)), VOLUME_DISCOUNTS
    )
    residual = graph("Relu", graph("Sub", tail_correction.add_to_graph(graph), volume_discount))
    odds = graph("Add", graph("Mul", graph("Exp", graph("Mul", residual, SLOPE)), ELEVATED_WEIGHT), NORMAL_WEIGHT)
    evidence = graph("Mul", graph("Min", graph("Log", odds), MAX_DAILY_EVIDENCE), weights)
    return graph.export(evidence, lambda rows: compute_log_ratio(rows) * weights, build_validation_rows(surprisal))


def compute_drift_damping(evidence: Matrix, person_index: NDArray[np.integer]) -> Matrix:
    """Return a factor per signal: below 1 where it drifts for several people, as hours do among shift workers."""
    order = np.argsort(person_index, kind="stable")
    steps = evidence[order].astype(float)
    steps[np.flatnonzero(np.diff(person_index[order]))] = -1e4  # reset the cumulative sum for the next person
    total = steps.cumsum(axis=0)
    peaks = compute_person_maxima(
        (total - np.minimum.accumulate(total.clip(max=0))).astype(np.float32), person_index[order]
    )
    rank = max(DAMPING_MIN_PEOPLE, round(DAMPING_FRACTION * len(peaks)))
    common_peak = np.sort(peaks, axis=0)[-rank:][0] * (len(peaks) >= rank)
    return np.asarray(MAX_COMMON_DRIFT / np.maximum(common_peak, MAX_COMMON_DRIFT), np.float32)


DRIFT = EvidenceDetectorSpec(
    DetectorSpec(name="drift", reads="older", half_life_days=60),
    fit_drift,
    agreement=0.5,
    episode_days=28,
    typical_threshold=3.5,
    typical_scale=0.6,
)
