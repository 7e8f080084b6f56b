import csv
import json
from datetime import UTC, date, datetime

import polars as pl
import pytest

from molehill.elastic import bulk, indices
from molehill.elastic.client import Cluster
from molehill.elastic.indices import (
    ALERTS_INDEX,
    HEALTH_INDEX,
    PEOPLE_INDEX,
    RISK_INDICES,
    delete_risk_indices_before,
    format_risk_index,
    get_field_mappings,
)
from molehill.errors import MolehillError

FORBIDDEN = {"error": {"type": "security_exception", "reason": "action is unauthorized"}, "status": 403}
SAMPLE_RISK_INDEX = "molehill-risk-2026.03.01"


def write_document(cluster, index, document):
    batch = pl.DataFrame({"index": [index], "id": ["one"], "json": [json.dumps(document)]})
    assert bulk.index_documents(cluster, batch, create=True).is_empty()
    return cluster.call_api("GET", f"/{index}/_doc/one")["_source"]


@pytest.fixture
def restricted_cluster(proxy):
    """Yield a client that gets status 403 for the requests that the agent's role does not permit."""
    proxy.on(None, "^/_(index_template|ingest)", status=403, reply=FORBIDDEN, times=None)
    proxy.on("PUT", status=403, reply=FORBIDDEN, times=None)
    with Cluster(proxy.settings()) as cluster:
        yield cluster


def test_install_creates_every_resource_and_reinstalling_keeps_the_documents(cluster):
    assert indices.list_missing_components(cluster) == indices.list_cluster_components()
    indices.install_cluster_components(cluster)
    alert = write_document(cluster, ALERTS_INDEX, {"message": "kept"})
    indices.install_cluster_components(cluster)
    assert indices.list_missing_components(cluster) == []
    assert cluster.call_api("GET", f"/{ALERTS_INDEX}/_doc/one")["_source"] == alert


def test_only_alerts_and_health_get_an_ingest_time_and_no_field_is_mapped_dynamically(cluster):
    indices.ensure_installed(cluster)
    for index, declared in {
        ALERTS_INDEX: ALERTS_INDEX,
        HEALTH_INDEX: HEALTH_INDEX,
        PEOPLE_INDEX: PEOPLE_INDEX,
        SAMPLE_RISK_INDEX: RISK_INDICES,
    }.items():
        stored = write_document(
            cluster, index, {"event": {"kind": "alert"}, "user": {"name": "x" * 40_000}, "stray": 1}
        )
        assert ("ingested" in stored["event"]) == (index in (ALERTS_INDEX, HEALTH_INDEX))
        mapped = cluster.call_api("GET", f"/{index}/_field_caps", params={"fields": "*"})["fields"]
        assert {name for name, types in mapped.items() if name[0] != "_" and "object" not in types} == {
            *get_field_mappings(declared)
        }
    assert cluster.call_api("GET", "/_cluster/health", params={"wait_for_status": "green"})["status"] == "green"


def test_fields_outside_molehill_have_their_ecs_type(shared):
    with (shared / "elastic/spec/ecs/fields.csv").open() as file:
        ecs = {row["Field"]: row["Type"] for row in csv.DictReader(file)}
    for index in (ALERTS_INDEX, HEALTH_INDEX, PEOPLE_INDEX, RISK_INDICES):
        field_types = {
            name: field["type"] for name, field in get_field_mappings(index).items() if not name.startswith("molehill.")
        }
        assert field_types.items() <= ecs.items()


def test_ensure_restores_a_deleted_template(cluster):
    indices.install_cluster_components(cluster)
    cluster.call_api("DELETE", "/_index_template/molehill-risk")
    assert indices.list_missing_components(cluster) == ["index template molehill-risk"]
    indices.ensure_installed(cluster)
    assert indices.list_missing_components(cluster) == []


def test_the_agent_asks_for_setup_if_it_may_not_install_and_afterwards_only_reads(cluster, restricted_cluster, proxy):
    with pytest.raises(MolehillError, match="Run `molehill setup` once"):
        indices.ensure_installed(restricted_cluster)
    indices.install_cluster_components(cluster)
    proxy.requests.clear()
    indices.ensure_installed(restricted_cluster)
    assert {request.method for request in proxy.requests} == {"GET"}


def test_an_index_created_before_setup_is_rejected_but_not_deleted(cluster):
    write_document(cluster, ALERTS_INDEX, {"message": "early"})
    for _ in ("while installing", "once installed"):
        with pytest.raises(MolehillError, match="molehill-alerts: not mapped in Molehill's format"):
            indices.ensure_installed(cluster)
    assert cluster.call_api("GET", f"/{ALERTS_INDEX}/_doc/one")["found"]


def test_a_lost_response_to_index_creation_does_not_fail_setup(proxy):
    proxy.on("PUT", f"^/{ALERTS_INDEX}", drop_reply=True)
    with Cluster(proxy.settings()) as cluster:
        indices.install_cluster_components(cluster)
        assert indices.list_missing_components(cluster) == []


def test_a_serverless_project_gets_templates_without_replica_settings(cluster, proxy):
    reason = "Settings [index.auto_expand_replicas] are not available when running in serverless mode"
    proxy.on("PUT", "_index_template", status=400, reply={"error": {"type": "illegal_argument", "reason": reason}})
    with Cluster(proxy.settings()) as serverless:
        indices.install_cluster_components(serverless)
    assert indices.list_missing_components(cluster) == []
    assert b"replicas" not in cluster.call_api_raw("GET", "/_index_template/molehill-*")


def test_the_risk_index_is_named_by_utc_day():
    times = pl.Series([datetime(2026, 3, 1, 23, 30, tzinfo=UTC)]).dt.convert_time_zone("Asia/Tokyo")
    assert pl.select(format_risk_index(pl.lit(times))).item() == SAMPLE_RISK_INDEX


def test_retention_drops_only_earlier_days_of_risk(cluster):
    assert delete_risk_indices_before(cluster, date(2026, 3, 1)) == []
    retained = [SAMPLE_RISK_INDEX, "molehill-risk-2025.01.01-evidence", ALERTS_INDEX]
    for name in [*retained, "molehill-risk-2026.02.28"]:
        cluster.call_api("PUT", f"/{name}")
    assert delete_risk_indices_before(cluster, date(2026, 3, 1)) == ["molehill-risk-2026.02.28"]
    assert set(cluster.call_api("GET", "/molehill-*")) == set(retained)
