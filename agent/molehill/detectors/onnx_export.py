"""Build ONNX graphs, and export fitted trees and scikit-learn models as such graphs.

Each function takes the name of a matrix in the graph, and returns the name of `-model.score_samples(matrix)`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import GraphProto, ModelProto, TensorProto, checker, helper, numpy_helper
from sklearn.ensemble import IsolationForest
from sklearn.neighbors import LocalOutlierFactor
from sklearn.svm import OneClassSVM

from molehill.detectors.inputs import Arrays, Index
from molehill.detectors.onnx_model import Matrix, Model
from molehill.errors import MolehillError

OPSETS, IR_VERSION = {"": 18, "ai.onnx.ml": 3}, 9


def verify_export[Batch: (Matrix, Arrays)](
    proto: ModelProto, reference: Callable[[Batch], Matrix], examples: Batch, max_mismatch_rate: float = 0
) -> Model:
    """Return `proto` as a Model, after verifying that it gives the same outputs as `reference` on `examples`.

    A model that selects neighbors or ranks may break near-ties differently, in up to `max_mismatch_rate` of them.
    """
    checker.check_model(proto, full_check=True)
    model = Model(proto.SerializeToString())
    actual, expected = model(examples), reference(examples)
    if actual.shape != expected.shape:
        raise MolehillError(f"the exported graph returns shape {actual.shape}; expected {expected.shape}")
    if (~np.isclose(actual, expected, rtol=1e-4, atol=1e-3)).mean() > max_mismatch_rate:
        raise MolehillError(f"the exported graph differs from its fitted model by {np.abs(actual - expected).max()}")
    return model


class Graph:
    """A graph under construction, whose first input is named `input`."""

    def __init__(self, width: int) -> None:
        self._names = (f"v{n}" for n in count())
        source = helper.make_tensor_value_info("input", TensorProto.FLOAT, [None, width])
        self._graph = GraphProto(name="molehill", input=[source])

    def __call__(self, operator: str, *inputs: ArrayLike, **attributes: Any) -> str:
        """Add a node and return its output. An input is the name of an earlier output, or a constant."""
        return self.outputs(1, operator, *inputs, **attributes)[0]

    def outputs(self, number: int, operator: str, *inputs: ArrayLike, **attributes: Any) -> list[str]:
        """Add a node with `number` outputs, and return their names."""
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        outputs = [next(self._names) for _ in range(number)]
        self._graph.node.append(helper.make_node(operator, names, outputs, **attributes))
        return outputs

    def add_keys(self, name: str) -> None:
        """Add an input `name` that has one integer per sample."""
        self._graph.input.append(helper.make_tensor_value_info(name, TensorProto.INT64, [None]))

    def finish(self, *outputs: tuple[str, tuple[int, ...]]) -> ModelProto:
        """Return the ONNX model. Each of `outputs` is a name and its shape for one sample."""
        for name, shape in outputs:
            self._graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, *shape]))
        opsets = [helper.make_opsetid(*opset) for opset in OPSETS.items()]
        return helper.make_model(self._graph, opset_imports=opsets, ir_version=IR_VERSION)

    def export(self, output: str, fitted: Callable[[Matrix], Matrix], examples: Matrix, ties: float = 0) -> Model:
        """Return the graph as a Model, after verifying that `output` matches `fitted` on `examples`.

        `ties` is the fraction of results that may differ, for models that break near-ties differently.
        """
        return verify_export(self.finish((output, fitted(examples[:1]).shape[1:])), fitted, examples, ties)

    def _add_constant(self, value: ArrayLike) -> str:
        array = np.asarray(value)
        array = array.astype(np.int64 if array.dtype.kind == "i" else np.float32)
        self._graph.initializer.append(numpy_helper.from_array(array, name := next(self._names)))
        return name


@dataclass(frozen=True)
class Tree:
    """Arrays indexed by node. A row goes left if its feature is at most the threshold; a leaf has `left` < 0."""

    left: Index
    right: Index
    feature: Index
    threshold: NDArray[np.float32]
    value: NDArray[np.floating]

    @classmethod
    def from_sklearn(cls, estimator: Any, value: NDArray[np.floating]) -> Self:
        """Convert a scikit-learn tree. Round its float64 thresholds down, as it compares them with float32 rows."""
        tree = estimator.tree_
        rounded = tree.threshold.astype(np.float32)
        threshold = np.where(rounded > tree.threshold, np.nextafter(rounded, np.float32(-np.inf)), rounded)
        return cls(tree.children_left, tree.children_right, tree.feature, threshold, value)


def add_tree_ensemble(graph: Graph, rows: str, trees: list[Tree]) -> str:
    """Add `trees` to `graph`, and return the name of each row's sum of leaf values."""
    left, right, feature, threshold, value = (
        np.concatenate([vars(tree)[name] for tree in trees]) for name in vars(trees[0])
    )
    tree_ids = np.repeat(np.arange(len(trees)), [len(tree.left) for tree in trees])
    node_ids, is_leaf = np.concatenate([np.arange(len(tree.left)) for tree in trees]), left < 0
    # Most rows go left. As the false branch, that is the next node in onnxruntime's memory, which is faster.
    total = graph(
        "TreeEnsembleRegressor",
        rows,
        domain="ai.onnx.ml",
        n_targets=1,
        nodes_treeids=tree_ids.tolist(),
        nodes_nodeids=node_ids.tolist(),
        nodes_modes=np.where(is_leaf, "LEAF", "BRANCH_GT").tolist(),
        nodes_featureids=np.where(is_leaf, 0, feature).tolist(),
        nodes_values=np.where(is_leaf, 0.0, threshold).tolist(),
        nodes_truenodeids=np.where(is_leaf, 0, right).tolist(),
        nodes_falsenodeids=np.where(is_leaf, 0, left).tolist(),
        target_treeids=tree_ids[is_leaf].tolist(),
        target_nodeids=node_ids[is_leaf].tolist(),
        target_ids=[0] * int(is_leaf.sum()),
        target_weights=value[is_leaf].tolist(),
    )
    return graph("Reshape", total, [-1])


def add_isolation_forest(graph: Graph, rows: str, forest: IsolationForest) -> str:
    """Add `forest` to `graph`. It must have been fitted on all features, which is the default."""
    normalizer = len(forest.estimators_) * compute_average_path_length(np.array(forest.max_samples_))
    trees = [
        Tree.from_sklearn(
            tree,
            -(tree.tree_.compute_node_depths() - 1 + compute_average_path_length(tree.tree_.n_node_samples))
            / normalizer,
        )
        for tree in forest.estimators_
    ]
    return graph("Pow", 2.0, add_tree_ensemble(graph, rows, trees))


def compute_average_path_length(size: NDArray[np.integer]) -> NDArray[np.float64]:
    """Return the mean depth of an unsuccessful search in a binary tree of `size` points."""
    harmonic = np.log(np.maximum(size - 1, 1)) + np.euler_gamma
    return np.asarray(np.where(size > 2, 2 * harmonic - 2 * (size - 1) / size, size - 1))


def add_local_outlier_factor(graph: Graph, rows: str, lof: LocalOutlierFactor, training_rows: Matrix) -> str:
    """Add `lof` to `graph`. It needs `novelty=True` and distinct `training_rows`: duplicates have infinite density."""
    distances, neighbors = lof.kneighbors()
    radius = distances[:, -1]
    density = 1 / (np.maximum(distances, radius[neighbors]).mean(axis=1) + 1e-10)
    similarity = graph("Gemm", rows, 2 * training_rows.T, -np.square(training_rows).sum(axis=1))
    nearest = graph.outputs(2, "TopK", similarity, [lof.n_neighbors_], sorted=0)[1]
    # The product above is fast but loses precision, so recompute the distances to the nearest neighbors.
    differences = graph("Sub", graph("Gather", training_rows, nearest), graph("Unsqueeze", rows, [1]))
    reachability = graph("Max", graph("ReduceL2", differences, [2], keepdims=0), graph("Gather", radius, nearest))
    neighbor_density = graph("ReduceMean", graph("Gather", density, nearest), [1], keepdims=0)
    return graph("Mul", neighbor_density, graph("ReduceMean", reachability, [1], keepdims=0))


def add_one_class_svm(graph: Graph, rows: str, svm: OneClassSVM) -> str:
    """Add `svm` to `graph`. It must have the RBF kernel and a numeric `gamma`."""
    support = svm.support_vectors_
    similarity = graph("Gemm", rows, 2 * support.T, -np.square(support).sum(axis=1))
    exponent = graph("Mul", graph("Sub", similarity, graph("ReduceSumSquare", rows, [1])), float(svm.gamma))
    return graph("MatMul", graph("Exp", exponent), -svm.dual_coef_[0])
