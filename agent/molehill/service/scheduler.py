"""Run the cycle at startup, and then shortly after every full hour."""

import sys
import traceback
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from threading import Lock

import structlog
from apscheduler.schedulers.blocking import BlockingScheduler
from apscheduler.triggers.cron import CronTrigger

from molehill.config import Settings
from molehill.detectors.registry import normalize_detector_names
from molehill.errors import InputError, MolehillError
from molehill.pipeline.spark import stop_spark_context
from molehill.service.cycle import run_cycle
from molehill.service.monitoring import Metrics, start_monitoring_server
from molehill.service.processes import ShutdownHandler, retrain_in_subprocess
from molehill.storage.data_directory import DataDirectory

HOURLY_TRIGGER = CronTrigger(minute=3, timezone=UTC)  # by then, most of the hour's events have arrived
RETRY_MINUTES = (1, 2, 5, 10)

log = structlog.get_logger()


def compute_next_start(started_at: datetime, ended_at: datetime, failure_count: int) -> datetime:
    """Return the start of the next cycle, with backoff after failures. That cycle also processes any missed hours."""
    due: datetime = HOURLY_TRIGGER.get_next_fire_time(None, started_at + timedelta(seconds=1))
    if failure_count:
        return ended_at + timedelta(minutes=RETRY_MINUTES[:failure_count][-1])
    return max(due, ended_at)


class CycleScheduler:
    """Each cycle schedules the next, as APScheduler would skip a recurring job whose last run has not finished."""

    def __init__(self, settings: Settings, shutdown_handler: ShutdownHandler) -> None:
        self.settings, self.shutdown_handler = settings, shutdown_handler
        self.scheduler = BlockingScheduler(timezone=UTC)
        self.metrics = Metrics()
        self.failure_count = 0
        self.training_lock = Lock()

    def run_forever(self) -> None:
        """Run cycles until the process is stopped. The caller holds the data directory's lock."""
        # Again, since importing Polars installs a SIGINT handler that leaves a waiting thread asleep.
        self.shutdown_handler.install_signal_handlers()
        normalize_detector_names(self.settings.detectors)  # validate the names now, not at the next training
        start_monitoring_server(self.settings.monitoring, self.metrics)
        self.schedule_job(lambda: self.execute_cycle(is_first=True))
        self.scheduler.start()

    def schedule_job(self, job: Callable[[], None], run_at: datetime | None = None) -> None:
        self.scheduler.add_job(
            job, "date", run_date=run_at, misfire_grace_time=None
        )  # by default, a job 1 s late is skipped

    def execute_cycle(self, *, is_first: bool = False) -> None:
        started_at = datetime.now(UTC)
        try:
            data_directory = DataDirectory.from_settings(self.settings)
            with self.metrics.track_cycle(self.settings, data_directory):
                try:
                    run = run_cycle(self.settings, data_directory, started_at)
                finally:
                    stop_spark_context()  # retraining starts a separate Spark application
        except BaseException as error:  # a panic in Polars is no Exception
            if is_first and isinstance(error, InputError):
                print(error, file=sys.stderr, flush=True)
                self.shutdown_handler.exit_process(error.exit_status)
            self.failure_count += 1
            self.metrics.record_cycle_end(succeeded=False)
            is_expected = isinstance(error, MolehillError | OSError)
            log.error(
                "the cycle failed and will be retried", because=str(error) if is_expected else traceback.format_exc()
            )
        else:
            self.failure_count = 0
            self.metrics.record_cycle_end(succeeded=run.is_healthy)
            self.schedule_job(self.retrain_bundle)
            due = compute_next_start(started_at, datetime.now(UTC), 0)
            log.info("waiting for the next cycle", at=due.isoformat(timespec="seconds"))
        finally:  # even if the log cannot be written
            self.schedule_job(self.execute_cycle, compute_next_start(started_at, datetime.now(UTC), self.failure_count))

    def retrain_bundle(self) -> None:
        if not self.training_lock.acquire(blocking=False):
            return
        try:
            if exit_status := retrain_in_subprocess(self.settings, self.shutdown_handler):
                raise ChildProcessError(f"its process ended with status {exit_status}")
        except OSError as error:
            self.metrics.training_failures.inc()
            log.error("retraining failed; scoring continues with the active bundle", because=str(error))
        finally:
            self.training_lock.release()
