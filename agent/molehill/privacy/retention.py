"""Daily maintenance: delete data that is past retention and not under legal hold."""

import shutil
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta

import polars as pl

from molehill.config import Settings
from molehill.elastic.bulk import delete_documents
from molehill.elastic.client import Cluster, Json
from molehill.elastic.indices import ALERTS_INDEX, HEALTH_INDEX, PEOPLE_INDEX, RISK_INDICES, delete_risk_indices_before
from molehill.errors import MolehillError
from molehill.feedback.legal_holds import get_legal_holds, list_held_keys, list_person_accounts
from molehill.identity.pseudonyms import pseudonymize
from molehill.pipeline.aggregate import WindowAggregator
from molehill.privacy.redaction import erase_in_cluster, erase_in_data_directory
from molehill.publishing.publisher import build_risk_snapshot
from molehill.risk.step import EPOCH
from molehill.storage.data_directory import DataDirectory, delete_temp_directories, delete_temp_files
from molehill.storage.derived_store import SNAPSHOT_TABLES, ParquetStore, Table
from molehill.times import DAY, get_midnight


def run_maintenance(
    settings: Settings, data_directory: DataDirectory, cluster: Cluster, aggregator: WindowAggregator, now: datetime
) -> list[str]:
    """Delete temporary files, apply erasures and, once a day, retention. Return warnings for the operator."""
    for pattern in (".pile-*", ".reading-*"):
        delete_temp_directories(data_directory, pattern)
    erase_in_data_directory(settings, data_directory, aggregator.organization)
    if data_directory.state_database.checkpoint.tidied_on != now.date():
        delete_temp_files(data_directory)
        if any(data_directory.path.glob(".training-*")):
            with suppress(MolehillError), data_directory.acquire_lock("training"):
                delete_temp_directories(data_directory, ".training-*")
        if settings.retention.enabled and (stored_days := data_directory.activity_store.list_days()):
            # Ages are counted from the earliest of three clocks, so that no one wrong clock can delete everything.
            apply_retention(
                settings,
                data_directory,
                cluster,
                aggregator,
                min(now.date(), datetime.now(UTC).date(), stored_days[-1]),
            )
        data_directory.state_database.update_checkpoint(tidied_on=now.date())
    return erase_in_cluster(data_directory, cluster, aggregator.organization)


def apply_retention(
    settings: Settings, data_directory: DataDirectory, cluster: Cluster, aggregator: WindowAggregator, today: date
) -> None:
    """Delete expired data from the data directory and the cluster, with ages counted from `today`."""
    activity_store, held_keys = data_directory.activity_store, list_held_keys(data_directory)
    cutoff, risk_cutoff = today - DAY * settings.retention.history_days, today - DAY * settings.retention.risk_days
    if accounts := list_person_accounts(
        list(get_legal_holds(data_directory)), aggregator.organization, activity_store.read_registry()
    ):
        expired = [day for day in activity_store.list_days() if day < cutoff]
        activity_store.rewrite_days(expired, lambda activity: activity.filter(pl.col("account").is_in(accounts)))
    else:
        for path in [
            *activity_store.directory.glob("????-??-??"),
            *data_directory.damaged_directory.glob("????-??-??"),
        ]:
            if path.name < str(cutoff):
                shutil.rmtree(path)
    prune_derived_tables(
        data_directory.derived_store, cutoff, first_open_day=today - timedelta(hours=settings.late_hours) - DAY * 3
    )
    open_risk_keys = data_directory.state_database.person_keys.list_keys(
        list_people_with_open_risk(settings, data_directory, cutoff, today)
    )
    data_directory.state_database.delete_expired(get_midnight(cutoff), [*held_keys, *open_risk_keys])
    for index in (ALERTS_INDEX, HEALTH_INDEX):
        data_directory.outbox.delete_expired(index, cutoff, held_keys)
    prune_account_registry(data_directory, aggregator, get_midnight(cutoff), accounts)

    delete_documents(cluster, PEOPLE_INDEX, build_expiry_query(risk_cutoff, held_keys))
    delete_documents(cluster, HEALTH_INDEX, build_expiry_query(cutoff, held_keys))
    if held_keys:  # a day's index cannot be dropped whole
        delete_documents(cluster, RISK_INDICES, build_expiry_query(risk_cutoff, held_keys))
    delete_risk_indices_before(cluster, min(risk_cutoff, fetch_first_risk_day(cluster, held_keys)))


def list_people_with_open_risk(
    settings: Settings, data_directory: DataDirectory, cutoff: date, today: date
) -> list[str]:
    """Return the people with an open case, or with evidence from `cutoff` or earlier.

    Their alerts must be retained, or the same activity would alert again.
    """
    if (state := data_directory.derived_store.get_latest(Table.RISK_STATE, date.max)) is None:
        return []
    people = set(
        build_risk_snapshot(data_directory, get_midnight(today), shadow=settings.shadow).filter(state="alert")["person"]
    )
    for name in (column.removesuffix(".since") for column in state.columns if column.endswith(".since")):
        is_old = state[f"{name}.since"].to_numpy() <= (cutoff - EPOCH).days
        old_evidence_counts = (is_old & (state[f"{name}.evidence"].to_numpy() > 0)).sum(axis=1)
        people.update(state["person"].filter(pl.Series(old_evidence_counts) > 0))
    return sorted(people)


def build_expiry_query(day: date, held_keys: list[str]) -> Json:
    before_day = {"range": {"@timestamp": {"lt": f"{day}T00:00:00Z"}}}
    return {"bool": {"filter": [before_day], "must_not": [{"terms": {"molehill.person": held_keys}}]}}


def fetch_first_risk_day(cluster: Cluster, people: list[str]) -> date:
    if not people:
        return date.max
    body = {"size": 1, "query": {"terms": {"molehill.person": people}}, "sort": [{"@timestamp": "asc"}]}
    hits = cluster.call_api("POST", f"/{RISK_INDICES}/_search", body, {"allow_partial_search_results": False})["hits"][
        "hits"
    ]
    return date.fromisoformat(hits[0]["_source"]["@timestamp"][:10]) if hits else date.max


def prune_derived_tables(derived_store: ParquetStore, cutoff: date, first_open_day: date) -> None:
    """Delete derived partitions before `cutoff`, and those needed only to rescore days before `first_open_day`."""
    derived_store.drop_before(Table.KNOWN_ENTITIES, first_open_day + DAY)
    cutoff_by_table = {Table.SENT_RISK: first_open_day, Table.SENT_PEOPLE: date.min, Table.KNOWN_ENTITIES: date.min}
    if known_days := derived_store.list_days(Table.KNOWN_ENTITIES):
        cutoff_by_table[Table.VISITS] = max(cutoff, min(known_days[0], first_open_day) - DAY * 8)
    for table in Table:
        if table in SNAPSHOT_TABLES and table not in cutoff_by_table:
            derived_store.drop_before(table, cutoff)
            continue
        for day in derived_store.list_days(table):
            if day < cutoff_by_table.get(table, cutoff):
                derived_store.drop(table, day)


def prune_account_registry(
    data_directory: DataDirectory, aggregator: WindowAggregator, cutoff: datetime, held_accounts: list[str]
) -> None:
    """Remove accounts inactive since `cutoff` from the registry. Keep namesakes, which affect identity resolution."""
    registry, checkpoint = data_directory.activity_store.read_registry(), data_directory.state_database.checkpoint
    is_old = (pl.col("arrived") < cutoff) & ~pl.col("account").is_in(held_accounts)
    if not (checkpoint.history_start and checkpoint.read_until) or registry.filter(is_old).is_empty():
        return
    names = aggregator.organization.without_pseudonyms.list_names(registry)
    active: set[str] = set()
    for day in reversed(data_directory.derived_store.list_days(Table.HOURS)):
        if len(active) < len(names) and (hours := data_directory.derived_store.get(Table.HOURS, day)) is not None:
            active.update(hours["person"].unique())
    is_retained = (
        pl.col("person").is_in(list(active))
        | pl.col("accounts").list.eval(pl.element().is_in(held_accounts)).list.any()
    )
    retained_accounts = (
        pseudonymize(names, aggregator.organization.key).filter(is_retained.any().over("name"))["accounts"].explode()
    )
    pruned = registry.filter(~is_old | pl.col("account").is_in(retained_accounts.implode()))
    if len(pruned) < len(registry):
        data_directory.activity_store.write_registry(pruned)
        if aggregator.organization.resolves_identically(registry, pruned):
            data_directory.state_database.update_checkpoint(
                fingerprint=aggregator.compute_fingerprint(checkpoint.read_until, pruned)
            )  # so nothing is rebuilt
