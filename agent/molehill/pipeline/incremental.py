"""Keep the agent's derived tables in step with stored activity: aggregate, train and score what has changed."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial

import polars as pl
import structlog

from molehill.alerts.builder import AlertBuilder
from molehill.config import Settings
from molehill.console import track_progress
from molehill.detectors.bundle import Bundle, BundleRegistry
from molehill.errors import InputError
from molehill.feedback.decisions import Feedback
from molehill.pipeline.aggregate import WindowAggregator
from molehill.pipeline.executor import create_executor
from molehill.pipeline.score import ScoredBlock, Scorer, build_prior_alerts, list_daily_blocks
from molehill.pipeline.train import load_training_labels, train_bundle
from molehill.pipeline.training_period import (
    MIN_TRAINING_DAYS,
    InsufficientHistoryError,
    TrainingPeriod,
    get_earliest_training_day,
)
from molehill.storage.data_directory import DataDirectory
from molehill.storage.derived_store import Table
from molehill.storage.metadata import MetadataKey
from molehill.times import DAY, floor_to_hour, get_midnight, list_hours

log = structlog.get_logger()


def collect_labels(settings: Settings, feedback: Feedback) -> pl.DataFrame:
    """Return the configured labels and the true-positive verdicts. Only supervised detectors use them."""
    verdict_labels = feedback.get_labels()
    return pl.concat(
        [load_training_labels(settings, lambda: verdict_labels if len(verdict_labels) else None), verdict_labels]
    ).unique(maintain_order=True)


@dataclass(frozen=True)
class IncrementalPipeline:
    settings: Settings
    data_directory: DataDirectory
    aggregator: WindowAggregator

    def reset_if_stale(self, now: datetime) -> None:
        """Clear the derived store and mark stored hours dirty if the fingerprint has changed or data is missing."""
        data_directory, checkpoint = self.data_directory, self.data_directory.state_database.checkpoint
        has_missing_data = checkpoint.history_start and not (
            data_directory.derived_store.list_days(Table.HOURS)
            and BundleRegistry(data_directory.bundle_directory).list_names()
        )
        if (
            has_missing_data
            or not checkpoint.read_until
            or checkpoint.fingerprint != self._compute_fingerprint(checkpoint.read_until)
        ):
            data_directory.state_database.update_checkpoint(fingerprint=None, history_start=None)
            data_directory.derived_store.clear()
            since = get_earliest_training_day(min(checkpoint.scored_until or checkpoint.live_from or now, now))
            if days := [day for day in data_directory.activity_store.list_days() if day >= since]:
                log.info("rebuilding windows and baselines from stored activity")
                data_directory.state_database.mark_hours_dirty(list_hours(days))
        if checkpoint.read_until and checkpoint.read_until > now + DAY:
            # An earlier run's clock was wrong, so `read_until` is invalid.
            data_directory.state_database.update_checkpoint(read_until=None)

    def aggregate_dirty_hours(self, until: datetime) -> None:
        """Aggregate the dirty hours before `until`, and record the first day that needs rescoring."""
        state_database = self.data_directory.state_database
        if read_until := state_database.checkpoint.read_until:
            state_database.update_checkpoint(fingerprint=self._compute_fingerprint(read_until))
        if hours := state_database.get_dirty_hours(until):
            days = [
                state_database.checkpoint.unscored_since,
                self.aggregator.aggregate_hours(
                    self.data_directory.derived_store, self.data_directory.activity_store, hours
                ),
            ]
            state_database.mark_hours_aggregated(until, unscored_since=min(filter(None, days), default=None))

    def ensure_bundle(self, until: datetime) -> Bundle:
        """Return the active bundle, training one if there is none. On a new derived store, build daily totals first."""
        state_database = self.data_directory.state_database
        derived_store = self.data_directory.derived_store
        bundle_registry = BundleRegistry(self.data_directory.bundle_directory)
        checkpoint, bundle = state_database.checkpoint, bundle_registry.load_active()
        if bundle and checkpoint.history_start:
            return bundle
        live_from = checkpoint.live_from or until
        try:
            period = TrainingPeriod.from_store(derived_store, min(checkpoint.scored_until or live_from, until))
        except InsufficientHistoryError:
            # The cluster no longer has enough history from before the loss of the data directory.
            period = TrainingPeriod.from_store(derived_store, until)
            live_from = max(live_from, get_midnight(period.start + DAY * (MIN_TRAINING_DAYS - 7)))
        state_database.update_checkpoint(live_from=live_from)
        prior_alerts = build_prior_alerts(state_database.get_prior_alerts(shadow=self.settings.shadow))
        feedback = Feedback.load(self.data_directory)
        since = max(checkpoint.scored_since or period.scored_since, period.start)
        if bundle is None:
            bundle = train_bundle(
                derived_store,
                period,
                self.settings,
                feedback.get_exclusions(prior_alerts),
                collect_labels(self.settings, feedback),
            )
            bundle_registry.activate(bundle)
        else:
            period.build_daily_totals(derived_store, since, partial(feedback.get_exclusions, prior_alerts))
        state_database.update_checkpoint(
            history_start=period.start, scored_since=since, unscored_since=since, built_up=False
        )
        return bundle

    def score_pending_days(self, bundle: Bundle, until: datetime) -> int:
        """Score in order from the first changed day, and return the number of new alerts."""
        state_database, derived_store = self.data_directory.state_database, self.data_directory.derived_store
        checkpoint = state_database.checkpoint
        shadow = self.settings.shadow
        horizon = timedelta(hours=self.settings.late_hours)
        assert checkpoint.scored_since and checkpoint.live_from
        if not checkpoint.unscored_since:
            state_database.update_checkpoint(scored_until=until)
            return 0

        open_from = min(checkpoint.scored_until, until) - horizon if checkpoint.scored_until else checkpoint.live_from
        since = max(checkpoint.unscored_since, checkpoint.scored_since)
        publish_since = max(since, open_from.date() - DAY) if checkpoint.scored_until else since
        if checkpoint.built_up:  # a new derived store must accumulate risk and evidence from the start
            since = publish_since
        last_active = min(until.date(), max(derived_store.list_days(Table.HOURS)))

        def store_alerts(block: ScoredBlock) -> None:
            state_database.add_alerts(block.alerts, "shadow" if shadow else "new")
            for alert in block.alerts:
                log.info("would alert" if shadow else "alert", id=alert["event"]["id"])

        scorer = replace(self.create_scorer(bundle), executor=create_executor(self.settings), on_block=store_alerts)
        blocks = track_progress(list_daily_blocks(since, last_active + DAY * 2), "Scoring")
        new_alerts = scorer.score_blocks(blocks, state_database.get_prior_alerts(shadow=shadow), open_from)
        unpublished_since = min(publish_since, checkpoint.unpublished_since or publish_since)
        state_database.update_checkpoint(
            scored_until=until, unscored_since=None, unpublished_since=unpublished_since, built_up=True
        )
        return len(new_alerts)

    def create_scorer(self, bundle: Bundle) -> Scorer:
        """Return a scorer for the data directory that runs in this process."""
        checkpoint = self.data_directory.state_database.checkpoint
        alert_builder = AlertBuilder.from_registry(
            self.aggregator.settings, self.aggregator.organization, self.data_directory.activity_store.read_registry()
        )
        assert checkpoint.history_start and checkpoint.live_from
        derived_store, feedback = self.data_directory.derived_store, Feedback.load(self.data_directory)
        return Scorer(
            derived_store, bundle, alert_builder, checkpoint.history_start, checkpoint.live_from, feedback=feedback
        )

    def _compute_fingerprint(self, until: datetime) -> str:
        return self.aggregator.compute_fingerprint(until, self.data_directory.activity_store.read_registry())


def aggregate_store(settings: Settings, data_directory: DataDirectory) -> datetime:
    """Aggregate stored activity into the derived store. Return the end of the last whole hour read."""
    with data_directory.acquire_lock():
        return aggregate_until_checkpoint(
            IncrementalPipeline(settings, data_directory, WindowAggregator.from_settings(settings))
        )


def score_store(settings: Settings, data_directory: DataDirectory) -> int:
    """Score the unscored hours and return the number of new alerts. The agent's next cycle delivers them."""
    with data_directory.acquire_lock():
        pipeline = IncrementalPipeline(settings, data_directory, WindowAggregator.from_settings(settings))
        until = aggregate_until_checkpoint(pipeline)
        alert_count = pipeline.score_pending_days(pipeline.ensure_bundle(until), until)
        if data_directory.state_database.get_metadata(MetadataKey.FILES_ONLY):
            # Rebuild the baselines once the cluster's history is read.
            data_directory.state_database.invalidate_derived_tables()
        return alert_count


def aggregate_until_checkpoint(pipeline: IncrementalPipeline) -> datetime:
    """Aggregate up to the checkpoint's `read_until`, rounded down to the hour, and return that time."""
    if (read_until := pipeline.data_directory.state_database.checkpoint.read_until) is None:
        raise InputError(f"{pipeline.data_directory.path} holds no history yet. Run the backfill job first.")
    pipeline.reset_if_stale(read_until)
    pipeline.aggregate_dirty_hours(until := floor_to_hour(read_until))
    return until
