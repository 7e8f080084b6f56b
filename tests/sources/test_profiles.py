import re
from pathlib import Path

import pytest

from molehill.activity import ACTIVITY_TYPES
from molehill.errors import InputError
from molehill.sources.profiles import FALLBACK_PROFILE, load_profiles
from support.normalization import load_builtin_profiles, normalize_event

MANUAL = (Path(__file__).parents[2] / "docs" / "sources.md").read_text()
CONTENT_FIELD_PATTERN = r"message$|subject$|body(?!\.bytes)|query|url\.path|event\.original|command|password"


def load_custom_profiles(directory, **files):
    for name, text in files.items():
        (directory / f"{name}.yaml").write_text(text)
    return load_profiles(directory)


@pytest.mark.parametrize("profile", list(load_builtin_profiles()), ids=lambda profile: profile.name)
def test_a_built_in_profile_complies_with_policy(profile):
    assert profile.spec.title
    assert f"`{profile.name}`" in MANUAL
    assert profile.spec.datasets or profile.name == FALLBACK_PROFILE
    assert all(
        load_builtin_profiles().get_for_source(name.replace("*", "x")) is profile for name in profile.spec.datasets
    )
    assert not [name for name in profile.fields if re.search(CONTENT_FIELD_PATTERN, name)]
    assert len(profile.fields) < 95, "a server returns at most 100 doc-value fields"
    for rule in profile.rules:
        assert rule.account or not rule.activity
        assert len(rule.skip or "") < 80
        assert rule.host or not rule.by_host
        if rule.activity == "web":
            assert all(value.transforms == ("site",) for value in rule.target)
        if rule.activity in ("email_sent", "email_rule"):
            assert all(value.transforms == ("addresses",) for value in rule.target)


def test_the_manual_lists_every_activity():
    assert [name for name in ACTIVITY_TYPES if f"`{name}`" not in MANUAL] == []


def test_the_manuals_example_works(tmp_path):
    profiles = load_custom_profiles(tmp_path, vault=re.search(r"```yaml\n(title:.*?)```", MANUAL, re.S)[1])
    event = {"event.dataset": "vault.audit", "vault": {"login": "ann", "op": "Export", "document": "plan", "size": 3}}
    row = normalize_event(event, profiles)
    assert (row["activity"], row["account"], row["target"], row["bytes"]) == (
        "cloud_download",
        "ann",
        "plan",
        3,
    )


def test_a_users_file_replaces_the_profile_of_its_name(tmp_path):
    profiles = load_custom_profiles(tmp_path, okta="{datasets: okta.system, rules: [{skip: not wanted}]}")
    assert normalize_event({"event.dataset": "okta.system"}, profiles) == "not wanted"


def test_a_custom_profile_takes_precedence_and_can_delegate_events(tmp_path):
    rules = "[{when: {user.name: test*}, skip: a test}, {use: squid}]"
    profiles = load_custom_profiles(tmp_path, zz=f"{{datasets: squid.log, rules: {rules}}}")
    assert normalize_event({"event.dataset": "squid.log", "user.name": "TEST1"}, profiles) == "a test"
    assert normalize_event({"event.dataset": "squid.log", "user.name": "ann"}, profiles)["activity"] == "web"
    assert "url.domain" in profiles.get_for_source("squid.log").fields


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("{activity: logn}", "rules.1.activity is 'logn': it must be one of logon,"),
        ("{activity: web, acount: a}", "rules.1.acount is 'a': Extra inputs"),
        ("{activity: web, skip: x}", "rules.1: a rule needs exactly one of"),
        ("{activity: web, target: a | host}", "there is no transform 'host'"),
        ("{activity: web, target: a b}", "rules.1.target.1 is 'a b': it must be a field"),
        ("{activity: web, target: file.size}", "file.size is summed as bytes"),
        ("{use: nothing}", "use names 'nothing'"),
        ("{use: mine}", "use forms a cycle"),
        ("{activity: [", "line 1"),
    ],
)
def test_an_invalid_profile_is_rejected_with_its_file_and_key(tmp_path, rule, message):
    with pytest.raises(InputError, match=rf"(?s)mine\.yaml: .*{re.escape(message)}"):
        load_custom_profiles(tmp_path, mine=f"{{datasets: a, rules: [{rule}]}}")


def test_a_missing_profile_directory_is_rejected(tmp_path):
    with pytest.raises(InputError, match="no such directory"):
        load_profiles(tmp_path / "none")
