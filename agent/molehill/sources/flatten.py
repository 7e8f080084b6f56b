"""Flatten JSON events to a table with a column for each dotted field."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, compress, repeat
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from molehill.sources.profiles import TIME_FIELD

RowIndices = NDArray[np.int64]

OBJECT_MARKER = "\ufffc"  # the value of a size field that holds an object, so that it counts as invalid
SIZE_FIELD = re.compile(r"(?i)(size|bytes|length)")
MAX_BATCH_BYTES = 256 << 20


class FieldNode(NamedTuple):
    """A JSON path in an event: the requested `field` at that path, if any, and the `children` by key."""

    field: str | None
    children: dict[str, FieldNode]


def flatten_events(events: Sequence[dict[str, Any]], fields: Iterable[str]) -> pl.DataFrame:
    """Return a row for each event, and a string column for each of `fields` that any event has.

    Keys may be nested, dotted or both, and lists may contain objects. A multivalued field becomes a list column.
    """
    chunks_by_field = defaultdict(list)
    for field, rows, texts in _iter_leaves(events, build_field_tree(frozenset(fields))):
        chunks_by_field[field].append((rows, texts))
    columns = {field: _build_column(chunks, len(events)) for field, chunks in chunks_by_field.items()}
    return pl.DataFrame(pa.table(columns or {TIME_FIELD: pa.nulls(len(events), pa.large_string())}))


def concat_tables(tables: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate flattened `tables`. A field that is a list in any table becomes a list in all."""
    list_fields = {name for table in tables for name, dtype in table.schema.items() if dtype == pl.List}
    if list_fields:
        tables = [table.with_columns(pl.concat_list(name) for name in list_fields if name in table) for table in tables]
    return pl.concat(tables, how="diagonal", rechunk=True)


def batch_tables(tables: Iterable[pl.DataFrame], min_rows: int) -> Iterator[pl.DataFrame]:
    """Concatenate `tables` into batches of `min_rows`. Reading is fastest in small tables, normalizing in large."""
    buffer: list[pl.DataFrame] = []
    row_count = byte_count = 0
    for table in tables:
        buffer.append(table)
        row_count, byte_count = row_count + len(table), byte_count + int(table.estimated_size())
        if row_count >= min_rows or byte_count >= MAX_BATCH_BYTES:
            yield concat_tables(buffer)
            buffer, row_count, byte_count = [], 0, 0
    if buffer:
        yield concat_tables(buffer)


@cache
def build_field_tree(fields: frozenset[str], path: str = "") -> FieldNode:
    """Return the tree of all nested and dotted key paths to `fields`, starting at `path`."""
    prefix = f"{path}." if path else ""
    suffixes = [name.removeprefix(prefix).split(".") for name in fields if name.startswith(prefix)]
    keys = {".".join(parts[: length + 1]) for parts in suffixes for length in range(len(parts))}
    return FieldNode(
        path if path in fields else None, {key: build_field_tree(fields, prefix + key) for key in keys if key}
    )


def _iter_leaves(events: Sequence[Any], root: FieldNode) -> Iterator[tuple[str, RowIndices, Sequence[str]]]:
    """Yield (field, row indices, values). All events are traversed together, to avoid a Python loop per value."""
    pending: list[tuple[FieldNode, RowIndices, Sequence[Any]]] = [(root, np.arange(len(events)), events)]
    while pending:
        node, rows, values = pending.pop()
        value_types = set(map(type, values))
        if len(value_types) > 1:
            for value_type in sorted(value_types - {type(None)}, key=str):
                mask = [type(value) is value_type for value in values]
                pending.append((node, rows[np.frombuffer(bytes(mask), bool)], list(compress(values, mask))))
        elif dict in value_types and node.field and not node.children and SIZE_FIELD.search(node.field):
            yield node.field, rows, [OBJECT_MARKER] * len(rows)
        elif dict in value_types:
            for key in sorted(node.children.keys() & set().union(*values)):
                pending.append((node.children[key], rows, list(map(dict.get, values, repeat(key)))))
        elif list in value_types:
            pending.append((node, rows.repeat(list(map(len, values))), list(chain.from_iterable(values))))
        elif node.field and value_types - {type(None)}:
            texts = values if str in value_types else [str(value).lower().removesuffix(".0") for value in values]
            yield node.field, rows, texts


def _build_column(chunks: list[tuple[RowIndices, Sequence[str]]], row_count: int) -> pa.Array:
    rows = np.concatenate([rows for rows, _ in chunks])
    texts = pa.concat_arrays([pa.array(texts, pa.large_string()) for _, texts in chunks]).take(
        rows.argsort(stable=True)
    )
    counts = np.bincount(rows, minlength=row_count)
    offsets = np.concatenate(([0], counts.cumsum()))
    if counts.max() > 1:
        return pa.LargeListArray.from_arrays(offsets, texts, mask=pa.array(counts == 0))
    return texts.take(pa.array(offsets[:-1], mask=counts == 0))
