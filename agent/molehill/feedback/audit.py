"""The audit trail. Decisions go through the outbox to the cluster, so they survive loss of the data directory."""

import re
import uuid
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Self

from polars.exceptions import PolarsError

from molehill.alerts.truncation import get_full_reason, limit_document
from molehill.crypto.keys import NAME_TOKEN_PATTERN, PseudonymKey
from molehill.documents import (
    DOCUMENT_FORMAT,
    AuditDocument,
    Document,
    build_event_header,
    build_header,
)
from molehill.elastic.indices import AUDIT_INDEX
from molehill.errors import InputError
from molehill.feedback.operator import get_operator, list_operator_accounts
from molehill.identity.organization import Organization
from molehill.identity.pseudonyms import list_entity_names, list_name_variants, pseudonymize_text
from molehill.storage.data_directory import DataDirectory


@dataclass(frozen=True)
class Decision:
    """An immutable audit record. Only a later decision can undo it."""

    action: str
    subjects: list[str]  # the alerts, bundles or people that it is about
    reason: str
    detail: Document = field(default_factory=dict)
    who: str = field(default_factory=get_operator)
    at: datetime = field(default_factory=lambda: datetime.now(UTC))
    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # makes `record` idempotent

    def __post_init__(self) -> None:
        if not self.reason.strip():
            raise InputError("--reason is empty; say why, for the audit trail.")

    @classmethod
    def from_document(cls, document: Document) -> Self:
        event = document["event"]
        molehill_fields = document["molehill"]
        timestamp = datetime.fromisoformat(document["@timestamp"])
        operator = document["user"]["name"]
        return cls(
            event["action"],
            molehill_fields["subjects"],
            get_full_reason(document),
            molehill_fields["detail"],
            operator,
            timestamp,
            event["id"],
        )

    def record(self, data_directory: DataDirectory) -> None:
        """Queue the decision in the outbox, pseudonymized if `data_directory` has a key."""
        decision = self._pseudonymize(data_directory, data_directory.key) if data_directory.key else self
        document: AuditDocument = {
            **build_header(decision.at),
            "event": {
                **build_event_header("molehill.audit", decision.id, "event"),
                "action": decision.action,
                "reason": decision.reason,
            },
            "molehill": {"format": DOCUMENT_FORMAT, "subjects": decision.subjects, "detail": decision.detail},
            "user": {"name": decision.who},
        }
        data_directory.outbox.enqueue(AUDIT_INDEX, [limit_document(document)])

    def _pseudonymize(self, data_directory: DataDirectory, key: PseudonymKey) -> Self:
        """Pseudonymize `reason`, `who`, and the paths and addresses in `detail`. `subjects` are already tokens."""
        known_names = collect_known_names(data_directory) | list_name_variants([self.who, *list_operator_accounts()])
        texts = {name: text for name, text in self.detail.items() if isinstance(text, str) and re.search("[/@]", text)}
        texts.pop("group", None)  # a role such as "IT/Backup" must still match the directory
        detail = self.detail | {name: pseudonymize_text(text, known_names, key) for name, text in texts.items()}
        operator = self.who if NAME_TOKEN_PATTERN.fullmatch(self.who) else key.encrypt_name(self.who.lower())
        return replace(self, reason=pseudonymize_text(self.reason, known_names, key), detail=detail, who=operator)


@lru_cache(maxsize=1)  # a cycle may record many verdicts
def collect_known_names(data_directory: DataDirectory) -> set[str]:
    """Return the words in the names of accounts, people and entities, to pseudonymize in free text."""
    config, registry = data_directory.people, data_directory.activity_store.read_registry()
    if config.directory and config.directory.index:  # a decision must not wait for the cluster
        config = config.model_copy(update={"directory": None})
    organization = Organization.load(config)
    people = [
        *organization.list_names(registry)["person"],
        *organization.attribute_history.rows["manager"].drop_nulls(),
    ]
    names = list_name_variants([*registry["account"], *organization.resolver.configured_accounts, *people])
    for day in data_directory.activity_store.list_days():
        with suppress(OSError, PolarsError):  # a damaged or just expired file must not block a legal hold
            names |= list_entity_names(data_directory.activity_store.scan(day))
    return names


def list_decisions(data_directory: DataDirectory, *actions: str) -> list[Decision]:
    """Return the decisions with any of `actions`, or all if `actions` is empty, oldest first."""
    all_decisions = map(
        Decision.from_document,
        map(data_directory.state_database.person_keys.translate, data_directory.outbox.get_documents(AUDIT_INDEX)),
    )
    return [decision for decision in all_decisions if not actions or decision.action in actions]
