"""Executors, which run the tasks of a stage in this process or on Spark."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from molehill.config import Settings
from molehill.console import track_progress
from molehill.detectors.bundle import Bundle
from molehill.risk.step import StepResult, run_step
from molehill.risk.weights import Weights
from molehill.signals.compute import Signals

ROWS_PER_TASK = 1_000_000


class Executor(ABC):
    is_distributed = False  # if True, tasks run in other processes and must exchange tables through files

    @property
    def parallelism(self) -> int:
        """The number of concurrent tasks."""
        return 1

    @abstractmethod
    def map[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        description: str,
        shared_directory: Path | None = None,
    ) -> list[Result]:
        """Run `function` on each of `items` as one task.

        A task may run more than once, even concurrently, and needs access to `shared_directory`.
        """

    def imap[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Map lazily, for large items that are produced on demand: at most `parallelism` are in memory at a time."""
        return map(function, items)

    def run_step(
        self,
        state: pl.DataFrame,
        signals: Signals,
        bundle: Bundle,
        prior_alerts: pl.DataFrame,
        live_from: datetime,
        open_from: datetime,
        weights: Weights | None = None,
        *,
        inspected_hour: tuple[str, datetime] | None = None,
    ) -> StepResult:
        """Return the result of `risk.step.run_step` for these arguments."""
        return run_step(
            state, signals, bundle, prior_alerts, live_from, open_from, weights, inspected_hour=inspected_hour
        )


class EmbeddedExecutor(Executor):
    def map[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        description: str,
        shared_directory: Path | None = None,
    ) -> list[Result]:
        return [function(item) for item in track_progress(items, description)]


def create_executor(settings: Settings) -> Executor:
    """Return the executor for `settings.engine`, starting Spark if necessary."""
    if settings.engine == "embedded":
        return EmbeddedExecutor()
    from molehill.pipeline.spark import SparkExecutor

    return SparkExecutor(settings.spark)


@contextmanager
def create_temp_directory(parent_directory: Path, purpose: str) -> Iterator[Path]:
    """Yield a private temporary directory for task output, under `parent_directory`.

    The path is absolute, because a Spark executor has a different working directory.
    """
    parent_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A killed process leaves these behind. The caller holds the lock, so none is in use.
    for stale_directory in parent_directory.glob(f".{purpose}-*"):
        shutil.rmtree(stale_directory, ignore_errors=True)
    with TemporaryDirectory(
        prefix=f".{purpose}-", dir=parent_directory.resolve(), ignore_cleanup_errors=True
    ) as temp_directory:
        yield Path(temp_directory)


def split_by_size(sizes: list[int], target_size: int, parallelism: int) -> list[slice]:
    """Split items with these `sizes` into contiguous slices of similar size, up to about `target_size`.

    The number of slices is at most the smallest sufficient multiple of `parallelism`.
    """
    total_size = sum(sizes) + 1
    slice_count, offset, starts = -(-total_size // (target_size * parallelism)) * parallelism, 0, dict[int, int]()
    for index, size in enumerate(sizes):
        starts.setdefault((offset + size // 2) * slice_count // total_size, index)
        offset += size
    return [slice(*bounds) for bounds in pairwise([*starts.values(), len(sizes)])]
