"""Conflicts of interest: an operator may make no decision that lowers their own scores."""

from datetime import datetime

import polars as pl

from molehill.errors import InputError
from molehill.feedback.audit import Decision
from molehill.feedback.decisions import get_detail_time
from molehill.feedback.operator import list_operator_accounts
from molehill.feedback.weights import get_group_members
from molehill.identity.accounts import parse_account
from molehill.identity.organization import Organization
from molehill.storage.data_directory import DataDirectory


def find_operator_people(organization: Organization, data_directory: DataDirectory) -> set[str]:
    """Return the stored key of every person who may be the operator.

    A system account rarely has a domain, so it matches its name in any domain, as an account or as an alias.
    """
    plaintext_organization = organization.without_pseudonyms
    registry = data_directory.activity_store.read_registry()
    accounts = list_operator_accounts()
    account_names = {parse_account(account).name for account in accounts}
    names = plaintext_organization.list_names(registry)
    aliases = organization.resolver.aliases.find_aliases(set(names["name"]))
    accounts |= {alias for alias in aliases if parse_account(alias).name in account_names}
    people = {person for account in accounts if (person := plaintext_organization.resolve_account(account, registry))}
    for person, name, spellings in names.select("person", "name", "accounts").iter_rows():
        person_names = {name, *(parse_account(spelling).name for spelling in spellings)}
        if person in people or person_names & account_names:
            people |= {person, *person_names}  # an alert from before an alias is stored under the account's name
    return set(map(organization.get_person_key, people))


def reject_operator_subject(person: str | None, organization: Organization, data_directory: DataDirectory) -> None:
    """Raise InputError if `person`, a stored key, may be the operator."""
    if person is not None and person in find_operator_people(organization, data_directory):
        raise InputError(f"That is about {person}, who is running this command. Somebody else must decide it.")


def reject_operator_group(
    decision: Decision, since: datetime, organization: Organization, data_directory: DataDirectory
) -> None:
    """Raise InputError if `decision` covers a whole group that has the operator between `since` and its expiry."""
    if decision.detail["person"] or not (group := decision.detail.get("group")):
        return
    group_members = get_group_members(organization, group).filter(
        pl.col("since") < get_detail_time(decision, "until"), pl.col("ended") > since
    )
    if conflicts := find_operator_people(organization, data_directory).intersection(group_members["person"]):
        raise InputError(
            f"Group {group!r} includes {min(conflicts)}, who is running this command. Somebody else must decide it."
        )
