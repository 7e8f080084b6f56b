"""An invalid or oversized value is contained: its event is counted, and the other events are unaffected."""

import json
from datetime import UTC, datetime

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from molehill.activity import (
    ACCEPTED,
    ACTIVITY_SCHEMA,
    EVENT_COUNTS_SCHEMA,
    INVALID_SIZE,
    MAX_TOTAL,
    ActivityBatch,
    aggregate_by_quarter_hour,
)
from molehill.console import MAX_SOURCES, build_event_count_table
from molehill.elastic.json_decoding import MAX_DEPTH, decode_json
from molehill.elastic.search import decode_response
from molehill.identity.accounts import IgnoredAccounts, parse_account
from molehill.sources.files.reader import read_file
from molehill.sources.lengths import MAX_BYTES, MAX_RECIPIENTS_BYTES, MAX_TARGET_BYTES, limit_lengths, shorten_text
from molehill.sources.normalize import MAX_EVENT_BYTES
from support.normalization import TIMESTAMP, count_outcomes, load_builtin_profiles, normalize_event, read_batch
from support.reading import (
    KEYWORD_MAPPINGS,
    assert_same_batches,
    create_reader,
    make_web_event,
    normalize_documents,
    read_from_server,
)

DOWNLOAD = {"@timestamp": TIMESTAMP, "event.action": "cloud_download", "user.name": "ann"}
MAIL = {"event.action": "email_sent", "email.from.address": "ann@corp.example"}
HUGE_NUMBER = "1" * 400


def write_sizes(path, sizes):
    """`sizes` are JSON text."""
    path.write_text("".join(f'{json.dumps(DOWNLOAD)[:-1]}, "file.size": {size}}}\n' for size in sizes))
    return path


@pytest.mark.parametrize(
    "size",
    [HUGE_NUMBER, "1e999", "NaN", "-Infinity", "-1", '"many"', "true", '{"a": 1}', 2**50, [MAX_EVENT_BYTES] * 2],
    ids=lambda size: str(size)[:10],
)
def test_an_invalid_size_is_counted_and_its_activity_is_kept(tmp_path, size):
    batch = read_batch(write_sizes(tmp_path / "a.ndjson", [5, size, "null", '"-"']))
    assert count_outcomes(batch) == {ACCEPTED: 3, INVALID_SIZE: 1}
    assert batch.activity["bytes"].to_list() == [5, 0, 0, 0]


def test_aggregation_by_quarter_hour_keeps_large_sums_and_invalid_sizes(tmp_path):
    path = write_sizes(tmp_path / "a.ndjson", [MAX_EVENT_BYTES] * 3 + [-1, -1, "null"])
    batch = ActivityBatch.concat(read_file(path, load_builtin_profiles(), None, pre_aggregate=True))
    assert (count_outcomes(batch), batch.activity["bytes"].sum()) == (
        {ACCEPTED: 4, INVALID_SIZE: 2},
        3 * MAX_EVENT_BYTES,
    )


def test_non_ascii_digits_and_huge_numbers_in_csv_are_invalid_values(tmp_path):
    rows = [f"{TIMESTAMP},ann,print,٣ KB", f"{TIMESTAMP},ann,print,{HUGE_NUMBER} KB", "٣/٣/٢٠٢٥,ann,print,1"]
    (path := tmp_path / "a.csv").write_text("\n".join(["@timestamp,user.name,event.action,file.size", *rows]))
    assert count_outcomes(read_batch(path)) == {INVALID_SIZE: 2, "no readable time": 1}


def test_a_sum_of_sizes_saturates():
    rows = pl.DataFrame([{"time": datetime.now(UTC), "bytes": 2**62, "count": 1}] * 3, ACTIVITY_SCHEMA)
    assert aggregate_by_quarter_hour(rows)["bytes"].to_list() == [MAX_TOTAL]


@given(st.text(st.sampled_from('\ud83d\ude00\\u"\0 NaN1e9'), max_size=8))
def test_only_invalid_scalars_are_changed_in_decoding(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert decode_json(f"[{json.dumps(text)}, 1.5, {HUGE_NUMBER}, NaN]") == [expected, 1.5, HUGE_NUMBER, "NaN"]


def test_deep_nesting_in_a_reply_does_not_affect_its_other_values():
    nested = "[" * 100 * MAX_DEPTH + '"]"' + "]" * 100 * MAX_DEPTH
    reply = decode_response(f'{{"before": 1, "deep": {nested}, "after": "\\ud800"}}'.encode())
    assert (reply["before"], reply["after"]) == (1, "\ufffd")


@pytest.mark.parametrize("mappings", [KEYWORD_MAPPINGS, {"dynamic": False}], ids=["columns", "source"])
@pytest.mark.parametrize("aggregate", [True, False])
def test_a_cluster_and_a_file_give_the_same_activity_for_extreme_values(cluster, index_events, mappings, aggregate):
    edge_cases = [
        make_web_event(http__request__bytes=size) for size in (2**63 - 1, 2**63 - 1, -(2**63), MAX_EVENT_BYTES)
    ]
    edge_cases += [
        make_web_event(user="a\0b"),
        make_web_event(host__name="h" * 30_000),
        make_web_event(event__dataset="d" * 30_000),
    ]
    events = [make_web_event()] * 50 + edge_cases
    dates = {"properties": {"@timestamp": {"type": "date"}, "event.ingested": {"type": "date"}}}
    index_events("logs-a", events, mappings | dates)
    batch = read_from_server(create_reader(cluster, aggregate=aggregate))
    assert_same_batches(batch, normalize_documents(events))
    assert count_outcomes(batch) == {ACCEPTED: 54, INVALID_SIZE: 3}


@given(st.text(min_size=1, max_size=3), st.integers(0, 200), st.integers(32, 300))
def test_shortened_texts_fit_and_stay_distinct(unit, repeat_count, max_bytes):
    texts = [shorten_text(f"{unit * repeat_count}{middle}{unit * repeat_count}", max_bytes) for middle in "ab"]
    assert texts[0] != texts[1]
    assert max(len(text.encode()) for text in texts) <= max_bytes


def test_every_text_column_of_activity_has_a_length_limit():
    fields = ["user.name", "host.name", "file.path", "labels.sensitivity", "event.dataset"]
    row = normalize_event(DOWNLOAD | dict.fromkeys(fields, "漢" * 50_000) | {"user.id": "S-1" + "-5" * 50_000})
    limits = MAX_BYTES | {"target": MAX_TARGET_BYTES}
    assert {name for name, limit in limits.items() if not limit - 8 < len(row[name].encode()) <= limit} == set()
    activity = pl.DataFrame([row], ACTIVITY_SCHEMA)
    assert limit_lengths(activity).equals(activity)


def test_long_paths_keep_their_extension_and_share_their_directory():
    paths = [f"/secret/{'deep/' * 2000}{name * 5000}.exe" for name in "ab"]
    targets = [normalize_event(DOWNLOAD | {"file.path": path})["target"] for path in paths]
    assert all(target.startswith("/secret/") and target.endswith(".exe") for target in targets)
    assert len({target.rpartition("/")[0] for target in targets}) == 1


def test_shortening_a_url_reveals_none_of_its_query():
    url = f"https://a.example/{'p' * 5000}?{'q' * 5000}/secret"
    assert "secret" not in normalize_event(DOWNLOAD | {"file.path": url})["target"]


def test_a_huge_recipient_list_keeps_its_outside_recipients():
    outside = ["z@zz.example", f"{'z' * 9000}@long.example"]
    inside = [address for n in range(9000) for address in (f"a@d{n}.corp.example", f"a{n}@sister.example")]
    target = normalize_event(MAIL | {"email.to.address": inside + outside})["target"]
    assert len(target) <= MAX_RECIPIENTS_BYTES
    assert "z@zz.example" in target and "z@long.example" in target


@given(st.sampled_from("a漢İ😀\u0958"), st.integers(1, 400), st.integers(0, 400))
def test_an_account_is_ignored_or_fits_a_document_id(ignored, character, name_length, domain_length):
    account = parse_account(f"{character * name_length}@{character * domain_length}")
    document_id = f"20260101T00-{account.name}@{account.domain}"
    assert ignored.get_built_in_reason(account) or len(document_id.encode()) <= 512


@pytest.fixture(scope="module")
def ignored():
    return IgnoredAccounts([])


def render_event_counts(rows):
    console = Console(width=200)
    with console.capture() as capture:
        console.print(
            build_event_count_table(pl.DataFrame([(None, *row) for row in rows], EVENT_COUNTS_SCHEMA, orient="row"))
        )
    return [" ".join(line.split()) for line in capture.get().splitlines()[2:]]


def test_the_table_counts_invalid_sizes_among_the_accepted_events():
    lines = render_event_counts([("a", ACCEPTED, 5), ("a", INVALID_SIZE, 2)])
    assert lines == ["a 7 understood", "a 2 of these: size is invalid, scored without it"]


def test_the_table_sums_up_the_smallest_of_many_sources():
    lines = render_event_counts([(f"s{n}", ACCEPTED, 1) for n in range(MAX_SOURCES + 1000)])
    assert (len(lines), lines[0]) == (MAX_SOURCES + 1, "(1,000 more sources) 1,000 understood")
