"""Track which accounts each person key stood for, so that what is stored follows a person through a change of key.

A person key is derived from the config, so a new alias can rename, merge or split people. Accounts do not change.
"""

from collections import defaultdict
from collections.abc import Iterable

import polars as pl
from pydantic import BaseModel

from molehill.documents import Document
from molehill.identity.organization import Organization
from molehill.identity.resolver import UNKNOWN_DOMAIN
from molehill.storage.data_directory import DataDirectory
from molehill.storage.metadata import MetadataKey
from molehill.storage.person_keys import PersonKeyMap, get_person_key

AccountDigests = dict[str, list[str]]  # digests of accounts, by person key or by document id


class IdentityHistory(BaseModel):
    current: AccountDigests = {}  # as of the last update
    former: AccountDigests = {}  # of the keys that have lost accounts, before they did
    pinned: AccountDigests = {}  # of the documents that those keys had then

    def list_changed_keys(self, current: AccountDigests) -> list[str]:
        """Return the keys that have lost an account to another person. An expired account is no such loss."""
        current_accounts = {account for accounts in current.values() for account in accounts}
        return [
            key
            for key, accounts in self.current.items()
            if current_accounts.intersection(accounts) - {*current.get(key, ())}
        ]

    def update(self, current: AccountDigests, documents: list[Document]) -> IdentityHistory:
        """Return the history after a change to `current`, given all stored alerts and decisions."""
        lost = {key: self.current[key] for key in self.list_changed_keys(current)}
        pinned = {}
        for document in documents:
            document_id, key = document["event"]["id"], get_person_key(document)
            recorded = document["molehill"].get("detail", {}).get("digests")
            if key and (accounts := recorded or self.pinned.get(document_id) or lost.get(key)):
                pinned[document_id] = accounts
        return IdentityHistory(current=current, former=self.former | lost, pinned=pinned)

    def build_key_map(self, documents: list[Document]) -> PersonKeyMap:
        owners = defaultdict(list)
        for key, accounts in self.current.items():
            for account in accounts:
                owners[account].append(key)

        def find_successors(key: str | None, accounts: Iterable[str]) -> list[str]:
            """The key itself comes first if it has kept an account."""
            people = dict.fromkeys(person for account in accounts for person in owners.get(account, ()))
            return sorted(people, key=lambda person: person != key)

        unused = {
            key: find_successors(key, accounts) for key, accounts in self.former.items() if key not in self.current
        }
        keys = {document["event"]["id"]: get_person_key(document) for document in documents}
        pinned = {
            document_id: find_successors(keys[document_id], accounts) for document_id, accounts in self.pinned.items()
        }
        return PersonKeyMap(
            renamed={key: people[0] for key, people in unused.items() if people},
            by_document={
                document_id: people for document_id, people in pinned.items() if people not in ([], [keys[document_id]])
            },
        )


def digest_accounts(organization: Organization, registry: pl.DataFrame) -> AccountDigests:
    """Return the accounts of each person, as digests, which show no name under pseudonyms."""
    rows = organization.without_pseudonyms.list_names(registry).select("person", "accounts").iter_rows()
    return {
        organization.get_person_key(person): sorted({*map(organization.tombstones.hash_account, accounts)})
        for person, accounts in rows
    }


def infer_identity_history(
    organization: Organization, registry: pl.DataFrame, current: AccountDigests
) -> IdentityHistory:
    """Infer a history for a data directory without one, assuming that every possible key of an account was in use."""
    namesakes = (
        organization.without_pseudonyms.list_names(registry).filter(pl.col("name").is_duplicated())["name"].unique()
    )
    ambiguous = {
        organization.get_person_key(f"{name}@{UNKNOWN_DOMAIN}"): [organization.tombstones.hash_account(name)]
        for name in namesakes
    }
    return IdentityHistory(current=ambiguous | digest_accounts(organization.without_aliases(), registry) | current)


def load_identity_history(
    data_directory: DataDirectory, organization: Organization, current: AccountDigests, documents: list[Document]
) -> IdentityHistory:
    """Return the stored history. Infer the keys of `documents` that it lacks, as a backup's does, or all of it."""
    if not (stored := data_directory.state_database.get_metadata(MetadataKey.IDENTITY_HISTORY)):
        return infer_identity_history(organization, data_directory.activity_store.read_registry(), current)
    history = IdentityHistory(**stored)
    fields = (document["molehill"].get("detail", document["molehill"]) for document in documents)
    unknown = {field.get("person") for field in fields} - {None, *current, *history.current, *history.former}
    if unknown:
        inferred = infer_identity_history(organization, data_directory.activity_store.read_registry(), current)
        history.current |= {key: accounts for key, accounts in inferred.current.items() if key in unknown}
    return history


def track_identities(data_directory: DataDirectory, organization: Organization) -> None:
    """Record today's person keys, and how to translate earlier ones. The caller holds the data directory's lock."""
    state_database = data_directory.state_database
    if not (current := digest_accounts(organization, data_directory.activity_store.read_registry())):
        state_database.set_metadata(MetadataKey.IDENTITY_HISTORY, None)
        return
    documents = state_database.list_documents()
    previous = load_identity_history(data_directory, organization, current, documents)
    if changed := previous.list_changed_keys(current):
        state_database.set_metadata(
            MetadataKey.STALE_RISK_KEYS,
            sorted({*changed, *(state_database.get_metadata(MetadataKey.STALE_RISK_KEYS) or ())}),
        )
    history = previous.update(current, documents)
    key_map = history.build_key_map(documents)
    # A key without a successor belonged to somebody who is erased or past retention, and must not name them.
    history.former = {key: history.former[key] for key in key_map.renamed}
    state_database.set_metadata(MetadataKey.PERSON_KEYS, key_map.model_dump())
    state_database.set_metadata(MetadataKey.IDENTITY_HISTORY, history.model_dump())


def preview_identities(data_directory: DataDirectory, organization: Organization) -> None:
    """Translate person keys by `organization` in this process only, for a command that runs without the lock."""
    current = digest_accounts(organization, data_directory.activity_store.read_registry())
    documents = data_directory.state_database.list_documents()
    history = load_identity_history(data_directory, organization, current, documents).update(current, documents)
    data_directory.state_database.person_keys_override = history.build_key_map(documents)
