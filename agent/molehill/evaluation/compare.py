"""Compare detectors and their variants on one data set."""

import time
from dataclasses import dataclass, field, replace
from datetime import date, datetime, timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import structlog
from pydantic import ValidationError
from sklearn.metrics import average_precision_score

from molehill.alerts.builder import AlertBuilder
from molehill.alerts.feature_attribution import require_explainers
from molehill.atomic_write import write_private_text
from molehill.config import Settings
from molehill.detectors.bundle import Bundle
from molehill.detectors.labels import GroundTruth, Incident, add_label_columns
from molehill.detectors.registry import normalize_detector_names
from molehill.documents import AlertDocument
from molehill.errors import InputError
from molehill.evaluation.dataset import prepare_dataset
from molehill.evaluation.explanations import ExplanationCollector
from molehill.evaluation.ranking_metrics import (
    assign_folds,
    bootstrap_average_precision,
    compute_p_values,
    compute_ranking_metrics,
)
from molehill.pipeline.score import ScoredBlock, score_test_period
from molehill.pipeline.train import get_detector_specs, train_bundle
from molehill.pipeline.training_period import TrainingPeriod
from molehill.reporting.grading import grade_alerts
from molehill.signals.baseline import EXCLUSION_SCHEMA
from molehill.storage.derived_store import CopyOnWriteStore, DerivedStore
from molehill.times import get_midnight

# Sweep key: (config section, detectors that it affects or None for all).
SWEEP_KEYS = {
    "alpha": ("methods", ["lstm-ae"]),
    "bottleneck": ("methods", ["ae-mlp"]),
    "own_past": ("methods", None),
    "tau": ("escalation", None),
    "k": ("escalation", None),
    "gamma": ("escalation", None),
}

log = structlog.get_logger()


def build_variants(settings: Settings, sweeps: list[str]) -> dict[str, Settings]:
    """Return settings by run name: one per detector, and one per detector and sweep value, such as `k=1,2,3`."""
    names, overrides = normalize_detector_names(settings.detectors), []
    for sweep in sweeps:
        key, _, values = (part.strip().lower() for part in sweep.partition("="))
        if key not in SWEEP_KEYS or not values:
            raise InputError(f"--sweep is {sweep!r}; expected KEY=1,2,3, where KEY is one of {', '.join(SWEEP_KEYS)}")
        section, detectors = SWEEP_KEYS[key]
        if detectors and detectors[0] not in names:
            raise InputError(f"--sweep {key} applies only to {detectors[0]}, which is not among the detectors")
        overrides += [(section, detectors or names, key, value.strip()) for value in values.split(",")]
    variants = {}
    for name in names:
        variants[name] = base = settings.model_copy(update={"detectors": [name]})
        for section, affected, key, value in sorted(overrides, key=lambda sweep: sweep[0]):
            if name in affected:
                variants[f"{name} {key}={value}"] = override_setting(base, section, key, value)
    return variants


def override_setting(settings: Settings, section: str, key: str, value: str) -> Settings:
    """Return `settings` with `section.key` set to `value`. An escalation key also selects the `consecutive` policy."""
    old_section = getattr(settings, section)
    values = old_section.model_dump() | {key: value} | ({"policy": "consecutive"} if section == "escalation" else {})
    try:
        return settings.model_copy(update={section: type(old_section)(**values)})
    except ValidationError as error:
        raise InputError(f"--sweep {key} has the value {value!r}: {error.errors()[0]['msg']}") from None


@dataclass(frozen=True)
class RunResult:
    alerts: list[AlertDocument]
    days: pl.DataFrame  # person, day, score, positive: one row per active day after training, sorted by person and day
    training_seconds: float
    scoring_seconds: float


@dataclass(frozen=True)
class ExperimentRunner:
    derived_store: DerivedStore
    training_period: TrainingPeriod
    alert_builder: AlertBuilder
    labels: pl.DataFrame
    _training_cache: dict[str, tuple[Bundle, DerivedStore, float]] = field(default_factory=dict)

    def run_experiment(
        self, settings: Settings, held_out: list[str] | None = None, explanations_path: Path | None = None
    ) -> RunResult:
        """Train without the `held_out` people, then score. If only the escalation policy changed, reuse the bundle."""
        if (key := repr((settings.detectors, settings.methods, held_out))) not in self._training_cache:
            self._training_cache.clear()
            self._training_cache[key] = self._train_bundle(settings, held_out or [])
        bundle, trained_store, training_seconds = self._training_cache[key]
        bundle = replace(bundle, manifest=bundle.manifest.model_copy(update={"escalation": settings.escalation}))
        days: list[pl.DataFrame] = []
        derived_store = CopyOnWriteStore(trained_store)
        explanations = ExplanationCollector()
        start_time = time.process_time()
        alerts, _ = score_test_period(
            derived_store,
            self.training_period,
            bundle,
            self.alert_builder,
            on_alert=explanations.add_alert if explanations_path else None,
            on_block=lambda block: days.append(self._summarize_days(block, bundle.detectors[0].manifest.name)),
        )
        result = RunResult(
            alerts, pl.concat(days).sort("person", "day"), training_seconds, time.process_time() - start_time
        )
        if explanations_path:
            explanations.write(explanations_path, derived_store, self.training_period, bundle)
        return result

    def _summarize_days(self, block: ScoredBlock, detector_name: str) -> pl.DataFrame:
        """Return the rows of `RunResult.days` for `block`."""
        # Published scores are rounded to 0.1, which would make most normal days tie.
        exact_scores = block.signals.hours.get_column(
            f"{detector_name}.score", default=block.step_result.hours["score"]
        )
        hours = add_label_columns(block.signals.hours, self.labels).with_columns(score=exact_scores.cast(pl.Float64))
        by_day = hours.filter(pl.col("hour") >= self.training_period.until).group_by("person", "day")
        return by_day.agg(pl.col("score").max(), positive=pl.col("so_far").any())

    def _train_bundle(self, settings: Settings, held_out: list[str]) -> tuple[Bundle, DerivedStore, float]:
        """Return the trained bundle, the derived tables after training, and the CPU seconds used."""
        # `decided` is date.max, so held-out people still get their own baselines.
        exclusions = [
            (person, self.training_period.start, self.training_period.until.date(), date.max) for person in held_out
        ]
        derived_store = CopyOnWriteStore(self.derived_store)
        labels = self.labels.filter(~pl.col("person").is_in(held_out))
        start_time = time.process_time()
        bundle = train_bundle(
            derived_store,
            self.training_period,
            settings,
            pl.DataFrame(exclusions, EXCLUSION_SCHEMA, orient="row"),
            labels,
        )
        return bundle, derived_store, time.process_time() - start_time


def compare_detectors(
    paths: list[Path],
    train_until: datetime,
    output_directory: Path,
    settings: Settings,
    sweeps: list[str],
    fold_count: int = 0,
    explain: bool = False,
) -> pl.DataFrame:
    """Compare the configured detectors and `sweeps`, write the results to `output_directory` and return the table."""
    settings_by_name = build_variants(settings, sweeps)
    get_detector_specs(settings)
    if not find_spec("matplotlib"):
        raise InputError("Comparing needs matplotlib: pip install 'molehill[explain]'")
    if explain:
        require_explainers()
    if (ground_truth := GroundTruth.load(settings, paths)).labels is None:
        raise InputError("Comparing needs a CERT directory with answers or --labels (CSV: person, start, end, type).")
    with prepare_dataset(paths, train_until, output_directory, settings) as dataset:
        training_period = dataset.get_training_period(train_until)
        ground_truth = ground_truth.resolve_people(dataset.aggregator.organization, dataset.registry)
        labels, incidents = ground_truth.labels, ground_truth.incidents or []
        assert labels is not None
        runner, rows, days = (
            ExperimentRunner(dataset.derived_store, training_period, dataset.alert_builder, labels),
            [],
            {},
        )
        training_insiders = labels.filter(pl.col("start") < training_period.until)["person"].unique()
        incidents = [incident for incident in incidents if incident.person not in training_insiders]
        for name, variant in settings_by_name.items():
            log.info("comparing", detector=name)
            run = runner.run_experiment(
                variant, explanations_path=output_directory / f"{name}.explanations.json" if explain else None
            )
            days[name] = test_days = run.days.filter(~pl.col("person").is_in(training_insiders.implode()))
            if (
                test_days["positive"].n_unique() < 2
                or test_days.group_by("person").agg(pl.any("positive"))["positive"].all()
            ):
                raise InputError(
                    f"After {training_period.until:%Y-%m-%d} there must be both new insiders and ordinary people."
                )
            alerts = [alert for alert in run.alerts if alert["molehill"]["person"] not in training_insiders]
            rows.append({"detector": name} | compute_run_metrics(run, alerts, test_days, incidents, runner, settings))
            if fold_count > 1:
                rows[-1] |= cross_validate(
                    runner, variant, assign_folds(test_days, training_insiders, fold_count), training_insiders
                )
    return write_comparison(output_directory, rows, days)


def compute_run_metrics(
    run: RunResult,
    alerts: list[Any],
    days: pl.DataFrame,
    incidents: list[Incident],
    runner: ExperimentRunner,
    settings: Settings,
) -> dict[str, Any]:
    """Return the alert, ranking and timing metrics of `run`, by column name."""
    start, end = runner.training_period.until, get_midnight(days["day"].sort()[-1]) + timedelta(days=1)
    alert_grade, day_count = grade_alerts(alerts, incidents, start, end), (end - start) / timedelta(days=1)
    allowed_alerts = (
        settings.budget.get_rate_per_person(runner.training_period.person_count)
        * runner.training_period.person_count
        * day_count
        / 7
    )
    return {
        "caught": len(alert_grade.detected),
        "of": len(alert_grade.incident_results),
        "false alerts": len(alert_grade.false_alerts),
        "allowed": allowed_alerts,
        "alerts a day": len(alerts) / day_count,
        "delay days": None if alert_grade.median_delay is None else alert_grade.median_delay / timedelta(days=1),
        **compute_ranking_metrics(days, allowed_alerts),
        "training s": run.training_seconds,
        "scoring s": run.scoring_seconds,
    }


def cross_validate(
    runner: ExperimentRunner, settings: Settings, folds: list[list[str]], training_insiders: pl.Series
) -> dict[str, float]:
    """Return the mean and SD of average precision, scoring each fold with a detector trained on the other people."""
    precisions = []
    for fold in folds:
        days = runner.run_experiment(settings, fold).days.filter(
            pl.col("person").is_in(list(set(fold) - set(training_insiders)))
        )
        if days["positive"].any():
            precisions.append(average_precision_score(days["positive"], days["score"]))
    return {"folds AP": float(np.mean(precisions)), "folds AP sd": float(np.std(precisions))}


def write_comparison(output_directory: Path, rows: list[dict[str, Any]], days: dict[str, pl.DataFrame]) -> pl.DataFrame:
    """Add intervals and p-values to `rows`, write comparison.csv and comparison.png, and return the table."""
    from molehill.evaluation.plots import write_plots

    resampled = {name: bootstrap_average_precision(scored_days) for name, scored_days in days.items()}
    best_name = max(rows, key=lambda row: row["day AP"])["detector"]
    for row in rows:
        name = row["detector"]
        row["day AP low"], row["day AP high"] = np.percentile(resampled[name], [2.5, 97.5])
        row |= compute_p_values(days[name], resampled[name], days[best_name], resampled[best_name])
    table = pl.DataFrame(rows, infer_schema_length=None).with_columns(pl.selectors.float().round(3))
    write_private_text(output_directory / "comparison.csv", table.write_csv())
    write_plots(output_directory / "comparison.png", table, days)
    return table
