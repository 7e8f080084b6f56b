"""The public API for notebooks and scripts, with pandas input and output. See docs/api.md."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import pandas as pd
import polars as pl
import pyarrow as pa
import structlog
from pydantic import ValidationError

from molehill.config import Settings, load_settings
from molehill.config.loader import coerce_value, format_config_error
from molehill.console import configure_logging
from molehill.detectors.bundle import Bundle
from molehill.detectors.labels import LABEL_SCHEMA
from molehill.documents import AlertDocument
from molehill.errors import InputError
from molehill.evaluation.backtest import run_backtest, train_and_score
from molehill.evaluation.dataset import prepare_dataset
from molehill.pipeline.train import load_training_labels
from molehill.sources.profiles import TIME_FIELD

StrPath = str | PathLike[str]
ConfigSource = StrPath | Mapping[str, Any] | None
ALERT_COLUMNS = [TIME_FIELD, "user.name", "event.risk_score", "message", "event.reason", "event.id", "rule.name"]


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    alerts: pd.DataFrame  # a row for each alert, with dotted columns
    risk: pd.DataFrame  # a row for each person and active hour
    tally: pd.DataFrame  # source, outcome, events: counts of accepted events, and of skipped ones by reason
    bundle: Bundle

    @classmethod
    def from_outputs(
        cls, alerts: list[AlertDocument], risk: pl.DataFrame, event_counts: pl.DataFrame, bundle: Bundle
    ) -> Self:
        alert_table = pd.json_normalize(alerts)
        alert_table = alert_table.reindex(columns=list(dict.fromkeys([*ALERT_COLUMNS, *alert_table.columns])))
        alert_table[TIME_FIELD] = pd.to_datetime(alert_table[TIME_FIELD], utc=True).dt.as_unit("us")
        totals = event_counts.group_by("source", "outcome").agg(pl.col("events").sum()).sort("source", "outcome")
        return cls(alert_table, risk.to_pandas(), totals.to_pandas(), bundle)

    def __repr__(self) -> str:
        return f"<Result: {len(self.alerts):,} alerts, {len(self.risk):,} hours of risk, bundle {self.bundle.name}>"


def backtest(
    paths: StrPath | Sequence[StrPath] = (), *, train_until: datetime, out: StrPath, config: ConfigSource = None
) -> Result:
    """Run `molehill backtest` on `paths`, or on the configured cluster if empty, and write the report to `out`."""
    path_list = [paths] if isinstance(paths, str | PathLike) else paths
    until, output_directory = _convert_to_utc("train_until", train_until), Path(out).expanduser()
    result = run_backtest(
        [Path(path).expanduser() for path in path_list], until, output_directory, _resolve_settings(config)
    )
    return Result.from_outputs(
        result.alerts, result.risk, result.event_counts, Bundle.load(output_directory / "bundle")
    )


def score(
    events: pd.DataFrame, *, since: datetime, bundle: Bundle | StrPath | None = None, config: ConfigSource = None
) -> Result:
    """Score the ECS `events` from `since` on. Earlier events provide baselines and, without `bundle`, training data."""
    since, settings = _convert_to_utc("since", since), _resolve_settings(config)
    saved_bundle = _load_bundle(Path(bundle).expanduser()) if isinstance(bundle, str | PathLike) else bundle
    if saved_bundle:
        if (until := saved_bundle.manifest.trained_until) > since:
            raise InputError(f"The bundle was trained until {until}, which is after `since`, {since}.")
        settings = settings.model_copy(update={"detectors": [entry.name for entry in saved_bundle.manifest.detectors]})
    labels = LABEL_SCHEMA.to_frame() if saved_bundle else load_training_labels(settings)
    with TemporaryDirectory(prefix="molehill-") as temp_directory:
        path = _write_events(_validate_events(events), Path(temp_directory))
        with prepare_dataset([path], since, Path(temp_directory), settings) as dataset:
            used_bundle, alerts, risk = train_and_score(
                dataset, dataset.get_training_period(since), labels, saved_bundle
            )
    return Result.from_outputs(alerts, risk, dataset.event_counts, used_bundle)


def _resolve_settings(config: ConfigSource) -> Settings:
    if not structlog.is_configured():
        configure_logging()  # unconfigured, structlog writes to stdout
    if isinstance(config, str | PathLike):
        return load_settings(Path(config))
    try:
        return Settings.model_validate(coerce_value(dict(config or {}), Settings, Path()))
    except ValidationError as error:
        raise InputError("\n".join(format_config_error(detail, {(): "config"}) for detail in error.errors())) from None


def _load_bundle(directory: Path) -> Bundle:
    if not (directory / "manifest.json").is_file():
        raise InputError(f"{directory} is not a bundle: it has no manifest.json. A backtest writes OUT/bundle.")
    return Bundle.load(directory)


def _convert_to_utc(name: str, value: object) -> datetime:
    """Return `value` in UTC. Raise `InputError`, naming the parameter `name`, unless it is an aware datetime."""
    if not isinstance(value, datetime) or value.tzinfo is None:
        raise InputError(f"{name} is {value!r}; it must be a datetime with a time zone, such as tzinfo=UTC.")
    return datetime.fromtimestamp(value.timestamp(), UTC)


def _validate_events(events: pd.DataFrame) -> pd.DataFrame:
    """Validate `events` and return it with `@timestamp` as a column.

    Naive timestamps are rejected: assuming the wrong time zone would make working hours look like night.
    """
    if not isinstance(events, pd.DataFrame):
        raise InputError(f"events is a {type(events).__module__}.{type(events).__name__}; it must be a pandas frame.")
    if events.columns.nlevels > 1:
        raise InputError(f"events has columns such as {events.columns[-1]}; join their levels with dots.")
    if TIME_FIELD in events.index.names and TIME_FIELD not in events:
        events = events.reset_index(TIME_FIELD)
    if len(duplicates := events.columns[events.columns.duplicated()]):
        raise InputError(f"events has the column {duplicates[0]} twice.")
    if TIME_FIELD not in events:
        raise InputError(f"events has no column {TIME_FIELD}; it has {', '.join(map(str, events.columns[:10]))}.")
    times = events[TIME_FIELD].dropna()
    for time in times if times.dtype == object else times.head(1):
        if isinstance(time, date) and not getattr(time, "tzinfo", None):
            hint = f'events["{TIME_FIELD}"].dt.tz_localize("UTC")'
            raise InputError(f"{TIME_FIELD} holds {time}, which has no time zone. Set one, for example with {hint}.")
    return events.rename(columns=str)


def _write_events(events: pd.DataFrame, directory: Path) -> Path:
    """Write `events` to a file in `directory` and return its path, so that frames use the normal file readers."""
    try:
        events.to_parquet(path := directory / "events.parquet", index=False, compression="lz4")
    except pa.ArrowException, OverflowError:  # only JSON allows a field to mix scalars and lists
        path = directory / "events.ndjson"
        events.to_json(path, orient="records", lines=True, date_format="iso", date_unit="us", default_handler=str)
    return path
