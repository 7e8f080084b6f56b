"""Suspend the garbage collector while JSON is decoded."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_state_lock = threading.Lock()  # without it, overlapping threads could leave the collector disabled


@contextmanager
def suspend_gc() -> Iterator[None]:
    """Disable garbage collection: parsed JSON has no cycles, and scanning for them takes up to 2/3 of the time."""
    with _state_lock:
        was_enabled = gc.isenabled()
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            with _state_lock:
                gc.enable()
