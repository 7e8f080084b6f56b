import bz2
import gzip
import json
import lzma
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import polars as pl
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from structlog.testing import capture_logs

from molehill.activity import ActivityBatch, aggregate_by_quarter_hour
from molehill.demo.generator import generate_dataset
from molehill.errors import InputError
from molehill.sources.files import csv
from molehill.sources.files.json import read_json_events
from molehill.sources.files.reader import read_file
from molehill.sources.files.streams import MAX_WARNINGS, LineErrors
from molehill.sources.flatten import flatten_events
from support.normalization import count_outcomes, get_sorted_rows, load_builtin_profiles, read_batch

EVENTS = [
    {
        "@timestamp": "2025-03-04T10:11:12.345Z",
        "event": {"category": ["network", "web"]},
        "user": {"name": "zoë"},
        "url": {"domain": "a.example"},
        "http.request": {"bytes": 1234},
    },
    {
        "@timestamp": "2025-03-04T11:00:00.000Z",
        "event": {"category": ["email"]},
        "user": {"name": "bob"},
        "email": {
            "to": {"address": ["b@x.example", "a@x.example"]},
            "attachments": [{"file": {"size": 2000}}, {"file": {"size": 30}}],
        },
    },
]
KIBANA_CSV = """\
"'@timestamp","event.category","user.name","url.domain","http.request.bytes","email.to.address","email.attachments.file.size",message
"Mar 4, 2025 @ 10:11:12.345","network, web",zoë,"a.example","1,234","-","'-","two
lines"
"Mar 4, 2025 @ 11:00:00.000",email,bob,"-","-","b@x.example, a@x.example","2,000, 30",(empty)
"""
LINES = [json.dumps(event) for event in EVENTS]
NDJSON = "\n".join(LINES) + "\n"
HITS = [{"_id": "1", "_source": event} for event in EVENTS]
FIELDS_HITS = [
    {"fields": {name: value if isinstance(value, list) else [value] for name, value in row.items() if value}}
    for row in pl.json_normalize(EVENTS).to_dicts()
]
CONTENT_BY_FILE_NAME = {
    "windows.ndjson": "\ufeff" + "\r\n\r\n".join(LINES),
    "mac.ndjson": "\r".join(LINES),
    "mac.json": "\ufeff" + "\r".join(json.dumps(event, indent=2).replace("\n", "\r") for event in EVENTS),
    "mac.csv": KIBANA_CSV.replace("\n", "\r"),
    "array.json": json.dumps(EVENTS),
    "indented.json": json.dumps(EVENTS, indent=2),
    "one_after_another.json": "\n".join(json.dumps(event, indent=2) for event in EVENTS),
    "hits.jsonl": "\n".join(map(json.dumps, HITS)),
    "response.json": json.dumps({"took": 1, "hits": {"total": {"value": 2}, "hits": HITS}}),
    "fields.json": json.dumps({"hits": {"hits": FIELDS_HITS}}, indent=1),
    "bulk.ndjson": "".join(f'{{"create": {{}}}}\n{line}\n' for line in LINES),
    "kibana.csv": KIBANA_CSV,
    "titled.CSV": "\ufeffExport of March\n\n" + KIBANA_CSV.replace("user.name", "User.Name") + ",,,,,,,\n\n",
}
COMPRESSORS = {".gz": gzip.compress, ".zst": zstandard.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


@pytest.fixture
def write_file(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def expected_rows(write_file):
    batch = read_batch(write_file("clean.ndjson", NDJSON))
    assert sorted(batch.activity.select("account", "target", "bytes").rows()) == [
        ("bob", "a@x.example;b@x.example", 2030),
        ("zoë", "a.example", 1234),
    ]
    return get_sorted_rows(batch)


@pytest.mark.parametrize("name", CONTENT_BY_FILE_NAME)
def test_every_format_gives_the_same_activity(write_file, expected_rows, name):
    batch = read_batch(write_file(name, CONTENT_BY_FILE_NAME[name]), time_zone="UTC")
    assert (get_sorted_rows(batch), count_outcomes(batch)) == (expected_rows, {"understood": 2})


@pytest.mark.parametrize("name", ["windows.ndjson", "array.json", "indented.json", "kibana.csv"])
def test_the_result_is_independent_of_the_block_size(write_file, expected_rows, monkeypatch, name):
    monkeypatch.setattr("molehill.sources.files.json.BLOCK_CHARACTERS", 7)
    monkeypatch.setattr("molehill.sources.files.csv.BLOCK_BYTES", 150)
    assert get_sorted_rows(read_batch(write_file(name, CONTENT_BY_FILE_NAME[name]), time_zone="UTC")) == expected_rows


def test_parquet_may_be_nested_flat_or_compressed(tmp_path, write_file, expected_rows):
    pl.DataFrame(EVENTS).write_parquet(tmp_path / "nested.parquet")
    flat = pl.json_normalize(EVENTS).with_columns(pl.col("@timestamp").str.to_datetime(time_unit="ns", time_zone="UTC"))
    flat.write_parquet(tmp_path / "flat.parquet")
    write_file("packed.parquet.gz", gzip.compress((tmp_path / "flat.parquet").read_bytes()))
    for name in ("nested.parquet", "flat.parquet", "packed.parquet.gz"):
        assert get_sorted_rows(read_batch(tmp_path / name)) == expected_rows


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("name", ["array.json", "kibana.csv"])
def test_a_compressed_file_is_read_whole_or_refused(write_file, expected_rows, name, suffix):
    compressed = COMPRESSORS[suffix](CONTENT_BY_FILE_NAME[name].encode())
    assert get_sorted_rows(read_batch(write_file(name + suffix, compressed), time_zone="UTC")) == expected_rows
    with pytest.raises(InputError, match="cannot be read"):
        read_batch(write_file(name + suffix, compressed[:-12]), time_zone="UTC")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.ndjson", f'{LINES[0]}\n\n{{"cut": "sho\n{LINES[1]}\n'),
        ("a.ndjson", f"{LINES[0]}\n\n42\n{LINES[1]}\n"),
        ("a.ndjson", f"{LINES[0]}\n\n{'[' * 2000}{']' * 2000}\n{LINES[1]}\n"),
        ("a.ndjson", f'{LINES[0]}\r\r{{"user.name": "zoë"}}\r{LINES[1]}'.encode("cp1252")),
        ("a.json", f'[\n  {LINES[0]},\n  {{"cut": "sho\n  {LINES[1]}\n]'),
        (
            "a.csv",
            KIBANA_CSV.replace("two\nlines", "").replace('\n"Mar 4, 2025 @ 11', '\ncut,short\n"Mar 4, 2025 @ 11'),
        ),
    ],
    ids=["cut", "no object", "too deep", "not UTF-8", "in an array", "ragged"],
)
def test_a_malformed_line_is_reported_and_skipped(write_file, expected_rows, name, content):
    path = write_file(name, content)
    with capture_logs() as logs:
        batch = read_batch(path, time_zone="UTC")
    assert (get_sorted_rows(batch), count_outcomes(batch)) == (expected_rows, {"understood": 2, "a broken line": 1})
    assert [(log["file"], log["line"]) for log in logs] == [(str(path), 3)]


def test_many_malformed_lines_are_all_counted_but_not_all_logged(write_file):
    with capture_logs() as logs:
        assert count_outcomes(read_batch(write_file("a.ndjson", "no\n" * 500))) == {"a broken line": 500}
    assert len(logs) == MAX_WARNINGS + 1


def test_an_event_without_a_time_is_reported_by_line(write_file):
    with capture_logs() as logs:
        assert (
            count_outcomes(read_batch(write_file("a.ndjson", NDJSON + '{"user.name": "ann"}')))["no readable time"] == 1
        )
    assert logs[0]["line"] == 3


def test_kibana_timestamps_use_the_configured_zone_or_are_rejected(write_file):
    path = write_file("a.csv", KIBANA_CSV)
    assert read_batch(path, time_zone="Europe/Berlin").activity["time"].max() == datetime(2025, 3, 4, 10, tzinfo=UTC)
    with pytest.raises(InputError, match=r"'Mar 4, 2025 @ 10:11:12.345' names no time zone.*reading.csv_time_zone"):
        read_batch(path)


@pytest.mark.parametrize(
    ("time", "zone"),
    [
        ("2025-03-04T10:00:00.000Z", None),
        ("2025-03-04 11:00+01", None),
        ('"Mar 4, 2025 @ 11:00:00 AM +0100"', None),
        ("1741082400", None),
        ("2025-03-04 11:00", "Europe/Berlin"),
    ],
)
def test_an_epoch_or_invalid_timestamp_does_not_affect_others_in_its_column(write_file, time, zone):
    lines = (f"{value},ann,logon\n" for value in (time, "1741082400000", "soon"))
    batch = read_batch(write_file("a.csv", "@timestamp,user.name,event.action\n" + "".join(lines)), time_zone=zone)
    assert set(batch.activity["time"]) == {datetime(2025, 3, 4, 10, tzinfo=UTC)}
    assert count_outcomes(batch) == {"understood": 2, "no readable time": 1}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.ndjson", NDJSON.encode("utf-16"), "not UTF-8"),
        ("a.csv", KIBANA_CSV.encode("utf-16"), "not UTF-8"),
        ("a.csv", "when,user.name\n1,ann\n", "no header with @timestamp.*line 1 has when, user.name"),
        ("a.csv", "@timestamp,user.name\n03/04/2025 10:00,ann\n", "'03/04/2025 10:00' is ambiguous"),
        ("a.parquet", "no parquet", "cannot be read as Parquet"),
        ("a.ndjson", f'{{"a": "{"x" * (2 << 20)}"}}', "a.ndjson:1: one JSON value is longer than 1 MB"),
        ("a.json", f'[{{"a": "{"x" * (5 << 20)}"}}]', "a.json:1: one JSON value is longer than 1 MB"),
        ("a.csv", f"@timestamp,user.name\n1,{'x' * (9 << 20)}\n", "longer than 4 MB"),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(write_file, monkeypatch, name, content, message):
    monkeypatch.setattr("molehill.sources.files.json.MAX_VALUE_LENGTH", 1 << 20)
    with pytest.raises(InputError, match=message):
        read_batch(write_file(name, content))


def test_each_event_file_in_a_directory_is_read_once(tmp_path, write_file, expected_rows):
    (tmp_path / "answers").mkdir()
    write_file("answers/more.ndjson", NDJSON)
    write_file("readme.txt", "words")
    write_file("people.csv", "user,role\nann,clerk\n")
    assert get_sorted_rows(read_batch(tmp_path, tmp_path / "clean.ndjson")) == expected_rows


def test_a_missing_path_or_an_empty_directory_is_rejected(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        read_batch(tmp_path / "none")
    with pytest.raises(InputError, match="no file of events"):
        read_batch(tmp_path)


JSON_VALUES = st.recursive(
    st.text("xy", max_size=2) | st.none(),
    lambda child: st.lists(child, max_size=3) | st.dictionaries(st.sampled_from(["a", "b", "a.b", "b.a"]), child),
    max_leaves=8,
)


def list_leaves(value, path):
    if isinstance(value, dict):
        return [leaf for key, child in value.items() for leaf in list_leaves(child, [*path, key])]
    if isinstance(value, list):
        return [leaf for child in value for leaf in list_leaves(child, path)]
    return [] if value is None else [(".".join(path), value)]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.dictionaries(st.sampled_from(["a", "b", "a.b"]), JSON_VALUES), max_size=5))
def test_flattening_finds_each_value_however_its_key_is_spelled(events):
    fields = ["a", "a.b", "a.b.a", "b.a"]
    for event, row in zip(events, flatten_events(events, fields).to_dicts(), strict=True):
        assert sorted(list_leaves(row, [])) == sorted(leaf for leaf in list_leaves(event, []) if leaf[0] in fields)


def test_pre_aggregation_does_not_change_stored_activity(tmp_path):
    events = generate_dataset(20, 3, end=datetime(2026, 3, 5, tzinfo=UTC)).events
    edge_cases = [
        {"@timestamp": events["@timestamp"][0], "user.name": "ann", "event.category": categories, **sizes}
        for categories in (["web"], ["network", "web"], ["file"])
        for sizes in ({"http.request.bytes": 5, "source.bytes": 9}, {"source.bytes": 7}, {"http.request.bytes": -1})
    ]
    for frame in (events, pl.DataFrame(edge_cases)):
        distinct = pl.concat([frame] * 3).with_columns(pl.int_range(pl.len()).cast(pl.String).alias("event.id"))
        distinct.write_parquet(path := tmp_path / "events.parquet")
        individual, aggregated = (
            ActivityBatch.concat(read_file(path, load_builtin_profiles(), None, pre_aggregate=enabled))
            for enabled in (False, True)
        )
        assert len(aggregated.activity) * 3 <= len(individual.activity) > 0
        assert_frame_equal(
            aggregate_by_quarter_hour(individual.activity),
            aggregate_by_quarter_hour(aggregated.activity),
            check_row_order=False,
        )
        assert_frame_equal(individual.event_counts, aggregated.event_counts, check_row_order=False)


def test_a_value_with_too_many_elements_is_refused(write_file, monkeypatch):
    monkeypatch.setattr("molehill.sources.files.json.MAX_ELEMENTS", 100)
    with pytest.raises(InputError, match=r"a.ndjson:3: one JSON value has more than 100 elements"):
        read_batch(write_file("a.ndjson", NDJSON + json.dumps({"hits": [{}] * 100})))


def test_the_events_of_one_value_are_read_in_blocks(write_file, monkeypatch):
    monkeypatch.setattr("molehill.sources.files.json.BLOCK_EVENTS", 3)
    path = write_file("a.ndjson", json.dumps({"hits": HITS * 4}))
    assert [len(block) for block in read_json_events(path, load_builtin_profiles().fields, LineErrors(path))] == [
        3,
        3,
        2,
    ]


@given(
    st.lists(st.text('a,"\n\r', max_size=5), max_size=12),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(24, 60),
    st.integers(1, 5),
)
def test_csv_blocks_end_only_between_rows(tmp_path_factory, cells, line_end, block_size, block_rows):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    lines = ["a,b", *(f'5" x,"<{cell.replace('"', '""')}>"' for cell in cells)]
    path.write_bytes(line_end.join(lines).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("molehill.sources.files.csv.BLOCK_BYTES", block_size)
        patch.setattr("molehill.sources.files.csv.BLOCK_ROWS", block_rows)
        blocks = list(csv.stream_table(path, csv.CsvHeader(1, ",", ["a", "b"]), ["b"], LineErrors(path)))
    expected = [(f"<{cell}>", line) for line, cell in enumerate(cells, 2)]
    assert [row for block in blocks for row in block.rows()] == expected


def test_the_process_exits_after_refusing_a_csv_row(write_file):
    path = write_file("a.csv.gz", gzip.compress(b'@timestamp,user.name\n1,"' + b"x" * (200 << 20), 1))
    command = [Path(sys.executable).with_name("molehill"), "inspect", path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=path.parent, check=False)
    assert (result.returncode, "longer than 4 MB" in result.stderr) == (2, True)
