"""Run the pipeline's tasks and the scoring step on Spark."""

import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from importlib import import_module
from itertools import islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from molehill.config.models import SparkSettings
from molehill.console import configure_logging
from molehill.detectors.bundle import Bundle
from molehill.errors import InputError, MolehillError
from molehill.pipeline.executor import Executor
from molehill.risk.step import STATE_TTL, StepResult, run_step
from molehill.risk.weights import Weights
from molehill.signals.compute import Signals

if TYPE_CHECKING:
    from pyspark import SparkContext

QUIET_CONF = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false", "spark.log.level": "ERROR"}
LOOPBACK_CONF = {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}

MAX_BUCKET_ROWS = 100_000  # keeps a task well under Spark's limit on one message, 128 MB
INDEX_COLUMNS = ("row", "person_day")

_exit_stack = ExitStack()


def get_spark_context(config: SparkSettings) -> SparkContext:
    """Return the process's Spark context, starting it on first use. An existing context is reused and never stopped."""
    require_pyspark()
    from py4j.protocol import Py4JError
    from pyspark import SparkConf, SparkContext
    from pyspark.errors import PySparkException

    conf = None
    if "PYSPARK_GATEWAY_PORT" not in os.environ:  # set by spark-submit
        require_java()
        os.environ.setdefault("PYSPARK_PYTHON", str(config.conf.get("spark.pyspark.python", sys.executable)))
        user_conf = {key: value if isinstance(value, str) else str(value).lower() for key, value in config.conf.items()}
        options = QUIET_CONF | (LOOPBACK_CONF if config.master.startswith("local") else {}) | user_conf
        conf = SparkConf().setAppName("molehill").setMaster(config.master).setAll(list(options.items()))
    is_owned = SparkContext._active_spark_context is None  # PySpark has no public accessor
    try:
        spark_context = SparkContext.getOrCreate(conf)
    except (Py4JError, PySparkException) as error:
        hint = "Check spark.master and spark.conf, and that Java is 17 or later."
        raise MolehillError(f"Spark did not start on {config.master}: {summarize_spark_error(error)}\n{hint}") from None
    if is_owned:
        _exit_stack.callback(spark_context.stop)
    # Polars would start a thread for each of the machine's cores, in every task.
    spark_context.environment["POLARS_MAX_THREADS"] = spark_context.getConf().get("spark.task.cpus", "1")
    # Let jemalloc retain freed memory for the next batch, which is faster than reallocating from the OS.
    spark_context.environment["_RJEM_MALLOC_CONF"] = "dirty_decay_ms:10000,muzzy_decay_ms:10000"
    return spark_context


def stop_spark_context() -> None:
    """Stop the context if Molehill started it.

    A running application keeps its executors, by default all of a standalone cluster, which blocks other applications.
    """
    _exit_stack.close()


def require_pyspark() -> None:
    try:
        import_module("pyspark")
    except ImportError:
        raise InputError("engine is spark, but PySpark is not installed: pip install 'molehill[spark]'") from None


def require_java() -> None:
    java_home = os.environ.get("JAVA_HOME")
    if not shutil.which(f"{java_home}/bin/java" if java_home else "java"):
        location = f"in JAVA_HOME ({java_home})" if java_home else "on PATH"
        raise InputError(f"engine is spark, but there is no Java {location}; Spark needs Java 17 or later")


def summarize_spark_error(error: Exception) -> str:
    """Return the first and last message lines of `error`, without stack traces."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip() and not line[0].isspace()]
    lines = [line.lstrip(": ") for line in lines if not line.startswith(("An error occurred", "Driver stacktrace"))]
    return " ... ".join(dict.fromkeys(lines[:1] + lines[-1:]))


class SparkExecutor(Executor):
    is_distributed = True

    def __init__(self, config: SparkSettings) -> None:
        self._context = get_spark_context(config)
        if not str(self._context.master).startswith("local"):
            self.map(abs, [0], "Waiting for executors")  # until they register, Spark reports two cores

    @property
    def parallelism(self) -> int:
        cores = int(self._context.getConf().get("spark.task.cpus") or 1)
        return max(1, self._context.defaultParallelism // cores)

    def map[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        description: str,
        shared_directory: Path | None = None,
    ) -> list[Result]:
        """Run `function` on each of `items` as one task. Every executor needs access to `shared_directory`."""
        from py4j.protocol import Py4JError

        if not items:
            return []
        self._context.setJobDescription(description)
        try:
            outcomes = (
                self._context.parallelize(items, len(items))
                .map(partial(run_task, function, shared_directory))
                .collect()
            )
        except Py4JError as error:
            stop_spark_context()  # the master may be lost, and the next cycle needs a working context
            raise MolehillError(f"{description} failed on Spark: {summarize_spark_error(error)}") from None
        results = []
        for outcome in outcomes:
            if isinstance(outcome, MolehillError):
                raise outcome
            results.append(outcome)
        return results

    def imap[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        iterator = iter(items)
        while batch := list(islice(iterator, self.parallelism)):
            yield from self.map(function, batch, "Scoring samples")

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
        """Run the step on buckets of people, one task each, and merge the results."""
        step = partial(
            run_step,
            bundle=bundle,
            prior_alerts=prior_alerts,
            live_from=live_from,
            open_from=open_from,
            weights=weights,
            inspected_hour=inspected_hour,
        )
        buckets = split_into_buckets(state, signals, max(self.parallelism, -(-len(signals.hours) // MAX_BUCKET_ROWS)))
        results = self.map(partial(run_bucket_step, step), buckets, "Scoring")
        new_state = pl.concat(result.state for result in results)
        return StepResult(
            new_state.filter(pl.col("hour") > pl.col("hour").max() - STATE_TTL),
            pl.concat(result.hours for result in results),
            [alert for result in results for alert in result.alerts],
            [alert for result in results for alert in result.detector_results],
        )


def run_task[Item, Result](
    function: Callable[[Item], Result], shared_directory: Path | None, item: Item
) -> Result | MolehillError:
    """Call `function` on `item`. Return a `MolehillError`: if raised, Spark would retry it and wrap it in a trace."""
    configure_logging()
    try:
        if shared_directory and not shared_directory.is_dir():
            raise InputError(
                f"A Spark executor cannot see {shared_directory.parent}; all must share it, under that path."
            )
        return function(item)
    except MolehillError as error:
        return error


@dataclass(frozen=True)
class Bucket:
    state: pl.DataFrame
    signals: Signals  # INDEX_COLUMNS start at 0
    offsets: dict[str, int]  # global values of INDEX_COLUMNS in the bucket's first row


def split_into_buckets(state: pl.DataFrame, signals: Signals, bucket_count: int) -> list[Bucket]:
    """Split `signals`, whose hours are sorted by person, into at most `bucket_count` contiguous buckets.

    The first bucket also gets the `state` of people who have no hours.
    """
    hours, people = signals.hours, signals.hours["person"]
    person_starts = people.ne_missing(people.shift()).arg_true()
    edges = sorted({person_starts[len(person_starts) * index // bucket_count] for index in range(bucket_count)})
    # Split every table that has a `row` column. Empty the baseline: it is large and the step does not read it.
    tables = {name: rows for name, rows in vars(signals).items() if isinstance(rows, pl.DataFrame) and "row" in rows}
    baseline = replace(signals.baseline, **get_empty_tables(signals.baseline))
    buckets = []
    for start, end in pairwise([*edges, len(hours)]):
        offsets = hours.select(INDEX_COLUMNS).row(start, named=True)
        bucket_tables = {
            name: shift_indices(rows.filter(pl.col("row").is_between(start, end, "left")), offsets, -1)
            for name, rows in tables.items()
        }
        if start:
            bucket_state = state.filter(pl.col("person").is_in(people[start:end].implode()))
        else:
            bucket_state = state.filter(~pl.col("person").is_in(people[end:].implode()))
        buckets.append(Bucket(bucket_state, replace(signals, baseline=baseline, **bucket_tables), offsets))
    return buckets


def get_empty_tables(container: object) -> dict[str, pl.DataFrame]:
    """Return an empty copy of each data frame attribute of `container`, by name."""
    return {name: rows.clear() for name, rows in vars(container).items() if isinstance(rows, pl.DataFrame)}


def shift_indices(rows: pl.DataFrame, offsets: dict[str, int], sign: int) -> pl.DataFrame:
    """Add (`sign` 1) or subtract (`sign` -1) `offsets` in the columns of `rows` that they name."""
    shifted = (pl.col(name).cast(pl.Int64).add(sign * offset) for name, offset in offsets.items() if name in rows)
    return rows.with_columns(shifted).cast(rows.schema)


def run_bucket_step(step: Callable[[pl.DataFrame, Signals], StepResult], bucket: Bucket) -> StepResult:
    """Run `step` on `bucket`, and convert the row indices of the result to global ones."""
    result = step(bucket.state, bucket.signals)
    alerts, detector_results = (
        [replace(alert, row=alert.row + bucket.offsets["row"]) for alert in group]
        for group in (result.alerts, result.detector_results)
    )
    return StepResult(result.state, shift_indices(result.hours, bucket.offsets, 1), alerts, detector_results)
