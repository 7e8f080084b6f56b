"""Calibration: map accumulated evidence, or a learner's level, to a score that is 50 at the threshold."""

import numpy as np

from molehill.detectors.base import EvidenceDetectorSpec, build_validation_rows
from molehill.detectors.inference import SUPPORTING_COLUMNS
from molehill.detectors.onnx_export import Graph
from molehill.detectors.onnx_model import Matrix, Model
from molehill.detectors.thresholds import fit_tail
from molehill.signals.catalog import SIGNALS

STEEPNESS = 3
PROBABILITY_EPSILON = 1e-6  # float32 cannot distinguish probabilities that are closer to 1
FAMILY_COLUMNS = [
    [column for column, signal in enumerate(SIGNALS.values()) if signal.family == family and signal.alone]
    for family in dict.fromkeys(signal.family for signal in SIGNALS.values() if signal.alone)
]


def compute_level(evidence: Matrix, agreement: float) -> Matrix:
    """Combine each row's per-signal `evidence` into one level.

    Signals of one family are correlated, so only each family's maximum counts. Signals that cannot alert alone add
    at most the strongest family's evidence.
    """
    family_maxima = np.stack([evidence[:, columns].max(axis=1) for columns in FAMILY_COLUMNS])
    strongest = family_maxima.max(axis=0)
    total = family_maxima.sum(axis=0) + np.minimum(evidence[:, SUPPORTING_COLUMNS].max(axis=1), strongest)
    return np.asarray(agreement * total + (1 - agreement) * strongest, np.float32)


def build_calibration(spec: EvidenceDetectorSpec, threshold: float, evidence: Matrix) -> Model:
    """Build the graph that scores 50 at `threshold`, 25 at 0.7 times it and 89 at twice it."""

    def compute_scores(rows: Matrix) -> Matrix:
        return np.asarray(100 - 100 / (1 + (compute_level(rows, spec.agreement) / threshold) ** STEEPNESS), np.float32)

    graph = Graph(len(SIGNALS))
    max_family_size = max(map(len, FAMILY_COLUMNS))
    member_columns = np.array([(columns * max_family_size)[:max_family_size] for columns in FAMILY_COLUMNS]).T
    # Transpose to one row per signal, so that every operator reads contiguous memory.
    signals = graph("Transpose", "input")
    family_maxima = graph("ReduceMax", graph("Gather", signals, member_columns), [0], keepdims=0)
    max_evidence = graph("ReduceMax", family_maxima, [0], keepdims=0)
    supporting = graph(
        "Min", graph("ReduceMax", graph("Gather", signals, SUPPORTING_COLUMNS), [0], keepdims=0), max_evidence
    )
    total = graph("Add", graph("ReduceSum", family_maxima, [0], keepdims=0), supporting)
    total_term = graph("Mul", total, spec.agreement / threshold)
    max_term = graph("Mul", max_evidence, (1 - spec.agreement) / threshold)
    odds = graph("Pow", graph("Add", total_term, max_term), float(STEEPNESS))
    return graph.export(
        graph("Sub", 100.0, graph("Div", 100.0, graph("Add", odds, 1.0))),
        compute_scores,
        build_validation_rows(evidence),
    )


def fit_learner_calibration(
    daily_levels: Matrix, peaks: Matrix, allowed_count: float, is_probability: bool
) -> tuple[float, Model]:
    """Return a learner's threshold and its graph from level to score.

    `daily_levels` and `peaks` are the maximum levels of benign person-days and of episode-long periods. As with the
    other detectors, a score of 25 is about nine times as frequent as 50, and a typical day scores near 0.
    """

    def to_unbounded(levels: Matrix) -> Matrix:
        if not is_probability:
            return levels
        clipped = np.clip(levels, np.float32(PROBABILITY_EPSILON), np.float32(1 - PROBABILITY_EPSILON))
        odds = clipped / (1 - clipped)
        return np.asarray(np.log(odds))

    median_level, max_level = float(np.median(to_unbounded(daily_levels))), float(to_unbounded(peaks).max())
    threshold, scale = fit_tail(to_unbounded(peaks), allowed_count) or (0, 0)
    if not scale:  # too few peaks, or all equal
        scale = max((max_level - median_level) / 4, 0.5 if is_probability else 1e-3)
        threshold = max_level + 2 * scale
    if is_probability:  # a probability near 1 must be able to alert, and one near 0 must not
        # Near 0, the gaps between a forest's few votes extend the fitted tail far beyond any benign day.
        threshold = float(np.clip(min(threshold, max(max_level + 3, 0)), -3, 9))
    width = max(min(2 * scale, (threshold - median_level) / 4), 1e-4)

    def compute_scores(rows: Matrix) -> Matrix:
        return np.asarray(50 + 50 * np.tanh((to_unbounded(rows[:, 0]) - threshold) / width / 2), np.float32)

    graph = Graph(1)
    value = graph("Reshape", "input", [-1])
    if is_probability:
        value = graph("Clip", value, PROBABILITY_EPSILON, 1 - PROBABILITY_EPSILON)
        value = graph("Log", graph("Div", value, graph("Sub", 1.0, value)))
    odds = graph("Exp", graph("Min", graph("Div", graph("Sub", threshold, value), width), 80.0))
    model = graph.export(graph("Div", 100.0, graph("Add", odds, 1.0)), compute_scores, peaks[:, None], ties=0.01)
    return round(float(threshold), 3), model
