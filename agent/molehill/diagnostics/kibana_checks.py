"""The checks of `molehill check` on Kibana: its rules and dashboards, and the promotion of a test alert."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from time import sleep
from uuid import uuid4

import orjson
import polars as pl

from molehill.alerts.event_query import build_event_queries
from molehill.alerts.link import build_link
from molehill.config import Settings
from molehill.config.models import KibanaSettings, PrivacySettings
from molehill.console import track_progress
from molehill.diagnostics.cluster_checks import CheckResult
from molehill.documents import DOCUMENT_FORMAT, ECS_VERSION
from molehill.elastic import indices, roles
from molehill.elastic.client import Cluster, ClusterError, Json
from molehill.elastic.indices import ALERTS_INDEX, PIPELINE_NAME
from molehill.errors import MolehillError
from molehill.kibana.client import KibanaSpace
from molehill.kibana.install import describe_saved_object
from molehill.kibana.objects import TYPE_VERSIONS, build_saved_objects
from molehill.kibana.rules import build_rules
from molehill.sources.profiles import load_profiles
from molehill.times import DAY, format_timestamp

MAX_RULE_RUN_AGE = timedelta(hours=4)  # the longest rule interval is 3 hours
ENTITY_STORE_PREFIX = ".entities."  # the prefix of its indices, which the setup role may not read

POLL_INTERVAL_SECONDS = 5
TIMEOUT_SECONDS = 180
DUPLICATE_WAIT_SECONDS = 90  # the rule runs again within a minute, and must then skip the alert

# These differ from the rule's defaults, so they verify its field overrides.
TEST_SEVERITY, TEST_SEVERITY_NAME, TEST_RISK_SCORE = 21, "low", 1

TEST_ACCOUNT, TEST_SOURCE = "molehill-test", "system.security"

_SECURITY_ALERT_INDICES = ".alerts-security.alerts-*"
_RULE_FIELD = "kibana.alert.rule.rule_id"
_SEVERITY_FIELD = "kibana.alert.severity"
_RISK_FIELD = "kibana.alert.risk_score"
_SPACES_FIELD = "kibana.space_ids"


def check_kibana(settings: Settings) -> Iterator[CheckResult]:
    if not settings.kibana.url:
        yield CheckResult("note", "Kibana was not checked: kibana.url is not set.")
        return
    try:
        with KibanaSpace(settings.kibana, settings.elasticsearch.model_copy(update={"retries": 0})) as space:
            if not space.exists():
                hint = "Check kibana.url, and run `molehill setup`."
                yield CheckResult("mend", f"{space.url} has no Kibana space {space.id}. {hint}")
                return
            yield CheckResult("ok", f"Connected to Kibana at {space.url}{space.path}.")
            yield from (
                _check_rule(rule["name"], space.list_rule_copies(rule["rule_id"])) for rule in build_rules().values()
            )
            yield _check_saved_objects(space, settings.indices)
    except MolehillError as error:
        # The agent works without any privilege in Kibana.
        is_forbidden = isinstance(error, ClusterError) and error.status == 403
        yield CheckResult("note" if is_forbidden else "mend", f"Kibana could not be checked: {error}")


def check_promotion(cluster: Cluster, kibana: KibanaSettings) -> Iterator[CheckResult]:
    try:
        alert_id = _send_test_alert(cluster, kibana)
        yield CheckResult("ok", f"Sent the test alert {alert_id}. Waiting for Elastic Security, some minutes at most.")
        for _ in track_progress(range(TIMEOUT_SECONDS // POLL_INTERVAL_SECONDS), "Waiting for the rule"):
            sleep(POLL_INTERVAL_SECONDS)
            if _find_promoted_alerts(cluster, alert_id):
                break
        else:
            raise MolehillError(_describe_timeout(cluster, kibana))
        for _ in track_progress(range(DUPLICATE_WAIT_SECONDS // POLL_INTERVAL_SECONDS), "Watching for a repeat"):
            sleep(POLL_INTERVAL_SECONDS)
        _verify_promotion(_find_promoted_alerts(cluster, alert_id), kibana.space)
    except MolehillError as error:
        yield CheckResult("mend", str(error))
    else:
        promoted = f"The test alert was promoted once, with its severity and risk score, in the space {kibana.space}."
        yield CheckResult("ok", f"{promoted} Close it there.")


def build_test_alert(kibana: KibanaSettings) -> Json:
    """Return a test alert. It has no user and no `molehill.sequence`, by which the agent recognizes real alerts.

    Its query and link are built like a real alert's, for the last day's logons of an account that does not exist.
    """
    now, profiles = datetime.now(UTC), load_profiles()
    period = {"start": format_timestamp(now - DAY), "end": format_timestamp(now)}
    alert_stub = {"event": period, "molehill": {"reasons": [{"signal": "logons"}]}}
    activity_rows = pl.DataFrame({"activity": ["logon"], "host": None, "hour": now, "source": TEST_SOURCE})
    [query] = build_event_queries(alert_stub, [TEST_ACCOUNT], profiles, PrivacySettings())
    link = build_link(kibana, alert_stub, [TEST_ACCOUNT], profiles, PrivacySettings(), activity_rows)
    message = "Molehill test: sent by `molehill check --end-to-end`, about nobody"
    event = {"kind": "alert", "module": "molehill", "dataset": "molehill.alerts", "id": f"test-{uuid4().hex[:12]}"}
    event |= period | ({"url": link.url} if link else {})
    return {
        "@timestamp": format_timestamp(now),
        "message": message,
        "ecs": {"version": ECS_VERSION},
        "event": event | {"severity": TEST_SEVERITY, "risk_score": TEST_RISK_SCORE, "reason": f"{message}."},
        "molehill": {"format": DOCUMENT_FORMAT, "test": True, "query": query},
    }


def _check_rule(name: str, copies: list[Json]) -> CheckResult:
    """Check that `copies` holds exactly one rule, which is enabled and has run recently without failure."""
    label = f'The rule "{name}"'
    if len(copies) > 1:
        ids = ", ".join(copy["id"] for copy in copies[1:])
        hint = f"Under Security, Rules, keep the oldest and delete the rest (id {ids}). Then run `molehill setup`."
        return CheckResult(
            "mend", f"{label} is installed {len(copies)} times, and each copy raises every alert. {hint}"
        )
    installed = copies[0] if copies else None
    if not installed or not installed["enabled"]:
        return CheckResult("mend", f"{label} is {'disabled' if installed else 'not installed'}. Run `molehill setup`.")
    if not (last_run := (installed.get("execution_summary") or {}).get("last_execution")):
        return CheckResult("note", f"{label} is enabled, and has not run yet.")
    if last_run["status"] in ("failed", "partial failure"):
        hint = "It runs with the privileges of whoever last saved it; `molehill setup` renews them."
        if ENTITY_STORE_PREFIX in last_run["message"]:
            hint = "Kibana 9.4.0 reports this although the alerts are created. Upgrade to 9.4.1 or later."
        return CheckResult(
            "mend", f"{label} ended its last run with `{last_run['status']}` ({last_run['message'][:600]}). {hint}"
        )
    if datetime.now(UTC) - datetime.fromisoformat(last_run["date"]) > MAX_RULE_RUN_AGE:
        return CheckResult(
            "mend", f"{label} has not run since {last_run['date']}. Look at the health of Kibana's task manager."
        )
    return CheckResult("ok", f"{label} is enabled and runs.")


def _check_saved_objects(space: KibanaSpace, sources: list[str]) -> CheckResult:
    body = {"type": list(TYPE_VERSIONS), "excludeExportDetails": True}
    exported = space.call_api_raw("POST", f"{space.path}/api/saved_objects/_export", body)
    installed = {describe_saved_object(item): item["attributes"] for item in map(orjson.loads, exported.splitlines())}
    expected = {describe_saved_object(item): item["attributes"] for item in build_saved_objects(sources)}
    if missing := [name for name in expected if name not in installed]:
        return CheckResult("mend", f"Not in Kibana: {', '.join(missing)}. Run `molehill setup`.")
    view_label = "data view molehill-events"
    if (pattern := installed[view_label]["title"]) != expected[view_label]["title"]:
        return CheckResult(
            "mend", f"The {view_label} covers {pattern}, not `indices` of the config. Run `molehill setup`."
        )
    return CheckResult("ok", "The data views, saved searches and dashboards are in Kibana.")


def _send_test_alert(cluster: Cluster, kibana: KibanaSettings) -> str:
    required_role = roles.build_role(([ALERTS_INDEX], ["create_doc", "read"]), ([kibana.alerts_index], ["read"]))
    if missing := roles.list_missing_privileges(cluster, required_role):
        raise MolehillError(f"No test alert was sent: the credentials lack {'; '.join(missing)}. Use the agent's.")
    if indices.list_missing_components(cluster):
        raise MolehillError("No test alert was sent: the cluster is not set up. Run `molehill setup`.")
    alert = build_test_alert(kibana)
    alert_id: str = alert["event"]["id"]
    cluster.call_api("PUT", f"/{ALERTS_INDEX}/_create/{alert_id}", alert, ignore=[409])
    if "ingested" not in cluster.call_api("GET", f"/{ALERTS_INDEX}/_doc/{alert_id}")["_source"]["event"]:
        raise MolehillError(
            f"The test alert got no event.ingested, so the rule would miss late alerts. Set index.final_pipeline of "
            f"{ALERTS_INDEX} to {PIPELINE_NAME}, and run `molehill setup`."
        )
    return alert_id


def _find_promoted_alerts(cluster: Cluster, alert_id: str) -> list[Json]:
    """Return the Elastic Security alerts promoted from `alert_id`, in all spaces that the credentials can read."""
    body = {
        "size": 100,
        "query": {"term": {"kibana.alert.ancestors.id": alert_id}},
        "fields": [_RULE_FIELD, _SEVERITY_FIELD, _RISK_FIELD, _SPACES_FIELD],
        "_source": False,
    }
    params: Json = {"allow_partial_search_results": False, "expand_wildcards": "open,hidden"}
    hits = cluster.call_api("POST", f"/{_SECURITY_ALERT_INDICES}/_search", body, params)["hits"]["hits"]
    return [{field: values[0] for field, values in hit.get("fields", {}).items()} for hit in hits]


def _describe_timeout(cluster: Cluster, kibana: KibanaSettings) -> str:
    prefix = f"The test alert was not promoted within {TIMEOUT_SECONDS} seconds"
    if "error" in cluster.call_api("GET", f"/{kibana.alerts_index}/_mapping", ignore=[404]):
        return (
            f"{prefix}, and there is no {kibana.alerts_index}: no rule has ever raised an alert in the space "
            f"{kibana.space}. Check kibana.space, and that Molehill's rules are installed there and run."
        )
    return (
        f'{prefix}. In the space {kibana.space}, see that the rule "{build_rules()["alerts"]["name"]}" is '
        "enabled, what its "
        f"last run says, that no exception matches, and that whoever installed it may still read {ALERTS_INDEX}."
    )


def _verify_promotion(copies: list[Json], space: str) -> None:
    """Raise unless `copies` is one alert, from Molehill's rule in `space`, with the test severity and risk score."""
    promoters = "; ".join(
        sorted(f"rule {copy.get(_RULE_FIELD)} in the space {copy.get(_SPACES_FIELD)}" for copy in copies)
    )
    if len(copies) != 1:
        raise MolehillError(
            f"The test alert was promoted {len(copies)} times ({promoters}), as every alert would be. "
            f"Let only Molehill's rule in the space {space} read {ALERTS_INDEX}."
        )
    [copy] = copies
    if (copy.get(_RULE_FIELD), copy.get(_SPACES_FIELD)) != (build_rules()["alerts"]["rule_id"], space):
        raise MolehillError(
            f"The test alert was promoted by {promoters}, not by Molehill's rule in the space {space}, "
            "where verdicts are "
            "read. Check kibana.space, and run `molehill setup`."
        )
    if (copy.get(_SEVERITY_FIELD), copy.get(_RISK_FIELD)) != (TEST_SEVERITY_NAME, TEST_RISK_SCORE):
        raise MolehillError(
            f"The test alert was promoted with severity {copy.get(_SEVERITY_FIELD)} "
            f"and risk score {copy.get(_RISK_FIELD)}, not {TEST_SEVERITY_NAME} and {TEST_RISK_SCORE}. "
            "The rule's overrides were changed; `molehill setup` restores them."
        )
