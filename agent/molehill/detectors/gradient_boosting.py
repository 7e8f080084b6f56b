"""Gradient-boosted trees that classify person-days as labeled or benign."""

import json
from typing import Any

import numpy as np
from xgboost.sklearn import XGBClassifier

from molehill.config.models import MethodSettings
from molehill.detectors.base import Examples, Learner
from molehill.detectors.onnx_export import Graph, Tree, add_tree_ensemble
from molehill.detectors.onnx_model import Model
from molehill.detectors.tree_classifier import fit_tree_classifier

XGBOOST_PARAMETERS: dict[str, Any] = {
    "n_estimators": 300,
    "max_depth": 4,
    "learning_rate": 0.05,
    "subsample": 0.8,
    "colsample_bytree": 0.5,
    "min_child_weight": 0.1,
    "base_score": 0.5,
    "random_state": 0,
    "n_jobs": 1,
}


def add_boosted_trees(graph: Graph, rows: str, model: XGBClassifier) -> str:
    """Add the trees of `model` to `graph`, and return the name of their summed log-odds.

    `model` must have `base_score=0.5`, which adds 0 to the log-odds.
    """
    trees = []
    for tree in json.loads(model.get_booster().save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]:
        left, right, feature = (np.array(tree[key]) for key in ("left_children", "right_children", "split_indices"))
        value = np.array(tree["split_conditions"], np.float32)  # leaf value, or the left branch's exclusive bound
        trees.append(Tree(left, right, feature, np.nextafter(value, np.float32(-np.inf)), value))
    return add_tree_ensemble(graph, rows, trees)


def fit_xgboost(examples: Examples, options: MethodSettings) -> Model:
    return fit_tree_classifier(
        examples,
        XGBClassifier(**XGBOOST_PARAMETERS),
        lambda graph, rows, model: graph("Sigmoid", add_boosted_trees(graph, rows, model)),
    )


XGBOOST = Learner("day", fit_xgboost, supervised=True, probability=True, whole_days=True, most=40_000)
