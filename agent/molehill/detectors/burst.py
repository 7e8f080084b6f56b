"""Burst: detects a day, or one hour of it, that far exceeds the person's recent baseline."""

import numpy as np
from numpy.typing import NDArray

from molehill.detectors.base import HARM_WEIGHTS, EvidenceDetectorSpec, build_validation_rows
from molehill.detectors.bundle import DetectorSpec
from molehill.detectors.onnx_export import Graph
from molehill.detectors.onnx_model import Matrix, Model
from molehill.detectors.tail_correction import TailCorrection

# The surprisal of one day in twelve. It is subtracted so that people with many log sources do not score higher.
SURPRISAL_OFFSET = 2.5


def fit_burst(surprisal: Matrix, person_index: NDArray[np.integer]) -> Model:
    tail_correction = TailCorrection.fit(surprisal, person_index)

    def compute_evidence(rows: Matrix) -> Matrix:
        return np.asarray(np.maximum(tail_correction(rows) - SURPRISAL_OFFSET, 0) * HARM_WEIGHTS)

    graph = Graph(len(HARM_WEIGHTS))
    excess = graph("Relu", graph("Sub", tail_correction.add_to_graph(graph), SURPRISAL_OFFSET))
    return graph.export(graph("Mul", excess, HARM_WEIGHTS), compute_evidence, build_validation_rows(surprisal))


BURST = EvidenceDetectorSpec(
    DetectorSpec(name="burst", reads="recent", half_life_days=0),
    fit_burst,
    agreement=0.75,
    episode_days=14,
    typical_threshold=10,
    typical_scale=1.5,
)
