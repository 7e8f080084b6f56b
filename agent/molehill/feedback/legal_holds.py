"""Legal holds, which exempt a person from retention and erasure."""

import polars as pl

from molehill.feedback.audit import Decision, list_decisions
from molehill.identity.organization import Organization
from molehill.storage.data_directory import DataDirectory
from molehill.storage.person_keys import HOLD_ACTION, LIFT_ACTION, RECORDED_AS


def get_legal_holds(data_directory: DataDirectory) -> dict[str, Decision]:
    """Return the latest active legal hold of each person."""
    return dict(list_active_holds(data_directory))


def list_active_holds(data_directory: DataDirectory) -> list[tuple[str, Decision]]:
    """Return each person and hold in force, oldest first. After a merge, one person's lift ends no other's hold."""

    def get_recorded_key(decision: Decision) -> object:
        return decision.detail.get(RECORDED_AS, decision.subjects[0])

    def is_lifted(hold: Decision, lift: Decision) -> bool:
        return hold.id in lift.detail.get("holds", ()) or get_recorded_key(hold) == get_recorded_key(lift)

    active: list[tuple[str, Decision]] = []
    for decision in list_decisions(data_directory, HOLD_ACTION, LIFT_ACTION):
        if decision.action == HOLD_ACTION:
            active += [(person, decision) for person in decision.subjects]
        else:
            active = [
                (person, hold)
                for person, hold in active
                if not (person in decision.subjects and is_lifted(hold, decision))
            ]
    return active


def list_held_keys(data_directory: DataDirectory) -> list[str]:
    """Return every person key under which documents about people with a legal hold may be stored."""
    active = list_active_holds(data_directory)
    recorded = {hold.detail[RECORDED_AS] for _, hold in active if RECORDED_AS in hold.detail}
    return sorted(recorded.union(data_directory.state_database.person_keys.list_keys([person for person, _ in active])))


def list_person_accounts(people: list[str], organization: Organization, registry: pl.DataFrame) -> list[str]:
    """Return the plaintext account spellings of `people`, which are stored keys."""
    names = organization.without_pseudonyms.list_names(registry).select("person", "accounts").rows() if people else []
    return [
        account for person, accounts in names if organization.get_person_key(person) in people for account in accounts
    ]
