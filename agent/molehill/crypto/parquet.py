"""Parquet I/O, encrypted with the pseudonym key if pseudonyms are on."""

import io
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from molehill.crypto.keys import PseudonymKey
from molehill.errors import InputError

MAGIC = b"molehill-sealed1"  # then a CRC-32 (distinguishes corruption from a wrong key), nonce and ciphertext
HEADER_BYTES = len(MAGIC) + 4


@dataclass(frozen=True)
class ParquetCodec:
    key: PseudonymKey | None = None

    def write(self, rows: pl.DataFrame, path: Path, **options: Any) -> None:
        if self.key is None:
            rows.write_parquet(path, **options)
            return
        rows.write_parquet(content := io.BytesIO(), **options)
        ciphertext = self.key.encrypt(content.getvalue())
        path.write_bytes(MAGIC + zlib.crc32(ciphertext).to_bytes(4) + ciphertext)

    def scan(self, paths: Sequence[Path]) -> pl.LazyFrame:
        if self.key is None:
            return pl.scan_parquet(list(paths), glob=False)
        return pl.scan_parquet([self._decrypt_file(self.key, path) for path in paths])

    def read(self, *paths: Path) -> pl.DataFrame:
        return self.scan(paths).collect()

    @staticmethod
    def _decrypt_file(key: PseudonymKey, path: Path) -> bytes:
        if (content := key.decrypt(read_ciphertext(path))) is None:
            raise InputError(f"{path} was encrypted with a key other than {key.id}.")
        return content


def is_encrypted(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def read_ciphertext(path: Path) -> bytes:
    """Return the ciphertext of the encrypted file at `path`. Raise OSError if its header or checksum is wrong."""
    content = path.read_bytes()
    if content[:HEADER_BYTES] != MAGIC + zlib.crc32(ciphertext := content[HEADER_BYTES:]).to_bytes(4):
        raise OSError(f"{path} is damaged")
    return ciphertext
