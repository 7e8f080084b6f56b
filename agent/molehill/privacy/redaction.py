"""Remove erased people and protected destinations from what is stored. Each step can be interrupted and repeated."""

import hashlib
import json
import shutil
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any

import polars as pl

from molehill.activity import ACTIVITY_SCHEMA
from molehill.alerts.truncation import limit_document
from molehill.atomic_write import atomic_write
from molehill.config import Settings
from molehill.documents import Document
from molehill.elastic.bulk import index_documents
from molehill.elastic.client import Cluster, ClusterError
from molehill.elastic.indices import ALERTS_INDEX, AUDIT_INDEX, HEALTH_INDEX
from molehill.elastic.search import scroll_hits
from molehill.feedback.legal_holds import get_legal_holds, list_person_accounts
from molehill.identity import tombstones
from molehill.identity.accounts import register_accounts
from molehill.identity.organization import Organization
from molehill.pipeline.identity_tracking import track_identities
from molehill.storage.data_directory import DataDirectory
from molehill.storage.metadata import MetadataKey
from molehill.storage.outbox import PENDING_SCHEMA
from molehill.url_categories.classifier import UrlClassifier

DocumentsByLocation = dict[tuple[str, str], Document]  # by index and id

# Fields with Molehill's own constants and keys, which must stay intact if an account is named `alert` or `print`.
RESERVED_FIELDS = {
    "@timestamp",
    "ecs",
    "id",
    "kind",
    "module",
    "dataset",
    "action",
    "category",
    "type",
    "outcome",
    "timezone",
}
RESERVED_FIELDS |= {
    "rule",
    "threat",
    "bundle",
    "case",
    "signal",
    "signals",
    "start",
    "end",
    "ingested",
    "since",
    "until",
}
RESERVED_FIELDS |= {"group", "closure", "digests", "holds"}
SUBJECT_PATHS = {".user.name", ".user.domain", ".molehill.person", ".molehill.subjects"}

WITHHELD_PLACEHOLDER = "(withheld)"


def redact_fields(value: Any, redact: Callable[[str], str], path: str = "") -> Any:
    """Return `value` with `redact` applied to every string outside `RESERVED_FIELDS` and `SUBJECT_PATHS`."""
    if path in SUBJECT_PATHS or path.rpartition(".")[2] in RESERVED_FIELDS:
        return value
    if isinstance(value, dict):
        return {name: redact_fields(item, redact, f"{path}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [redact_fields(item, redact, path) for item in value]
    return redact(value) if isinstance(value, str) else value


def fetch_redactable_documents(cluster: Cluster) -> DocumentsByLocation:
    """Return every document of the indices that contain free text."""
    hits = (hit for page in scroll_hits(cluster, [ALERTS_INDEX, HEALTH_INDEX, AUDIT_INDEX], {}) for hit in page)
    return {(hit["_index"], hit["_id"]): hit["_source"] for hit in hits}


def overwrite_documents(cluster: Cluster, documents: DocumentsByLocation) -> None:
    """Overwrite `documents` in the cluster, the health index first, since the agent's role may change it.

    An alert keeps its version, because Kibana would promote a new version again.
    """
    for index in (HEALTH_INDEX, AUDIT_INDEX, ALERTS_INDEX):
        rows = [
            (index, document_id, json.dumps(limit_document(one)))
            for (document_index, document_id), one in documents.items()
            if document_index == index
        ]
        table = pl.DataFrame(rows, PENDING_SCHEMA, orient="row")
        if rows and len(
            rejected := index_documents(cluster, table, create=False, version=1 if index == ALERTS_INDEX else None)
        ):
            raise ClusterError(
                f"Documents in {index} that could not be redacted: {len(rejected)}. {rejected['error'][0]}"
            )


def erase_in_data_directory(settings: Settings, data_directory: DataDirectory, organization: Organization) -> None:
    """Apply tombstones and protected destinations to `data_directory`, whose lock the caller holds.

    The derived store is rebuilt later, because its fingerprint has changed.
    """
    state_database = data_directory.state_database
    erased = organization.tombstones
    held_people = sorted(get_legal_holds(data_directory))
    if erased.erased_until and not (
        (path := data_directory.path / tombstones.TOMBSTONE_FILE).exists()
        and path.read_bytes() == erased.to_json().encode()
    ):
        with atomic_write(path) as temp_path:
            temp_path.write_text(erased.to_json())
    expected_digest = compute_digest(
        organization.privacy_filter.destinations, erased.erased_until and (erased.to_json(), held_people)
    )
    if expected_digest == state_database.get_metadata(MetadataKey.DIRECTORY_ERASURE):
        return

    key_map = state_database.person_keys
    document_ids = {document["event"]["id"] for document in state_database.list_documents()}

    def apply_erasure(document: Document) -> Document | None:
        people, timestamp = key_map.list_people(document), datetime.fromisoformat(document["@timestamp"])
        is_shared = len({*document["molehill"].get("subjects", ())[1:]} - document_ids) > 0
        is_erased = (
            people
            and not is_shared
            and all(erased.is_erased_at(person, timestamp) and person not in held_people for person in people)
        )
        return None if is_erased else redact_protected_destinations(organization, document)

    state_database.rewrite_documents(apply_erasure)
    UrlClassifier.from_settings(settings).purge_protected_sites()
    if not held_people:  # a corrupt file cannot be searched, and may contain data under legal hold
        for day_directory in data_directory.damaged_directory.glob("*/"):
            shutil.rmtree(day_directory)
    erase_activity(data_directory, organization, held_people)
    track_identities(data_directory, organization)
    state_database.set_metadata(MetadataKey.DIRECTORY_ERASURE, expected_digest)


def erase_activity(data_directory: DataDirectory, organization: Organization, held_people: list[str]) -> None:
    """Delete erased people's rows from the activity store.

    Update the account registry last: a retry needs it to map accounts to people.
    """
    activity_store = data_directory.activity_store
    erased = organization.tombstones
    registry = data_directory.activity_store.read_registry()
    identified = organization.resolver.add_person(registry, registry)
    cutoffs = (
        identified.with_columns(until=erased.get_erasure_cutoffs(identified))
        .drop_nulls("until")
        .group_by("account")
        .agg(pl.col("until").max())
    )
    is_held = pl.col("account").is_in(list_person_accounts(held_people, organization, registry))
    later_activity = [ACTIVITY_SCHEMA.to_frame()]
    cutoffs = cutoffs.filter(~is_held)  # an alias may have merged a held account with an erased person
    until = pl.col("account").replace_strict(cutoffs["account"], cutoffs["until"], default=None)

    def apply_erasure(activity: pl.DataFrame) -> pl.DataFrame:
        activity = organization.privacy_filter.filter_activity(activity)
        if len(cutoffs):
            activity = activity.filter((pl.col("time") >= until).fill_null(True))
            later_activity.append(activity.filter(until.is_not_null()))
        return erased.redact_targets(activity, exempt=is_held)

    activity_store.rewrite_days(activity_store.list_days(), apply_erasure)
    other_accounts = registry.join(cutoffs, on="account", how="anti")
    if len(cutoffs) and organization.resolves_identically(registry, other_accounts):
        activity_store.write_registry(register_accounts(other_accounts, pl.concat(later_activity)))


def erase_in_cluster(data_directory: DataDirectory, cluster: Cluster, organization: Organization) -> list[str]:
    """Redact protected destinations in published documents. On failure return a warning: the role may forbid it."""
    if (
        expected_digest := compute_digest(organization.privacy_filter.destinations)
    ) != data_directory.state_database.get_metadata(MetadataKey.CLUSTER_ERASURE):
        documents = fetch_redactable_documents(cluster) if expected_digest else {}
        try:
            overwrite_documents(
                cluster,
                {
                    location: result
                    for location, document in documents.items()
                    if (result := redact_protected_destinations(organization, document)) != document
                },
            )
        except ClusterError as error:
            return [
                "Earlier documents still name a destination that is now protected. The agent's role may not change "
                f"an alert or a decision: run `molehill run --once` one time with the erasure role added. {error}"
            ]
        data_directory.state_database.set_metadata(MetadataKey.CLUSTER_ERASURE, expected_digest)
    return []


def redact_protected_destinations(organization: Organization, document: Document) -> Document:
    if not organization.privacy_filter.destinations:
        return document
    return dict(redact_fields(document, partial(organization.privacy_filter.mention_pattern.sub, WITHHELD_PLACEHOLDER)))


def compute_digest(*parts: object) -> str | None:
    """Return the SHA-256 of `parts`, or None if all are empty."""
    return hashlib.sha256(repr(parts).encode()).hexdigest() if any(parts) else None
