"""Isolation Forest and Local Outlier Factor on the daily features."""

import numpy as np
from sklearn.ensemble import IsolationForest
from sklearn.neighbors import LocalOutlierFactor

from molehill.config.models import MethodSettings
from molehill.detectors.base import VALIDATION_ROW_COUNT, Examples, Learner
from molehill.detectors.daily_features import find_varying_columns
from molehill.detectors.onnx_export import Graph, add_isolation_forest, add_local_outlier_factor
from molehill.detectors.onnx_model import Matrix, Model

LOF_NEIGHBOR_COUNT = 20


def fit_isolation_forest(examples: Examples, options: MethodSettings) -> Model:
    rows = examples.arrays["input"]
    forest = IsolationForest(random_state=0).fit(rows)
    graph = Graph(rows.shape[1])
    return graph.export(
        add_isolation_forest(graph, "input", forest),
        lambda batch: -forest.score_samples(batch),
        rows[:VALIDATION_ROW_COUNT],
    )


def fit_lof(examples: Examples, options: MethodSettings) -> Model:
    """Fit LOF on the unscaled features. They are logarithms already, and scaling would let rare activity dominate."""
    rows = examples.arrays["input"]
    columns = find_varying_columns(rows)
    distinct = np.unique(rows[:, columns], axis=0)
    lof = LocalOutlierFactor(min(LOF_NEIGHBOR_COUNT, len(distinct) - 1), algorithm="brute", novelty=True).fit(distinct)
    graph = Graph(rows.shape[1])
    factor = add_local_outlier_factor(graph, graph("Gather", "input", columns, axis=1), lof, distinct)

    def compute_levels(rows: Matrix) -> Matrix:
        return np.asarray(np.log(-lof.score_samples(rows[:, columns])))

    # Counts put many neighbors at equal distances, so add noise to the validation rows to break those ties.
    validation_rows = rows[:VALIDATION_ROW_COUNT] + np.random.default_rng(0).normal(
        0, 0.1, rows[:VALIDATION_ROW_COUNT].shape
    ).astype(np.float32)
    return graph.export(graph("Log", factor), compute_levels, validation_rows, ties=0.02)


IFOREST = Learner("day", fit_isolation_forest)
LOF = Learner("day", fit_lof, most=4000, calibration_people=2000)
