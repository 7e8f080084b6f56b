"""Score hours with a learner's graph."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from molehill.detectors.bundle import DetectorSpec, FittedDetector
from molehill.detectors.inputs import Arrays, Index, InputSpec, Samples, load_input_spec
from molehill.detectors.onnx_model import Matrix, Model
from molehill.signals.catalog import SIGNALS
from molehill.signals.compute import Signals
from molehill.storage.derived_store import DerivedReader

INFERENCE_BATCH_SIZE = 8192
SUPPORTING_COLUMNS = [column for column, signal in enumerate(SIGNALS.values()) if not signal.alone]
MapFunction = Callable[[Callable[[Arrays], Matrix], Iterable[Arrays]], Iterable[Matrix]]  # like `map`


@dataclass(frozen=True)
class DetectorInput:
    """One detector's samples for a range of days."""

    input_spec: InputSpec
    samples: Samples
    ignored_signals: list[int]

    @classmethod
    def from_spec(cls, spec: DetectorSpec, derived_store: DerivedReader, signals: Signals) -> Self:
        input_spec = load_input_spec(spec.reads)
        return cls(
            input_spec,
            input_spec.build_samples(derived_store, signals),
            [list(SIGNALS).index(name) for name in spec.ignores],
        )

    def build_batch(self, indices: Index, masked_signals: Iterable[int] = ()) -> Arrays:
        """Build the samples at `indices`, masking `masked_signals` and the signals that the detector ignores."""
        arrays, masked = self.samples.build_batch(indices), [*self.ignored_signals, *masked_signals]
        return self.input_spec.mask_signals(arrays, masked) if masked else arrays

    def iter_batches(self, indices: Index, masked_signals: Iterable[int] = ()) -> Iterator[Arrays]:
        return (
            self.build_batch(indices[start : start + INFERENCE_BATCH_SIZE], masked_signals)
            for start in range(0, len(indices), INFERENCE_BATCH_SIZE)
        )

    def compute_levels(
        self, model: Model, indices: Index, masked_signals: Iterable[int] = (), map_function: MapFunction = map
    ) -> Matrix:
        return np.concatenate(
            [np.zeros(0, np.float32), *map_function(model, self.iter_batches(indices, masked_signals))]
        )

    def get_top_sample(self, model: Model, row: int) -> Arrays:
        """Return the sample with the highest level in the hour at `row`."""
        indices = np.flatnonzero(self.samples.rows == row)
        return self.build_batch(indices[[self.compute_levels(model, indices).argmax()]])


def compute_hourly_scores(
    detector: FittedDetector, detector_input: DetectorInput, hour_count: int, map_function: MapFunction = map
) -> Matrix:
    """Return each hour's score: the maximum over its samples.

    Signals that cannot alert alone can at most double the score from the other signals.
    """
    rows, scores = detector_input.samples.rows, np.zeros(hour_count, np.float32)
    if not len(rows):
        return scores
    sample_scores = detector.calibration(
        detector_input.compute_levels(detector.evidence, np.arange(len(rows)), map_function=map_function)[:, None]
    )
    if len(high_indices := np.flatnonzero(sample_scores >= 25)):
        primary_scores = detector.calibration(
            detector_input.compute_levels(detector.evidence, high_indices, SUPPORTING_COLUMNS)[:, None]
        )
        sample_scores[high_indices] = np.minimum(sample_scores[high_indices], np.maximum(2 * primary_scores, 25))
    np.maximum.at(scores, rows, sample_scores)
    return scores


def add_learner_scores(
    derived_store: DerivedReader, signals: Signals, detectors: list[FittedDetector], map_function: MapFunction = map
) -> pl.DataFrame:
    """Return `signals.hours` with a score column per learner, so that scores can be partitioned by person with it."""
    inputs: dict[str, DetectorInput] = {}
    hours = signals.hours
    for detector in detectors:
        if (manifest := detector.manifest).is_learner:
            if manifest.reads not in inputs:
                inputs[manifest.reads] = DetectorInput.from_spec(manifest, derived_store, signals)
            scores = compute_hourly_scores(detector, inputs[manifest.reads], len(hours), map_function)
            hours = hours.with_columns(pl.Series(f"{manifest.name}.score", scores))
    return hours
