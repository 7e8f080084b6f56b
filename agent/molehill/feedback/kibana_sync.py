"""Import verdicts from Kibana: closing an alert there records one, and reopening it undoes that."""

import base64
import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property

from molehill.config import Settings
from molehill.elastic.client import Cluster, ClusterError, Json, encode_index_path
from molehill.elastic.search import STRICT_SEARCH_PARAMS, get_total_hits, scroll_hits
from molehill.feedback.audit import Decision
from molehill.feedback.decisions import (
    FALSE_POSITIVE,
    IGNORED_CLOSURE,
    TRUE_POSITIVE,
    Feedback,
    build_undo,
    get_effective_hour,
)
from molehill.feedback.kibana_users import KibanaUsernames
from molehill.feedback.verdicts import (
    VERDICT_ACTIONS,
    build_superseding_undos,
    build_verdict,
    find_conflicting_verdict,
    list_reviewable_alerts,
    normalize_verdict_label,
)
from molehill.identity.organization import Organization
from molehill.storage.data_directory import DataDirectory

ANCESTOR_ID_FIELD, STATUS_FIELD, UPDATED_AT_FIELD, REASON_FIELD, TAGS_FIELD, USER_FIELD = WORKFLOW_FIELDS = [
    "kibana.alert.ancestors.id",  # the _id of the document that the rule promoted
    "kibana.alert.workflow_status",
    "kibana.alert.workflow_status_updated_at",
    "kibana.alert.workflow_reason",
    "kibana.alert.workflow_tags",
    "kibana.alert.workflow_user",
]
INCONCLUSIVE_LABELS = {"duplicate", "automated_closure", "further_investigation_required"}
MAX_QUERY_TERMS = 65_536  # in one query, by the server's default

CLOSURE_KEY = "closure"  # in a decision's detail: the id of the status change that caused it
UNIDENTIFIED_KEY = "unidentified"  # in the detail of an ignored closure: it may count once its closer is identified
DEFAULT_KIBANA_USER = "kibana"
UNKNOWN_USER_REASON = "its Kibana user matches no known account, and may be the alert's subject"


@dataclass(frozen=True)
class WorkflowStatusChange:
    """The closing or reopening of an alert in Kibana. `verdict` is None unless it was closed with exactly one."""

    alert_id: str
    verdict: str | None
    updated_at: datetime | None
    user_uid: str | None  # a profile's uid

    @classmethod
    def from_fields(cls, alert_id: str, fields: Json) -> WorkflowStatusChange:
        labels = {
            normalize_verdict_label(label) for label in [*fields.get(REASON_FIELD, []), *fields.get(TAGS_FIELD, [])]
        }
        verdicts = {VERDICT_ACTIONS[label] for label in labels & VERDICT_ACTIONS.keys()}
        is_explicit = fields.get(STATUS_FIELD) == ["closed"] and len(verdicts) == 1 and not labels & INCONCLUSIVE_LABELS
        updated_at = datetime.fromisoformat(fields[UPDATED_AT_FIELD][0]) if UPDATED_AT_FIELD in fields else None
        return cls(alert_id, verdicts.pop() if is_explicit else None, updated_at, fields.get(USER_FIELD, [None])[0])

    def is_by(self, usernames: set[str]) -> bool:
        """Return whether `user_uid` belongs to one of `usernames`.

        Elasticsearch derives a uid from the username's SHA-256 or, in some security domains, from the name itself.
        """
        if self.user_uid in usernames:  # kibana.users may give the uid itself
            return True
        name = (self.user_uid or "").removeprefix("u_").rpartition("_")[0]
        digests = (hashlib.sha256(username.encode()).digest() for username in usernames)
        return name.lower() in usernames or any(
            name == base64.urlsafe_b64encode(digest).decode().rstrip("=") for digest in digests
        )


def read_status_changes(cluster: Cluster, index: str, alert_ids: list[str]) -> list[WorkflowStatusChange]:
    """Return one change per Kibana copy of `alert_ids`, oldest first. A second rule or a re-run creates more copies."""
    requested_ids = set(alert_ids := alert_ids[-MAX_QUERY_TERMS:])
    body = {"query": {"terms": {ANCESTOR_ID_FIELD: alert_ids}}, "fields": WORKFLOW_FIELDS, "_source": False}
    hit_fields = [hit["fields"] for page in scroll_hits(cluster, index, body) for hit in page]
    changes = [
        WorkflowStatusChange.from_fields(alert_id, fields)
        for fields in hit_fields
        for alert_id in requested_ids.intersection(fields[ANCESTOR_ID_FIELD])
    ]
    return sorted(changes, key=lambda change: change.updated_at.timestamp() if change.updated_at else 0)


def count_changes_by_time(cluster: Cluster, index: str, timestamps: set[datetime]) -> Counter[datetime]:
    """Count the alerts of any rule updated at each of `timestamps`. One Kibana request sets one timestamp."""
    by_milliseconds = {round(timestamp.timestamp() * 1000): timestamp for timestamp in timestamps}
    body = {
        "size": 0,
        "track_total_hits": True,
        "query": {
            "terms": {UPDATED_AT_FIELD: [timestamp.isoformat(timespec="milliseconds") for timestamp in timestamps]}
        },
        "aggs": {"moments": {"terms": {"field": UPDATED_AT_FIELD, "size": len(timestamps)}}},
    }
    response = cluster.call_api("POST", f"/{encode_index_path(index)}/_search", body, STRICT_SEARCH_PARAMS)
    get_total_hits(response, f"{cluster.url}/{index}")
    buckets = response["aggregations"]["moments"]["buckets"]
    return Counter({by_milliseconds[bucket["key"]]: bucket["doc_count"] for bucket in buckets})


def get_change_id(change: WorkflowStatusChange) -> str:
    return f"{change.alert_id} {change.verdict} {change.updated_at and change.updated_at.isoformat()}"


@dataclass(frozen=True)
class KibanaVerdictSync:
    settings: Settings
    data_directory: DataDirectory
    cluster: Cluster
    organization: Organization
    now: datetime

    def sync(self) -> list[str]:
        """Record new verdicts from Kibana. Return warnings for ignored changes and cluster errors, without raising."""
        try:
            return list(self._import_verdicts())
        except ClusterError as error:
            is_index_missing = (
                error.error_type == "index_not_found_exception"
            )  # Kibana makes the index with its first alert
            return [] if is_index_missing else [f"Verdicts were not read from Kibana: {error}"]

    def _import_verdicts(self) -> Iterator[str]:
        if not (alerts := {alert["event"]["id"]: alert for alert in list_reviewable_alerts(self.data_directory)}):
            return
        index = self.settings.kibana.alerts_index
        # The rule recreates a deleted alert as open, with no status time. That is no reopening.
        copies = [
            entry
            for entry in read_status_changes(self.cluster, index, list(alerts))
            if entry.updated_at or entry.verdict
        ]
        # Of an alert's copies, the one that is closed as a duplicate must not hide the one with the verdict.
        latest = {entry.alert_id: entry for entry in sorted(copies, key=lambda entry: entry.verdict is not None)}
        yield from self._undo_withdrawn(latest)
        feedback = Feedback.load(self.data_directory)
        withdrawn = {decision_id for decision_id, entry in feedback.undo_by_id.items() if CLOSURE_KEY in entry.detail}
        retried = self._list_retriable_ids(latest, feedback)
        imported = {
            entry.detail.get(CLOSURE_KEY) for entry in feedback.decisions if entry.id not in withdrawn | retried
        }
        new_changes = [entry for entry in latest.values() if entry.verdict and get_change_id(entry) not in imported]
        timestamps = {entry.updated_at for entry in new_changes if entry.updated_at}
        counts_by_time = count_changes_by_time(self.cluster, index, timestamps) if timestamps else Counter()
        counts_by_case = Counter((alerts[entry.alert_id]["molehill"]["case"], entry.updated_at) for entry in copies)
        for change in new_changes:
            assert change.verdict
            reason = f"Closed in Kibana as a {change.verdict.replace('_', ' ')}."
            verdict = build_verdict(
                alerts[change.alert_id], [*alerts.values()], change.verdict, reason, self._get_effective_hour(change)
            )
            verdict = replace(
                verdict,
                who=change.user_uid or DEFAULT_KIBANA_USER,
                detail=verdict.detail | {CLOSURE_KEY: get_change_id(change)},
            )
            is_bulk = bool(
                change.updated_at
                and counts_by_time[change.updated_at] > counts_by_case[verdict.detail["case"], change.updated_at]
            )
            if (
                rejection_reason := "it was closed in bulk"
                if is_bulk
                else self._get_rejection_reason(change, verdict, feedback)
            ):
                self._record_ignored(verdict, rejection_reason)
                yield (
                    f"The closure of alert {change.alert_id} is no verdict, since {rejection_reason}. "
                    "Use `molehill verdict`."
                )
                continue
            if verdict.action == FALSE_POSITIVE and not self._is_identified(change):
                self._record_ignored(
                    replace(verdict, detail=verdict.detail | {UNIDENTIFIED_KEY: True}), UNKNOWN_USER_REASON
                )
                hint = self._advise_mapping(change)
                yield f"The closure of alert {change.alert_id} is no verdict, since {UNKNOWN_USER_REASON}. {hint}"
                continue
            for decision in [*build_superseding_undos(verdict, feedback), verdict]:
                decision.record(self.data_directory)
            feedback = Feedback.load(self.data_directory)

    def _record_ignored(self, verdict: Decision, rejection_reason: str) -> None:
        reason = f"{verdict.reason} It does not count, since {rejection_reason}."
        replace(verdict, action=IGNORED_CLOSURE, reason=reason).record(self.data_directory)

    def _list_retriable_ids(self, latest: dict[str, WorkflowStatusChange], feedback: Feedback) -> set[str]:
        """Return the ids of ignored closures whose closer is now identified and whose alert has no verdict."""
        alerts_with_verdict = {
            verdict.detail["alert"] for verdict in feedback.get_active_decisions(FALSE_POSITIVE, TRUE_POSITIVE)
        }
        pending = {
            get_change_id(latest_change): latest_change
            for latest_change in latest.values()
            if latest_change.alert_id not in alerts_with_verdict
        }
        return {
            ignored.id
            for ignored in feedback.get_decisions(IGNORED_CLOSURE)
            if ignored.detail.get(UNIDENTIFIED_KEY)
            and (change := pending.get(ignored.detail[CLOSURE_KEY]))
            and self._is_identified(change)
        }

    def _undo_withdrawn(self, latest: dict[str, WorkflowStatusChange]) -> Iterator[str]:
        """Undo the verdicts whose alerts have since changed in Kibana, and yield warnings.

        A verdict remains if Kibana no longer has the alert, or if the alert's subject may have made the change.
        """
        feedback = Feedback.load(self.data_directory)
        ignored = {decision.detail[CLOSURE_KEY] for decision in feedback.get_decisions(IGNORED_CLOSURE)}
        for verdict in feedback.get_active_decisions(FALSE_POSITIVE, TRUE_POSITIVE):
            change = latest.get(verdict.detail["alert"])
            if not change or verdict.detail.get(CLOSURE_KEY) in (None, get_change_id(change)):
                continue
            username, change_detail = change.user_uid or DEFAULT_KIBANA_USER, {CLOSURE_KEY: get_change_id(change)}
            is_by_subject = change.is_by(self._usernames.list_for_person(verdict.detail["person"]))
            if not is_by_subject and (verdict.action == FALSE_POSITIVE or self._is_identified(change)):
                undo = build_undo(verdict, "Reopened in Kibana, or closed otherwise.", self._get_effective_hour(change))
                replace(undo, who=username, detail=undo.detail | change_detail).record(self.data_directory)
            elif get_change_id(change) not in ignored:
                reason = f"The person whom alert {change.alert_id} is about changed it in Kibana. Its verdict stands."
                if not is_by_subject:
                    reason = f"A change to alert {change.alert_id} leaves its verdict, since {UNKNOWN_USER_REASON}."
                detail = verdict.detail | change_detail | {UNIDENTIFIED_KEY: not is_by_subject}
                Decision(IGNORED_CLOSURE, verdict.subjects, reason, detail, username).record(self.data_directory)
                yield reason if is_by_subject else f"{reason} {self._advise_mapping(change)}"

    def _get_effective_hour(self, change: WorkflowStatusChange) -> datetime:
        """Return the hour from which `change` applies. Tags have no timestamp, and Kibana's clock may be ahead."""
        return get_effective_hour(self.data_directory, min(change.updated_at or self.now, self.now))

    def _get_rejection_reason(self, change: WorkflowStatusChange, verdict: Decision, feedback: Feedback) -> str | None:
        """Return why `change` does not count as a verdict, or None if it does."""
        if change.is_by(self._usernames.list_for_person(verdict.detail["person"])):
            return "it was closed by the person whom it is about"
        if verdict.action == FALSE_POSITIVE and not change.user_uid:
            return "Kibana does not say who closed it"
        return "another alert of its case is a true positive" if find_conflicting_verdict(verdict, feedback) else None

    def _advise_mapping(self, change: WorkflowStatusChange) -> str:
        """With pseudonyms on, the uid is not printed, since it may contain a name."""
        if not change.user_uid:
            return "Use `molehill undo`."
        uid = f"the alert's {USER_FIELD}" if self.organization.key else change.user_uid
        return f"Map the username or its uid, {uid}, to an account in kibana.users."

    def _is_identified(self, change: WorkflowStatusChange) -> bool:
        return change.user_uid is not None and change.is_by(self._usernames.identified_usernames)

    @cached_property
    def _usernames(self) -> KibanaUsernames:
        return KibanaUsernames(self.settings, self.organization, self.data_directory.activity_store.read_registry())
