"""Read-only access to the data directory for `molehill explain`. The agent may run concurrently."""

import re
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Self

import polars as pl

from molehill.activity import TIME_DTYPE
from molehill.alerts.builder import AlertBuilder
from molehill.config import Settings
from molehill.detectors.bundle import Bundle, BundleRegistry
from molehill.documents import AlertDocument, get_alert_hour
from molehill.errors import InputError
from molehill.pipeline.aggregate import WindowAggregator
from molehill.pipeline.incremental import IncrementalPipeline
from molehill.storage.data_directory import DataDirectory
from molehill.storage.derived_store import Table
from molehill.times import DAY, HOUR, floor_to_hour

PERSON_RISK_SCHEMA = pl.Schema({"person": pl.String(), "hour": TIME_DTYPE, "day": pl.Date(), "risk": pl.Float64()})


@dataclass(frozen=True)
class CaseRepository:
    settings: Settings
    data_directory: DataDirectory
    aggregator: WindowAggregator
    scored_until: datetime

    @classmethod
    def from_settings(cls, settings: Settings, data_directory: DataDirectory) -> Self:
        checkpoint = data_directory.state_database.checkpoint
        if not checkpoint.scored_until:
            raise InputError(f"Nothing has been scored in {data_directory.path} yet. Run `molehill run` first.")
        return cls(settings, data_directory, WindowAggregator.from_settings(settings), checkpoint.scored_until)

    @property
    def pipeline(self) -> IncrementalPipeline:
        return IncrementalPipeline(self.settings, self.data_directory, self.aggregator)

    @cached_property
    def alert_builder(self) -> AlertBuilder:
        return AlertBuilder.from_registry(
            self.aggregator.settings, self.aggregator.organization, self.data_directory.activity_store.read_registry()
        )

    @cached_property
    def alerts(self) -> list[AlertDocument]:
        """All alerts, oldest first, including deferred and shadow ones."""
        return sorted(self.data_directory.state_database.get_prior_alerts(shadow=True), key=get_alert_hour)

    def resolve_subject(self, raw_input: str, at: datetime | None) -> tuple[str, datetime]:
        """Return the person and hour for `raw_input`, a name or an alert id. `at` defaults to the last scored hour."""
        alert_id = raw_input.strip().lower()
        if alert := next((alert for alert in self.alerts if alert["event"]["id"] == alert_id), None):
            if at:
                raise InputError("--at cannot be used with an alert id. Omit --at, or pass a person instead.")
            return alert["molehill"]["person"], get_alert_hour(alert)
        if re.fullmatch("[0-9a-f]{24}", alert_id) and alert_id not in self.alert_builder.names["person"]:
            raise InputError(
                f"No alert has the id {alert_id}. It may be past retention, or from another data directory."
            )
        hour = floor_to_hour(at or self.scored_until - HOUR)
        return self.aggregator.organization.find_person(raw_input, self.alert_builder.registry), hour

    def get_risk(self, person: str, start: datetime, end: datetime) -> pl.DataFrame:
        """Return the scored hours of `person` from `start` to `end` inclusive, in time order."""
        days = [
            day
            for day in self.data_directory.derived_store.list_days(Table.RISK)
            if start.date() - DAY <= day <= end.date() + DAY
        ]
        tables = (self.data_directory.derived_store.get(Table.RISK, day) for day in days)
        person_rows = [
            rows.filter(person=person).select(PERSON_RISK_SCHEMA.names()) for rows in tables if rows is not None
        ]
        return (
            pl.concat([PERSON_RISK_SCHEMA.to_frame(), *person_rows])
            .filter(pl.col("hour").is_between(start, end))
            .sort("hour")
        )

    def get_bundle_name(self, hour: datetime) -> str:
        """Return the name of the latest activated bundle that was trained by `hour`, or else the oldest."""
        if not (names := BundleRegistry(self.data_directory.bundle_directory).list_names()):
            raise InputError(f"{self.data_directory.bundle_directory} contains no bundle. Run `molehill train`.")
        return next((name for name in reversed(names) if name[:11] <= f"{hour + HOUR:%Y%m%dT%H}"), names[0])

    def load_bundle(self, name: str) -> Bundle:
        return Bundle.load(self.data_directory.bundle_directory / name)
