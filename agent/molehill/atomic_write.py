"""Atomic, crash-safe writes of files that only their owner can read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, then sync it to disk and rename it to `path`."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    temp_path = path.with_name(f".{path.name}.{uuid4().hex}.draft")  # task attempts may run concurrently
    try:
        temp_path.touch(0o600)  # before any content: a reader that opens it early would outlast a chmod
        yield temp_path
        temp_path.chmod(0o600)
        fsync_path(temp_path)
        temp_path.replace(path)
        fsync_path(path.parent)
    finally:
        temp_path.unlink(missing_ok=True)


def write_private_text(path: Path, text: str) -> None:
    """Replace `path` atomically with `text`, in mode 0600 whatever its earlier mode was."""
    with atomic_write(path) as temp_path:
        temp_path.write_text(text, encoding="utf-8")


def create_private_directory(path: Path) -> Path:
    """Create `path`, or restrict it if it exists. Use it only for a directory whose name Molehill chooses."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.chmod(0o700)
    return path


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
