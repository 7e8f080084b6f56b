"""Tail correction: reduce high surprisal for signals whose tail in this organization is heavier than modeled."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from molehill.detectors.onnx_export import Graph
from molehill.detectors.onnx_model import Matrix

TAIL_START = 6  # the surprisal of one day in 400. If the model is calibrated, the mean excess over it is 1
MIN_TAIL_PEOPLE = 5  # so that one insider in the training data cannot weaken a signal
MIN_TAIL_SLOPE = 0.2


@dataclass(frozen=True)
class TailCorrection:
    slopes: Matrix  # for each signal, the factor on surprisal above TAIL_START

    @classmethod
    def fit(cls, surprisal: Matrix, person_index: NDArray[np.integer]) -> Self:
        excess = compute_person_maxima(surprisal, person_index) - TAIL_START
        excess = excess.clip(0, np.sort(excess, axis=0)[-2:][0].clip(0))
        person_counts = np.count_nonzero(excess, axis=0)
        slopes = ((person_counts + MIN_TAIL_PEOPLE) / (excess.sum(axis=0) + MIN_TAIL_PEOPLE)).clip(MIN_TAIL_SLOPE, 1)
        return cls(np.where(person_counts >= MIN_TAIL_PEOPLE, slopes, 1).astype(np.float32))

    def __call__(self, surprisal: Matrix) -> Matrix:
        return np.asarray(np.minimum(surprisal, surprisal * self.slopes + TAIL_START * (1 - self.slopes)))

    def add_to_graph(self, graph: Graph) -> str:
        """Add the correction of `input` to `graph`, and return the name of the result."""
        return graph("Min", "input", graph("Add", graph("Mul", "input", self.slopes), TAIL_START * (1 - self.slopes)))


def compute_person_maxima(values: Matrix, person_index: NDArray[np.integer]) -> Matrix:
    """Return each person's maximum of `values` for each signal, or 0 if none is positive."""
    peaks = np.zeros((person_index.max(initial=0) + 1, values.shape[1]), np.float32)
    rows, signals = np.nonzero(values > 0)
    np.maximum.at(peaks, (person_index[rows], signals), values[rows, signals])
    return peaks
