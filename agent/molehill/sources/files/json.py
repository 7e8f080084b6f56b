"""Read events from JSON: NDJSON, arrays, or the hits of a search response."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson
import polars as pl

from molehill.elastic.json_decoding import decode_json
from molehill.errors import InputError
from molehill.sources.files.streams import LINE_COLUMN, LineErrors, open_decompressed
from molehill.sources.flatten import flatten_events
from molehill.sources.garbage_collection import suspend_gc
from molehill.sources.profiles import TIME_FIELD

BLOCK_CHARACTERS = 2 << 20
BLOCK_EVENTS = 50_000
MAX_VALUE_LENGTH = 100 << 20
MAX_ELEMENTS = 8_000_000  # in one value; decoded, each takes about 100 bytes
WRAPPER_KEYS = ("_source", "hits", "fields", "expected", "events")
BULK_ACTIONS = ({"index"}, {"create"})
ARRAY_OR_INDENTED = re.compile(rb'\s*(\[\s*[\[\]{]|\{\s*\n|\{[^\n]*[,{\[]\s*\n\s+")')
VALUE_DELIMITERS = re.compile(r"[\s,\[\]]*")


def read_json_events(path: Path, fields: list[str], line_errors: LineErrors) -> Iterator[pl.DataFrame]:
    """Yield the flattened events of `path`, each with the line number at which its JSON value begins."""
    with open_decompressed(path) as stream:
        head = b"\n".join(stream.peek()[:4096].removeprefix(codecs.BOM_UTF8).splitlines())
        values = (
            _iter_values(stream, line_errors) if ARRAY_OR_INDENTED.match(head) else _iter_lines(stream, line_errors)
        )
        events = _decode_events(values, line_errors)
        while True:
            with suspend_gc():
                block = _read_block(events, fields)
            if block is None:
                return
            yield block


def _read_block(numbered_events: Iterator[tuple[int, int, dict[str, Any]]], fields: list[str]) -> pl.DataFrame | None:
    lines, events, block_size = [], [], 0
    for line, size, event in numbered_events:
        lines.append(line)
        events.append(event)
        if (block_size := block_size + size) > BLOCK_CHARACTERS or len(events) >= BLOCK_EVENTS:
            break
    return flatten_events(events, fields).with_columns(pl.Series(LINE_COLUMN, lines)) if events else None


def _decode_events(
    values: Iterator[tuple[int, str]], line_errors: LineErrors
) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Yield each event with its line and the number of characters that were decoded to reach it."""
    unchecked_size = min(MAX_VALUE_LENGTH, MAX_ELEMENTS)
    for line, text in values:
        if (size := len(text)) > unchecked_size:
            _check_limits(text, line_errors.path, line)
        try:
            value = decode_json(text)
        except orjson.JSONDecodeError as error:
            if text.strip():
                line_errors.add(line, f"it is not JSON: {error.msg}")
            continue
        for event in (
            (value,) if type(value) is dict and TIME_FIELD in value else _unwrap_events(value, line, line_errors)
        ):
            yield line, size, event
            size = 0


def _unwrap_events(value: Any, line: int, line_errors: LineErrors) -> Iterator[dict[str, Any]]:
    """Yield the events in `value`, which may be an array, a search response or a hit."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += reversed(value)
        elif not isinstance(value, dict):
            line_errors.add(line, "it is not a JSON object")
        elif TIME_FIELD not in value and (
            wrapped := [v for v in map(value.get, WRAPPER_KEYS) if isinstance(v, dict | list)]
        ):
            pending.append(wrapped[0])
        elif set(value) not in BULK_ACTIONS:
            yield value


def _iter_lines(stream: io.BufferedReader, line_errors: LineErrors) -> Iterator[tuple[int, str]]:
    """Yield each line with its number. Invalid UTF-8 affects only its own line."""
    text_stream, line_number = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape"), 0
    while line := text_stream.readline(MAX_VALUE_LENGTH + 1):
        line_number += 1
        yield line_number, line


def _iter_values(stream: io.BufferedReader, line_errors: LineErrors) -> Iterator[tuple[int, str]]:
    """Yield array items or indented objects one at a time, so that memory use is independent of file size."""
    text_stream, decode = io.TextIOWrapper(stream, "utf-8-sig"), json.JSONDecoder(parse_int=str).raw_decode
    text, start, line, is_eof = "", 0, 1, False
    while not is_eof or start < len(text):
        delimiters = VALUE_DELIMITERS.match(text, start)
        assert delimiters is not None
        try:
            end: int | None = decode(text, delimiters.end())[1]
        except ValueError, RecursionError:
            end = _find_next_item(text, delimiters, is_eof)
        if end is None:
            _check_limits(text[start:], line_errors.path, line)
            chunk = text_stream.read(max(BLOCK_CHARACTERS, len(text) - start))
            text, start, is_eof = text[start:] + chunk, 0, not chunk
            continue
        yield line + delimiters[0].count("\n"), text[delimiters.end() : end]
        line, start = line + text.count("\n", start, end), end


def _find_next_item(text: str, delimiters: re.Match[str], is_eof: bool) -> int | None:
    """Return the end of a malformed item: the next line that opens an object at the same indentation.

    Return None if more text is needed.
    """
    indentation = delimiters[0].rpartition("\n")[2].strip("[],")
    index = text.find(f"\n{indentation}{{", delimiters.end())
    return index if index >= 0 else len(text) if is_eof else None


def _check_limits(text: str, path: Path, line: int) -> None:
    """Raise InputError if decoding `text` would exhaust memory."""
    if len(text) > MAX_VALUE_LENGTH:
        excess = f"is longer than {MAX_VALUE_LENGTH >> 20} MB"
    elif sum(map(text.count, ",[{")) > MAX_ELEMENTS:
        excess = f"has more than {MAX_ELEMENTS:,} elements"
    else:
        return
    raise InputError(f"{path}:{line}: one JSON value {excess}; write one event a line")
