"""Config loading, including malformed and unusual input."""

import os
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from molehill.config import Settings, load_settings
from molehill.config.loader import iter_config_keys
from molehill.errors import InputError

VALID_CONFIG = "elasticsearch:\n  url: https://es:9200\npeople:\n  domains: [büro.example]\n"


@pytest.fixture
def load_config(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("MOLEHILL_")]:
        monkeypatch.delenv(name)

    def load(text, **variables):
        (tmp_path / "m.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        for name, value in variables.items():
            monkeypatch.setenv(f"MOLEHILL_{name}", value)
        return load_settings(tmp_path / "m.yaml")

    return load


@pytest.fixture
def get_config_errors(load_config, tmp_path):
    def get_errors(text, **variables):
        with pytest.raises(InputError) as caught:
            load_config(text, **variables)
        return str(caught.value).replace(f"{tmp_path}/", "")

    return get_errors


def test_an_empty_file_and_empty_keys_give_the_defaults(load_config, tmp_path):
    assert load_config("") == load_config("budget:\nindices:\n") == Settings(data_dir=tmp_path / "molehill-data")


def test_all_errors_are_reported_together_with_their_source_and_key(get_config_errors):
    text = "indexes: [a]\ndomains: [b]\nbudget: {false_alerts_per_week: -1}\nshadow: maybe\nbudget.per: company"
    assert set(get_config_errors(text, LATE_HOURS="999", DATADIR="x").splitlines()) == {
        "m.yaml: indexes is an unknown key; did you mean indices?",
        "m.yaml: domains is an unknown key; did you mean people.domains?",
        "m.yaml: budget.per is an unknown key; write it as budget: {per: ...}",
        "m.yaml: budget.false_alerts_per_week is -1; it must be above 0",
        "m.yaml: shadow is 'maybe'; it must be a valid boolean, unable to interpret input",
        "MOLEHILL_LATE_HOURS: late_hours is 999; it must be at most 720",
        "MOLEHILL_DATADIR is an unknown key; did you mean MOLEHILL_DATA_DIR?",
    }


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("index: logs-*", "did you mean indices or people.directory.index?"),
        ("elasticsearch: {hosts: [a]}", "unknown key; choose from url, cloud_id, "),
        ("elasticsearch: https://es:9200", "such as {url: ...}"),
    ],
)
def test_an_unknown_key_error_suggests_valid_keys(get_config_errors, line, hint):
    assert hint in get_config_errors(line)


@pytest.mark.parametrize(
    "line",
    [
        "elasticsearch: https://me:hunter2@es",
        "elasticsearch: {pasword: hunter2}",
        "elasticsearch: {password: [hunter2]}",
        "elasticsearch: {password:hunter2: x}",
        "elasticsearch: {password: *hunter2}",
        "elasticsearch: {password: !hunter2 }",
        "elasticsearch: {password: !hunter2!x }",
        "elasticsearch: {password: !!int hunter2 }",
        "elasticsearch: {password: 'hunter2}",
        "elasticsearch:\n  password:hunter2",
        "elasticsearch: {password: hunter2, retries: -1}",
    ],
)
def test_error_messages_contain_no_secret(get_config_errors, line):
    assert "hunter2" not in get_config_errors(line)


@pytest.mark.parametrize("password", ["0123", "1_000", "no", "1.10", "12:30", "2026-01-01"])
def test_a_string_that_resembles_another_yaml_type_is_not_coerced(load_config, password):
    assert load_config(f"elasticsearch:\n  password: {password}").elasticsearch.password.get_secret_value() == password


def test_the_environment_overrides_single_keys_of_the_file(load_config):
    loaded = load_config(
        VALID_CONFIG, ELASTICSEARCH__RETRIES="1", PEOPLE='{"ignore": ["x"]}', PEOPLE__ALIASES__AB="al", SHADOW=""
    )
    assert (loaded.elasticsearch.url, loaded.elasticsearch.retries, loaded.shadow) == ("https://es:9200", 1, False)
    assert (loaded.people.domains, loaded.people.ignore, loaded.people.aliases) == (
        ["büro.example"],
        ["x"],
        {"ab": "al"},
    )


@pytest.mark.parametrize("name", ["ELASTICSEARCH_URL", "URL", "ELASTICSEARCH__URI"])
def test_a_misspelled_variable_is_rejected(get_config_errors, name):
    assert (
        get_config_errors("", **{name: "x"})
        == f"MOLEHILL_{name} is an unknown key; did you mean MOLEHILL_ELASTICSEARCH__URL?"
    )


def test_variables_that_are_not_config_keys_are_ignored(load_config):
    kubernetes = {"PORT": "tcp://10.0.0.1:1", "ELASTICSEARCH_PORT": "tcp://10.0.0.1:1", "SERVICE_HOST": "10.0.0.1"}
    assert load_config("") == load_config("", CONFIG="x", TEST_URL="x", VERSION="1", **kubernetes)


def test_a_scalar_is_coerced_to_a_list(load_config):
    loaded = load_config("indices: logs-*, old-*\nfiles: {decoys: /pay roll.xlsx}", DETECTORS="burst")
    assert (loaded.indices, loaded.files.decoys, loaded.detectors) == (
        ["logs-*", "old-*"],
        ("/pay roll.xlsx",),
        ["burst"],
    )


def test_an_ambiguous_comma_in_a_list_value_is_rejected(get_config_errors):
    assert (
        get_config_errors("files:\n  decoys: a, b")
        == "m.yaml: files.decoys is 'a, b'; it must be a list, such as [a, b]"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings_give_the_same_settings(load_config, encoding):
    assert load_config(VALID_CONFIG.replace("\n", "\r\n").encode(encoding)) == load_config(VALID_CONFIG)


def test_choice_values_are_case_insensitive(load_config):
    loaded = load_config("budget: {per: Company}\nshadow: YES\npeople: {time_zone: europe/berlin}")
    assert (loaded.budget.per, loaded.shadow, loaded.people.time_zone) == ("company", True, "Europe/Berlin")


def test_file_paths_are_relative_to_the_config_and_variable_paths_to_the_working_directory(load_config, tmp_path):
    loaded = load_config("data_dir: ./here\npeople: {directory: {path: ~/staff.csv}}", READING__PROFILES="mine")
    assert loaded.data_dir == tmp_path / "here"
    assert loaded.people.directory.path == Path.home() / "staff.csv"
    assert loaded.reading.profiles == Path("mine")


def build_alias_bomb(template):
    """Return YAML whose aliases expand exponentially. `template` is the format string of each level."""
    lines = (f"a{n + 1}: &a{n + 1} " + template % ", ".join([f"*a{n}"] * 9) for n in range(30))
    return "\n".join(["a0: &a0 {x: y}", *lines])


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("budget:\n\tper: company", "m.yaml:2: YAML allows no tab"),
        ("shadow: true\nshadow: false", "m.yaml:2: shadow is given twice"),
        ("indices: [*-logs]", "must be in quotes"),
        ("- a", "must hold keys and values"),
        (VALID_CONFIG.encode("cp1252"), "UTF-8"),
        (build_alias_bomb("[%s]"), "aliases included"),
        (build_alias_bomb("{<<: [%s]}"), "aliases included"),
        ("indices: " + "[" * 100_000, "nest 20 deep"),
        ("#" * 10_000_001, "too large"),
    ],
    ids=range(9),
)
def test_an_invalid_file_is_rejected_with_the_reason(get_config_errors, text, expected_text):
    assert expected_text in get_config_errors(text)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"none\.yaml: the config cannot be read: No such file"):
        load_settings(tmp_path / "none.yaml")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(st.sampled_from([key for key, _ in iter_config_keys()]), st.text("a1 ,:[]{}*&!~-'\n", max_size=8))
def test_any_value_of_any_key_gives_settings_or_an_input_error(load_config, key, value):
    with suppress(InputError):
        assert isinstance(load_config("".join(f"\n{' ' * n}{name}: " for n, name in enumerate(key)) + value), Settings)


@pytest.mark.parametrize("url", ["s3a://key:hunter2@bucket/x", "hdfs:///x", "dbfs:/x", "S3://bucket"])
def test_a_url_is_rejected_as_data_dir(get_config_errors, url):
    expected = f"data_dir is a URL ({url[: url.rindex(':/') + 1]}"
    for message in (get_config_errors(f"data_dir: {url}"), get_config_errors("", DATA_DIR=url)):
        assert expected in message
        assert "hunter2" not in message


def test_a_url_is_rejected_for_any_path_key(get_config_errors):
    assert "m.yaml: people.directory.path is a URL" in get_config_errors(
        "people: {directory: {path: 'https://hr.test/a.csv'}}"
    )


def test_a_spark_connect_master_is_rejected(get_config_errors):
    assert "spark.master is 'sc://spark.test'; Spark Connect" in get_config_errors("spark: {master: 'sc://spark.test'}")
