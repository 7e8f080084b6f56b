"""Cycle scheduling."""

import json
from datetime import timedelta
from threading import Thread
from unittest.mock import Mock

import pytest
from polars.exceptions import PanicException
from structlog.testing import capture_logs

from molehill.config import Settings
from molehill.errors import InputError
from molehill.service import monitoring, scheduler
from molehill.service.processes import retrain_in_subprocess, serialize_settings
from support.agent import LIVE_FROM

MINUTE = timedelta(minutes=1)


@pytest.mark.parametrize(
    ("start_minute", "end_minute", "failure_count", "expected"),
    [(3, 4, 0, 63), (40, 41, 0, 63), (3, 200, 0, 200), (3, 4, 1, 5), (3, 4, 2, 6), (3, 4, 5000, 14)],
)
def test_cycles_are_hourly_but_start_sooner_after_an_overrun_or_failure(
    start_minute, end_minute, failure_count, expected
):
    assert (
        scheduler.compute_next_start(LIVE_FROM + start_minute * MINUTE, LIVE_FROM + end_minute * MINUTE, failure_count)
        == LIVE_FROM + expected * MINUTE
    )


def test_the_agent_recovers_from_any_exception_in_a_cycle(tmp_path, monkeypatch):
    agent = scheduler.CycleScheduler(Settings(data_dir=tmp_path, monitoring={"enabled": False}), Mock())
    errors, health_states = [InputError("an edited file"), PanicException("panic"), KeyError("bug")], []

    def run_cycle(*_):
        health_states.append(agent.metrics.get_health())
        if errors:
            raise errors.pop()
        return Mock(is_healthy=True)

    monkeypatch.setattr(scheduler, "run_cycle", run_cycle)
    monkeypatch.setattr(scheduler, "RETRY_MINUTES", (-1,))  # overdue, as after the host resumes from suspend
    monkeypatch.setattr(agent, "retrain_bundle", lambda: agent.scheduler.shutdown(wait=False))
    with capture_logs() as logs:
        (thread := Thread(target=agent.run_forever, daemon=True)).start()
        thread.join(60)

    assert [*health_states, agent.metrics.get_health()] == ["starting", "failing", "failing", "failing", "ok"]
    assert "KeyError: 'bug'" in logs[0]["because"]


def test_a_hung_cycle_is_reported_as_stalled():
    agent_metrics = monitoring.Metrics()
    agent_metrics.record_cycle_end(succeeded=True)
    agent_metrics.state_updated_at -= monitoring.STALL_TIMEOUT_SECONDS + 1
    assert (agent_metrics.get_health(), agent_metrics.is_healthy()) == ("stalled", False)


OVERRIDES = {"elasticsearch": {"password": "p"}, "people": {"scope": {"since": "2026-01-01"}}}


def test_settings_reach_the_retraining_subprocess_whole(tmp_path):
    settings = Settings(data_dir=tmp_path, **OVERRIDES)
    assert Settings.model_validate(json.loads(serialize_settings(settings))).model_dump() == settings.model_dump()


def test_the_training_process_reports_its_outcome_by_exit_status(tmp_path):
    assert retrain_in_subprocess(Settings(data_dir=tmp_path, **OVERRIDES), Mock()) == 0
    (tmp_path / "ledger.sqlite").write_text("damaged" * 99)
    assert retrain_in_subprocess(Settings(data_dir=tmp_path, **OVERRIDES), Mock()) == 1
