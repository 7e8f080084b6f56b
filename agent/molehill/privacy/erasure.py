"""Erase a person's past. It can be interrupted and repeated, since nothing is deleted before what it helps to find."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Self

import polars as pl

from molehill.activity import ACTIVITY_SCHEMA
from molehill.config import Settings
from molehill.crypto.keys import NAME_TOKEN_PATTERN, PERSON_TOKEN_PATTERN
from molehill.documents import Document
from molehill.elastic import roles
from molehill.elastic.bulk import delete_documents, index_documents
from molehill.elastic.client import Cluster, ClusterError
from molehill.elastic.indices import (
    ALERTS_INDEX,
    AUDIT_INDEX,
    HEALTH_INDEX,
    PEOPLE_INDEX,
    RISK_INDICES,
    ensure_installed,
)
from molehill.elastic.search import all_of, any_of, match_terms
from molehill.errors import InputError, MolehillError
from molehill.feedback.audit import Decision
from molehill.feedback.conflicts import reject_operator_subject
from molehill.feedback.legal_holds import get_legal_holds, list_held_keys
from molehill.identity.accounts import parse_account
from molehill.identity.organization import Organization
from molehill.identity.pseudonyms import list_name_variants
from molehill.identity.tombstones import ERASED_PLACEHOLDER, FORGET_ACTION
from molehill.pipeline.identity_tracking import AccountDigests, digest_accounts, preview_identities
from molehill.privacy.redaction import (
    erase_in_data_directory,
    fetch_redactable_documents,
    overwrite_documents,
    redact_fields,
)
from molehill.publishing.reconcile import reconcile_with_cluster
from molehill.storage.activity_store import ActivityStore
from molehill.storage.data_directory import DataDirectory, delete_temp_directories, delete_temp_files
from molehill.storage.metadata import MetadataKey
from molehill.storage.person_keys import HOLD_ACTION, PersonKeyMap

NAME_START, NAME_END = r"(?:(?<![^\W_])(?<!\w\.)|(?<=%[0-9a-f]{2}))", r"(?![^\W_]|\.\w)"  # also inside a link
QUARTER_HOUR = timedelta(minutes=15)

ALL_INDICES = ",".join([ALERTS_INDEX, HEALTH_INDEX, AUDIT_INDEX, PEOPLE_INDEX, RISK_INDICES])


@dataclass(frozen=True)
class SubjectIdentifiers:
    organization: Organization
    person: str  # as stored
    keys: list[str]  # `person` and its former keys, from before alias changes
    spellings: set[str]  # accounts, SIDs and addresses, in plaintext
    other_spellings: set[str]  # of all other people
    is_registered: bool
    has_namesake: bool  # another person would inherit the key if this one were removed from the registry
    until: datetime

    @classmethod
    def collect(
        cls,
        raw_input: str,
        organization: Organization,
        activity_store: ActivityStore,
        key_map: PersonKeyMap,
        now: datetime,
    ) -> Self:
        """Collect the subject's identifiers. Retention may have removed them from the registry while alerts remain."""
        registry = activity_store.read_registry()
        names = organization.without_pseudonyms.list_names(registry)
        person = resolve_subject(raw_input, organization, registry)
        keys = key_map.list_keys([person := key_map.renamed.get(person, person)])
        is_subject = pl.Series(
            [organization.get_person_key(spelling) == person for spelling in names["person"]], dtype=pl.Boolean
        )
        subject_rows, other_rows = names.filter(is_subject), names.filter(~is_subject)
        accounts = {account for account_list in subject_rows["accounts"] for account in account_list}
        is_subject_account = pl.col("account").is_in(list(accounts))

        aggregations = (
            pl.col("time").max(),
            pl.col("detail").filter(pl.col("activity") == "email_sent").unique().implode(),
        )
        days = [activity_store.scan(day) for day in activity_store.list_days()] or [ACTIVITY_SCHEMA.to_frame().lazy()]
        activity_summary = pl.concat(day.filter(is_subject_account).select(aggregations).collect() for day in days)
        domains = {*organization.resolver.internal_domains, *activity_summary["detail"].explode().drop_nulls()}
        spellings = {*accounts, *subject_rows["person"], *registry.filter(is_subject_account)["sid"].drop_nulls()}
        spellings |= (
            set()
            if len(subject_rows) or PERSON_TOKEN_PATTERN.fullmatch(raw_input.strip().lower())
            else {raw_input.strip()}
        )
        spellings |= set() if organization.key else {*keys} - {person}
        account_names = {parse_account(spelling).name for spelling in spellings}
        spellings |= {
            spelling
            for spelling in organization.resolver.aliases.find_aliases(account_names)
            if organization.resolve_account(spelling, registry) == person
        }
        other_spellings = {
            *other_rows["person"],
            *other_rows["name"],
            *(spelling.lower() for account_list in other_rows["accounts"] for spelling in account_list),
        }
        spellings |= {f"{name}@{domain}" for name in subject_rows["name"] for domain in domains} - other_spellings
        until = max([now, *(time + QUARTER_HOUR for time in activity_summary["time"].drop_nulls())])
        has_namesake = not organization.resolves_identically(registry, registry.filter(~is_subject_account))
        return cls(organization, person, keys, spellings, other_spellings, bool(len(subject_rows)), has_namesake, until)

    @property
    def digests(self) -> list[str]:
        tombstones = self.organization.tombstones
        key_digests = set() if self.has_namesake else {*map(tombstones.hash_person, self.keys)}
        return sorted(
            key_digests
            | {
                tombstones.hash_account(spelling)
                for spelling in self.spellings
                if spelling.lower() not in self.other_spellings
            }
        )

    def redact_text(self, text: str) -> str:
        """Replace every mention of the subject in `text` with a placeholder."""
        key, parts = self.organization.key, list_name_variants(self.spellings)
        if key is None:
            return self._mention_pattern.sub(lambda match: match[0] if match["other"] else ERASED_PLACEHOLDER, text)
        for token in [*self.keys, *(key.tokenize("place", spelling) for spelling in self.spellings)]:
            text = text.replace(token, ERASED_PLACEHOLDER)
        return NAME_TOKEN_PATTERN.sub(
            lambda match: (
                ERASED_PLACEHOLDER if list_name_variants([key.decrypt_name(match[0]) or ""]) & parts else match[0]
            ),
            text,
        )

    def redact_name_parts(self, reason: str) -> str:
        """Redact each word of `reason` that contains any part of the subject's name: the reason is kept permanently."""
        parts = "|".join(map(re.escape, list_name_variants(self.spellings) | {*self.keys}))
        return re.sub(rf"(?i)\S*(?<![^\W_])(?:{parts})(?![^\W_])\S*", ERASED_PLACEHOLDER, reason)

    @cached_property
    def _mention_pattern(self) -> re.Pattern[str]:
        names = {parse_account(spelling).name for spelling in self.spellings} - self.other_spellings
        terms = sorted(
            names | {spelling.lower() for spelling in self.spellings} - self.other_spellings, key=len, reverse=True
        )
        subject_pattern = "|".join("[._ -]".join(map(re.escape, re.split("[._ -]", term))) for term in terms) or "(?!)"
        other_pattern = (
            "|".join(map(re.escape, filter(re.compile(subject_pattern).search, self.other_spellings))) or "(?!)"
        )
        return re.compile(rf"(?i){NAME_START}(?:(?P<other>{other_pattern})|{subject_pattern}){NAME_END}")


def resolve_subject(raw_input: str, organization: Organization, registry: pl.DataFrame) -> str:
    """Return the stored key of the person in `raw_input`, which may be a name even with pseudonyms on.

    Stricter than the organization's lookup, which matches ann@elsewhere to ann.
    """
    requested, names = raw_input.strip().lower(), organization.without_pseudonyms.list_names(registry)
    if organization.key and PERSON_TOKEN_PATTERN.fullmatch(requested):
        return requested
    if requested in names["person"] or (not parse_account(requested).domain and requested in names["name"]):
        try:
            return organization.get_person_key(organization.without_pseudonyms.find_person(requested, registry))
        except InputError:
            raise InputError(f"Several people are known as {raw_input!r}. Give the account with its domain.") from None
    if (person := organization.resolve_account(raw_input, registry)) is None:
        raise InputError(f"{raw_input!r} is not the account of a person.")
    return person


@dataclass(frozen=True)
class ErasurePlan:
    identifiers: SubjectIdentifiers
    document_ids: set[str]  # the person's alerts and, transitively, the decisions about the person or those
    held_keys: set[str]  # the keys of people whose documents must not change
    reassigned_ids: set[str]  # documents stored under one of the person's keys that now belong to another person
    shared_holds: dict[str, Document]  # by id: the new `molehill` fields of holds that also cover somebody else

    @classmethod
    def from_documents(
        cls,
        identifiers: SubjectIdentifiers,
        stored: list[Document],
        held_keys: set[str],
        key_map: PersonKeyMap,
        accounts: AccountDigests,
    ) -> ErasurePlan:
        """Plan the erasure. An alert or a hold from before a split stays if it also concerns a held person."""
        documents, keys = [key_map.translate(document) for document in stored], set(identifiers.keys)
        document_ids = {
            document["event"]["id"]
            for document in documents
            if document["molehill"].get("person") == identifiers.person
            and held_keys.isdisjoint(key_map.list_people(document)[1:])
        }
        subjects_by_id = {
            document["event"]["id"]: set(document["molehill"].get("subjects", [])) for document in documents
        }
        while (
            dependent_ids := {
                document_id
                for document_id, subjects in subjects_by_id.items()
                if subjects and subjects <= document_ids | keys
            }
            - document_ids
        ):
            document_ids |= dependent_ids
        reassigned_ids = {
            document_id for document_id, people in key_map.by_document.items() if people != [identifiers.person]
        }
        shared_holds = {}
        for document in documents:
            subjects = subjects_by_id[document["event"]["id"]]
            if (
                document["event"].get("action") == HOLD_ACTION
                and subjects & keys
                and (others := sorted(subjects - keys))
            ):
                digests = [digest for person in others for digest in accounts[person]]
                shared_holds[document["event"]["id"]] = {"subjects": others[:1], "detail": {"digests": digests}}
        return cls(identifiers, document_ids, held_keys, reassigned_ids - document_ids, shared_holds)

    def apply_to_document(self, document: Document) -> Document | None:
        """Return `document` with the person's identifiers redacted, or None if it must be deleted."""
        molehill_fields = document["molehill"]
        if document["event"]["id"] in self.document_ids:
            return None
        if hold_fields := self.shared_holds.get(document["event"]["id"]):
            return document | {"molehill": molehill_fields | hold_fields}
        keys = set() if document["event"]["id"] in self.reassigned_ids else set(self.identifiers.keys)
        if self.held_keys & {molehill_fields.get("person"), *molehill_fields.get("subjects", [])} and keys.isdisjoint(
            molehill_fields.get("subjects", [])
        ):
            return document
        result: Document = redact_fields(document, self.identifiers.redact_text)
        if "subjects" in molehill_fields:
            result["molehill"]["subjects"] = [
                self.identifiers.redact_text(subject) if NAME_TOKEN_PATTERN.fullmatch(subject) else subject
                for subject in molehill_fields["subjects"]
                if subject not in self.document_ids | keys
            ]
        return result


def erase_person(
    settings: Settings,
    raw_input: str,
    reason: str,
    now: datetime,
    confirm: Callable[[ErasurePlan], None] = lambda _: None,
) -> ErasurePlan:
    """Erase the person identified by `raw_input` from the cluster and the data directory.

    `confirm` receives the plan before anything is erased, and may raise to cancel.
    """
    data_directory, decision = DataDirectory.from_settings(settings), Decision(FORGET_ACTION, [], reason)
    with ExitStack() as stack:
        try:
            stack.enter_context(data_directory.acquire_lock())
            stack.enter_context(data_directory.acquire_lock("training"))
        except InputError:
            raise
        except MolehillError as error:
            raise MolehillError(f"{error} Stop it, and forget again. Nothing was erased.") from None
        cluster = stack.enter_context(Cluster(settings.elasticsearch))
        require_erasure_privileges(cluster, settings)
        reconcile_with_cluster(cluster, data_directory, now)  # a data directory from a backup may lack a hold
        preview_identities(data_directory, organization := Organization.from_settings(settings, cluster))

        documents, key_map = fetch_redactable_documents(cluster), data_directory.state_database.person_keys
        identifiers = SubjectIdentifiers.collect(raw_input, organization, data_directory.activity_store, key_map, now)
        plan = ErasurePlan.from_documents(
            identifiers,
            [*documents.values(), *data_directory.state_database.list_documents()],
            {*list_held_keys(data_directory)},
            key_map,
            digest_accounts(organization, data_directory.activity_store.read_registry()),
        )
        reject_operator_subject(identifiers.person, organization, data_directory)
        if identifiers.person in get_legal_holds(data_directory):
            raise InputError(
                "That person is under a legal hold, so nothing was erased. `molehill hold --lift` ends it."
            )
        if not (
            identifiers.is_registered
            or plan.document_ids
            or organization.tombstones.erased_until.keys() & set(identifiers.digests)
        ):
            raise InputError(f"Nobody is known as {raw_input!r}.")
        changed = {
            location: result
            for location, document in documents.items()
            if (result := plan.apply_to_document(document)) not in (None, document) and result
        }
        confirm(plan)

        detail = {
            "digests": identifiers.digests,
            "until": identifiers.until.isoformat(),
            "key": data_directory.key and data_directory.key.id,
        }
        write_tombstone(
            cluster, data_directory, replace(decision, reason=identifiers.redact_name_parts(reason), detail=detail)
        )
        overwrite_documents(cluster, changed)
        delete_documents(cluster, AUDIT_INDEX, {"ids": {"values": sorted(plan.document_ids)}})
        data_directory.state_database.rewrite_documents(plan.apply_to_document)
        preview_identities(data_directory, organization)  # the shared holds no longer cover the person
        by_key = all_of(
            match_terms("molehill.person", identifiers.keys), exclude=[match_terms("_id", plan.reassigned_ids)]
        )
        delete_documents(cluster, ALL_INDICES, any_of([by_key, match_terms("_id", plan.document_ids)]))
        erase_files(
            settings, data_directory, replace(organization, tombstones=organization.tombstones.with_erasures([detail]))
        )
    return plan


def require_erasure_privileges(cluster: Cluster, settings: Settings) -> None:
    """Raise `MolehillError` unless the credentials allow erasure.

    An empty delete-by-query tests servers that cannot report privileges.
    """
    hint = "Nothing was erased. Use credentials with the role for erasure, which `molehill setup --dry-run` prints."
    if missing := roles.list_missing_privileges(cluster, roles.build_erasure_role(settings)):
        raise MolehillError(f"The credentials lack {'; '.join(missing)}. {hint}")
    try:
        ensure_installed(cluster)
        delete_documents(cluster, ALL_INDICES, {"match_none": {}})
    except ClusterError as error:
        if error.status != 403:
            raise
        raise MolehillError(f"{error} {hint}") from error


def write_tombstone(cluster: Cluster, data_directory: DataDirectory, decision: Decision) -> None:
    """Write `decision` to the cluster before anything is erased, so that it survives loss of the data directory."""
    decision.record(data_directory)
    pending = data_directory.outbox.get_pending().filter(id=decision.id)
    if len(rejected := index_documents(cluster, pending, create=True)):
        raise MolehillError(f"The cluster refused the audit record, so nothing was erased yet: {rejected['error'][0]}")
    data_directory.outbox.mark_sent(AUDIT_INDEX, [decision.id], {})
    cluster.call_api("POST", f"/{AUDIT_INDEX}/_refresh")


def erase_files(settings: Settings, data_directory: DataDirectory, organization: Organization) -> None:
    """Clear the derived store and temporary files, and apply the tombstones to the data directory."""
    data_directory.state_database.invalidate_derived_tables()
    data_directory.derived_store.clear()
    for pattern in (".pile-*", ".reading-*", ".training-*"):
        delete_temp_directories(data_directory, pattern)
    delete_temp_files(data_directory)
    data_directory.state_database.set_metadata(MetadataKey.DIRECTORY_ERASURE, None)
    erase_in_data_directory(settings, data_directory, organization)


def list_remaining_copies(settings: Settings, erasure: ErasurePlan) -> Iterator[str]:
    yield f"The source logs, in {', '.join(settings.indices)}, and any files that were given to backfill."
    yield f"Alerts that Kibana promoted, in {settings.kibana.alerts_index}, and the cases and messages made of them."
    yield "Kibana's copies of other people's alerts that named the person."
    yield "Snapshots of the cluster and backups of the data directory; deleted documents, until their segments merge."
    yield "Exported cases, case pages, and the output directories of backtests, drills and comparisons."
    if directory := settings.people.directory:
        yield f"The directory, in {directory.path or directory.index}."
    yield "The config, and files of aliases and labels, if they name the person."
    yield "Other people's activity on a machine, or in a folder, that is named after the person."
    yield "The audit trail, where the person decided something about somebody else."
    if erasure.held_keys:
        yield (
            "Retained data of people under a legal hold, and any files in "
            f"{DataDirectory.from_settings(settings).damaged_directory}."
        )
    if erasure.identifiers.has_namesake:
        yield "The spellings of their accounts in the register: without them, a namesake would take their place."
