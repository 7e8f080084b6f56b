"""Ablation of the default detection: the same history and injected scenarios, with one component removed at a time.

Each variant is trained separately. All are then replayed together, on baselines that exclude the default's cases.
"""

import argparse
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from molehill.config import load_settings
from molehill.detectors import burst, drift, tail_correction
from molehill.detectors.labels import read_incidents
from molehill.evaluation.drill.dataset import open_drill_dataset
from molehill.evaluation.drill.injection import inject_scenarios
from molehill.evaluation.drill.results import grade_assignments
from molehill.evaluation.drill.runner import replay_drill_period
from molehill.evaluation.drill.scenario import load_scenarios
from molehill.pipeline.train import train_bundle
from molehill.reporting.grading import grade_alerts
from molehill.signals.baseline import EXCLUSION_SCHEMA
from molehill.signals.catalog import SIGNALS
from molehill.storage.derived_store import CopyOnWriteStore
from molehill.times import HOUR


def build_weight_patches(factors):
    """Return the patches that multiply each signal's weight by its entry in `factors`."""
    factors = np.asarray(factors, np.float32)
    capped = np.minimum(burst.HARM_WEIGHTS * factors, 1) / np.minimum(burst.HARM_WEIGHTS, 1)
    return [
        (burst, "HARM_WEIGHTS", burst.HARM_WEIGHTS * factors),
        (drift, "DRIFT_WEIGHTS", drift.DRIFT_WEIGHTS * capped),
    ]


DEFAULT_DETECTORS = ["burst", "drift"]
VARIANTS = {
    "default": (DEFAULT_DETECTORS, []),
    "without drift": (["burst"], []),
    "without burst": (["drift"], []),
    "without takeovers": (DEFAULT_DETECTORS, build_weight_patches([name != "takeovers" for name in SIGNALS])),
    "without odd_visits": (DEFAULT_DETECTORS, build_weight_patches([name != "odd_visits" for name in SIGNALS])),
    "no harm under 1": (
        DEFAULT_DETECTORS,
        build_weight_patches(np.maximum(burst.HARM_WEIGHTS, 1) / burst.HARM_WEIGHTS),
    ),
    "only the strongest family": (
        DEFAULT_DETECTORS,
        [(burst, "BURST", replace(burst.BURST, agreement=0)), (drift, "DRIFT", replace(drift.DRIFT, agreement=0))],
    ),
    "no tempering of long tails": (DEFAULT_DETECTORS, [(tail_correction, "MIN_TAIL_SLOPE", 1)]),
    "no excuse for a busy day": (DEFAULT_DETECTORS, [(drift, "VOLUME_DISCOUNTS", drift.VOLUME_DISCOUNTS * 0)]),
    "restless signals in full": (DEFAULT_DETECTORS, [(drift, "MAX_COMMON_DRIFT", 1000)]),
    "duties in full": (DEFAULT_DETECTORS, [(drift, "DRIFT_WEIGHTS", np.minimum(burst.HARM_WEIGHTS, 1))]),
    "with iforest": ([*DEFAULT_DETECTORS, "iforest"], []),
}


def train_variant(dataset, settings, detectors, patches):
    with ExitStack() as stack:
        for patch_arguments in patches:
            stack.enter_context(patch.object(*patch_arguments))
        return train_bundle(
            dataset.derived_store,
            dataset.training_period,
            settings.model_copy(update={"detectors": detectors}),
            EXCLUSION_SCHEMA.to_frame(),
        )


def format_grade(alerts, incidents, dataset):
    if not incidents:
        return f"{len(alerts):3} alerts"
    documents = [{"@timestamp": (hour + HOUR).isoformat(), "user": {"name": name}} for name, hour in alerts.rows()]
    result = grade_alerts(documents, incidents, dataset.training_period.until, dataset.end)
    return f"{len(result.detected):3} of {len(result.incident_results)} caught, {len(result.false_alerts):3} false"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="a CERT directory or a file of events")
    parser.add_argument("train_until", type=lambda day: datetime.fromisoformat(day).replace(tzinfo=UTC))
    parser.add_argument("--config", type=Path)
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--seed", type=int, default=1000)
    options = parser.parse_args()
    settings = load_settings(options.config)
    scenario_runs = [(scenario, 1) for scenario in load_scenarios()] * options.repeats
    with (
        TemporaryDirectory() as temp_directory,
        open_drill_dataset([options.path], options.train_until, Path(temp_directory), settings) as dataset,
    ):
        bundles = [train_variant(dataset, settings, *variant) for variant in VARIANTS.values()]
        baseline_alerts = replay_drill_period(dataset, CopyOnWriteStore(dataset.derived_store), bundles)
        detected_counts = np.zeros(len(bundles), int)
        injected_count = 0
        for injection in inject_scenarios(
            dataset.profiles, scenario_runs, dataset.training_period.until, dataset.end, options.seed
        ):
            pairs = zip(
                replay_drill_period(dataset, dataset.apply_injection(injection), bundles), baseline_alerts, strict=True
            )
            detected_counts += [grade_assignments(injection.assignments, *pair)["hours"].count() for pair in pairs]
            injected_count += len(injection.assignments)
    incidents = read_incidents(options.path)
    for name, alerts, detected_count in zip(VARIANTS, baseline_alerts, detected_counts, strict=True):
        print(
            f"{name:28}{format_grade(alerts, incidents, dataset)}; "
            f"{detected_count / injected_count:.0%} of {injected_count} stories"
        )


if __name__ == "__main__":
    main()
