"""The audit trail names the real operator, who cannot lower their own scores."""

import os
from datetime import UTC, datetime

import polars as pl
import pytest

from molehill.activity import ACTIVITY_SCHEMA
from molehill.config import Settings
from molehill.errors import InputError
from molehill.feedback import operator
from molehill.feedback.audit import Decision, list_decisions
from molehill.feedback.conflicts import reject_operator_subject
from molehill.feedback.decisions import Feedback
from molehill.feedback.verdicts import undo_decision
from molehill.feedback.watchlists import ListEntryRequest
from molehill.feedback.weights import build_weights
from molehill.identity.accounts import REGISTRY_SCHEMA, register_accounts
from molehill.identity.organization import Organization
from molehill.privacy.legal_holds import lift_legal_hold, place_legal_hold
from molehill.storage.data_directory import DataDirectory

NOW = datetime(2026, 10, 20, tzinfo=UTC)
ACCOUNTS = ["ann@corp.example", "a.lee@corp.example", "bob@corp.example", "kim@one.example", "kim@two.example"]
ALIASES = {"CORP\\adm-ann": "ann", "a.lee": "ann"}


@pytest.fixture(params=[{}, {"pseudonyms": True, "key": "5e" * 32}], ids=["clear", "pseudonyms"])
def settings(request, tmp_path):
    (tmp_path / "staff.csv").write_text("account,role\nann,Security\nbob,Sales\n")
    people = {"directory": {"path": tmp_path / "staff.csv"}, "aliases": ALIASES}
    return Settings(data_dir=tmp_path / "data", people=people, privacy=request.param)


@pytest.fixture
def organization(settings):
    return Organization.from_settings(settings)


@pytest.fixture
def data_directory(settings):
    (directory := DataDirectory.from_settings(settings)).initialize()
    logons = pl.DataFrame({"account": ACCOUNTS, "activity": "logon", "time": NOW, "arrived": NOW})
    directory.activity_store.write_registry(
        register_accounts(REGISTRY_SCHEMA.to_frame(), pl.concat([ACTIVITY_SCHEMA.to_frame(), logons], how="diagonal"))
    )
    return directory


@pytest.fixture
def log_in(monkeypatch):
    return lambda account: monkeypatch.setattr(operator, "get_account_name", lambda _: account)


def create_request(group=None, signals=()):
    return ListEntryRequest(None, group, list(signals), None, None, "a test")


@pytest.mark.parametrize("variable", ["SUDO_USER", "SUDO_UID", "USER", "LOGNAME", "LNAME", "USERNAME"])
def test_no_environment_variable_changes_the_audited_operator(variable, monkeypatch):
    expected = Decision("hold", [], "a test").who
    monkeypatch.setenv(variable, "4242")
    assert Decision("hold", [], "a test").who == expected


@pytest.mark.parametrize(
    ("login_uid", "shell_uid", "expected"),
    [(71001, 0, "uid 71001"), (operator.UNSET_UID, 71002, "uid 71002"), (0, 0, "uid 71003")],
    ids=["login", "caller of sudo", "service account"],
)
def test_the_operator_is_the_account_behind_sudo(login_uid, shell_uid, expected, tmp_path, monkeypatch):
    files = {
        "self/loginuid": str(login_uid),
        f"{os.getppid()}/status": "Name:\tsudo\nPPid:\t99999999\nUid:\t0\t0\t0\t0\n",
        "99999999/status": f"Name:\tbash\nPPid:\t0\nUid:\t{shell_uid}\t0\t0\t0\n",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(operator, "PROC", tmp_path)
    monkeypatch.setattr(os, "getuid", lambda: 71003)
    assert operator.get_operator() == expected


@pytest.mark.parametrize(
    ("account", "person"),
    [("ANN", "ann"), ("CORP\\ann", "ann"), ("adm-ann", "ann"), ("ann", "a.lee"), ("kim", "kim@two.example")],
)
def test_the_operator_is_recognized_under_any_spelling(account, person, organization, data_directory, log_in):
    log_in(account)
    with pytest.raises(InputError, match="Somebody else must decide"):
        reject_operator_subject(organization.get_person_key(person), organization, data_directory)


def test_a_claimed_account_does_not_hide_the_operator(organization, data_directory, log_in, monkeypatch):
    log_in("ann")
    monkeypatch.setenv("SUDO_USER", "bob")
    with pytest.raises(InputError, match="Somebody else must decide"):
        reject_operator_subject(organization.get_person_key("ann"), organization, data_directory)


def test_the_operator_cannot_suppress_their_own_group(organization, data_directory, log_in):
    log_in("ann")
    with pytest.raises(InputError, match="Group 'security' includes"):
        create_request("security").add_suppression(data_directory, organization, NOW)
    assert list_decisions(data_directory) == []


def test_the_operator_cannot_undo_a_watch_on_their_own_group(organization, data_directory, log_in):
    watch = create_request("security").add_to_watchlist(data_directory, organization, NOW)
    log_in("ann")
    with pytest.raises(InputError, match="Group 'security' includes"):
        undo_decision(data_directory, organization, watch.id, "a test", NOW)


@pytest.mark.parametrize("entry_request", [create_request("security"), create_request(signals=["usb_files"])])
def test_a_suppression_without_a_person_exempts_the_operator(entry_request, organization, data_directory, log_in):
    log_in("bob")
    entry_request.add_suppression(data_directory, organization, NOW)
    assert list_decisions(data_directory)[0].detail["exempt"] == [organization.get_person_key("bob")]


def test_a_signal_wide_suppression_covers_everybody_but_the_operator(organization, data_directory, log_in):
    log_in("bob")
    create_request(signals=["usb_files"]).add_suppression(data_directory, organization, NOW)
    hours = pl.DataFrame(
        {"row": [0, 1], "person": [*map(organization.get_person_key, ["ann", "bob"])], "hour": NOW, "clock": 0}
    )
    weights = build_weights(Feedback.load(data_directory), organization).match_hours(hours)
    assert weights["person"].to_list() == [organization.get_person_key("ann")]


def test_the_operator_cannot_lift_their_own_legal_hold(organization, data_directory, log_in):
    person = place_legal_hold(data_directory, organization, organization.get_person_key("bob"), "a test")
    log_in("bob")
    with pytest.raises(InputError, match="Somebody else must decide"):
        lift_legal_hold(data_directory, organization, person, "a test")
