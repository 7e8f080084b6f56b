"""Serve /live, /health and Prometheus metrics. They are counts, and name no person."""

import math
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from threading import Thread
from typing import Any

import polars as pl
import structlog
from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import choose_encoder

from molehill.activity import SCORED_OUTCOMES
from molehill.config import Settings
from molehill.config.models import MonitoringSettings
from molehill.service.status import get_status
from molehill.storage.data_directory import DataDirectory

STALL_TIMEOUT_SECONDS = 3 * 3600
MAX_SOURCES = 200  # bounds label cardinality, since source names come from the logs

# By field of `LastRun`.
COUNTER_DESCRIPTIONS = {
    "events_read": "Events read.",
    "events_skipped": "Events read but not understood.",
    "events_too_late": "Events that came too late to be scored.",
    "alerts_raised": "Alerts raised.",
}

log = structlog.get_logger()


class Metrics:
    """Metrics held in memory, so that a scrape succeeds while a cycle runs or the disk hangs."""

    def __init__(self) -> None:
        self.state, self.state_updated_at = "starting", time.monotonic()
        self.status: dict[str, Any] = {}
        self.status_updated_at = time.monotonic()
        self.source_counts: list[tuple[str, int, int]] = []
        self.registry = registry = CollectorRegistry()
        self.counters = {
            key: Counter(f"molehill_{key}", description, registry=registry)
            for key, description in COUNTER_DESCRIPTIONS.items()
        }
        self.cycle_failures = Counter("molehill_cycle_failures", "Cycles that failed.", registry=registry)
        self.training_failures = Counter("molehill_training_failures", "Retrainings that failed.", registry=registry)
        self.last_success = Gauge(
            "molehill_last_success_timestamp_seconds", "When a cycle last succeeded; 0 before.", registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def get_health(self) -> str:
        return "stalled" if time.monotonic() - self.state_updated_at > STALL_TIMEOUT_SECONDS else self.state

    def is_healthy(self) -> bool:
        return self.get_health() in ("starting", "ok")

    def record_cycle_end(self, *, succeeded: bool) -> None:
        if succeeded:
            self.last_success.set_to_current_time()
        else:
            self.cycle_failures.inc()
        self.state, self.state_updated_at = "ok" if succeeded else "failing", time.monotonic()

    @contextmanager
    def track_cycle(self, settings: Settings, data_directory: DataDirectory) -> Iterator[None]:
        """Add the counts of the enclosed cycle to the counters, even if it fails."""
        previous_run = self.refresh_status(settings, data_directory)
        try:
            yield
        finally:
            if (run := self.refresh_status(settings, data_directory)) and run != previous_run:
                for key, counter in self.counters.items():
                    counter.inc(run[key])

    def refresh_status(self, settings: Settings, data_directory: DataDirectory) -> Any:
        """Reload the status from `data_directory`, and return its `last_run`."""
        try:
            self.status, self.status_updated_at = get_status(settings, data_directory), time.monotonic()
            self.source_counts = count_events_by_source(
                data_directory.ingest_counts.get_since(datetime.now(UTC) - timedelta(days=1))
            )
        except Exception as error:  # the cycle may repair the cause
            log.warning("metrics are out of date", because=str(error))
        return self.status.get("last_run")

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield GaugeMetricFamily("molehill_healthy", "1 while /health answers 200.", self.is_healthy())
        if not (status := self.status):
            return
        run, lag = status["last_run"] or {}, math.nan if status["lag_hours"] is None else status["lag_hours"] * 3600
        for name, description, value in (
            (
                "lag_seconds",
                "Time since the end of the last scored hour.",
                lag + time.monotonic() - self.status_updated_at,
            ),
            ("learning", "1 while there is no bundle, so nobody is scored.", status["bundle"] is None),
            ("cycle_seconds", "How long the last cycle took.", run.get("seconds", 0)),
            ("people_scored", "People scored by the last cycle.", run.get("people_scored", 0)),
            ("outbox", "Alerts that wait to be delivered.", status["outbox"]),
            ("held", "Alerts held past the daily ceiling.", len(status["held"])),
            ("quiet_sources", "Sources that have gone quiet.", len(status["quiet_sources"])),
            ("warnings", "Warnings that `molehill status` shows.", len(status["warnings"])),
        ):
            yield GaugeMetricFamily(f"molehill_{name}", description, value)
        events = GaugeMetricFamily("molehill_source_events", "Events of the last day.", labels=["source", "outcome"])
        for source, accepted, skipped in self.source_counts:
            events.add_metric([source, "understood"], accepted)
            events.add_metric([source, "skipped"], skipped)
        yield events


def count_events_by_source(event_counts: pl.DataFrame) -> list[tuple[str, int, int]]:
    """Return (source, accepted count, skipped count) for the `MAX_SOURCES` largest sources."""
    events, is_accepted = pl.col("events"), pl.col("outcome").is_in(SCORED_OUTCOMES)
    totals = event_counts.group_by(pl.col("source").fill_null("").str.head(200)).agg(
        understood=events.filter(is_accepted).sum(), skipped=events.filter(~is_accepted).sum()
    )
    return totals.top_k(MAX_SOURCES, by=pl.col("understood") + pl.col("skipped")).rows()


def start_monitoring_server(settings: MonitoringSettings, metrics: Metrics) -> None:
    """Serve the endpoints in a daemon thread. A failure to bind only logs a warning, so that detection continues."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, content_type, body = build_response(
                metrics, self.path.partition("?")[0], self.headers.get("Accept", "")
            )
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            """Suppress access logs, which probes would flood."""

    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if settings.address.version == 6 else socket.AF_INET
        allow_reuse_address = daemon_threads = True

        def handle_error(self, *_: object) -> None:
            log.debug("a request for health or metrics was aborted")

    if not settings.enabled:
        return
    address, port = str(settings.address), settings.port
    try:
        Thread(target=Server((address, port), Handler).serve_forever, daemon=True).start()
    except OSError as error:
        hint = "change monitoring.port or monitoring.address"
        log.warning(f"health and metrics are not served; {hint}", address=address, port=port, because=error.strerror)
    else:
        log.info("serving health and metrics", address=address, port=port)


def build_response(metrics: Metrics, path: str, accept: str) -> tuple[int, str, bytes]:
    """Return the HTTP status, content type and body for `path`."""
    match path:
        case "/metrics":
            encode, content_type = choose_encoder(accept)
            return 200, content_type, encode(metrics.registry)
        case "/health":
            return 200 if metrics.is_healthy() else 503, "text/plain", f"{metrics.get_health()}\n".encode()
        case "/live":
            return 200, "text/plain", b"live\n"
    return 404, "text/plain", b"Try /live, /health or /metrics.\n"
