import polars as pl
import pytest

from molehill.activity import ACCEPTED
from molehill.config import Settings
from molehill.errors import InputError, MolehillError
from molehill.publishing.rate_limit import apply_rate_limit
from molehill.service.repair import repair_data_directory
from molehill.service.status import get_status
from molehill.storage.activity_store import FILE_TIMESTAMP_FIELD
from molehill.storage.data_directory import DataDirectory
from support.agent import LIVE_FROM


def test_a_second_agent_cannot_acquire_the_lock(tmp_path):
    with (
        DataDirectory(tmp_path).acquire_lock(),
        pytest.raises(MolehillError, match="only one may"),
        DataDirectory(tmp_path).acquire_lock(),
    ):
        pass


def test_status_creates_nothing(tmp_path):
    assert get_status(Settings(), DataDirectory(tmp_path / "data"))["last_run"] is None
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("other_files", "mode"), [([], 0o700), (["molehill.yaml"], 0o755)])
def test_only_a_dedicated_directory_has_its_mode_changed(tmp_path, other_files, mode):
    tmp_path.chmod(0o755)
    for name in other_files:
        (tmp_path / name).touch()
    DataDirectory(tmp_path).initialize()
    assert tmp_path.stat().st_mode & 0o777 == mode
    assert not [path for path in tmp_path.iterdir() if path.name not in other_files and path.stat().st_mode & 0o077]


@pytest.mark.parametrize(("names", "mode"), [([], 0o1777), (["derived", "thesis"], 0o755)])
def test_a_sticky_directory_or_one_with_conflicting_names_is_rejected(tmp_path, names, mode):
    tmp_path.chmod(mode)
    for name in names:
        (tmp_path / name).mkdir()
    with pytest.raises(InputError, match="use a dedicated directory"):
        DataDirectory(tmp_path).initialize()
    assert tmp_path.stat().st_mode & 0o7777 == mode


def test_a_full_disk_error_is_translated_for_sqlite_and_polars(tmp_path):
    data_directory = DataDirectory(tmp_path)
    with pytest.raises(MolehillError, match="is full"), data_directory.acquire_lock():
        data_directory.state_database.connection.execute("PRAGMA max_page_count = 1")
        data_directory.state_database.set_metadata("big", "x" * 100_000)
    with pytest.raises(MolehillError, match="is full"), data_directory.acquire_lock():
        pl.DataFrame({"n": range(100_000)}).write_parquet("/dev/full")


@pytest.mark.parametrize(("severity", "queued_count"), [(73, 10), (99, 30)])
def test_critical_alerts_have_a_higher_but_finite_rate_limit(tmp_path, severity, queued_count):
    data_directory = DataDirectory(tmp_path)
    events = [{"id": str(n), "risk_score": 90, "severity": severity} for n in range(50)]
    with data_directory.acquire_lock():
        data_directory.state_database.add_alerts(
            [{"@timestamp": LIVE_FROM.isoformat(), "event": event} for event in events], "new"
        )
        apply_rate_limit(data_directory, 10, LIVE_FROM)
    assert (
        len(data_directory.state_database.get_alerts("passed")),
        len(data_directory.state_database.get_alerts("held")),
    ) == (queued_count, 50 - queued_count)


def test_an_hour_read_from_both_files_and_the_cluster_is_counted_once(tmp_path):
    (data_directory := DataDirectory(tmp_path)).initialize()
    for timestamp_field, events in [(FILE_TIMESTAMP_FIELD, 10), ("event.ingested", 8), ("@timestamp", 3)]:
        event_counts = pl.DataFrame({"arrived": [LIVE_FROM], "source": "proxy", "outcome": ACCEPTED, "events": events})
        data_directory.ingest_counts.record_ingest(timestamp_field, event_counts, [])
    assert data_directory.ingest_counts.get_hourly_volume("proxy", LIVE_FROM) == {LIVE_FROM: 11}


def test_repair_of_corrupt_activity_from_files_requests_a_new_backfill(tmp_path):
    (data_directory := DataDirectory(tmp_path)).initialize()
    (path := data_directory.activity_store.get_path(LIVE_FROM.date(), FILE_TIMESTAMP_FIELD, LIVE_FROM)).parent.mkdir()
    path.write_text("rubbish")
    [repair] = repair_data_directory(data_directory, LIVE_FROM.date())
    assert repair.endswith("It came from files: give them to `molehill backfill` again.")
