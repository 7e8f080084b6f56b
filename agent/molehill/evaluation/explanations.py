"""Write feature attributions for a backtest's alerts and detectors."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from molehill.alerts.feature_attribution import (
    AttributionInput,
    compute_lime_weights,
    compute_mean_shap_values,
    compute_permutation_importances,
    compute_shap_values,
)
from molehill.atomic_write import write_private_text
from molehill.detectors.bundle import Bundle, FittedDetector
from molehill.detectors.inference import DetectorInput
from molehill.detectors.inputs import Index
from molehill.detectors.onnx_model import Matrix
from molehill.documents import DOCUMENT_FORMAT, AlertDocument, Document
from molehill.pipeline.training_period import TrainingPeriod
from molehill.signals.baseline import EXCLUSION_SCHEMA
from molehill.signals.compute import Signals
from molehill.storage.derived_store import DerivedStore
from molehill.times import DAY

TOP_SAMPLE_COUNT, RANDOM_SAMPLE_COUNT = 30, 70


@dataclass(frozen=True)
class ExplanationCollector:
    alerts: list[Document] = field(default_factory=list)

    def add_alert(self, alert: AlertDocument, attribution_input: AttributionInput) -> None:
        identifiers = {
            "alert": alert["event"]["id"],
            "person": alert["user"]["name"],
            "detector": alert["rule"]["name"],
        }
        self.alerts.append(
            identifiers
            | {"shap": compute_shap_values(attribution_input), "lime": compute_lime_weights(attribution_input)}
        )

    def write(self, path: Path, derived_store: DerivedStore, period: TrainingPeriod, bundle: Bundle) -> None:
        """Write attributions to `path`, evaluating detectors on the largest block of the first 14 scored days."""
        blocks = period.list_blocks(derived_store, period.scored_since, period.scored_since + DAY * 14)
        block_signals = filter(
            None, (period.compute_block_signals(derived_store, block, EXCLUSION_SCHEMA.to_frame()) for block in blocks)
        )
        signals, detectors = max(block_signals, key=lambda signals: len(signals.hours)), {}
        for detector in bundle.detectors:
            attribution_input = sample_attribution_input(detector, derived_store, signals)
            detectors[detector.manifest.name] = {
                "shap_summary": compute_mean_shap_values(attribution_input),
                "permutation_importance": compute_permutation_importances(attribution_input),
            }
        report = {"format": DOCUMENT_FORMAT, "bundle": bundle.name, "detectors": detectors, "alerts": self.alerts}
        write_private_text(path, json.dumps(report, indent=2) + "\n")


def sample_attribution_input(
    detector: FittedDetector, derived_store: DerivedStore, signals: Signals
) -> AttributionInput:
    """Return the top-scoring samples and a random selection, since nearly all samples score low."""

    def select_indices(scores: Matrix) -> Index:
        return np.union1d(
            np.argsort(scores)[-TOP_SAMPLE_COUNT:],
            np.random.default_rng(0).integers(len(scores), size=RANDOM_SAMPLE_COUNT),
        )

    if detector.manifest.is_learner:
        detector_input = DetectorInput.from_spec(detector.manifest, derived_store, signals)
        levels = detector_input.compute_levels(detector.evidence, np.arange(len(detector_input.samples.rows)))
        return AttributionInput.from_learner(detector, detector_input.build_batch(select_indices(levels)))
    evidence = np.maximum(detector.evidence(signals.get_hourly_surprisal(detector.manifest.reads)), 0)
    return AttributionInput.from_evidence(detector, evidence[select_indices(detector.calibration(evidence))])
