"""A small synthetic organization in which four people copy files to USB at night: three labeled, one later."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from molehill.alerts.builder import AlertBuilder
from molehill.alerts.risk_documents import build_risk_table
from molehill.config import Settings
from molehill.demo.generator import build_ecs_events
from molehill.detectors.labels import LABEL_SCHEMA
from molehill.identity.accounts import REGISTRY_SCHEMA, register_accounts
from molehill.identity.organization import Organization
from molehill.pipeline.aggregate import WindowAggregator
from molehill.pipeline.score import score_test_period
from molehill.pipeline.training_period import TrainingPeriod
from molehill.sources.files.reader import read_paths
from molehill.sources.profiles import load_profiles
from molehill.storage.derived_store import MemoryStore, Table

DAY, HOUR = timedelta(days=1), timedelta(hours=1)
START = datetime(2026, 3, 2, tzinfo=UTC)
LIVE_FROM = START + 35 * DAY
END = LIVE_FROM + 4 * DAY
INSIDER, ATTACK_NIGHTS = "p00", [LIVE_FROM + day * DAY + HOUR for day in (1, 2, 3)]
LABELED_NIGHTS = {f"p0{n}": [START + day * DAY + HOUR for day in (24, 25, 29, 30, 31)] for n in (1, 2, 3)}
PERSON_COUNT = 24


def generate_events():
    rng, rows = np.random.default_rng(0), []

    def add_rows(person, start, hours, activity, count, target=None):
        for offset in np.sort(rng.uniform(0, hours, count)):
            rows.append((start.timestamp() + offset * 3600, person, activity, f"pc-{person}", target, 50_000, None))

    for number in range(PERSON_COUNT):
        person = f"p{number:02}"
        for day in range((END - START).days):
            if (start := START + day * DAY + (8 + number % 2) * HOUR).weekday() < 5:
                add_rows(person, start, 0.2, "logon", 1)
                add_rows(person, start + HOUR / 4, 3.5, "email_sent", rng.poisson(3), "team@molehill.example")
                add_rows(person, start + HOUR / 4, 3.5, "file_access", rng.poisson(4), "/share/plan.docx")
                add_rows(person, start + HOUR / 4, 3.5, "device_connect", rng.poisson(0.3), "stick")
                add_rows(person, start + HOUR / 4, 3.5, "file_to_device", rng.poisson(0.3), "E:/plan.docx")
                add_rows(person, start + 3.8 * HOUR, 0.1, "logoff", 1)
        for night in (LABELED_NIGHTS | {INSIDER: ATTACK_NIGHTS}).get(person, []):
            add_rows(person, night, 0.1, "logon", 1)
            add_rows(person, night + HOUR / 4, 2.5, "device_connect", 8, "stick")
            add_rows(person, night + HOUR / 4, 2.5, "file_to_device", 60, "E:/plan.docx")
            add_rows(person, night + HOUR / 4, 2.5, "file_access", 12, "/share/plan.docx")
            add_rows(person, night + HOUR / 4, 2.5, "email_sent", 9, "team@molehill.example")
            add_rows(person, night + 2.8 * HOUR, 0.1, "logoff", 1)
    string_columns = dict.fromkeys(["account", "activity", "host", "target"], pl.String)
    schema = {"at": pl.Float64, **string_columns, "bytes": pl.Int64, "country": pl.String}
    return build_ecs_events(pl.DataFrame(rows, schema, orient="row").sort("at"), "planted")


@dataclass(frozen=True)
class LabeledDataset:
    activity: pl.DataFrame
    end = END
    labels = pl.DataFrame(
        [
            (person, night, night + 3 * HOUR, "exfiltration")
            for person, nights in LABELED_NIGHTS.items()
            for night in nights
        ],
        LABEL_SCHEMA,
        orient="row",
    )

    # Decided on END, so the labeled cases are excluded from training but do not affect baselines.
    cases = labels.select("person", since=pl.col("start").dt.date(), until=END.date(), decided=END.date())

    def settings(self, *detectors, **overrides):
        return Settings(detectors=list(detectors), budget={"false_alerts_per_week": 20}, **overrides)

    @cached_property
    def registry(self):
        return register_accounts(REGISTRY_SCHEMA.to_frame(), self.activity)

    @cached_property
    def alert_builder(self):
        return AlertBuilder.from_registry(Settings(), Organization.load_offline(Settings()), self.registry)

    @cached_property
    def training_period(self):
        return TrainingPeriod.from_store(self.derived_store(Settings()), LIVE_FROM)

    def aggregate(self, derived_store, settings, since, until):
        WindowAggregator.from_settings(settings).aggregate(
            derived_store, self.activity.filter(pl.col("time").is_between(since, until, "left")), self.registry
        )

    def derived_store(self, settings, until=END):
        """Return a new in-memory derived store with the activity aggregated up to `until`."""
        self.aggregate(derived_store := MemoryStore(), settings, START, until)
        return derived_store

    def backtest(self, derived_store, bundle):
        return score_test_period(derived_store, self.training_period, bundle, self.alert_builder)

    def get_risk(self, derived_store):
        hours = pl.concat(derived_store.get(Table.RISK, day) for day in derived_store.list_days(Table.RISK))
        return build_risk_table(hours.filter(pl.col("hour") >= LIVE_FROM), self.alert_builder.names)


@cache
def build_labeled_dataset():
    with TemporaryDirectory() as temp_directory:
        generate_events().write_parquet(path := Path(temp_directory) / "events.parquet")
        activity = pl.concat(
            batch.activity for batch in read_paths([path], load_profiles(Settings().reading.profiles), "UTC")
        )
    return LabeledDataset(activity.with_columns(pl.col("time").dt.truncate("15m")))
