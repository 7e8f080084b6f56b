"""Reconcile the data directory with the cluster after a loss, a restored backup, a deleted index or a wrong clock."""

from collections.abc import Sequence
from datetime import date, datetime
from typing import cast

import polars as pl
import structlog

from molehill.crypto.keys import NAME_TOKEN_PATTERN, PERSON_TOKEN_PATTERN, PseudonymKey, require_same_key
from molehill.documents import AlertDocument, Document, ReadOnlyDocument
from molehill.elastic.bulk import delete_documents
from molehill.elastic.client import Cluster, Json
from molehill.elastic.indices import ALERTS_INDEX, AUDIT_INDEX, HEALTH_INDEX
from molehill.elastic.search import (
    STRICT_SEARCH_PARAMS,
    all_of,
    get_total_hits,
    match_terms,
    search_documents,
)
from molehill.identity.attributes import MIN_TIME
from molehill.identity.tombstones import FORGET_ACTION, Tombstones
from molehill.publishing.health import HEARTBEAT_DATASET
from molehill.publishing.rate_limit import DEFERRED_DATASET, to_alert_document, to_deferred_document
from molehill.storage.data_directory import DataDirectory
from molehill.storage.derived_store import Table
from molehill.storage.person_keys import get_person_key
from molehill.times import DAY, HOUR, floor_to_hour, format_timestamp

log = structlog.get_logger()

MAX_FUTURE_DAYS = 1  # later days of stored activity that events with a wrong time may explain


def reconcile_with_cluster(
    cluster: Cluster, data_directory: DataDirectory, now: datetime, since: datetime = MIN_TIME
) -> list[str]:
    """Copy missing alerts and decisions between the state database and the cluster, and return warnings.

    Alerts before `since` are past the database's retention. Alerts and heartbeats after `now` come from a run with
    a different clock, and are ignored.
    """
    state_database, is_new = data_directory.state_database, not data_directory.state_database.checkpoint.recovered
    until_now = {"range": {"@timestamp": {"lte": format_timestamp(now)}}}
    decisions = search_documents(cluster, AUDIT_INDEX)
    known_ids = {document["event"]["id"] for document in state_database.list_documents()}
    has_erasure = any(
        document["event"]["action"] == FORGET_ACTION and document["event"]["id"] not in known_ids
        for document in decisions
    )
    period = [] if is_new or has_erasure else [{"range": {"@timestamp": {"gte": format_timestamp(since)}}}]
    is_alert = {"exists": {"field": "molehill.sequence"}}
    alerts = cast(list[AlertDocument], search_documents(cluster, ALERTS_INDEX, until_now, *period, is_alert))
    deferred = [
        to_alert_document(cast(AlertDocument, document))
        for document in search_documents(
            cluster, HEALTH_INDEX, until_now, *period, {"term": {"event.dataset": DEFERRED_DATASET}}
        )
    ]
    heartbeat = fetch_last_heartbeat(cluster, until_now, {"exists": {"field": "molehill.scored_until"}})
    if is_new:
        verify_cluster_key(cluster, data_directory.key, alerts + deferred, decisions)
    elif has_erasure:
        repeat_erasure(data_directory, [*map(dict, deferred + alerts), *decisions])

    unknown = [document for document in (*alerts, *deferred, *decisions) if document["event"]["id"] not in known_ids]
    erased_ids = find_erased_documents(cluster, data_directory, unknown)
    lost_count = requeue_lost_documents(cluster, data_directory, alerts, deferred, decisions, since)
    data_directory.outbox.enqueue(AUDIT_INDEX, exclude_documents(decisions, erased_ids), sent=True)
    import_alerts(data_directory, exclude_documents(alerts, erased_ids), exclude_documents(deferred, erased_ids), now)
    if heartbeat:
        resume_from_heartbeat(data_directory, heartbeat, now)
    state_database.update_checkpoint(recovered=True)

    warnings = []
    if erased_ids:
        warnings += [f"Documents about erased people in the cluster: {len(erased_ids):,}. Repeat `molehill forget`."]
    if not is_new and (count := len({document["event"]["id"] for document in unknown} - erased_ids)):
        warnings += [f"Alerts and decisions that the data directory lacked, and that were read back: {count:,}."]
    if lost_count:
        warnings += [f"Alerts and decisions that the cluster had lost, and that are sent again: {lost_count:,}."]
    return warnings


def find_erased_documents(
    cluster: Cluster, data_directory: DataDirectory, documents: Sequence[ReadOnlyDocument]
) -> set[str]:
    """Return the ids of the `documents` that an erasure had deleted, and that a snapshot has brought back."""
    if not documents:
        return set()
    tombstones = Tombstones.load(data_directory.path, data_directory.key, cluster)
    return {
        document["event"]["id"]
        for document in documents
        if (key := get_person_key(document))
        and tombstones.is_erased_at(key, datetime.fromisoformat(document["@timestamp"]))
    }


def exclude_documents[T: ReadOnlyDocument](documents: list[T], ids: set[str]) -> list[T]:
    return [document for document in documents if document["event"]["id"] not in ids]


def repeat_erasure(data_directory: DataDirectory, documents: list[Document]) -> None:
    """Apply an erasure that the state database predates: delete or redact its sent documents to match `documents`."""
    by_id = {document["event"]["id"]: document for document in documents}
    unsent = {*data_directory.outbox.get_pending()["id"]}
    sent = [
        *data_directory.state_database.get_alerts("passed", "held"),
        *data_directory.outbox.get_documents(AUDIT_INDEX),
    ]
    ids = {document["event"]["id"] for document in sent} - unsent

    def get_cluster_version(document: Document) -> Document | None:
        document_id, is_deferred_copy = document["event"]["id"], document["event"]["dataset"] == DEFERRED_DATASET
        if document_id not in ids:
            return document
        return (
            dict(to_deferred_document(cast(AlertDocument, by_id[document_id])))
            if is_deferred_copy and document_id in by_id
            else by_id.get(document_id)
        )

    data_directory.state_database.rewrite_documents(get_cluster_version)


def requeue_lost_documents(
    cluster: Cluster,
    data_directory: DataDirectory,
    alerts: list[AlertDocument],
    deferred: list[AlertDocument],
    decisions: list[Document],
    since: datetime,
) -> int:
    """Queue what was sent and is no longer in the cluster, and return how many documents that is.

    Alerts older than all that are left were deleted by age, on purpose, and stay deleted.
    """
    oldest = format_timestamp(since)
    expected: dict[str, tuple[Sequence[ReadOnlyDocument], Sequence[ReadOnlyDocument], str]] = {
        ALERTS_INDEX: (
            data_directory.state_database.get_alerts("passed"),
            alerts,
            min((document["@timestamp"] for document in alerts), default=oldest),
        ),
        HEALTH_INDEX: (
            [*map(to_deferred_document, data_directory.state_database.get_alerts("held"))],
            deferred,
            oldest,
        ),
        AUDIT_INDEX: (data_directory.outbox.get_documents(AUDIT_INDEX), decisions, ""),
    }
    unsent, lost_count = {*data_directory.outbox.get_pending()["id"]}, 0
    for index, (documents, in_cluster, earliest) in expected.items():
        accounted_ids = unsent | {document["event"]["id"] for document in in_cluster}
        candidates = {document["event"]["id"]: document for document in documents if document["@timestamp"] >= earliest}
        if ids := sorted(candidates.keys() - accounted_ids):
            # Unlike a search, a get also sees what has been written since the last refresh.
            response = cluster.call_api("POST", f"/{index}/_mget", {"ids": ids}, {"_source": False})
            lost = [candidates[hit["_id"]] for hit in response["docs"] if hit.get("found") is False]
            data_directory.outbox.requeue(index, lost)
            lost_count += len(lost)
    return lost_count


def import_alerts(
    data_directory: DataDirectory, alerts: list[AlertDocument], deferred: list[AlertDocument], now: datetime
) -> None:
    state_database = data_directory.state_database
    known_ids = {document["event"]["id"] for document in state_database.get_alerts("passed")}
    new_alerts = {document["event"]["id"]: document for document in alerts if document["event"]["id"] not in known_ids}
    state_database.add_alerts([*new_alerts.values()], "passed")
    state_database.mark_alerts_queued([*new_alerts])
    state_database.mark_alerts_queued(
        [
            document_id
            for document_id, document in new_alerts.items()
            if document["@timestamp"].startswith(str(now.date()))
        ],
        now.date(),
    )
    state_database.add_alerts(deferred, "held")


def resume_from_heartbeat(data_directory: DataDirectory, heartbeat: Document, now: datetime) -> None:
    """Copy the checkpoint of `heartbeat` to a new state database. A restored one keeps its checkpoint."""
    checkpoint = data_directory.state_database.checkpoint
    scored_until = datetime.fromisoformat(heartbeat["scored_until"])
    if not (checkpoint.recovered and checkpoint.scored_until):
        log.info("resuming from the last heartbeat", scored_until=heartbeat["scored_until"])
        data_directory.state_database.update_checkpoint(
            live_from=datetime.fromisoformat(heartbeat["live_from"]),
            scored_since=date.fromisoformat(heartbeat["scored_since"]),
            scored_until=min(scored_until, now),
        )
    elif scored_until > checkpoint.scored_until:
        log.info(
            "the data directory is older than the cluster's last heartbeat",
            scored_until=format_timestamp(checkpoint.scored_until),
        )
        data_directory.derived_store.drop_table(Table.SENT_PEOPLE)


def verify_cluster_key(
    cluster: Cluster, key: PseudonymKey | None, alerts: list[AlertDocument], decisions: list[Document]
) -> None:
    """Raise if the cluster's documents were written with a key other than `key`.

    Heartbeats record the key's id. Without heartbeats, tokens still show whether a key was used.
    """
    location = f"What Molehill keeps in {cluster.url}"
    if heartbeat := fetch_last_heartbeat(cluster, {"term": {"event.dataset": HEARTBEAT_DATASET}}):
        require_same_key(location, heartbeat.get("key"), key)
    names = [
        *(document["molehill"]["person"] for document in alerts),
        *(document["user"]["name"] for document in decisions),
    ]
    if any(
        bool(PERSON_TOKEN_PATTERN.fullmatch(name) or NAME_TOKEN_PATTERN.fullmatch(name)) != bool(key) for name in names
    ):
        require_same_key(location, None if key else "of an earlier config", key)


def fetch_last_heartbeat(cluster: Cluster, *conditions: Json) -> Document | None:
    """Return the `molehill` fields of the latest health document that matches `conditions`, or None."""
    query = {"bool": {"filter": list(conditions)}}
    body = {"size": 1, "track_total_hits": True, "query": query, "sort": [{"@timestamp": "desc"}]}
    response = cluster.call_api("POST", f"/{HEALTH_INDEX}/_search", body, STRICT_SEARCH_PARAMS)
    return (
        response["hits"]["hits"][0]["_source"]["molehill"]
        if get_total_hits(response, f"{cluster.url}/{HEALTH_INDEX}")
        else None
    )


def reconcile_clock(cluster: Cluster, data_directory: DataDirectory, now: datetime) -> list[str]:
    """Return a warning if the checkpoint is ahead of `now`. Stored activity shows which of the clocks is wrong."""
    state_database, until = data_directory.state_database, floor_to_hour(now)
    checkpoint = state_database.checkpoint
    checkpoint_time = max(filter(None, [checkpoint.scored_until, checkpoint.live_from]), default=until)
    if checkpoint_time <= until + HOUR:
        return []
    days = data_directory.activity_store.list_days()
    if sum(day > until.date() + DAY for day in days) > MAX_FUTURE_DAYS:
        return [
            f"This run's clock, {format_timestamp(now)}, is behind the stored activity, which reaches {days[-1]}. "
            "Correct the clock or --now."
        ]
    heartbeats = all_of(
        match_terms("event.dataset", [HEARTBEAT_DATASET]), {"range": {"@timestamp": {"gt": format_timestamp(now)}}}
    )
    delete_documents(cluster, HEALTH_INDEX, heartbeats)
    if checkpoint.live_from and checkpoint.live_from > until:
        # The first run really took place when the activity that it read ends.
        last_day_activity = data_directory.activity_store.scan(
            *[day for day in days if day <= until.date()][-1:]
        ).filter(pl.col("time") < until)
        last_time = last_day_activity.select(pl.col("time").max()).collect().item()
        state_database.update_checkpoint(
            live_from=floor_to_hour(last_time) + HOUR if last_time else until, fingerprint=None
        )
    state_database.update_checkpoint(
        scored_until=checkpoint.scored_until and min(checkpoint.scored_until, until), tidied_on=None
    )
    return [
        f"An earlier run's clock was ahead, at {format_timestamp(checkpoint_time)}. "
        f"The checkpoint is set back to {format_timestamp(until)}."
    ]
