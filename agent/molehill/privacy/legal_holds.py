"""Place and lift legal holds."""

from molehill.errors import InputError
from molehill.feedback.audit import Decision
from molehill.feedback.conflicts import reject_operator_subject
from molehill.feedback.legal_holds import get_legal_holds, list_active_holds
from molehill.identity.organization import Organization
from molehill.pipeline.identity_tracking import digest_accounts
from molehill.storage.data_directory import DataDirectory
from molehill.storage.person_keys import HOLD_ACTION, LIFT_ACTION


def place_legal_hold(data_directory: DataDirectory, organization: Organization, raw_input: str, reason: str) -> str:
    """Record a legal hold and return the person's key. A person no longer in the registry may still have alerts."""
    alerted_people = {
        alert["molehill"]["person"] for alert in data_directory.state_database.get_prior_alerts(shadow=True)
    }
    person = (
        requested
        if (requested := raw_input.strip().lower()) in alerted_people
        else organization.find_person(raw_input, data_directory.activity_store.read_registry())
    )
    # With the accounts in the audit trail, the hold follows them even if the data directory is lost.
    digests = digest_accounts(organization, data_directory.activity_store.read_registry()).get(person, [])
    Decision(HOLD_ACTION, [person], reason, {"digests": digests}).record(data_directory)
    return person


def lift_legal_hold(data_directory: DataDirectory, organization: Organization, raw_input: str, reason: str) -> str:
    """Lift all active legal holds on the person identified by `raw_input`, and return the person's key."""
    legal_holds = get_legal_holds(data_directory)
    person = (
        requested
        if (requested := raw_input.strip().lower()) in legal_holds
        else organization.find_person(raw_input, data_directory.activity_store.read_registry())
    )
    if person not in legal_holds:
        raise InputError(f"{person} is under no legal hold. `molehill hold` lists who is.")
    reject_operator_subject(person, organization, data_directory)
    hold_ids = [hold.id for subject, hold in list_active_holds(data_directory) if subject == person]
    digests = digest_accounts(organization, data_directory.activity_store.read_registry()).get(person, [])
    Decision(LIFT_ACTION, [person], reason, {"holds": hold_ids, "digests": digests}).record(data_directory)
    return person
