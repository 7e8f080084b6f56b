"""Per-signal SHAP, LIME and permutation importance of the scoring ONNX graphs. Requires the `explain` extra."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Self

import numpy as np
from numpy.typing import NDArray

from molehill.detectors.bundle import FittedDetector
from molehill.detectors.inputs import Arrays, Index, concat_arrays, load_input_spec, select_samples
from molehill.detectors.onnx_model import Matrix
from molehill.errors import InputError
from molehill.signals.catalog import SIGNALS

SIGNAL_NAMES = list(SIGNALS)
COALITION_COUNT = 256
Attributions = dict[str, float]  # by signal name, in descending order of magnitude


def require_explainers() -> None:
    if missing := [name for name in ("shap", "lime") if not find_spec(name)]:
        raise InputError(f"Explaining needs {missing[0]}: pip install 'molehill[explain]'")


@dataclass(frozen=True)
class AttributionInput:
    """Samples, the function that scores them, and the function that masks signals in them."""

    samples: Arrays
    score: Callable[[Arrays], Matrix]
    mask_signals: Callable[[Arrays, list[int]], Arrays]

    @classmethod
    def from_learner(cls, detector: FittedDetector, samples: Arrays) -> Self:
        """Explain the learner's raw level, because its 0-100 score saturates at both ends."""
        return cls(samples, detector.evidence, load_input_spec(detector.manifest.reads).mask_signals)

    @classmethod
    def from_evidence(cls, detector: FittedDetector, evidence: Matrix) -> Self:
        """Explain the calibrated score of `evidence`. Masking a signal sets its column to zero."""

        def mask_signals(arrays: Arrays, signals: list[int]) -> Arrays:
            return {"input": arrays["input"] * ~np.isin(np.arange(len(SIGNAL_NAMES)), signals)}

        return cls({"input": evidence}, detector.calibration, mask_signals)

    def __len__(self) -> int:
        return len(next(iter(self.samples.values())))

    def find_active_signals(self) -> list[int]:
        """Return the indices of the signals whose masking changes the samples."""
        masked_samples = (self.mask_signals(self.samples, [signal]) for signal in range(len(SIGNAL_NAMES)))
        return [
            index
            for index, masked in enumerate(masked_samples)
            if any((masked[name] != self.samples[name]).any() for name in masked)
        ]

    def build_value_function(self, signals: list[int]) -> Callable[[NDArray[np.floating]], Matrix]:
        """Return a function that scores a single sample once per coalition: a 0/1 row of which `signals` to keep."""
        return lambda coalitions: self.score(
            concat_arrays(self.mask_signals(self.samples, np.array(signals)[row < 0.5].tolist()) for row in coalitions)
        )


def compute_shap_values(inputs: AttributionInput) -> Attributions:
    """Return the SHAP values of a single sample. They sum to its score minus the score with all signals masked."""
    import shap

    if not (signals := inputs.find_active_signals()):
        return {}
    explainer = shap.KernelExplainer(inputs.build_value_function(signals), np.zeros((1, len(signals))))
    np.random.seed(0)  # shap takes no seed; it uses the global generator
    values = explainer.shap_values(np.ones(len(signals)), nsamples=COALITION_COUNT, l1_reg=False, silent=True)
    return rank_attributions(signals, values)


def compute_lime_weights(inputs: AttributionInput) -> Attributions:
    """Return each signal's coefficient in a local linear model fitted around a single sample."""
    from lime.lime_tabular import LimeTabularExplainer

    if not (signals := inputs.find_active_signals()):
        return {}
    signal_count = len(signals)
    endpoints = np.stack([np.zeros(signal_count), np.ones(signal_count)])
    explainer = LimeTabularExplainer(
        endpoints, "regression", categorical_features=range(signal_count), discretize_continuous=False, random_state=0
    )
    explanation = explainer.explain_instance(
        endpoints[1], inputs.build_value_function(signals), num_features=signal_count, num_samples=2 * COALITION_COUNT
    )
    return rank_attributions(signals, np.array([weight for _, weight in sorted(explanation.local_exp[1])]))


def compute_mean_shap_values(inputs: AttributionInput) -> Attributions:
    """Return each signal's mean absolute SHAP value."""
    per_sample = [
        compute_shap_values(replace(inputs, samples=select_samples(inputs.samples, slice(index, index + 1))))
        for index in range(len(inputs))
    ]
    signals = inputs.find_active_signals()
    return rank_attributions(
        signals,
        np.array([np.mean([abs(values.get(SIGNAL_NAMES[signal], 0)) for values in per_sample]) for signal in signals]),
    )


def compute_permutation_importances(inputs: AttributionInput) -> Attributions:
    """Return the mean absolute change in score when each signal is permuted across samples. Needs no labels."""
    from sklearn.dummy import DummyRegressor
    from sklearn.inspection import permutation_importance

    if not (signals := inputs.find_active_signals()):
        return {}
    sample_indices, scores = np.arange(len(inputs)), inputs.score(inputs.samples)

    # A signal spans many cells, so the permuted table holds the index of the sample that supplies them.
    def score_permutation(_: object, donors: Index, __: object) -> float:
        mixed = dict(inputs.samples)
        for column in np.flatnonzero((donors != sample_indices[:, None]).any(axis=0)):
            masked, donor = inputs.mask_signals(inputs.samples, [signals[column]]), donors[:, column]
            for name, array in inputs.samples.items():
                cells = array != masked[name]
                mixed[name] = np.where(cells | cells[donor], array[donor], mixed[name])
        return -float(np.abs(inputs.score(mixed) - scores).mean())

    donor_table = np.repeat(sample_indices[:, None], len(signals), axis=1)
    result = permutation_importance(
        DummyRegressor(), donor_table, scores, scoring=score_permutation, n_repeats=3, random_state=0
    )
    return rank_attributions(signals, result.importances_mean)


def rank_attributions(signals: list[int], values: NDArray[np.floating]) -> Attributions:
    """Return `values` by signal name, in descending order of magnitude."""
    return {
        SIGNAL_NAMES[signals[index]]: round(float(values[index]), 5)
        for index in np.argsort(-np.abs(values), kind="stable")
    }
