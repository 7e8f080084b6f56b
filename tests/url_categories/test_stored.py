"""Labels on stored activity: in the hourly cycle, in a backfill and in a worker process."""

import json
import pickle
import time

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from structlog.testing import capture_logs

from molehill.activity import ActivityBatch, aggregate_by_quarter_hour
from molehill.config import Settings
from molehill.pipeline.backfill import backfill_files
from molehill.sources.files.reader import read_paths
from molehill.sources.profiles import load_configured_profiles
from molehill.storage.data_directory import DataDirectory
from support.agent import DAY, HOUR, LIVE_FROM, Agent, make_event
from support.chat import classify_by_keyword

VISITS = {"files.example": 4, "news.example": 3, "keylogger.example": 2, "jobs.example": 1}
EXPECTED_LABELS = {"files.example": "file_sharing", "keylogger.example": "hacking_tools"}


def make_web_events(timestamp, visits=VISITS, **fields):
    return [
        make_event(timestamp, "ann", "web", url_domain=site, **fields)
        for site, count in visits.items()
        for _ in range(count)
    ]


def read_activity(data_directory):
    return data_directory.activity_store.scan(*data_directory.activity_store.list_days()).collect()


def get_stored_labels(data_directory):
    return dict(read_activity(data_directory).filter(pl.col("detail") != "other").select("target", "detail").rows())


def read_stored_text(data_directory):
    tables = (pl.read_parquet(path).write_json() for path in data_directory.path.rglob("*.parquet"))
    return "".join(tables) + data_directory.state_database.path.read_text("latin-1")


def get_labeling_stats(logs):
    return [line for line in logs if line["event"] == "sites labelled"][-1]


@pytest.fixture
def run_backfill(tmp_path):
    """Return `run(events, **sites)`, which backfills `events` and returns the data directory."""

    def run(events, **sites):
        (tmp_path / "web.ndjson").write_text("\n".join(map(json.dumps, events)))
        settings = Settings(sites=sites, data_dir=tmp_path / "data")
        data_directory = DataDirectory.from_settings(settings)
        backfill_files(
            settings, data_directory, [tmp_path / "web.ndjson"], LIVE_FROM - 9 * DAY, LIVE_FROM + DAY, overwrite=False
        )
        return data_directory

    return run


def test_a_cycle_labels_the_most_visited_and_later_cycles_the_rest(cluster, index_events, chat_server, tmp_path):
    index_events("logs-web", make_web_events(LIVE_FROM - 2 * DAY, {"jobs.example": 1, "keylogger.example": 2}))
    index_events("logs-web", make_web_events(LIVE_FROM - HOUR, {"news.example": 3, "files.example": 4}))
    agent = Agent.create(cluster, tmp_path, sites=chat_server.settings(labels_per_cycle=2))
    with capture_logs() as logs:
        agent.run(LIVE_FROM)
    assert chat_server.requested_addresses == ["files.example", "news.example"]
    assert get_labeling_stats(logs)["sites_waiting"] == 2

    agent.run(LIVE_FROM + HOUR)
    assert get_stored_labels(agent.data_directory) == EXPECTED_LABELS
    assert read_activity(agent.data_directory)["count"].sum() == 10


def test_an_unavailable_server_is_reported_and_pending_sites_are_labeled_after_recovery(
    cluster, index_events, chat_server, tmp_path
):
    index_events("logs-web", make_web_events(LIVE_FROM - HOUR))
    agent = Agent.create(cluster, tmp_path, sites=chat_server.settings())
    chat_server.answer = lambda _: 503
    assert agent.run(LIVE_FROM).events_read == 10
    messages = [document["message"] for document in agent.get_documents("molehill-health*").values()]
    assert sum("status 503. Sites waiting: 4" in message for message in messages) == 2, "notice and heartbeat"

    chat_server.answer = classify_by_keyword
    agent.run(LIVE_FROM + HOUR)
    assert get_stored_labels(agent.data_directory) == EXPECTED_LABELS


@pytest.fixture
def daily_visitor(index_events):
    """Index events of an account that uses a file-sharing site daily, with one spike, and return its name."""
    events = []
    for day in range(-35, 3):
        noon = LIVE_FROM + day * DAY + 12 * HOUR
        events += make_web_events(noon, {"files.example": 2000 if day == 2 else 40})
        events += [make_event(noon, f"colleague{n}", "web", url_domain="news.example") for n in range(10)]
    index_events("logs-web", events)
    return "ann"


def test_a_model_that_is_added_later_alerts_on_a_burst_but_not_on_usual_visits(
    cluster, daily_visitor, chat_server, tmp_path
):
    Agent.create(cluster, tmp_path).run(LIVE_FROM)
    agent = Agent.create(cluster, tmp_path, sites=chat_server.settings())
    agent.run(LIVE_FROM + 2 * DAY)
    assert get_stored_labels(agent.data_directory)["files.example"] == "file_sharing"
    assert agent.get_alerts() == []

    agent.run(LIVE_FROM + 3 * DAY)
    [alert] = agent.get_alerts()
    assert alert["user"]["name"] == daily_visitor
    assert "file-sharing" in alert["event"]["reason"]


@pytest.mark.parametrize("pages", [False, True])
def test_what_is_stored_has_the_labels_that_a_backtest_reads(run_backfill, chat_server, tmp_path, pages):
    events = (
        make_web_events(LIVE_FROM)
        + make_web_events(LIVE_FROM, url_path="/keylogger")
        + make_web_events(LIVE_FROM, rule_category="Jobs")
    )
    sites = chat_server.settings(pages=pages, job_search=True)
    data_directory = run_backfill(events, **sites)
    batches = read_paths(
        [tmp_path / "web.ndjson"], load_configured_profiles(Settings(sites=sites, data_dir=tmp_path / "none"))
    )
    assert_frame_equal(
        read_activity(data_directory),
        aggregate_by_quarter_hour(ActivityBatch.concat(batches).activity),
        check_row_order=False,
    )


def test_a_site_is_queried_once_per_model_and_counts_once(run_backfill, chat_server):
    run_backfill(make_web_events(LIVE_FROM), **chat_server.settings())
    data_directory = run_backfill(
        make_web_events(LIVE_FROM) + make_web_events(LIVE_FROM + HOUR), **chat_server.settings()
    )
    assert chat_server.requested_addresses == list(VISITS)
    assert read_activity(data_directory)["count"].sum() == 20

    run_backfill([], **chat_server.settings(model="larger"))
    assert chat_server.requested_addresses[4:] == ["news.example", "jobs.example"]
    assert len([*(data_directory.path / "sites").iterdir()]) == 1


def test_a_model_that_is_added_later_labels_stored_activity(run_backfill, chat_server):
    data_directory = run_backfill(make_web_events(LIVE_FROM - 5 * DAY))
    assert not (data_directory.path / "sites").exists()
    assert get_stored_labels(run_backfill([], **chat_server.settings())) == EXPECTED_LABELS


def test_labeling_stops_after_seconds_per_cycle(run_backfill, chat_server):
    chat_server.answer = lambda request: time.sleep(0.05) or classify_by_keyword(request)
    with capture_logs() as logs:
        run_backfill(make_web_events(LIVE_FROM), **chat_server.settings(seconds_per_cycle=0.1))
    assert (get_labeling_stats(logs)["labelled"], get_labeling_stats(logs)["sites_waiting"]) == (1, 3)


def test_an_unusable_reply_is_counted_and_not_cached(run_backfill, chat_server):
    chat_server.answer = lambda request: (
        "Certainly!" if '"files.' in request["messages"][-1]["content"] else classify_by_keyword(request)
    )
    with capture_logs() as logs:
        run_backfill(make_web_events(LIVE_FROM), **chat_server.settings())
    assert get_labeling_stats(logs)["unusable_replies"] == 1
    chat_server.answer = classify_by_keyword
    assert get_stored_labels(run_backfill([], **chat_server.settings())) == EXPECTED_LABELS


def test_no_path_query_or_text_is_stored_and_unreached_pages_are_counted(run_backfill, chat_server):
    text = {"http_response_body_content": "secret words"}
    events = [
        make_event(LIVE_FROM, "ann", "web", url_full=f"http://a.example/secret-files{n}?secret", **text)
        for n in range(5)
    ]
    with capture_logs() as logs:
        data_directory = run_backfill(events, **chat_server.settings(pages=True, labels_per_cycle=4))
    assert get_labeling_stats(logs)["pages_not_reached"] == 3
    assert dict(read_activity(data_directory).select("detail", "count").rows()) == {"file_sharing": 2, None: 3}
    assert "secret" not in read_stored_text(data_directory)


def test_switching_job_search_off_erases_its_labels(run_backfill, chat_server):
    events = make_web_events(LIVE_FROM) + make_web_events(LIVE_FROM, {"b.example": 1}, rule_category="Job Search")
    data_directory = run_backfill(events, **chat_server.settings(job_search=True))
    assert get_stored_labels(data_directory) == EXPECTED_LABELS | {
        "jobs.example": "job_search",
        "b.example": "job_search",
    }
    run_backfill([], **chat_server.settings())
    assert not any(
        "job_search" in pl.read_parquet(path).write_json() for path in data_directory.path.rglob("*.parquet")
    )
    assert get_stored_labels(data_directory) == EXPECTED_LABELS


def test_a_corrupt_cache_is_rebuilt(run_backfill, chat_server):
    data_directory = run_backfill(make_web_events(LIVE_FROM), **chat_server.settings())
    [path] = data_directory.path.glob("sites/*/*")
    path.write_bytes(path.read_bytes()[:50])
    data_directory = run_backfill(make_web_events(LIVE_FROM + HOUR), **chat_server.settings())
    assert read_activity(data_directory).filter(target="files.example")["detail"].to_list() == ["file_sharing"] * 2


def test_tasks_share_the_cache_and_the_label_limit(chat_server, tmp_path):
    settings = Settings(sites=chat_server.settings(pages=True, labels_per_cycle=6), data_dir=tmp_path)
    profiles = load_configured_profiles(settings, persistent=True)
    for pages in ("ab", "bcd"):
        events = [make_event(LIVE_FROM, "ann", "web", url_full=f"http://a.example/{page}") for page in pages]
        (tmp_path / "web.ndjson").write_text("\n".join(map(json.dumps, events)))
        list(read_paths([tmp_path / "web.ndjson"], pickle.loads(pickle.dumps(profiles))))
    assert chat_server.requested_addresses == ["a.example/a", "a.example/b", "a.example/c"]
