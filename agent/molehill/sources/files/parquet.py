"""Read events from Parquet, with dotted column names, structs or both."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
from pyarrow import parquet

from molehill.errors import InputError
from molehill.sources.files.streams import LINE_COLUMN, open_decompressed
from molehill.sources.flatten import FieldNode, build_field_tree
from molehill.sources.profiles import TIME_FIELD

BLOCK_ROWS = 250_000
MAX_DECOMPRESSED_BYTES = 1 << 30


def read_parquet_events(path: Path, fields: list[str], row_groups: range | None = None) -> Iterator[pl.DataFrame]:
    """Yield the flattened events of `path`, or only of its `row_groups`, each with its row number."""
    root = build_field_tree(frozenset(fields))
    try:
        if path.suffix.lower() == ".parquet":
            table = pl.scan_parquet(path.absolute(), glob=False, hive_partitioning=False)
        else:  # Parquet is read from its footer, and a compressed stream is not seekable
            with open_decompressed(path) as stream:
                content = stream.read(MAX_DECOMPRESSED_BYTES + 1)
            if len(content) > MAX_DECOMPRESSED_BYTES:
                raise InputError(f"{path}: it holds more than {MAX_DECOMPRESSED_BYTES >> 20:,} MB; decompress it first")
            table = pl.scan_parquet(content)
        if TIME_FIELD not in table.collect_schema():
            raise InputError(f"{path}: it has no column {TIME_FIELD}")
        row_number = 1
        if row_groups:
            metadata = parquet.read_metadata(path)
            row_counts = [metadata.row_group(group).num_rows for group in range(row_groups.stop)]
            row_number += sum(row_counts[: row_groups.start])
            table = table.slice(row_number - 1, sum(row_counts[row_groups.start :]))
        for block in _flatten_columns(table, root).collect_batches(chunk_size=BLOCK_ROWS):
            yield block.with_row_index(LINE_COLUMN, row_number)
            row_number += len(block)
    except (OSError, pa.ArrowException, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise InputError(f"{path}: it cannot be read as Parquet: {error}") from None


def _flatten_columns(table: pl.LazyFrame, root: FieldNode) -> pl.LazyFrame:
    columns_by_field = defaultdict(list)
    for name, dtype in table.collect_schema().items():
        if name != TIME_FIELD and name in root.children:
            for field, values in _iter_leaves(pl.col(name), dtype, root.children[name]):
                columns_by_field[field].append(values.alias(field))
    columns = (
        variants[0] if len(variants) == 1 else pl.concat_list(variants) for variants in columns_by_field.values()
    )
    return table.select(TIME_FIELD, *columns)


def _iter_leaves(values: pl.Expr, dtype: Any, node: FieldNode) -> Iterator[tuple[str, pl.Expr]]:
    if isinstance(dtype, pl.Struct):
        for child in dtype.fields:
            if child.name in node.children:
                yield from _iter_leaves(values.struct.field(child.name), child.dtype, node.children[child.name])
    elif isinstance(dtype, pl.List):
        for field, leaf in _iter_leaves(pl.element(), dtype.inner, node):
            yield field, values.list.eval(pl.concat_list(leaf).explode())
    elif node.field:
        yield node.field, values if dtype.is_numeric() else values.cast(pl.String)
