"""A random forest that classifies person-days as labeled or benign."""

from sklearn.ensemble import RandomForestClassifier

from molehill.config.models import MethodSettings
from molehill.detectors.base import Examples, Learner
from molehill.detectors.onnx_export import Graph, Tree, add_tree_ensemble
from molehill.detectors.onnx_model import Model
from molehill.detectors.tree_classifier import fit_tree_classifier

FOREST_PARAMETERS = {"n_estimators": 200, "min_samples_leaf": 2, "random_state": 0}


def add_random_forest(graph: Graph, rows: str, forest: RandomForestClassifier) -> str:
    trees = [
        Tree.from_sklearn(tree, tree.tree_.value[:, 0, 1] / len(forest.estimators_)) for tree in forest.estimators_
    ]
    return add_tree_ensemble(graph, rows, trees)


def fit_random_forest(examples: Examples, options: MethodSettings) -> Model:
    return fit_tree_classifier(examples, RandomForestClassifier(**FOREST_PARAMETERS), add_random_forest)


RANDOM_FOREST = Learner("day", fit_random_forest, supervised=True, probability=True, whole_days=True, most=20_000)
