"""The stages of the hourly cycle, which `cycle.run_stages` puts in order."""

from dataclasses import dataclass
from functools import cached_property

import polars as pl

from molehill.activity import INVALID_SIZE
from molehill.alerts.outages import check_total_outage, find_outages
from molehill.config import Settings
from molehill.detectors.bundle import Bundle, BundleRegistry
from molehill.elastic.client import Cluster, ClusterError
from molehill.elastic.indices import HEALTH_INDEX, ensure_installed
from molehill.errors import MolehillError
from molehill.feedback.kibana_sync import KibanaVerdictSync
from molehill.identity.attributes import MIN_TIME
from molehill.identity.organization import Organization
from molehill.pipeline.aggregate import WindowAggregator
from molehill.pipeline.identity_tracking import track_identities
from molehill.pipeline.incremental import IncrementalPipeline
from molehill.pipeline.incremental_ingest import IncrementalIngester, IngestResult
from molehill.pipeline.rescore import raise_masked_alerts
from molehill.pipeline.training_period import InsufficientHistoryError
from molehill.privacy.retention import run_maintenance
from molehill.publishing.health import (
    LastRun,
    describe_idleness,
    report_late_events,
    write_heartbeat,
)
from molehill.publishing.publisher import Publisher, flush_outbox, raise_on_rejected_documents
from molehill.publishing.rate_limit import apply_rate_limit, get_daily_limit
from molehill.publishing.reconcile import reconcile_clock, reconcile_with_cluster
from molehill.publishing.risk_indices import requeue_deleted_days
from molehill.service.status import list_config_mismatches
from molehill.storage.data_directory import DataDirectory
from molehill.times import DAY

MAX_SKIP_REASONS = 200  # the commonest; logs choose the names of their sources


@dataclass(frozen=True)
class CycleStages:
    """Each stage works up to `run.now`, and records its counts and warnings in `run`."""

    settings: Settings
    data_directory: DataDirectory
    cluster: Cluster
    run: LastRun

    @cached_property
    def organization(self) -> Organization:
        return Organization.from_settings(self.settings, self.cluster)

    @cached_property
    def pipeline(self) -> IncrementalPipeline:
        return IncrementalPipeline(
            self.settings, self.data_directory, WindowAggregator(self.settings, self.organization)
        )

    def reconcile_state(self) -> None:
        """Repair what a restored backup, a deleted index, a wrong clock or a new alias has left inconsistent."""
        organization, retention, now = self.organization, self.settings.retention, self.run.now
        history_start = now - DAY * retention.history_days if retention.enabled else MIN_TIME
        risk_start = now - DAY * retention.risk_days if retention.enabled else MIN_TIME
        ensure_installed(self.cluster)
        self.run.warnings += reconcile_with_cluster(self.cluster, self.data_directory, now, history_start)
        self.run.warnings += reconcile_clock(self.cluster, self.data_directory, now)
        self.run.warnings += requeue_deleted_days(self.cluster, self.data_directory, risk_start.date())
        track_identities(self.data_directory, organization)
        self.pipeline.reset_if_stale(now)

    def apply_retention(self) -> None:
        """Delete what is expired or erased. A failure in the cluster must not stop the scoring."""
        try:
            self.run.warnings += run_maintenance(
                self.settings, self.data_directory, self.cluster, self.pipeline.aggregator, self.run.now
            )
        except ClusterError as error:
            self.run.warnings.append(f"Retention was not applied in the cluster: {error}")

    def ingest_events(self) -> IngestResult:
        """Store the activity of all events that have arrived since the last cycle."""
        ingester = IncrementalIngester.from_settings(
            self.settings, self.cluster, self.organization, self.data_directory
        )
        result = ingester.ingest_new_events(self.run.now)
        if result.extends_history:
            self.pipeline.reset_if_stale(self.run.now)  # rebuilds the baselines
        track_identities(self.data_directory, self.organization)  # again, for the accounts that were just read
        self._record_ingest_stats(result)
        self._report_coverage_gaps(result)
        return result

    def import_verdicts(self) -> None:
        sync = KibanaVerdictSync(self.settings, self.data_directory, self.cluster, self.organization, self.run.now)
        self.run.warnings += sync.sync()

    def aggregate_activity(self) -> None:
        self.pipeline.aggregate_dirty_hours(self.run.until)

    def ensure_bundle(self) -> Bundle | None:
        """Return the active bundle, training the first one if need be, or None while the history is too short."""
        try:
            bundle = self.pipeline.ensure_bundle(self.run.until)
        except InsufficientHistoryError as error:
            if BundleRegistry(self.data_directory.bundle_directory).list_names():
                raise MolehillError(f"Nobody is scored, although there is a bundle. {error}") from None
            self.run.learning = str(error)
            return None
        self.run.warnings += list_config_mismatches(self.settings, bundle)
        return bundle

    def score_windows(self, bundle: Bundle) -> None:
        """Score the days that have changed, and queue as many new alerts as the daily rate limit allows."""
        until = self.run.until
        alert_count = self.pipeline.score_pending_days(bundle, until)
        self.run.alerts_raised = alert_count + raise_masked_alerts(self.pipeline, bundle, until)
        apply_rate_limit(self.data_directory, get_daily_limit(self.settings.budget, bundle.manifest.people), until)

    def flush_outbox(self) -> None:
        flush_outbox(self.cluster, self.data_directory)

    def publish_risk(self, bundle: Bundle) -> None:
        """Write the changed risk documents, and warn if nobody has been scored for days."""
        names = self.organization.list_names(self.data_directory.activity_store.read_registry())
        publisher = Publisher(self.cluster, self.data_directory, self.settings)
        self.run.people_scored = publisher.publish_risk(names, bundle.name, self.run.until)
        if warning := describe_idleness(self.data_directory, self.run.until):
            self.run.is_idle = True
            self.run.warnings.append(warning)

    def report_health(self, ingest_result: IngestResult) -> None:
        """Write the heartbeat, or raise if no new event was usable or the cluster rejected a document."""
        if ingest_result.is_broken:
            reasons = "; ".join(f"{reason} ({count:,})" for reason, count in list(self.run.skipped.items())[:3])
            raise MolehillError(
                f"None of {self.run.events_read:,} new events was understood: {reasons}. Run `molehill check`."
            )
        raise_on_rejected_documents(self.data_directory)
        write_heartbeat(self.cluster, self.data_directory, self.run)

    def _record_ingest_stats(self, result: IngestResult) -> None:
        run, skipped = self.run, result.skipped_counts.sort("events", "source", descending=True)
        run.events_read, run.events_too_late = result.event_count, result.late_count
        run.events_skipped = int(skipped["events"].sum())
        run.skipped = dict(
            skipped.head(MAX_SKIP_REASONS).select(pl.format("{}: {}", "source", "outcome"), "events").rows()
        )
        if event_count := int(result.event_counts.filter(outcome=INVALID_SIZE)["events"].sum()):
            run.warnings.append(f"Events scored as 0 bytes, since their size is invalid: {event_count:,}.")
        run.warnings += result.warnings

    def _report_coverage_gaps(self, result: IngestResult) -> None:
        """Warn of sources that have an outage, and of events that came too late to be scored."""
        run, ingest_counts = self.run, self.data_directory.ingest_counts
        outages = list(find_outages(ingest_counts, run.until))
        run.quiet_sources = [outage.source for outage in outages]
        run.warnings += [*map(str, outages), *check_total_outage(ingest_counts, run.until)]
        self.data_directory.outbox.enqueue(HEALTH_INDEX, [outage.to_notice(run.until) for outage in outages])
        run.warnings += report_late_events(self.data_directory, result.late_count, self.settings.late_hours, run.now)
