"""Cluster failures skip no event, and lose or duplicate no alert."""

import pytest

from molehill.errors import MolehillError
from molehill.sources.cluster import hits
from support.agent import HOUR, LIVE_FROM, NIGHT, make_event, make_exfiltration

NOW = NIGHT + 2 * HOUR
SEARCH, NEXT_PAGE, BULK = r"^/logs.*/_search$", "^/_search/scroll$", "^/_bulk$"
EXPIRED_SCROLL_REPLY = {"error": {"type": "search_context_missing_exception", "reason": "No search context found"}}


@pytest.fixture
def attack_event_count(index_events, sample_account, monkeypatch):
    monkeypatch.setattr(hits, "DOC_VALUE_PAGE_SIZE", 100)
    index_events("logs-extra", attack_events := make_exfiltration(NIGHT, sample_account))
    return len(attack_events)


def count_stored_events(agent):
    return agent.data_directory.activity_store.scan(NIGHT.date()).filter(source="test").collect()["count"].sum()


def make_shards_fault(**counts):
    return {"rewrite": lambda reply: reply | {"_shards": counts}}


def make_bulk_fault(**outcome):
    """Return a proxy rule's arguments that answer a one-document bulk request with `outcome`."""
    return {"status": 200, "reply": {"items": [{"create": outcome}]}}


def test_transient_errors_are_retried_within_the_run(agent, proxy, attack_event_count, sample_account):
    rules = [
        proxy.on("POST", SEARCH, delay=2.5),
        proxy.on("POST", SEARCH, nth=2, reset=True),
        proxy.on("POST", SEARCH, nth=4, status=429),
        proxy.on("POST", SEARCH, nth=6, status=503),
        proxy.on("POST", NEXT_PAGE, status=404, reply=EXPIRED_SCROLL_REPLY),
        proxy.on("POST", NEXT_PAGE, nth=3, drop_reply=True),
        proxy.on("POST", BULK, **make_bulk_fault(status=429)),
        proxy.on("POST", BULK, nth=2, drop_reply=True),
    ]
    agent.with_settings(reading={"aggregate": False}).with_proxy(proxy, timeout_seconds=2, retries=5).run(NOW)

    assert all(rule.fired for rule in rules)
    assert (count_stored_events(agent), agent.get_alerted_users()) == (attack_event_count, [sample_account])
    assert [hit["_version"] for hit in agent.get_hits("molehill-alerts").values()] == [1]


def test_persistent_errors_are_reported_and_do_not_advance_the_checkpoint(
    agent, proxy, attack_event_count, sample_account
):
    proxied_agent = agent.with_settings(reading={"aggregate": False}).with_proxy(proxy, retries=1)
    for path, fault, message in [
        (SEARCH, make_shards_fault(total=3, successful=2, failed=1), "shards failed"),
        (SEARCH, make_shards_fault(total=0, successful=0, failed=0), "`read` privilege"),
        (SEARCH, {"status": 503}, "503"),
        (NEXT_PAGE, {"reset": True}, "no answer"),  # the server goes down during the read
    ]:
        proxy.rules.clear()
        proxy.on("POST", path, times=None, **fault)
        with pytest.raises(MolehillError, match=message):
            proxied_agent.run(NOW)
        assert agent.data_directory.state_database.checkpoint.read_until == LIVE_FROM
        assert message in agent.get_status()["last_run"]["error"]
        assert [
            (heartbeat["event"]["outcome"], message in heartbeat["message"])
            for heartbeat in agent.get_health_documents("heartbeat")
        ] == [("failure", True)]

    agent.run(NOW)
    assert (count_stored_events(agent), agent.get_alerted_users()) == (attack_event_count, [sample_account])
    assert [heartbeat["event"]["outcome"] for heartbeat in agent.get_health_documents("heartbeat")] == ["success"]


def test_a_rollover_during_a_read_loses_and_duplicates_no_event(
    agent, proxy, cluster, index_events, attack_event_count, sample_account
):
    cluster.call_api("POST", "/_aliases", {"actions": [{"add": {"index": "logs-extra", "alias": "logs-now"}}]})

    def roll_over(_):
        cluster.call_api("POST", "/logs-now/_rollover/logs-extra2")
        cluster.call_api("DELETE", "/logs-extra2")
        index_events("logs-extra2", [make_event(NIGHT, sample_account, "print")])

    rule = proxy.on("POST", NEXT_PAGE, callback=roll_over)
    agent.with_settings(reading={"aggregate": False}).with_proxy(proxy).run(NOW)
    agent.run(NOW)
    assert (rule.fired, count_stored_events(agent)) == (1, attack_event_count + 1)


@pytest.mark.parametrize(
    ("rejection", "message"),
    [
        (make_bulk_fault(status=403, error={"type": "cluster_block_exception", "reason": "read-only"}), "read-only"),
        (make_bulk_fault(status=201, failure_store="used"), "failure store"),
        ({"status": 413}, "413"),
    ],
)
def test_an_undelivered_alert_stays_in_the_outbox_and_is_sent_even_if_reading_fails(
    agent, proxy, attack_event_count, sample_account, rejection, message
):
    rule = proxy.on("POST", BULK, times=None, **rejection)
    rule.should_fire = lambda request: b'"molehill-alerts"' in request.body and request.path == "/_bulk"
    with pytest.raises(MolehillError, match=message):
        agent.with_proxy(proxy).run(NOW)
    assert agent.get_status()["outbox"] == 1
    assert message in agent.get_status()["outbox_errors"][0]

    proxy.rules.clear()
    proxy.on("POST", SEARCH, times=None, status=503)
    with pytest.raises(MolehillError, match="503"):
        agent.with_proxy(proxy).run(NOW)
    assert (agent.get_status()["outbox"], agent.get_alerted_users()) == (0, [sample_account])


def test_clock_skew_is_tolerated_and_out_of_range_timestamps_are_counted_not_stored(
    agent, index_events, sample_account
):
    times = [NIGHT + 3 * HOUR, NIGHT.replace(year=1980), NIGHT.replace(year=2199)]
    index_events("logs-extra", [make_event(timestamp, sample_account, "print", ingested=NIGHT) for timestamp in times])
    skipped = agent.run(NOW).skipped

    assert skipped["test: older than the history that is kept"] == 1
    assert skipped["test: dated more than a day after it arrived"] == 1
    assert count_stored_events(agent) == 1
    assert agent.get_risk()["@timestamp"].max() <= NOW
    agent.run(NIGHT + 4 * HOUR)
    assert NIGHT + 4 * HOUR in agent.get_risk().filter(**{"user.name": sample_account})["@timestamp"]


def test_evidence_accumulates_across_a_restart(agent, index_events, sample_account):
    index_events(
        "logs-extra", [*make_exfiltration(NIGHT, sample_account)[7:8], *make_exfiltration(NIGHT + HOUR, sample_account)]
    )
    agent.run(NIGHT + HOUR)
    agent.run(NOW)
    alert = agent.get_alerts()[-1]
    assert {reason["signal"]: reason["seen"] for reason in alert["molehill"]["reasons"]}["usb_files"] == 1 + 150
