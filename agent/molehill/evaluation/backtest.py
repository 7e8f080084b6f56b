"""Replay history from files or a cluster and report the alerts that it raises. Never writes to a cluster."""

import json
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import polars as pl

from molehill.alerts.builder import AlertCallback
from molehill.alerts.feature_attribution import require_explainers
from molehill.atomic_write import atomic_write, create_private_directory, write_private_text
from molehill.config import Settings
from molehill.detectors.bundle import Bundle
from molehill.detectors.labels import MICROSECOND, GroundTruth, Incident, pseudonymize_incidents
from molehill.documents import AlertDocument
from molehill.evaluation.dataset import Dataset, prepare_dataset
from molehill.evaluation.explanations import ExplanationCollector
from molehill.pipeline.executor import create_executor
from molehill.pipeline.score import score_test_period
from molehill.pipeline.train import load_training_labels, train_bundle
from molehill.pipeline.training_period import TrainingPeriod
from molehill.reporting.backtest_report import write_report
from molehill.reporting.grading import BacktestResult
from molehill.signals.baseline import EXCLUSION_SCHEMA
from molehill.signals.catalog import get_signals_without_data
from molehill.times import DAY


def run_backtest(
    paths: list[Path],
    train_until: datetime,
    output_directory: Path,
    settings: Settings,
    incidents: list[Incident] | None = None,
    *,
    explain: bool = False,
) -> BacktestResult:
    """Train until `train_until`, score the remaining events and write the results to `output_directory`.

    Alerts are graded against `incidents`, else the configured labels, else a CERT directory's answers.
    """
    ground_truth, explanations = GroundTruth.load(settings, paths), ExplanationCollector()
    labels = load_training_labels(settings, lambda: ground_truth.labels)  # empty unless a detector is supervised
    if explain:
        require_explainers()
    with prepare_dataset(paths, train_until, output_directory, settings) as dataset:
        period = dataset.get_training_period(train_until)
        ground_truth = ground_truth.resolve_people(dataset.aggregator.organization, dataset.registry)
        if len(labels) and ground_truth.configured_labels is not None:
            labels = ground_truth.configured_labels
        on_alert = explanations.add_alert if explain else None
        bundle, alerts, risk = train_and_score(dataset, period, labels, on_alert=on_alert)
        if explain:
            explanations.write(output_directory / "explanations.json", dataset.derived_store, period, bundle)

    until = risk.select(pl.col("@timestamp").max()).item()
    if incidents is not None:
        incidents = pseudonymize_incidents(incidents, ground_truth.key)
    elif (incidents := ground_truth.incidents) and settings.labels:
        incidents = [clip_incident(incident, until) for incident in incidents]
    title = ", ".join(path.resolve().name for path in paths) or ", ".join(settings.indices)
    signals_without_data = [signal.plural_label for signal in get_signals_without_data(dataset.activities)]
    outcome = BacktestResult(
        title,
        period.until,
        until,
        risk,
        alerts,
        dataset.event_counts,
        build_report_metadata(settings, bundle),
        signals_without_data,
        incidents,
    )
    write_private_text(output_directory / "alerts.ndjson", "".join(json.dumps(alert) + "\n" for alert in alerts))
    with atomic_write(output_directory / "risk.parquet") as temp_path:
        risk.write_parquet(temp_path, compression_level=1)
    bundle.save(create_private_directory(output_directory / "bundle"))
    write_report(output_directory / "report.html", outcome)
    return outcome


def train_and_score(
    dataset: Dataset,
    period: TrainingPeriod,
    labels: pl.DataFrame,
    bundle: Bundle | None = None,
    on_alert: AlertCallback | None = None,
) -> tuple[Bundle, list[AlertDocument], pl.DataFrame]:
    """Train on `period` unless `bundle` is given, score the later activity, and return the bundle, alerts and risk."""
    derived_store, settings = dataset.derived_store, dataset.aggregator.settings
    if bundle:
        period.build_daily_totals(derived_store, period.complete_until)
    else:
        bundle = train_bundle(derived_store, period, settings, EXCLUSION_SCHEMA.to_frame(), labels)
    executor = create_executor(settings)
    return bundle, *score_test_period(derived_store, period, bundle, dataset.alert_builder, executor, on_alert=on_alert)


def clip_incident(incident: Incident, until: datetime) -> Incident:
    """Clip an incident that ends within a day after `until`, the end of the events, so that it can be graded."""
    return (
        replace(incident, end=until - MICROSECOND) if incident.start < until <= incident.end < until + DAY else incident
    )


def build_report_metadata(settings: Settings, bundle: Bundle) -> dict[str, str]:
    """Return the report's rows on the budget, training period, detectors and bundle."""
    manifest = bundle.manifest
    budget_scope = "for the company" if settings.budget.per == "company" else "per 1,000 people"
    supervision = "with" if any(entry.supervised for entry in manifest.detectors) else "without"
    return {
        "Budget": f"{settings.budget.false_alerts_per_week:g} false alerts a week {budget_scope}",
        "Learnt from": f"{manifest.trained_since} to {manifest.trained_until:%Y-%m-%d}, {supervision} labels",
        "Detectors": ", ".join(entry.name for entry in manifest.detectors),
        "Bundle": bundle.name,
    }
