"""Time each tree model in ONNX versus its library's predict: default settings, the best of five runs."""

import timeit
from functools import partial

import numpy as np
from sklearn.ensemble import IsolationForest, RandomForestClassifier
from xgboost import XGBClassifier

from molehill.detectors.gradient_boosting import XGBOOST_PARAMETERS, add_boosted_trees
from molehill.detectors.onnx_export import Graph, add_isolation_forest
from molehill.detectors.random_forest import FOREST_PARAMETERS, add_random_forest

ROW_COUNT, FEATURE_COUNT = 100_000, 80


def main():
    rng = np.random.default_rng(0)
    rows = np.log1p(rng.poisson(rng.exponential(1, FEATURE_COUNT), (ROW_COUNT, FEATURE_COUNT))).astype(np.float32)
    risk = rows[:, :8].sum(axis=1) + rng.normal(0, 0.5, ROW_COUNT)
    examples, positive = rows[:20_000], (risk > np.quantile(risk, 0.99))[:20_000]
    iforest = IsolationForest(random_state=0).fit(examples)
    forest = RandomForestClassifier(**FOREST_PARAMETERS).fit(examples, positive)
    boosting = XGBClassifier(**XGBOOST_PARAMETERS).fit(examples, positive)
    print(f"{ROW_COUNT:,} rows of {FEATURE_COUNT} features\n{'':14}{'ONNX':>8}{'own':>9}")
    for name, model, export, predict in [
        ("iforest", iforest, add_isolation_forest, lambda rows: -iforest.score_samples(rows)),
        ("random-forest", forest, add_random_forest, lambda rows: forest.predict_proba(rows)[:, 1]),
        ("xgboost", boosting, add_boosted_trees, lambda rows: boosting.predict(rows, output_margin=True)),
    ]:
        graph = Graph(FEATURE_COUNT)
        onnx = graph.export(export(graph, "input", model), predict, rows[:2000])
        onnx_seconds, library_seconds = (
            min(timeit.repeat(partial(score, rows), number=1, repeat=5)) for score in (onnx, predict)
        )
        print(f"{name:14}{onnx_seconds:7.3f}s {library_seconds:7.3f}s  {library_seconds / onnx_seconds:.2f}x")


if __name__ == "__main__":
    main()
