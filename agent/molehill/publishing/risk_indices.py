"""Keep the risk indices consistent with the data directory when a person's key changes or an index is deleted."""

import json
from datetime import date

import polars as pl

from molehill.elastic.bulk import delete_documents, index_documents
from molehill.elastic.client import Cluster
from molehill.elastic.indices import RISK_INDICES, list_risk_days
from molehill.elastic.search import all_of, match_terms, scroll_hits
from molehill.errors import MolehillError
from molehill.storage.data_directory import DataDirectory
from molehill.storage.derived_store import Table
from molehill.storage.metadata import MetadataKey
from molehill.storage.outbox import PENDING_SCHEMA
from molehill.times import DAY, iter_dates


def record_risk_days(cluster: Cluster, data_directory: DataDirectory) -> None:
    data_directory.state_database.set_metadata(
        MetadataKey.RISK_DAYS, [day.isoformat() for day in list_risk_days(cluster)]
    )


def requeue_deleted_days(cluster: Cluster, data_directory: DataDirectory, oldest_day: date) -> list[str]:
    """Have the risk of deleted indices published again, from `oldest` on, and return a warning if there are any.

    Indices older than all that are left were deleted by age, on purpose, and stay deleted.
    """
    state_database, existing_days = data_directory.state_database, list_risk_days(cluster)
    expected = {date.fromisoformat(day) for day in state_database.get_metadata(MetadataKey.RISK_DAYS) or ()}
    if not (
        deleted := sorted(day for day in expected - {*existing_days} if day >= max([oldest_day, *existing_days[:1]]))
    ):
        return []
    for day in {*data_directory.derived_store.list_days(Table.SENT_RISK)}.intersection(
        iter_dates(deleted[0] - DAY, deleted[-1] + DAY * 2)
    ):
        data_directory.derived_store.drop(Table.SENT_RISK, day)
    state_database.update_checkpoint(
        unpublished_since=min(deleted[0] - DAY, state_database.checkpoint.unpublished_since or date.max)
    )
    return [f"Risk indices were deleted: {len(deleted)}, from {deleted[0]} to {deleted[-1]}. They are written again."]


def move_stale_risk(cluster: Cluster, data_directory: DataDirectory, names: pl.DataFrame) -> None:
    """Give the risk documents of renamed people their new key. Call it before publishing, which then overrides them.

    Of a person who was split, the days that are about to be published again are deleted.
    """
    state_database = data_directory.state_database
    if not (stale_keys := state_database.get_metadata(MetadataKey.STALE_RISK_KEYS)):
        return
    renamed = {
        former: current for former, current in state_database.person_keys.renamed.items() if former in stale_keys
    }
    users = {key: {"name": name, "domain": domain} for key, name, domain in names["person", "name", "domain"].rows()}
    cluster.call_api("POST", f"/{RISK_INDICES}/_refresh")
    if renamed and list_risk_days(cluster):
        for hits in scroll_hits(cluster, RISK_INDICES, {"query": match_terms("molehill.person", renamed)}):
            rows = []
            for hit in hits:
                document, person = hit["_source"], renamed[hit["_source"]["molehill"]["person"]]
                document["user"], document["molehill"]["person"] = users[person], person
                rows.append((hit["_index"], f"{hit['_id'].partition('-')[0]}-{person}", json.dumps(document)))
            if len(rejected := index_documents(cluster, pl.DataFrame(rows, PENDING_SCHEMA, orient="row"), create=True)):
                raise MolehillError(f"The cluster refused a renamed person's risk document: {rejected['error'][0]}")
        delete_documents(cluster, RISK_INDICES, match_terms("molehill.person", renamed))
    if (split_keys := [key for key in stale_keys if key in users]) and (
        since := state_database.checkpoint.unpublished_since
    ):
        data_directory.derived_store.drop_table(Table.SENT_RISK)
        republished = {"range": {"@timestamp": {"gt": f"{since}T12:00:00Z"}}}  # that day has then begun everywhere
        delete_documents(cluster, RISK_INDICES, all_of(match_terms("molehill.person", split_keys), republished))
    state_database.set_metadata(MetadataKey.STALE_RISK_KEYS, None)
