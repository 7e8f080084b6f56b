"""Recovery from a lost data directory, a corrupt file and a full disk."""

import errno
import shutil

import pytest

from molehill.errors import MolehillError
from support.agent import DAY, HOUR, LIVE_FROM, NIGHT, make_exfiltration


@pytest.fixture
def alerted_agent(agent, index_events, people):
    """An agent that has raised one alert, with more exfiltration indexed for the next day."""
    index_events(
        "logs-extra",
        make_exfiltration(NIGHT, people[3])
        + make_exfiltration(NIGHT + DAY, people[3])
        + make_exfiltration(NIGHT + DAY, people[4]),
    )
    agent.run(NIGHT + 2 * HOUR)
    agent.get_hits("molehill-*")
    return agent


def test_a_lost_data_directory_is_rebuilt_without_a_duplicate_alert_or_coverage_gap(alerted_agent, people):
    shutil.rmtree(alerted_agent.settings.data_dir)
    assert alerted_agent.run(NIGHT + 7 * DAY).events_too_late == 0
    assert alerted_agent.get_alerted_users() == sorted(people[3:5])


def test_a_new_data_directory_ignores_documents_dated_after_the_current_time(alerted_agent, tmp_path):
    earlier_agent = alerted_agent.with_settings(data_dir=tmp_path / "new")
    earlier_agent.run(LIVE_FROM)
    assert (
        earlier_agent.data_directory.state_database.checkpoint.scored_until,
        earlier_agent.data_directory.state_database.get_prior_alerts(shadow=False),
    ) == (LIVE_FROM, [])


@pytest.mark.parametrize(
    "pattern",
    ["derived/recent/*", "activity/2026-10-21/*-timestamp.parquet", "activity/register.parquet", "ledger.sqlite"],
)
def test_a_corrupt_file_is_reported_and_rebuilt(alerted_agent, index_events, people, pattern):
    path = max(alerted_agent.settings.data_dir.glob(pattern))
    path.write_bytes(b"rubbish" * 1000)
    index_events("logs-extra", make_exfiltration(NIGHT + HOUR, people[3])[:1])
    run = alerted_agent.run(NIGHT + DAY + 2 * HOUR)

    assert run.warnings[0].startswith(f"{path} was damaged")
    assert len(list(alerted_agent.data_directory.damaged_directory.glob("*/*"))) == (not pattern.startswith("derived"))
    assert alerted_agent.get_alerted_users() == sorted(people[3:5])
    stored = alerted_agent.data_directory.activity_store.scan(NIGHT.date()).filter(source="test").collect()
    assert stored["count"].sum() == len(make_exfiltration(NIGHT, "")) + 1


def test_a_full_disk_is_reported_and_the_next_run_resumes(alerted_agent, people, monkeypatch):
    for allowed_syncs in (0, 20, 60):  # every file is synced before its atomic rename
        remaining_syncs = iter(range(allowed_syncs))

        def sync(path, remaining_syncs=remaining_syncs):
            if next(remaining_syncs, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch, pytest.raises(MolehillError, match=r"disk that holds .* is full"):
            patch.setattr("molehill.atomic_write.fsync_path", sync)
            alerted_agent.run(NIGHT + DAY + 2 * HOUR)
    alerted_agent.run(NIGHT + DAY + 2 * HOUR)
    assert alerted_agent.get_alerted_users() == sorted(people[3:5])


def test_temporary_files_of_a_killed_process_are_deleted(agent):
    data_dir = agent.settings.data_dir
    temp_paths = [data_dir / ".pile-x/part", data_dir / ".training-x/part", data_dir / "derived/days/.x.parquet.draft"]
    for path in temp_paths:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    agent.run(LIVE_FROM + DAY)
    assert not [path for path in temp_paths if path.exists()]
    assert not [path for path in data_dir.rglob("*") if path.is_file() and path.stat().st_mode & 0o077]
