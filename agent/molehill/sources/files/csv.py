"""Read CSV files as people save them: find the header, then return the rows as a table or as events."""

import codecs
import csv
import io
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
from pyarrow import csv as arrow_csv

from molehill.errors import InputError
from molehill.sources.files.streams import LINE_COLUMN, LineErrors, open_decompressed
from molehill.sources.profiles import TIME_FIELD, Profiles
from molehill.sources.timestamps import TIME_ZONE_PATTERN, parse_event_times, parse_times

BLOCK_BYTES = 4 << 20
BLOCK_ROWS = 100_000
SEPARATORS = ",;\t|"
MAX_HEADER_LINE = 20
MAX_HEAD_BYTES = 1 << 20

# Kibana joins a field's values with commas. In these fields a comma is always a separator.
LIST_FIELDS = ("event.category", "event.type", "event.action", "event.kind")
LIST_ITEM_PATTERN = r"""[^\s,\[\]"']([^,\[\]"']*[^\s,\[\]"'])?"""
EMPTY_CELLS = ["", "-", "(empty)", "(blank)", "(null)"]


@dataclass(frozen=True)
class CsvHeader:
    line_number: int
    separator: str
    names: list[str]


def normalize_column_name(raw_name: str) -> str:
    """Map variants such as `Time Zone` and `time-zone` to `time_zone`."""
    return re.sub(r"[\s_-]+", "_", raw_name.strip().lstrip("'").lower())


def parse_byte_size(text: pl.Expr) -> pl.Expr:
    """Convert a formatted byte count to a string of digits. Any separator before three digits marks thousands."""
    has_separators = text.str.contains(r"^\d{1,3}([,.'\s]\d{3})+([,.]\d\d?)?$")
    digits = pl.when(has_separators).then(text.str.replace_all(r"[,.'\s](\d{3})", "$1")).otherwise(text)
    digits = digits.str.replace(",", ".", literal=True)
    # Kibana shows a field that is formatted as bytes in powers of 1,024.
    with_unit = text.str.to_uppercase().str.extract_groups(r"^([0-9]+(?:[.,][0-9]+)?) ?([KMGT]?)I?B$").struct
    power = with_unit[1].replace_strict(["", "K", "M", "G", "T"], range(5), default=None, return_dtype=pl.Float64)
    scaled = with_unit[0].str.replace(",", ".", literal=True).cast(pl.Float64) * 1024**power
    return pl.when(scaled.is_null()).then(digits).otherwise(scaled.round().cast(pl.String))


def find_header(path: Path, expected: Collection[str]) -> CsvHeader | None:
    """Return the row near the top with the most `expected` names, spelled as in `expected`, or None."""
    with open_decompressed(path) as stream:
        head = stream.read(MAX_HEAD_BYTES).removeprefix(codecs.BOM_UTF8).splitlines()[:MAX_HEADER_LINE]
    expected_names = {normalize_column_name(name): name for name in expected}
    rows = [
        CsvHeader(
            line_number, separator, [expected_names.get(name := normalize_column_name(cell), name) for cell in cells]
        )
        for line_number, line in enumerate(head, 1)
        for separator in SEPARATORS
        for cells in csv.reader([line[: csv.field_size_limit()].decode(errors="replace")], delimiter=separator)
    ]
    header = max(rows, key=lambda row: (len(set(row.names).intersection(expected)), len(row.names)), default=None)
    if header is None or not set(header.names).intersection(expected):
        return None
    if duplicates := [name for name in expected if header.names.count(name) > 1]:
        raise InputError(f"{path}:{header.line_number}: there are two columns named {duplicates[0]}")
    return header


def iter_csv_rows(path: Path, skipped_lines: int = 0, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and cells of each row of a small file. Unlike Arrow, it accepts rows of any length."""
    with open_decompressed(path) as stream:
        reader = csv.reader(islice(io.TextIOWrapper(stream, "utf-8-sig", newline=""), skipped_lines, None), **dialect)
        try:
            for cells in reader:
                yield skipped_lines + reader.line_num, cells
        except csv.Error as error:
            raise InputError(f"{path}:{skipped_lines + reader.line_num}: {error}") from None


def read_table(path: Path, expected: Collection[str]) -> pl.DataFrame:
    """Read a small table as trimmed strings, null where blank, with line numbers in LINE_COLUMN.

    The header must have one of the `expected` names. Other columns are kept, under their normalized names.
    """
    if (header := find_header(path, expected)) is None:
        examples = ", ".join(islice(expected, 8))
        raise InputError(
            f"{path}: none of its first {MAX_HEADER_LINE} lines is a header with columns such as {examples}"
        )
    column_count, rows = len(header.names), []
    for line, row in iter_csv_rows(
        path, header.line_number, delimiter=header.separator, skipinitialspace=True, strict=True
    ):
        cells = [cell.strip() or None for cell in row]
        if any(cells[column_count:]):
            raise InputError(f"{path}:{line}: it has {len(cells)} cells, but the header has {column_count}")
        if any(cells):
            rows.append((line, cells + [None] * (column_count - len(cells))))
    columns = {name: [cells[index] for _, cells in rows] for index, name in enumerate(header.names) if name}
    table = pl.DataFrame(columns, dict.fromkeys(columns, pl.String))
    return table.with_columns(pl.Series(LINE_COLUMN, [line for line, _ in rows], pl.Int64))


def stream_table(
    path: Path, header: CsvHeader, columns: Collection[str], line_errors: LineErrors
) -> Iterator[pl.DataFrame]:
    """Yield `columns` as strings, and LINE_COLUMN, in blocks. Malformed rows are added to `line_errors`."""
    names = [name for name in header.names if name in columns]
    ragged_lines: list[int] = []
    last_line = header.line_number

    def skip_row(row: arrow_csv.InvalidRow) -> str:
        ragged_lines.append(line := last_line + row.number)
        if row.text.strip(SEPARATORS + ' "'):
            line_errors.add(line, f"it has {row.actual_columns} cells, but the header has {row.expected_columns}")
        return "skip"

    read_options = arrow_csv.ReadOptions(use_threads=False, block_size=4 * BLOCK_BYTES, column_names=header.names)
    parse_options = arrow_csv.ParseOptions(
        delimiter=header.separator, newlines_in_values=True, ignore_empty_lines=False
    )
    parse_options.invalid_row_handler = skip_row
    convert_options = arrow_csv.ConvertOptions(include_columns=names, column_types=dict.fromkeys(names, pa.binary()))
    with open_decompressed(path) as stream:
        try:
            for buffer in _read_blocks(stream, header):
                block = arrow_csv.read_csv(buffer, read_options, parse_options, convert_options)
                lines = pl.int_range(last_line + 1, last_line + 1 + len(block) + len(ragged_lines), eager=True)
                last_line, lines = last_line + len(lines), lines.filter(~lines.is_in(ragged_lines)).alias(LINE_COLUMN)
                ragged_lines.clear()
                yield _decode_cells(pl.DataFrame(block), lines, line_errors)
        except _RowTooLongError:
            raise InputError(f"{path}: a row after line {last_line} is longer than {BLOCK_BYTES >> 20} MB") from None
        except pa.ArrowInvalid as error:
            raise InputError(f"{path}: after line {last_line}: {error}") from None


def read_csv_events(
    path: Path, header: CsvHeader, profiles: Profiles, time_zone: str | None, line_errors: LineErrors
) -> Iterator[pl.DataFrame]:
    """Yield the flattened events of `path`. Naive timestamps are in `time_zone`; if it is None, they are an error."""
    for rows in stream_table(path, header, profiles.fields, line_errors):
        # Kibana puts an apostrophe before a cell that a spreadsheet would evaluate as a formula.
        rows = rows.with_columns(pl.col(pl.String).str.replace(r"^'([-=+@])", "$1").replace(EMPTY_CELLS, None))
        times = _parse_time_column(rows[TIME_FIELD], path, time_zone)
        yield rows.select(
            times.alias(TIME_FIELD), *(_parse_field(field, profiles) for field in rows.drop(TIME_FIELD).iter_columns())
        )


class _RowTooLongError(Exception):
    """BLOCK_BYTES of input contain no line end outside quotes."""


def _read_blocks(stream: io.BufferedReader[Any], header: CsvHeader) -> Iterator[pa.Buffer]:
    """Yield the rows below the header in blocks of whole rows.

    Arrow must not hold a Python stream or buffer: its read-ahead thread would need the interpreter during shutdown,
    and the process would never exit after an error.
    """
    source = io.TextIOWrapper(stream, "latin-1", newline="")
    for _ in range(header.line_number):
        source.readline(MAX_HEAD_BYTES)
    # As in Arrow's parser, a quote opens a quoted cell only at the start of the cell.
    cell_text = rf"[^{re.escape(header.separator)}\r\n]"
    row = rf'(?:[^"\r\n]++|(?<!{cell_text})"[^"]*+(?:""[^"]*+)*+"|(?<={cell_text})")*+(?:\r?\n|\r(?!\Z))'
    rows_pattern, text = re.compile(rf"(?:{row}){{1,{BLOCK_ROWS}}}+"), ""
    while chunk := source.read(BLOCK_BYTES):
        text += chunk
        while end := _find_block_end(text, rows_pattern):
            yield _copy_to_arrow(text[:end])
            text = text[end:]
        if len(text) > BLOCK_BYTES:
            raise _RowTooLongError
    if text:
        yield _copy_to_arrow(text)


def _find_block_end(text: str, rows_pattern: re.Pattern[str]) -> int:
    """Return the index after the last of at most BLOCK_ROWS whole rows, or 0."""
    if '"' not in text and "\r" not in text and text.count("\n") <= BLOCK_ROWS:
        return text.rfind("\n") + 1  # several times faster than the pattern
    return match.end() if (match := rows_pattern.match(text)) else 0


def _copy_to_arrow(text: str) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    sink.write(text.encode("latin-1"))
    return sink.getvalue()


def _decode_cells(cells: pl.DataFrame, lines: pl.Series, line_errors: LineErrors) -> pl.DataFrame:
    try:
        text = cells.cast(pl.String)
    except pl.exceptions.ComputeError:
        is_invalid = pl.Series([row.decode(errors="ignore").encode() != row for row in map(b",".join, cells.rows())])
        for line in lines.filter(is_invalid):
            line_errors.add(line, "it is not UTF-8 text")
        text, lines = cells.filter(~is_invalid).cast(pl.String), lines.filter(~is_invalid)
    text = text.select(pl.all().str.strip_chars())
    is_non_empty = text.select(pl.any_horizontal(pl.all() != "")).to_series()
    return text.with_columns(lines).filter(is_non_empty)


def _parse_time_column(text: pl.Series, path: Path, time_zone: str | None) -> pl.Series:
    times = parse_times(text, f"{path}: {TIME_FIELD}", time_zone or "UTC")
    if time_zone is None and len(
        naive_times := text.filter(times.is_not_null() & ~text.str.contains(TIME_ZONE_PATTERN))
    ):
        raise InputError(
            f"{path}: {naive_times[0]!r} names no time zone, and Kibana exports in that of the browser. Name it as "
            "reading.csv_time_zone in the config, or as in MOLEHILL_READING__CSV_TIME_ZONE=UTC."
        )
    return times.fill_null(parse_event_times(text.cast(pl.Float64, strict=False))) if times.has_nulls() else times


def _parse_field(field: pl.Series, profiles: Profiles) -> pl.Expr:
    text = pl.col(field.name)
    if field.dtype != pl.String:
        return text
    if field.name in LIST_FIELDS:
        return text.str.extract_all(LIST_ITEM_PATTERN)
    if field.name in profiles.byte_fields:
        return text.str.split(", ").list.eval(parse_byte_size(pl.element()))
    return pl.when(text.str.contains(r"^\d{1,3}(,\d{3})+$")).then(text.str.replace_all(",", "")).otherwise(text)
