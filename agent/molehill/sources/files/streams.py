"""Open plain or compressed files, and count their malformed lines."""

import io
import lzma
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from json import detect_encoding
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import structlog

from molehill.activity import ACTIVITY_SCHEMA, EVENT_COUNTS_SCHEMA, ActivityBatch
from molehill.errors import InputError
from molehill.sources.profiles import UNNAMED_SOURCE

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".xz": "xz"}
LINE_COLUMN = "_line"
BUFFER_BYTES = 1 << 16
MAX_WARNINGS = 20
MALFORMED_LINE = "a broken line"

log = structlog.get_logger()


def normalize_file_name(path: Path) -> Path:
    """Return the file name in lower case, without its compression suffix."""
    return Path((path.stem if path.suffix.lower() in COMPRESSIONS else path.name).lower())


@contextmanager
def open_decompressed(path: Path) -> Iterator[io.BufferedReader[Any]]:
    """Open the UTF-8 file `path` in binary mode, decompressed according to its suffix. Read errors raise InputError."""
    compression = COMPRESSIONS.get(path.suffix.lower())
    try:
        with io.BufferedReader(io.FileIO(path), BUFFER_BYTES) as file:
            stream: io.BufferedReader[Any] = file
            if compression:
                # Arrow's streams, unlike those of the zstandard package, detect a truncated file.
                decompressor = (
                    lzma.LZMAFile if compression == "xz" else partial(pa.CompressedInputStream, compression=compression)
                )
                stream = io.BufferedReader(decompressor(file), BUFFER_BYTES)
            if not (encoding := detect_encoding(stream.peek())).startswith("utf-8"):
                raise InputError(f"{path}: it is not UTF-8 text (it starts like {encoding}); save it as UTF-8")
            yield stream
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: it is not UTF-8 text ({error.reason}); save it with that encoding") from None
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise InputError(f"{path}: it cannot be read: {getattr(error, 'strerror', None) or error}") from None


class LineErrors:
    """The malformed lines of one file. All are counted, and the first MAX_WARNINGS are logged."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.malformed_count = 0
        self._warning_count = 0

    def warn(self, line_number: int, message: str) -> None:
        self._warning_count += 1
        if self._warning_count <= MAX_WARNINGS:
            log.warning(f"{self.path}:{line_number}: {message}", file=str(self.path), line=line_number)
        elif self._warning_count == MAX_WARNINGS + 1:
            log.warning(f"{self.path}: further broken lines are only counted", file=str(self.path))

    def add(self, line_number: int, message: str) -> None:
        self.malformed_count += 1
        self.warn(line_number, message)

    def to_batch(self) -> ActivityBatch:
        """Return a batch without activity that counts the malformed lines."""
        return ActivityBatch(
            ACTIVITY_SCHEMA.to_frame(),
            pl.DataFrame(
                [(None, UNNAMED_SOURCE, MALFORMED_LINE, self.malformed_count)], EVENT_COUNTS_SCHEMA, orient="row"
            ),
        )
