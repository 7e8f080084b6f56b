"""Training and ONNX export that the supervised tree ensembles share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from molehill.detectors.base import VALIDATION_ROW_COUNT, Examples
from molehill.detectors.daily_features import find_varying_columns
from molehill.detectors.onnx_export import Graph
from molehill.detectors.onnx_model import Model


def fit_tree_classifier(
    examples: Examples, classifier: Any, add_probability: Callable[[Graph, str, Any], str]
) -> Model:
    """Fit a scikit-learn style `classifier` on the varying columns of `examples`, and return its verified export.

    `add_probability(graph, rows, classifier)` adds the nodes that compute the positive class's probability.
    """
    rows = examples.arrays["input"]
    columns = find_varying_columns(rows)
    classifier.fit(rows[:, columns], examples.positive)
    graph = Graph(rows.shape[1])
    probability = add_probability(graph, graph("Gather", "input", columns, axis=1), classifier)
    validation_rows = np.concatenate([rows[:VALIDATION_ROW_COUNT], rows[examples.positive][:VALIDATION_ROW_COUNT]])
    return graph.export(probability, lambda rows: classifier.predict_proba(rows[:, columns])[:, 1], validation_rows)
