"""With pseudonyms on, the free text of a decision names no host, path or site."""

from datetime import UTC, datetime

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from molehill.activity import ACTIVITY_SCHEMA
from molehill.config import Settings
from molehill.crypto.keys import NAME_TOKEN_PATTERN, PseudonymKey
from molehill.feedback.audit import Decision, list_decisions
from molehill.identity.pseudonyms import list_name_variants, pseudonymize_text
from molehill.storage.data_directory import DataDirectory

PRIVACY = {"pseudonyms": True, "key": "5e" * 32}
KEY = PseudonymKey.from_settings(Settings(privacy=PRIVACY))


def unmask_text(text):
    return NAME_TOKEN_PATTERN.sub(lambda match: KEY.decrypt_name(match[0]), text)


@pytest.fixture
def data_directory(tmp_path):
    (directory := DataDirectory.from_settings(Settings(data_dir=tmp_path / "data", privacy=PRIVACY))).initialize()
    time = datetime(2026, 10, 1, tzinfo=UTC)
    rows = pl.DataFrame({"host": ["Orion.corp.example", "LAB-7"], "target": ["vault", None], "time": time})
    directory.activity_store.replace_hours(
        "files", pl.concat([ACTIVITY_SCHEMA.to_frame(), rows.with_columns(arrived="time")], how="diagonal")
    )
    return directory


@pytest.mark.parametrize("template", ["Saw {} today", "Saw it ({}).", 'Saw "{}", twice', "{}"])
@pytest.mark.parametrize(
    "locator",
    [
        "fs01.corp.example",
        "10.20.30.40",
        "2001:db8::7",
        "fe80:0:0:0:1:2:3:4",
        "00:1a:2b:3c:4d:5e",
        "00-1A-2B-3C-4D-5E",
        "https://drive.example/d/1?user=a@b.example&x=1,2",
        r"C:\Users\Kim Roe\My Documents\merger plan.docx",
        r"\\fs01\Human Resources\salaries",
        r"%APPDATA%\vault",
        "/srv/finance/Q3",
        "~/.ssh/id_rsa",
        "finance/payroll",
        "Übernahme_v2.tar.gz",
        "dump.7z",
        ".env",
        "kim.roe@home.example",
    ],
)
def test_a_locator_becomes_one_reversible_token(template, locator):
    masked = pseudonymize_text(template.format(locator), set(), KEY)
    assert NAME_TOKEN_PATTERN.sub("{}", masked) == template
    assert unmask_text(masked) == template.format(locator)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Copied /srv/a.docx to fs01.corp.example", "Copied * to *"),
        (r"Moved C:\a to D:\b", "Moved * to *"),
        ("Opened 'merger plan v2.docx' twice", "Opened '*' twice"),
        ("Reached 10.0.0.7:445 from host=pc.corp.example", "Reached *:445 from host=*"),
    ],
)
def test_words_between_locators_stay_readable(text, expected):
    assert NAME_TOKEN_PATTERN.sub("*", pseudonymize_text(text, set(), KEY)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "Claim 2027/14, ticket INC-4411, e.g. 1.5 GB at 02:00:15 on 3.1.2027 and/or later.",
        "It's HR's call / n/a... See person-3f9a1c07be42.",
    ],
)
def test_ordinary_text_is_unchanged(text):
    assert pseudonymize_text(text, set(), KEY) == text


@given(st.text("ab1 ./\\:@'\"(-", max_size=40))
def test_masking_loses_no_character(text):
    tokens = {}

    class RecordingKey:
        def encrypt_name(self, name):
            tokens[placeholder := chr(0xE000 + len(tokens))] = name
            return placeholder

    masked = pseudonymize_text(text, {"ab"}, RecordingKey())
    assert masked.translate(str.maketrans(tokens)) == text


def test_hosts_and_targets_of_stored_activity_are_masked(data_directory):
    Decision("hold", [], "From ORION and lab-7 to vault, not the lab").record(data_directory)
    [decision] = list_decisions(data_directory)
    assert NAME_TOKEN_PATTERN.sub("*", decision.reason) == "From * and * to *, not the lab"


def test_a_corrupt_activity_file_blocks_no_decision(data_directory):
    [path] = data_directory.activity_store.list_files(data_directory.activity_store.list_days()[0])
    path.write_bytes(path.read_bytes()[:-9])
    Decision("hold", [], "Claim 7").record(data_directory)
    assert [decision.reason for decision in list_decisions(data_directory)] == ["Claim 7"]


def test_a_group_with_a_slash_is_not_masked_as_a_path(data_directory):
    Decision("suppress", [], "Rota", {"group": "IT/Backup"}).record(data_directory)
    assert list_decisions(data_directory)[0].detail == {"group": "IT/Backup"}


@pytest.mark.parametrize("path", [r"c:\users\kim.roe\plan.docx", "/home/kim.roe/a@b"])
def test_erasure_can_find_a_name_inside_a_masked_path(path):
    assert {"kim.roe", "kim", "roe"} <= list_name_variants([path])
