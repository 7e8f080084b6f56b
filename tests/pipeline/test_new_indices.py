"""An index that is added to the config after the first run."""

import polars as pl

from molehill.demo.output import index_demo_events
from molehill.pipeline.backfill import backfill_cluster
from support.agent import DAY, HOUR, LIVE_FROM, Agent, generate_benign_organization, make_event


def count_events_by_source(agent):
    """Return the stored event count by source, excluding the recent days that every run recounts."""
    store = agent.data_directory.activity_store
    activity_rows = pl.concat([store.scan(day) for day in store.list_days() if day < LIVE_FROM.date() - 8 * DAY])
    return dict(activity_rows.group_by("source").agg(pl.col("count").sum()).collect().rows())


def test_an_added_index_is_backfilled_and_events_deleted_from_the_cluster_stay_stored(cluster, tmp_path):
    events, is_first = generate_benign_organization().events, pl.col("event.dataset").is_in(["demo.auth", "demo.mail"])
    index_demo_events(cluster, events.filter(is_first), "logs-first")
    index_demo_events(cluster, events.filter(~is_first), "logs-second")
    first_agent = Agent.create(cluster, tmp_path, indices=["logs-first"])
    first_agent.run(LIVE_FROM)
    before = count_events_by_source(first_agent)
    older_query = {"range": {"@timestamp": {"lt": (LIVE_FROM - 15 * DAY + 12.5 * HOUR).isoformat()}}}
    cluster.call_api("POST", "/logs-first/_delete_by_query", {"query": older_query}, {"refresh": True})

    extended_agent = first_agent.with_settings(indices=["logs-*"])
    extended_agent.run(LIVE_FROM + 7 * DAY)
    assert extended_agent.get_alerts() == [], "backfilled activity is part of the baseline"
    assert before.items() < (after := count_events_by_source(extended_agent)).items()

    cluster.call_api("DELETE", "/logs-first")
    backfill_cluster(
        extended_agent.settings,
        extended_agent.data_directory,
        LIVE_FROM - 16 * DAY,
        LIVE_FROM - 12 * DAY,
        overwrite=True,
    )
    assert count_events_by_source(extended_agent) == after


def test_the_events_of_an_added_index_are_counted_in_the_run(agent, index_events, sample_account):
    old_events = [make_event(LIVE_FROM - 25 * DAY, sample_account, action) for action in ("print", "unknown")]
    index_events("extra", old_events)
    run = agent.with_settings(indices=[*agent.settings.indices, "extra"]).run(LIVE_FROM)
    assert (run.events_read, run.events_skipped, run.events_too_late) == (2, 1, 0)
