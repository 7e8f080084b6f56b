"""The least privileges that each job needs, as Elasticsearch roles, and the accounts of a new cluster."""

from collections.abc import Iterable

from molehill.config import Settings
from molehill.config.models import KibanaSettings
from molehill.elastic.client import WRONG_URL_HINT, Cluster, ClusterError, Json
from molehill.elastic.indices import ALERTS_INDEX, AUDIT_INDEX, HEALTH_INDEX, PEOPLE_INDEX, RISK_INDICES


def build_setup_role(kibana: KibanaSettings) -> Json:
    """Return the role for `molehill setup`.

    Kibana runs a rule with the privileges of the user who installed it, and only its admins can create a space.
    """
    role = build_role(([ALERTS_INDEX, PEOPLE_INDEX, HEALTH_INDEX, AUDIT_INDEX], ["create_index"]))
    if kibana.url:
        rule_role = build_role(
            ([ALERTS_INDEX, HEALTH_INDEX], ["read"]), (_get_security_indices(kibana), ["read", "write", "manage"])
        )
        role["indices"] += rule_role["indices"]
        role |= _build_kibana_grant("all", "*")
    return role | {"cluster": ["manage_index_templates", "manage_pipeline"]}


def build_agent_role(settings: Settings) -> Json:
    """Return the agent's role. It can create alerts and audit records, but not update or delete them.

    The Kibana privilege lets `molehill check` read the rules.
    """
    kibana = settings.kibana
    return build_role(
        ([*get_local_patterns(settings.indices), *_get_directory_indices(settings)], ["read"]),
        ([ALERTS_INDEX, AUDIT_INDEX], ["create_doc", "read"]),
        ([HEALTH_INDEX, PEOPLE_INDEX], ["index", "read", "delete", "maintenance"]),
        ([RISK_INDICES], ["index", "read", "delete", "maintenance", "create_index", "delete_index"]),
        ([kibana.alerts_index], ["read"]),
    ) | (_build_kibana_grant("space_read", f"space:{kibana.space}") if kibana.url else {})


def build_analyst_role(sources: Iterable[str], kibana: KibanaSettings) -> Json:
    """Return the analyst's role. Kibana closes an alert by writing to the alias's backing index as the analyst."""
    return build_role(
        ([*get_local_patterns(sources), ALERTS_INDEX, RISK_INDICES, PEOPLE_INDEX, HEALTH_INDEX], ["read"]),
        ([*_get_security_indices(kibana), f".internal{kibana.alerts_index}-0*"], ["read", "write", "maintenance"]),
    ) | _build_kibana_grant("space_all", f"space:{kibana.space}")


def build_erasure_role(settings: Settings) -> Json:
    """Return the role for `molehill forget`, which redacts and audits with `index` and refreshes with `maintenance`."""
    erasure_privileges = ["read", "delete", "maintenance"]
    return build_role(
        ([ALERTS_INDEX, HEALTH_INDEX, AUDIT_INDEX], [*erasure_privileges, "index"]),
        ([RISK_INDICES, PEOPLE_INDEX], erasure_privileges),
        (_get_directory_indices(settings), ["read"]),
    )


def build_api_key_request(name: str, descriptor: Json) -> Json:
    """The body of POST _security/api_key. Without role_descriptors a key has all of its creator's privileges."""
    return {"name": name, "role_descriptors": {name: descriptor}}


def build_role(*grants: tuple[list[str], list[str]]) -> Json:
    """Return a role from `grants` of (index names, privileges), adding view_index_metadata to each."""
    indices = [{"names": names, "privileges": [*granted, "view_index_metadata"]} for names, granted in grants if names]
    return {"cluster": [], "indices": indices}


def get_local_patterns(sources: Iterable[str]) -> list[str]:
    """Split `sources`, dropping exclusions (-logs-x), which roles cannot express, and remote patterns (east:logs-*)."""
    patterns = [pattern.strip() for source in sources for pattern in source.split(",")]
    return [pattern for pattern in patterns if not pattern.startswith("-") and ":" not in pattern]


def create_accounts(cluster: Cluster, settings: Settings, kibana_password: str, agent_password: str) -> None:
    """Set the password of kibana_system, and create or replace the role molehill-agent and the user molehill."""
    cluster.call_api("PUT", "/_security/user/kibana_system/_password", {"password": kibana_password})
    cluster.call_api("PUT", "/_security/role/molehill-agent", build_agent_role(settings))
    cluster.call_api("PUT", "/_security/user/molehill", {"password": agent_password, "roles": ["molehill-agent"]})


def list_missing_privileges(cluster: Cluster, required_role: Json) -> list[str] | None:
    """Return the privileges of `required_role` that the credentials lack. None on OpenSearch or with security off."""
    granted = _query_privileges(cluster, required_role["cluster"], required_role["indices"])
    return None if granted is None else [privilege for privilege, is_granted in granted.items() if not is_granted]


def list_excess_privileges(cluster: Cluster, settings: Settings) -> list[str]:
    """Return the granted privileges that would let the agent alter evidence or the cluster. Its role has none."""
    evidence = [ALERTS_INDEX, AUDIT_INDEX, settings.kibana.alerts_index, *get_local_patterns(settings.indices)]
    indices = [{"names": evidence, "privileges": ["index", "delete", "delete_index"]}]
    granted = _query_privileges(cluster, ["manage_security", "manage_index_templates", "manage_pipeline"], indices)
    return [privilege for privilege, is_granted in (granted or {}).items() if is_granted]


def _get_directory_indices(settings: Settings) -> list[str]:
    directory = settings.people.directory
    return get_local_patterns([directory.index]) if directory and directory.index else []


def _get_security_indices(kibana: KibanaSettings) -> list[str]:
    """Return the space's Elastic Security indices, on which managing rules or alerts requires privileges."""
    return [kibana.alerts_index, f".lists-{kibana.space}", f".items-{kibana.space}"]


def _build_kibana_grant(privilege: str, resource: str) -> Json:
    """Grant a base `privilege`, because Elastic Security's feature privileges are renamed between minor versions."""
    return {"applications": [{"application": "kibana-.kibana", "privileges": [privilege], "resources": [resource]}]}


def _query_privileges(cluster: Cluster, cluster_privileges: list[str], indices: list[Json]) -> dict[str, bool] | None:
    """Whether each privilege is held, keyed by "PRIVILEGE on INDEX". None if the server has no such API."""
    body = {"cluster": cluster_privileges, "index": indices}
    try:
        response = cluster.call_api("POST", "/_security/user/_has_privileges", body)
    except ClusterError as error:
        # A route that the server lacks is refused without an error type.
        if error.status in (400, 405) and not error.error_type:
            return None
        raise
    if not {"cluster", "index"} <= response.keys():
        raise ClusterError(f"{cluster.url} gave an unexpected reply to _has_privileges. {WRONG_URL_HINT}")
    by_resource = {"the cluster": response["cluster"], **response["index"]}
    return {
        f"{name} on {resource}": is_granted
        for resource, granted in by_resource.items()
        for name, is_granted in granted.items()
    }
