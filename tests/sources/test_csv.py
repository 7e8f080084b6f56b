from datetime import UTC, datetime

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from molehill.errors import InputError
from molehill.sources.files.csv import parse_byte_size, read_table
from molehill.sources.files.streams import LINE_COLUMN
from molehill.sources.timestamps import parse_times

TIME_FORMATS = [
    "%Y-%m-%dT%H:%M:%SZ",
    "%Y/%m/%d %H:%M",
    "%d.%m.%Y %H:%M",
    "%b %d, %Y @ %H:%M:%S.000",
    "%d %B %Y %I:%M %p",
]


def read_csv_text(directory, text):
    (directory / "a.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_table(directory / "a.csv", ["user", "time_zone"])


def parse_texts(*texts, **options):
    return parse_times(pl.Series(texts, dtype=pl.String), "a.csv", **options).to_list()


@pytest.mark.parametrize(
    "text",
    [
        'user,time_zone\n"Ann, A",UTC\nbob,\n',
        "\ufeffUSER;Time Zone\r\nAnn, A;UTC\r\n\r\n;\r\nbob\r\n",
        "Staff, March\n\nuser\ttime-zone\t\n Ann, A \tUTC\t\nbob\t\t",
        'sep=,\ruser, time_zone\r"Ann, A", "UTC"\rbob,',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    assert read_csv_text(tmp_path, text).drop(LINE_COLUMN).to_dict(as_series=False) == {
        "user": ["Ann, A", "bob"],
        "time_zone": ["UTC", None],
    }


def test_a_row_has_its_line_number(tmp_path):
    assert read_csv_text(tmp_path, "Staff\nuser\n\nann\n")[LINE_COLUMN].to_list() == [4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "none of its first 20 lines is a header"),
        ("user,USER\n", "a.csv:1: there are two columns named user"),
        ("user,time_zone\nAnn, A,UTC\n", "a.csv:2: it has 3 cells"),
        ('user\n"ann\nbob\n', "unexpected end of data"),
        ("user\nzoë\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_malformed_table_is_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_csv_text(tmp_path, text)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.datetimes(datetime(1980, 1, 1), datetime(2099, 1, 1)))  # noqa: DTZ001
def test_a_time_round_trips_through_every_common_format(time):
    time = time.replace(second=0, microsecond=0, tzinfo=UTC)
    assert set(parse_texts(*map(time.strftime, TIME_FORMATS))) == {time}


def test_the_order_of_day_and_month_is_inferred_from_the_column():
    assert parse_texts("03/04/2025", "25/04/2025")[0] == datetime(2025, 4, 3, tzinfo=UTC)
    assert parse_texts("03/04/2025", "04/25/2025")[0] == datetime(2025, 3, 4, tzinfo=UTC)


@pytest.mark.parametrize("texts", [["03/04/2025"], ["25/04/2025", "04/25/2025"]])
def test_an_ambiguous_day_and_month_order_is_rejected(texts):
    with pytest.raises(InputError, match=f"a.csv: '{texts[0]}'.*YYYY-MM-DD"):
        parse_texts(*texts)


def test_an_invalid_date_parses_to_null():
    assert parse_texts("soon", "03/04/25", "25-03-04", "25-03-04T10:00:00Z", "2025-02-30", None) == [None] * 6


def test_a_zone_applies_only_where_a_time_has_none():
    parsed = parse_texts(
        "2025-07-01 12:00", "2025-07-01T12:00:00Z", "2025-07-01 12:00+01:00", time_zone="Europe/Berlin"
    )
    assert [time.hour for time in parsed] == [10, 12, 11]


@pytest.mark.parametrize(
    "text", ["20772", "20,772", "20.772", "20\u202f772", "20.772,00", "2.0772E+04", "2,0772E+04", "20.285KB"]
)
def test_a_size_is_the_same_in_any_number_format(text):
    assert pl.select(parse_byte_size(pl.lit(text)).cast(pl.Float64)).item() == 20772
