"""Publish alerts, decisions and risk scores to the cluster. Every write is idempotent."""

import json
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from itertools import batched

import polars as pl

from molehill.alerts.risk_documents import build_risk_table, encode_risk_document
from molehill.alerts.truncation import limit_document
from molehill.config import Settings
from molehill.elastic.bulk import delete_documents, index_documents
from molehill.elastic.client import Cluster, ClusterError
from molehill.elastic.indices import PEOPLE_INDEX, format_risk_index
from molehill.elastic.search import all_of, match_terms, scroll_hits
from molehill.errors import MolehillError
from molehill.feedback.decisions import Feedback
from molehill.feedback.legal_holds import get_legal_holds
from molehill.pipeline.score import build_prior_alerts
from molehill.publishing.risk_indices import move_stale_risk, record_risk_days
from molehill.risk.cases import add_state_column
from molehill.risk.decay import RISK_STATE_SCHEMA, compute_current_risk
from molehill.storage.data_directory import DataDirectory
from molehill.storage.derived_store import Table
from molehill.times import HOUR

MAX_TERMS = 10_000  # in one query; a server allows 65,536 by default
SENT_TABLES = {"risk": Table.SENT_RISK, "people": Table.SENT_PEOPLE}  # by dataset
RISK_CHANGE_COLUMNS = ["person", "hour", "risk", "state", "signal"]
# With `week`, an active person's document is renewed weekly, and so outlives retention.
PEOPLE_CHANGE_COLUMNS = ["person", "points", "state", "signal", "status", "days_of_history", "week"]


def build_risk_snapshot(data_directory: DataDirectory, until: datetime, *, shadow: bool) -> pl.DataFrame:
    """Return the risk and state of every person, active or not, in the hour that ends at `until`."""
    state = data_directory.derived_store.get_latest(Table.RISK_STATE, date.max)
    people = (RISK_STATE_SCHEMA.to_frame() if state is None else state).select(RISK_STATE_SCHEMA.names())
    prior_alerts = build_prior_alerts(data_directory.state_database.get_prior_alerts(shadow=shadow))
    false_positive_alerts = Feedback.load(data_directory).get_false_positive_alerts()
    people = compute_current_risk(
        people.with_columns(last_active="hour"), pl.max_horizontal("hour", until - HOUR), false_positive_alerts
    )
    return add_state_column(people, prior_alerts, false_positive_alerts)


def flush_outbox(cluster: Cluster, data_directory: DataDirectory) -> None:
    """Send the outbox's documents. Those that fail remain in the outbox, with the error."""
    for (index,), documents in data_directory.outbox.get_pending().partition_by("index", as_dict=True).items():
        # 0.1.0 queued and held documents of any length.
        texts = [json.dumps(limit_document(json.loads(text))) for text in documents["json"]]
        try:
            errors = dict(index_documents(cluster, documents.with_columns(json=pl.Series(texts)), create=True).rows())
        except ClusterError as error:
            data_directory.outbox.mark_sent(index, documents["id"], dict.fromkeys(documents["id"], str(error)))
            raise
        data_directory.outbox.mark_sent(index, documents["id"], errors)


def raise_on_rejected_documents(data_directory: DataDirectory) -> None:
    if errors := data_directory.outbox.get_rejection_errors():
        raise MolehillError(f"Documents that the cluster refused wait in the outbox: {len(errors)}. {errors[0]}")


@dataclass(frozen=True)
class Publisher:
    cluster: Cluster
    data_directory: DataDirectory
    settings: Settings

    def publish_risk(self, names: pl.DataFrame, bundle_name: str, until: datetime) -> int:
        """Write new and changed documents, and return the number of people with a new hourly risk score."""
        derived_store = self.data_directory.derived_store
        since = self.data_directory.state_database.checkpoint.unpublished_since
        move_stale_risk(self.cluster, self.data_directory, names)
        scored_people: set[str] = set()
        for day in derived_store.list_days(Table.RISK):
            if since and day >= since and (risk := derived_store.get(Table.RISK, day)) is not None:
                scored_people.update(self._write_changes("risk", day, risk, names, bundle_name)["person"].unique())
        people = self._build_people_rows(until)
        self._write_changes("people", date.min, people, names, bundle_name)
        if self._delete_other_people({*people["person"]}):
            derived_store.drop_table(Table.SENT_PEOPLE)
            self._write_changes("people", date.min, people, names, bundle_name)
        record_risk_days(self.cluster, self.data_directory)
        self.data_directory.state_database.update_checkpoint(unpublished_since=None)
        return len(scored_people)

    def _delete_other_people(self, expected: set[str]) -> bool:
        """Delete documents of people neither `expected` nor under legal hold. Return True if any is missing."""
        legal_holds = get_legal_holds(self.data_directory).keys() - expected
        body = {"query": all_of(exclude=[match_terms("molehill.person", legal_holds)])}
        self.cluster.call_api("POST", f"/{PEOPLE_INDEX}/_refresh")
        if self.cluster.call_api("POST", f"/{PEOPLE_INDEX}/_count", body)["count"] == len(expected):
            return False
        indexed = {
            hit["_id"] for page in scroll_hits(self.cluster, PEOPLE_INDEX, body | {"_source": False}) for hit in page
        }
        for people in batched(indexed - expected, MAX_TERMS, strict=False):
            delete_documents(self.cluster, PEOPLE_INDEX, match_terms("_id", people))
        return bool(expected - indexed)

    def _build_people_rows(self, until: datetime) -> pl.DataFrame:
        people = build_risk_snapshot(self.data_directory, until, shadow=self.settings.shadow)
        retention = self.settings.retention
        if retention.enabled:
            retention_period = timedelta(days=min(retention.risk_days, retention.history_days))
            people = people.filter(pl.col("last_active") >= until - retention_period)
        deferred_people = pl.Series(
            [alert["molehill"]["person"] for alert in self.data_directory.state_database.get_alerts("held")],
            dtype=pl.String,
        )
        is_deferred = (pl.col("state") == "alert") & pl.col("person").is_in(deferred_people.implode())
        return people.with_columns(
            points=pl.col("risk").floor(),
            week=pl.col("last_active").dt.truncate("1w"),
            state=pl.when(is_deferred).then(pl.lit("held")).otherwise("state"),
        )

    def _write_changes(
        self, dataset: str, day: date, rows: pl.DataFrame, names: pl.DataFrame, bundle_name: str
    ) -> pl.DataFrame:
        """Write the `rows` that differ from those last sent for `dataset` and `day`, and return them."""
        timestamp, person = pl.col("@timestamp"), pl.col("molehill.person")
        change_columns, index, document_id = {
            "risk": (
                RISK_CHANGE_COLUMNS,
                format_risk_index(timestamp),
                pl.concat_str(timestamp.dt.strftime("%Y%m%dT%H-"), person),
            ),
            "people": (PEOPLE_CHANGE_COLUMNS, pl.lit(PEOPLE_INDEX), person),
        }[dataset]
        sent = self.data_directory.derived_store.get(SENT_TABLES[dataset], day)
        changed = rows if sent is None else rows.join(sent, on=change_columns, how="anti", nulls_equal=True)
        if len(changed):
            documents = build_risk_table(changed, names).select(
                index=index, id=document_id, json=encode_risk_document(dataset, bundle_name)
            )
            if len(rejected := index_documents(self.cluster, documents, create=False)):
                raise MolehillError(
                    f"The cluster refused {len(rejected):,} {dataset} documents, which the next run sends again: "
                    f"{rejected['error'][0]}"
                )
            self.data_directory.derived_store.put(SENT_TABLES[dataset], day, rows.select(change_columns))
        return changed
