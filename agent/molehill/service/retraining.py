"""Train a new bundle beside the agent, check it against the budget, and activate it or roll back."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import structlog

from molehill.alerts.builder import AlertBuilder
from molehill.config import Settings
from molehill.detectors.bundle import Bundle, BundleRegistry, FittedDetector
from molehill.detectors.registry import normalize_detector_names
from molehill.detectors.thresholds import MATURE_DAYS
from molehill.documents import AlertDocument
from molehill.errors import InputError, MolehillError
from molehill.feedback.audit import Decision, list_decisions
from molehill.feedback.decisions import Feedback
from molehill.pipeline.aggregate import WindowAggregator
from molehill.pipeline.incremental import collect_labels
from molehill.pipeline.score import Scorer, build_prior_alerts
from molehill.pipeline.train import prepare_training
from molehill.pipeline.training_period import TrainingPeriod, get_earliest_training_day
from molehill.risk.leaver_rule import AFTER_LEAVING
from molehill.service.repair import is_readable, may_indicate_corruption
from molehill.service.status import list_config_mismatches
from molehill.storage.data_directory import DataDirectory, delete_temp_directories
from molehill.storage.derived_store import DerivedStore, ParquetStore
from molehill.storage.metadata import MetadataKey
from molehill.times import DAY, floor_to_hour, get_midnight, list_hours

VALIDATION_DAYS = 28
BUDGET_FACTOR, BUDGET_MARGIN = 3, 4  # a small budget is overrun by chance, and by real insiders

SHORT_HISTORY, SHORT_HISTORY_INTERVAL = DAY * MATURE_DAYS, DAY * 3  # a short history gives conservative thresholds

log = structlog.get_logger()


def mark_drill_trained(bundle: Bundle, scenario_names: list[str]) -> Bundle:
    return replace(bundle, manifest=bundle.manifest.model_copy(update={"drill_stories": scenario_names}))


def get_reusable_detectors(
    bundle_registry: BundleRegistry, settings: Settings
) -> tuple[list[FittedDetector], list[str]]:
    """Return the active drill-trained detectors that are still configured, and their scenario names.

    Both are empty if `settings.labels` is set: real labels take precedence.
    """
    try:
        bundle = bundle_registry.load_active()
    except MolehillError:  # training replaces a corrupt bundle
        return [], []
    if bundle is None or not bundle.manifest.drill_stories or settings.labels:
        return [], []
    manifest, configured_names = bundle.manifest, normalize_detector_names(settings.detectors)
    if not (
        reusable := [
            detector
            for detector in bundle.detectors
            if detector.manifest.supervised and detector.manifest.name in configured_names
        ]
    ):
        return [], []
    is_same_config = (
        set(configured_names) == {entry.name for entry in manifest.detectors} and manifest.options == settings.methods
    )
    if not (
        is_same_config
        and math.isclose(manifest.false_alerts_per_person_week, settings.budget.get_rate_per_person(manifest.people))
    ):
        raise InputError(
            f"{reusable[0].manifest.name} was drill-trained for other `detectors`, "
            "`budget` or `methods` than the config's. "
            "Renew it with `molehill drill --train`, or take it out of `detectors`."
        )
    return reusable, manifest.drill_stories


def check_against_budget(
    bundle: Bundle,
    derived_store: DerivedStore,
    period: TrainingPeriod,
    alert_builder: AlertBuilder,
    prior_alerts: list[AlertDocument],
    feedback: Feedback,
) -> None:
    """Raise `MolehillError` if `bundle` would have opened far more cases than budgeted, beyond `prior_alerts`."""
    manifest, until = bundle.manifest, period.complete_until
    since = max(until - DAY * VALIDATION_DAYS, manifest.calibrated_since)
    scorer = Scorer(derived_store, bundle, alert_builder, period.start, get_midnight(since), feedback=feedback)
    alerts = scorer.score_blocks(period.list_blocks(derived_store, since, until), [*prior_alerts], scorer.live_from)
    alert_fields = [alert["molehill"] for alert in alerts if alert["rule"]["name"] != AFTER_LEAVING]
    alerted_count = len({alert["person"] for alert in alert_fields if alert["sequence"] == 1})
    allowed_count = manifest.false_alerts_per_person_week * manifest.people * (until - since).days / 7
    if alerted_count > BUDGET_FACTOR * allowed_count + BUDGET_MARGIN:
        raise MolehillError(
            f"The new bundle is not activated: since {since} it would have alerted on {alerted_count} more people, "
            f"where the budget allows {allowed_count:.2g}. `molehill train --force` activates it anyway."
        )


def train_on_store(
    settings: Settings,
    data_directory: DataDirectory,
    until: datetime | None,
    *,
    force: bool = False,
    reason: str = "none given",
) -> Bundle:
    """Train a bundle and activate it; the agent may be running. Unless `force`, it must meet the alert budget."""
    force_decision = Decision("force", [], reason)  # validates `reason` before training starts
    with data_directory.acquire_lock("training"):
        until = until or data_directory.state_database.checkpoint.read_until
        if until is None:
            raise InputError(
                f"{data_directory.path} holds no history yet. Run `molehill run` or `molehill backfill` first."
            )
        until, bundle_registry = floor_to_hour(until), BundleRegistry(data_directory.bundle_directory)
        carried_detectors, scenarios = get_reusable_detectors(bundle_registry, settings)
        delete_temp_directories(data_directory, ".training-*")
        with (
            TemporaryDirectory(prefix=".training-", dir=data_directory.path) as temp_directory,
            report_corruption(data_directory),
        ):
            derived_store, aggregator = ParquetStore(Path(temp_directory)), WindowAggregator.from_settings(settings)
            hours = list_hours(
                [day for day in data_directory.activity_store.list_days() if day >= get_earliest_training_day(until)]
            )
            aggregator.aggregate_hours(
                derived_store, data_directory.activity_store, [hour for hour in hours if hour < until]
            )
            training_period = TrainingPeriod.from_store(derived_store, until)
            prior_alerts = data_directory.state_database.get_prior_alerts(shadow=settings.shadow)
            feedback = Feedback.load(data_directory)
            excluded_days = feedback.get_exclusions(build_prior_alerts(prior_alerts))
            labels = feedback.get_labels() if carried_detectors else collect_labels(settings, feedback)
            build_bundle = prepare_training(derived_store, training_period, settings, excluded_days, labels)
            bundle = mark_drill_trained(build_bundle(settings.budget, carried_detectors), scenarios)
            if bundle_registry.list_names() and not force:
                registry = data_directory.activity_store.read_registry()
                alert_builder = AlertBuilder.from_registry(settings, aggregator.organization, registry)
                check_against_budget(bundle, derived_store, training_period, alert_builder, prior_alerts, feedback)
        if data_directory.state_database.checkpoint.live_from is None:
            data_directory.state_database.update_checkpoint(live_from=until)
        if force:
            replace(force_decision, subjects=[bundle.name]).record(data_directory)
        bundle_registry.activate(bundle)
        data_directory.state_database.set_metadata(MetadataKey.RETRAINING, {"at": until.isoformat(), "error": None})
        if settings.retention.enabled:
            bundle_registry.prune(until.date() - DAY * settings.retention.history_days)
        return bundle


def retrain_if_due(settings: Settings, data_directory: DataDirectory) -> Bundle | None:
    """Retrain if due by the agent's `read_until`; the check is cheap. A failure is retried a day later."""
    with data_directory.translate_storage_errors():
        until = data_directory.state_database.checkpoint.read_until
        if not (settings.retraining.enabled and until and is_retraining_due(settings, data_directory, until)):
            return None
        try:
            bundle = train_on_store(settings, data_directory, until)
        except MolehillError as error:
            data_directory.state_database.set_metadata(
                MetadataKey.RETRAINING, {"at": until.isoformat(), "error": f"Retraining failed. {error}"}
            )
            raise
    log.info("retrained", bundle=bundle.name)
    return bundle


def is_retraining_due(settings: Settings, data_directory: DataDirectory, until: datetime) -> bool:
    interval = DAY * settings.retraining.every_days
    last_attempt = data_directory.state_database.get_metadata(MetadataKey.RETRAINING)

    def is_recent(timestamp: str | None, max_age: timedelta) -> bool:
        return bool(timestamp and timedelta() <= until - datetime.fromisoformat(timestamp) < max_age)

    if last_attempt and last_attempt["error"] and is_recent(last_attempt["at"], DAY):
        return False
    try:
        bundle = BundleRegistry(data_directory.bundle_directory).load_active()
    except MolehillError:
        return True
    if bundle is None or any(
        is_recent(decision.detail["read_until"], interval) for decision in list_decisions(data_directory, "rollback")
    ):
        return False
    manifest = bundle.manifest
    has_short_history = manifest.trained_until.date() - manifest.trained_since < SHORT_HISTORY
    period = min(interval, SHORT_HISTORY_INTERVAL) if has_short_history else interval
    # A bundle from a later time was trained under a wrong clock, and would otherwise stay until then.
    return bool(list_config_mismatches(settings, bundle)) or abs(until - manifest.trained_until) >= period


def roll_back_bundle(data_directory: DataDirectory, reason: str) -> Bundle:
    """Activate the previous bundle. Retraining pauses for one interval, or it would produce a similar bundle."""
    with data_directory.acquire_lock("training"):
        bundle_registry = BundleRegistry(data_directory.bundle_directory)
        until = data_directory.state_database.checkpoint.read_until
        decision = Decision(
            "rollback", bundle_registry.list_names()[-1:], reason, {"read_until": until and until.isoformat()}
        )
        previous_bundle = bundle_registry.roll_back()
        decision.record(data_directory)
        return previous_bundle


@contextmanager
def report_corruption(data_directory: DataDirectory) -> Iterator[None]:
    """On an error caused by a corrupt activity file, request a repair: only the agent may modify the store."""
    try:
        yield
    except BaseException as error:
        if may_indicate_corruption(error):
            for path in data_directory.activity_store.directory.rglob("*.parquet"):
                if not is_readable(path):
                    data_directory.state_database.set_metadata(MetadataKey.CORRUPTION_SUSPECTED, True)
                    raise MolehillError(f"{path} is damaged. The next `molehill run` mends it.") from error
        raise
