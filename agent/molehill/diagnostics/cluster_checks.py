"""The cluster checks of `molehill check`."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from molehill.config import Settings
from molehill.elastic import indices, roles
from molehill.elastic.client import WRONG_URL_HINT, Cluster, ClusterError, Json, encode_index_path, format_index_names
from molehill.errors import MolehillError

CLOSED_SETTING = "index.verified_before_close"  # set when an index is closed, removed when it is opened
TIER_SETTING = "index.routing.allocation.include._tier_preference"  # its first entry is the index's _tier


class CheckResult(NamedTuple):
    level: Literal["ok", "note", "mend"]
    text: str


def check_cluster(cluster: Cluster, settings: Settings) -> Iterator[CheckResult]:
    """Check the connection, privileges and indices. A step that raises yields a result, and the others still run."""
    try:
        missing_privileges = roles.list_missing_privileges(cluster, roles.build_agent_role(settings))
        if missing_privileges is None:
            _verify_url(cluster)
    except MolehillError as error:
        yield CheckResult("mend", str(error))
        return
    yield CheckResult("ok", f"Connected to {cluster.url}.")
    yield _check_required_privileges(missing_privileges)
    steps = [
        _check_installation(cluster),
        _check_source_patterns(cluster, settings.indices),
        _check_index_states(cluster, settings),
    ]
    for step in steps if missing_privileges is None else [_check_excess_privileges(cluster, settings), *steps]:
        try:
            yield from step
        except MolehillError as error:
            yield CheckResult("mend", str(error))


def _verify_url(cluster: Cluster) -> None:
    """Raise if the URL has a wrong path, which _has_privileges cannot tell from a cluster without security."""
    response = cluster.call_api("GET", "/_resolve/index/molehill-*", ignore=[403])
    if "indices" not in response and response.get("status") != 403:
        raise ClusterError(f"{cluster.url} gave an unexpected reply to _resolve/index. {WRONG_URL_HINT}")


def _check_excess_privileges(cluster: Cluster, settings: Settings) -> Iterator[CheckResult]:
    if excess := roles.list_excess_privileges(cluster, settings):
        hint = "Run the agent with the API key or role that `molehill setup --dry-run` prints."
        yield CheckResult(
            "note", f"The credentials have more privileges than the agent needs: {'; '.join(excess)}. {hint}"
        )


def _check_required_privileges(missing_privileges: list[str] | None) -> CheckResult:
    if missing_privileges is None:
        return CheckResult("note", "Privileges were not checked: this is OpenSearch, or security is off.")
    if missing_privileges:
        hint = "`molehill setup --dry-run` prints the agent's role."
        return CheckResult("mend", f"The credentials lack {'; '.join(missing_privileges)}. {hint}")
    return CheckResult("ok", "The credentials have every privilege that the agent needs.")


def _check_installation(cluster: Cluster) -> Iterator[CheckResult]:
    missing = indices.list_missing_components(cluster)
    if missing:
        yield CheckResult("mend", f"Not installed: {', '.join(missing)}. Run `molehill setup`.")
    indices.verify_index_formats(cluster)
    if not missing:
        yield CheckResult("ok", "Molehill's indices are set up.")


def _check_source_patterns(cluster: Cluster, sources: list[str]) -> Iterator[CheckResult]:
    counts = {}
    for pattern in roles.get_local_patterns(sources):
        resolved = cluster.call_api("GET", f"/_resolve/index/{encode_index_path(pattern)}", ignore=[404])
        counts[pattern] = sum(len(resolved.get(kind, [])) for kind in ("indices", "aliases", "data_streams"))
    for pattern, count in counts.items():
        if count:
            yield CheckResult("ok", f"Indices and data streams that match {pattern}: {count}.")
        else:
            yield CheckResult(
                "note" if any(counts.values()) else "mend",
                f"Nothing that these credentials may see matches {pattern}. Check `indices` in the config.",
            )


def _check_index_states(cluster: Cluster, settings: Settings) -> Iterator[CheckResult]:
    """Report closed and frozen source indices. Index settings need no privilege beyond view_index_metadata."""
    if not roles.get_local_patterns(settings.indices):
        return
    patterns = [pattern.strip() for source in settings.indices for pattern in source.split(",") if ":" not in pattern]
    params: Json = {"expand_wildcards": "open,closed", "ignore_unavailable": True, "flat_settings": True}
    response = cluster.call_api(
        "GET", f"/{encode_index_path(patterns)}/_settings/{CLOSED_SETTING},{TIER_SETTING}", params=params
    )
    by_index = {name: index["settings"] for name, index in response.items()}
    if closed := [name for name, values in by_index.items() if values.get(CLOSED_SETTING) == "true"]:
        yield CheckResult(
            "note", f"These indices are closed, so their events are not read: {format_index_names(closed)}."
        )
    frozen_count = sum(values.get(TIER_SETTING, "").startswith("data_frozen") for values in by_index.values())
    if frozen_count and settings.reading.include_frozen:
        yield CheckResult("ok", f"Indices in the frozen tier, which are read: {frozen_count}.")
    elif frozen_count:
        hint = "Set reading.include_frozen to learn from their events."
        yield CheckResult("note", f"Indices in the frozen tier, which are not read: {frozen_count}. {hint}")
