"""Molehill's own indices: their names, templates and ingest pipeline, and their installation."""

import re
from collections.abc import Iterable
from datetime import date
from functools import cache
from importlib.resources import files

import polars as pl
import structlog
import yaml

from molehill.elastic.client import Cluster, ClusterError, Json, is_replica_setting_refused
from molehill.errors import MolehillError

ALERTS_INDEX = "molehill-alerts"
PEOPLE_INDEX = "molehill-people"
HEALTH_INDEX = "molehill-health"
AUDIT_INDEX = "molehill-audit"
RISK_INDICES = "molehill-risk-*"

INDEX_FORMAT = 1

_RISK_INDEX_FORMAT = "molehill-risk-%Y.%m.%d"

PIPELINE_NAME = "molehill-ingested"
INGEST_PIPELINE = {
    "description": "Stamps the time of arrival, by which detection rules find Molehill's documents",
    "version": INDEX_FORMAT,
    "processors": [{"set": {"field": "event.ingested", "value": "{{{_ingest.timestamp}}}"}}],
}

# Elastic's own templates go up to 200, and it advises more than 500 for templates that must take precedence.
TEMPLATE_PRIORITY = 600

# Created empty by setup. The agent cannot read templates, so it checks for these to know that setup has run.
FIXED_INDICES = (ALERTS_INDEX, PEOPLE_INDEX, HEALTH_INDEX, AUDIT_INDEX)

log = structlog.get_logger()


def format_risk_index(timestamp: pl.Expr) -> pl.Expr:
    """Return the name of the risk index for the UTC day of `timestamp`."""
    return timestamp.dt.convert_time_zone("UTC").dt.strftime(_RISK_INDEX_FORMAT)


def list_risk_days(cluster: Cluster) -> list[date]:
    """Return the days that have a risk index, in order. A copy under another name does not count."""
    names = [index["name"] for index in cluster.call_api("GET", f"/_resolve/index/{RISK_INDICES}")["indices"]]
    daily = [name for name in names if re.fullmatch(r"molehill-risk-\d{4}\.\d\d\.\d\d", name)]
    return sorted(date.strptime(name, _RISK_INDEX_FORMAT) for name in daily)


def delete_risk_indices_before(cluster: Cluster, day: date) -> list[str]:
    """Delete the risk indices of earlier days, and return their names."""
    expired = [index_day.strftime(_RISK_INDEX_FORMAT) for index_day in list_risk_days(cluster) if index_day < day]
    for name in expired:
        cluster.call_api("DELETE", f"/{name}", ignore=[404])
    return expired


def build_templates(*, serverless: bool = False) -> dict[str, Json]:
    """Return the index templates by name."""
    return {
        index.removesuffix("-*"): _build_template(index, serverless)
        for index in (ALERTS_INDEX, RISK_INDICES, PEOPLE_INDEX, HEALTH_INDEX, AUDIT_INDEX)
    }


def get_field_mappings(index: str) -> dict[str, Json]:
    """Return the mapping of each field of `index`, such as ALERTS_INDEX or RISK_INDICES, by dotted name."""
    declared = _load_field_declarations()["every_index"] | _load_field_declarations()[index]
    return {name: _expand_mapping(field) for name, field in declared.items()}


def list_cluster_components() -> list[str]:
    """Return a label for each component that `install_cluster_components` creates."""
    return [
        f"ingest pipeline {PIPELINE_NAME}",
        *(f"index template {name}" for name in build_templates()),
        *(f"index {name}" for name in FIXED_INDICES),
    ]


def install_cluster_components(cluster: Cluster) -> None:
    """Replace the pipeline and templates, and create missing indices. Idempotent: no existing index is changed."""
    try:
        cluster.call_api("PUT", f"/_ingest/pipeline/{PIPELINE_NAME}", INGEST_PIPELINE)
        _put_templates(cluster)
        for name in FIXED_INDICES:
            if not _get_index_formats(cluster, name):
                _create_index(cluster, name)
    except ClusterError as error:
        if error.status != 403 or error.error_type == "cluster_block_exception":
            raise
        raise MolehillError(
            "These credentials may not install Molehill's templates and indices. Run `molehill setup` once with "
            f"credentials that may; `molehill setup --dry-run` prints the role that it needs.\n{error}"
        ) from None
    verify_index_formats(cluster, FIXED_INDICES)


def list_missing_components(cluster: Cluster) -> list[str]:
    """Return the components that are missing or have another format. Skip those that the credentials cannot read."""
    missing = []
    pipelines = cluster.call_api("GET", f"/_ingest/pipeline/{PIPELINE_NAME}", ignore=[403, 404])
    if pipelines.get("status") != 403 and pipelines.get(PIPELINE_NAME, {}).get("version") != INDEX_FORMAT:
        missing.append(f"ingest pipeline {PIPELINE_NAME}")
    response = cluster.call_api("GET", "/_index_template/molehill-*", ignore=[403, 404])
    if response.get("status") != 403:
        versions = {
            entry["name"]: entry["index_template"].get("version") for entry in response.get("index_templates", [])
        }
        missing += [f"index template {name}" for name in build_templates() if versions.get(name) != INDEX_FORMAT]
    return missing + [f"index {name}" for name in FIXED_INDICES if not _get_index_formats(cluster, name)]


def ensure_installed(cluster: Cluster) -> None:
    """Install missing components. Call it before writing, so that no index gets a dynamic mapping.

    If nothing is missing, it needs only the agent's privileges.
    """
    if missing := list_missing_components(cluster):
        log.info("installing what is missing in the cluster", missing=missing)
        install_cluster_components(cluster)
    else:
        verify_index_formats(cluster, FIXED_INDICES)


def verify_index_formats(cluster: Cluster, names: Iterable[str] = (*FIXED_INDICES, RISK_INDICES)) -> None:
    """Raise if an index under one of Molehill's names did not get its mappings from Molehill's template."""
    mismatched = [
        index
        for name in names
        for index, index_format in _get_index_formats(cluster, name).items()
        if index_format != INDEX_FORMAT
    ]
    if mismatched:
        raise MolehillError(
            f"{', '.join(sorted(mismatched))}: not mapped in Molehill's format {INDEX_FORMAT}. "
            "It was made before setup, by "
            "another version, or under a template of higher priority. Remove any such template, copy out the "
            "documents that you want, delete the index and run `molehill setup`."
        )


def _build_template(index: str, serverless: bool) -> Json:
    settings = {} if serverless else {"auto_expand_replicas": "0-1"}
    # Risk and people documents skip the pipeline, so that they index fast and reruns write identical documents.
    if index in (ALERTS_INDEX, HEALTH_INDEX, AUDIT_INDEX):
        settings["final_pipeline"] = PIPELINE_NAME
    mappings = {"dynamic": "false", "_meta": {"molehill_format": INDEX_FORMAT}, "properties": get_field_mappings(index)}
    return {
        "index_patterns": [index],
        "priority": TEMPLATE_PRIORITY,
        "version": INDEX_FORMAT,
        "template": {"settings": settings, "mappings": mappings},
    }


def _expand_mapping(field: str | Json) -> Json:
    if field == "keyword":
        # Without a limit, one very long value from a log would cause the whole document to be rejected.
        return {"type": "keyword", "ignore_above": 1024}
    return {"type": field} if isinstance(field, str) else field


@cache
def _load_field_declarations() -> dict[str, Json]:
    declared: dict[str, Json] = yaml.safe_load(files(__package__).joinpath("indices.yaml").read_bytes())
    return declared


def _put_templates(cluster: Cluster, *, serverless: bool = False) -> None:
    try:
        for name, template in build_templates(serverless=serverless).items():
            cluster.call_api("PUT", f"/_index_template/{name}", template)
    except ClusterError as error:
        if serverless or not is_replica_setting_refused(error):
            raise
        _put_templates(cluster, serverless=True)


def _create_index(cluster: Cluster, name: str) -> None:
    try:
        cluster.call_api("PUT", f"/{name}")
    except ClusterError as error:
        if error.error_type != "resource_already_exists_exception":
            raise


def _get_index_formats(cluster: Cluster, name: str) -> dict[str, int | None]:
    """Return the format version of each index that `name` (an index, alias or pattern) resolves to."""
    indices = cluster.call_api("GET", f"/{name}/_mapping", params={"ignore_unavailable": True})
    return {index: entry["mappings"].get("_meta", {}).get("molehill_format") for index, entry in indices.items()}
