"""The hourly cycle: the order of its stages, and what happens when one fails."""

import time
from contextlib import suppress
from datetime import datetime

import structlog

from molehill.config import Settings
from molehill.elastic.client import Cluster
from molehill.elastic.indices import ensure_installed
from molehill.errors import MolehillError
from molehill.publishing.health import (
    LastRun,
    write_heartbeat,
)
from molehill.publishing.publisher import flush_outbox
from molehill.service.repair import may_indicate_corruption, repair_data_directory
from molehill.service.stages import CycleStages
from molehill.storage.data_directory import DataDirectory
from molehill.storage.metadata import MetadataKey

log = structlog.get_logger()


def run_stages(stages: CycleStages) -> None:
    """Take new events through to the cluster. Every stage is idempotent and safe to interrupt."""
    stages.reconcile_state()
    stages.apply_retention()
    ingest_result = stages.ingest_events()  # events -> activity
    stages.import_verdicts()  # Kibana -> decisions
    stages.aggregate_activity()  # activity -> windows
    bundle = stages.ensure_bundle()  # signals -> bundle, on the first run
    if bundle:
        stages.score_windows(bundle)  # windows -> signals -> evidence -> risk and explained alerts
    stages.flush_outbox()  # outbox -> cluster
    if bundle:
        stages.publish_risk(bundle)
    stages.report_health(ingest_result)


def run_cycle(settings: Settings, data_directory: DataDirectory, now: datetime) -> LastRun:
    """Ingest up to `now`, and score the completed hours. The caller holds the data directory's lock."""
    run, started_at = LastRun(now=now), time.monotonic()
    data_directory.initialize()
    try:
        with Cluster(settings.elasticsearch) as cluster, data_directory.translate_storage_errors():
            run_stages_with_repair(settings, data_directory, cluster, run)
    except BaseException as error:
        run.error = str(error) or type(error).__name__
        if isinstance(error, Exception):
            report_failure(settings, data_directory, run)
        raise
    finally:
        run.seconds = round(time.monotonic() - started_at, 2)
        for warning in run.warnings:
            log.warning(warning)
        # A failure to record the run must not hide the error that caused it.
        with suppress(*[MolehillError] if run.error else []), data_directory.translate_storage_errors():
            data_directory.state_database.set_metadata(MetadataKey.LAST_RUN, run.model_dump(mode="json"))
    log.info("cycle done", **run.model_dump(mode="json", exclude_none=True, exclude={"warnings"}))
    return run


def run_stages_with_repair(settings: Settings, data_directory: DataDirectory, cluster: Cluster, run: LastRun) -> None:
    """Run the stages. After an error that suggests corruption, repair the data directory and retry once."""
    try:
        if data_directory.state_database.get_metadata(MetadataKey.CORRUPTION_SUSPECTED):
            run.warnings += repair_data_directory(data_directory, run.now.date())
        run_stages(CycleStages(settings, data_directory, cluster, run))
    except BaseException as error:
        if not (
            may_indicate_corruption(error) and (repairs := list(repair_data_directory(data_directory, run.now.date())))
        ):
            raise
        run.warnings = repairs
        run_stages(CycleStages(settings, data_directory, cluster, run))


def report_failure(settings: Settings, data_directory: DataDirectory, run: LastRun) -> None:
    """After a failure, make one attempt to flush the outbox and write a heartbeat with `run.error`."""
    no_retry_config = settings.elasticsearch.model_copy(update={"retries": 0})
    with suppress(MolehillError), data_directory.translate_storage_errors(), Cluster(no_retry_config) as cluster:
        ensure_installed(cluster)
        with suppress(MolehillError), data_directory.translate_storage_errors():
            flush_outbox(cluster, data_directory)
        if data_directory.state_database.checkpoint.recovered:  # or it might replace the heartbeat that recovery needs
            write_heartbeat(cluster, data_directory, run)
