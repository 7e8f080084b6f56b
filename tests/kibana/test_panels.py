"""The queries of the rules and panels match the documents that the agent wrote to a real cluster."""

import json
import re

import polars as pl
import pytest

from molehill.config.models import ElasticsearchSettings, KibanaSettings
from molehill.demo.output import index_demo_events
from molehill.diagnostics.kibana_checks import build_test_alert
from molehill.elastic.client import Cluster
from molehill.kibana.objects import build_saved_objects
from molehill.kibana.rules import build_rules
from molehill.publishing.reconcile import reconcile_with_cluster
from support.agent import DAY, HOUR, LIVE_FROM, NIGHT, Agent, generate_organization, make_exfiltration
from support.cluster_resources import cleanup_cluster, index_events
from support.kibana import build_alert_fields, convert_kql, search_rule_hits

OBJECTS = build_saved_objects(["logs-*"])
INDICES = {
    saved_object["id"]: saved_object["attributes"]["title"]
    for saved_object in OBJECTS
    if saved_object["type"] == "index-pattern"
}
SEARCHES = {saved_object["id"]: saved_object for saved_object in OBJECTS if saved_object["type"] == "search"}
CHARTS = {
    panel["title"]: panel["embeddableConfig"]["attributes"]
    for saved_object in OBJECTS
    for panel in json.loads(saved_object["attributes"].get("panelsJSON", "[]"))
    if panel["type"] == "lens"
}
TEST_ALERT = build_test_alert(KibanaSettings())


@pytest.fixture(scope="module")
def agent(server_url, tmp_path_factory):
    """Yield an agent that saw a source outage and two exfiltrations with `daily_ceiling` 1. Add a test alert."""
    dataset, time = generate_organization(20, 30, 10, insiders=False), pl.col("@timestamp")
    is_in_outage = (pl.col("event.dataset") == "demo.proxy") & (time >= LIVE_FROM)
    insiders = dataset.directory["account"].unique(maintain_order=True)[:2]
    with (
        Cluster(ElasticsearchSettings(url=server_url)) as cluster,
        cleanup_cluster(cluster),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr("molehill.publishing.rate_limit.CRITICAL", None)
        index_demo_events(cluster, dataset.events.filter(~is_in_outage, time < LIVE_FROM + 2 * DAY))
        index_events(
            cluster,
            "logs-extra",
            [event for n, account in enumerate(insiders) for event in make_exfiltration(NIGHT + n * HOUR, account)],
        )
        agent = Agent.create(cluster, tmp_path_factory.mktemp("panels"), budget={"daily_ceiling": 1})
        agent.run(LIVE_FROM)
        agent.run(LIVE_FROM + 2 * DAY)
        cluster.call_api("PUT", f"/molehill-alerts/_create/{TEST_ALERT['event']['id']}", TEST_ALERT)
        cluster.call_api("POST", "/molehill-*/_refresh")
        yield agent


def run_search(agent, saved_object, kql, **body):
    index = INDICES[saved_object["references"][0]["id"]]
    return agent.cluster.call_api("POST", f"/{index}/_search", {"query": convert_kql(kql["query"]), **body})


def build_aggregation(column):
    """Return the aggregation that Lens requests for `column`."""
    field, operation = {"field": column["sourceField"]}, column["operationType"]
    if operation == "count":
        return {"filter": {"match_all": {}}}
    if operation == "date_histogram":
        return {operation: field | {"fixed_interval": "1d", "min_doc_count": 1}}
    return {"cardinality" if operation == "unique_count" else operation: field}


@pytest.mark.parametrize("title", CHARTS)
def test_each_chart_has_rows_with_values(agent, title):
    state = CHARTS[title]["state"]
    [layer] = state["datasourceStates"]["formBased"]["layers"].values()
    groups = [id_ for id_ in layer["columnOrder"] if layer["columns"][id_]["isBucketed"]]
    metrics = {id_: build_aggregation(column) for id_, column in layer["columns"].items() if id_ not in groups}
    # A sum over no values is 0, so the values are counted too.
    counted = {column["sourceField"] for column in layer["columns"].values()} - {"___records___"}
    aggs = metrics | {field: {"value_count": {"field": field}} for field in counted}
    for id_ in reversed(groups):
        aggs = {id_: build_aggregation(layer["columns"][id_]) | {"aggs": aggs}}
    response = run_search(agent, CHARTS[title], state["query"], size=100, aggs=aggs)
    row = response["aggregations"]
    for id_ in groups:
        row = row[id_]["buckets"][-1]
    assert all(row[id_].get("doc_count") or row[id_]["value"] is not None for id_ in metrics)
    assert all(row[field]["value"] for field in counted)
    assert TEST_ALERT["event"]["id"] not in [hit["_id"] for hit in response["hits"]["hits"]]


@pytest.mark.parametrize("id_", SEARCHES)
def test_each_search_has_rows_that_fill_its_columns(agent, id_):
    attributes = SEARCHES[id_]["attributes"]
    kql = json.loads(attributes["kibanaSavedObjectMeta"]["searchSourceJSON"])["query"]
    response = run_search(agent, SEARCHES[id_], kql, sort=[dict(attributes["sort"])], fields=attributes["columns"])
    hits = response["hits"]["hits"]
    expected_columns = set(attributes["columns"]) - {"event.url"}  # it needs kibana.url
    assert {field for hit in hits for field in hit["fields"]} >= expected_columns
    assert TEST_ALERT["event"]["id"] not in [hit["_id"] for hit in hits]


def test_the_rules_promote_each_alert_and_notice_once_and_no_deferred_alert(agent):
    alerts, notices = (search_rule_hits(agent.cluster, build_rules()[name]) for name in ("alerts", "notices"))
    assert sorted(hit["_id"] for hit in alerts) == sorted(agent.get_hits("molehill-alerts"))
    assert agent.get_health_documents("held")
    assert sorted(hit["_source"]["molehill"]["kind"] for hit in notices) == ["ceiling", "outage"]
    for event in (hit["_source"]["event"] for hit in alerts):
        severity = {21: "low", 47: "medium", 73: "high", 99: "critical"}[event["severity"]]
        assert list(build_alert_fields(build_rules()["alerts"], event).values()) == [severity, event["risk_score"]]


def test_the_heartbeat_rule_counts_the_heartbeats_of_successful_runs(agent):
    """OpenSearch has no ES|QL, so only the rule's index and conditions are tested."""
    rule = build_rules()["heartbeat"]
    conditions = " and ".join(map(": ".join, re.findall(r'(\S+) == ("\S+")', rule["query"])))
    hits = search_rule_hits(
        agent.cluster, rule | {"index": re.findall(r"FROM (\S+)", rule["query"]), "query": conditions}
    )
    assert len(hits) == len(agent.get_health_documents("heartbeat")) == 2


def test_recovery_skips_a_test_alert(agent, tmp_path):
    data_directory = Agent.create(agent.cluster, tmp_path).data_directory
    data_directory.initialize()
    reconcile_with_cluster(agent.cluster, data_directory, LIVE_FROM + 3650 * DAY)
    assert len(data_directory.state_database.get_alerts("passed")) == len(agent.get_hits("molehill-alerts")) - 1
