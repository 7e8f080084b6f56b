"""Retraining and retention."""

import json
import pickle
from datetime import timedelta

import pytest

from molehill.config.models import RetentionSettings
from molehill.detectors.bundle import BundleRegistry
from molehill.errors import MolehillError
from molehill.pipeline import incremental_ingest
from molehill.service.retraining import is_retraining_due, retrain_if_due, roll_back_bundle, train_on_store
from molehill.signals.periods import HISTORY_DAYS
from molehill.storage.derived_store import Table
from support.agent import DAY, HOUR, LIVE_FROM, NIGHT, make_event, make_exfiltration


def get_active_bundle_name(agent):
    return BundleRegistry(agent.data_directory.bundle_directory).load_active().name


def test_a_bundle_is_retrained_when_due_and_a_rollback_persists(agent):
    first_bundle = get_active_bundle_name(agent)
    assert retrain_if_due(agent.settings, agent.data_directory) is None
    agent.run(LIVE_FROM + 3 * DAY)
    assert retrain_if_due(agent.with_settings(retraining={"enabled": False}).settings, agent.data_directory) is None
    with agent.data_directory.acquire_lock():  # as the agent holds it
        assert (
            retrain_if_due(agent.settings, agent.data_directory).name == get_active_bundle_name(agent) != first_bundle
        )

    assert roll_back_bundle(agent.data_directory, "too noisy").name == get_active_bundle_name(agent) == first_bundle
    assert [is_retraining_due(agent.settings, agent.data_directory, LIVE_FROM + day * DAY) for day in (9, 10)] == [
        False,
        True,
    ]
    agent.run(LIVE_FROM + 3 * DAY)
    assert [document["event"]["reason"] for document in agent.get_documents("molehill-audit").values()] == ["too noisy"]
    with pytest.raises(MolehillError, match="no earlier bundle"):
        roll_back_bundle(agent.data_directory, "again")


def test_a_changed_budget_is_reported_until_retraining_applies_it(agent):
    agent = agent.with_settings(budget={"false_alerts_per_week": 2})
    assert "`budget` differs" in agent.run(LIVE_FROM).warnings[0]
    assert retrain_if_due(agent.settings, agent.data_directory).manifest.false_alerts_per_person_week == 0.002
    assert agent.run(LIVE_FROM).warnings == []


def test_a_bundle_that_would_alert_far_beyond_the_budget_is_refused(agent, monkeypatch):
    first_bundle = get_active_bundle_name(agent)
    monkeypatch.setattr("molehill.pipeline.train.fit_threshold", lambda *_, **__: 0.05)
    with pytest.raises(MolehillError, match="not activated"):
        train_on_store(agent.settings, agent.data_directory, None)
    assert get_active_bundle_name(agent) == first_bundle


class PicklePayload:
    """Creates the file `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_corrupt_or_mismatched_bundle_is_rejected_and_no_pickle_is_loaded(agent, tmp_path):
    bundle = agent.data_directory.bundle_directory / get_active_bundle_name(agent)
    manifest, graph = bundle / "manifest.json", min(bundle.glob("*.onnx"))
    other_signals = json.dumps(json.loads(manifest.read_text()) | {"signals": ["other"]}).encode()
    for path, content in [
        (graph, pickle.dumps(PicklePayload(tmp_path / "unpickled"))),
        (manifest, other_signals),
        (manifest, b"{"),
    ]:
        original_bytes = path.read_bytes()
        path.write_bytes(content)
        with pytest.raises(MolehillError, match="is refused"):
            agent.run(LIVE_FROM)
        assert "is refused" in agent.get_status()["bundle_error"]
        assert is_retraining_due(agent.settings, agent.data_directory, LIVE_FROM)
        path.write_bytes(original_bytes)
    assert not (tmp_path / "unpickled").exists()


def test_history_is_always_kept_for_as_long_as_baselines_need_it():
    with pytest.raises(ValueError, match="greater than"):
        RetentionSettings(history_days=HISTORY_DAYS)


def test_a_clock_far_in_the_future_deletes_nothing_and_suppresses_no_later_alert(agent, index_events, sample_account):
    days = agent.data_directory.activity_store.list_days()
    for years in (50, 51):
        run = agent.run(LIVE_FROM + timedelta(days=365 * years))
    assert "nobody is monitored" in run.warnings[0]
    assert agent.data_directory.activity_store.list_days()[: len(days)] == days

    index_events("logs-extra", make_exfiltration(NIGHT, sample_account))
    agent.run(NIGHT + 2 * HOUR)
    assert agent.get_alerted_users() == [sample_account]


def test_expired_data_is_deleted_from_the_data_directory_and_the_cluster(
    agent, index_events, sample_account, monkeypatch
):
    """Retention periods below the validated minimum simulate months of elapsed time."""
    index_events(
        "logs-extra", [make_event(LIVE_FROM + HOUR, "leaver", "print"), *make_exfiltration(NIGHT, sample_account)]
    )
    agent.run(LIVE_FROM + 2 * DAY)
    assert "leaver" in agent.get_documents("molehill-people")
    agent.run(LIVE_FROM + 9 * DAY)
    agent.get_hits("molehill-*")

    short_retention = RetentionSettings.model_construct(history_days=4, risk_days=3)
    agent.settings = agent.settings.model_copy(update={"retention": short_retention, "late_hours": 1})
    # The validated minimum exceeds the period that is read, so expired events are never read again.
    monkeypatch.setattr(incremental_ingest, "get_earliest_training_day", lambda until: until.date() - 4 * DAY)
    agent.run(LIVE_FROM + 10 * DAY)
    data_directory, oldest = agent.data_directory, (LIVE_FROM + 3 * DAY).date()
    assert (
        min(
            data_directory.activity_store.list_days()
            + data_directory.derived_store.list_days(Table.WINDOWS)
            + data_directory.derived_store.list_days(Table.RISK)
        )
        >= oldest
    )
    assert data_directory.ingest_counts.get_since(LIVE_FROM - 99 * DAY)["arrived"].min().date() >= oldest
    assert "leaver" not in data_directory.activity_store.read_registry()["account"]
    assert "leaver" not in agent.get_documents("molehill-people")
    assert agent.get_risk()["@timestamp"].min() >= LIVE_FROM + 5 * DAY
    assert len(agent.get_health_documents("heartbeat")) == 2
    assert agent.get_alerted_users() == [sample_account]
