"""An agent connected to the test server, and a small synthetic organization for it to monitor."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from molehill.config import Settings
from molehill.demo.generator import generate_dataset
from molehill.elastic.client import Cluster
from molehill.elastic.search import scroll_hits
from molehill.evaluation.backtest import run_backtest
from molehill.service.cycle import run_cycle
from molehill.service.status import get_status
from molehill.storage.data_directory import DataDirectory

HOUR, DAY = timedelta(hours=1), timedelta(days=1)
LIVE_FROM = datetime(2026, 10, 20, tzinfo=UTC)  # a Tuesday; Europe's clocks change on the Sunday after
LARGE_BUDGET = {"false_alerts_per_week": 2, "per": "company"}  # gives a small organization several alerts

NIGHT = LIVE_FROM + DAY + HOUR


@cache
def generate_organization(people=40, days_before=35, days_after=12, insiders=True):
    """Generate an organization with `days_before` days of history at LIVE_FROM, when its insiders start."""
    return generate_dataset(
        people, days_before + days_after, end=LIVE_FROM + days_after * DAY, insiders=insiders, insiders_from=LIVE_FROM
    )


@cache
def generate_benign_organization():
    """Generate an organization without the people that a backtest alerts on, so only a test's events raise alerts."""
    organization = generate_organization(20, 30, 10, insiders=False)
    with TemporaryDirectory() as temp_directory:
        organization.events.write_parquet(path := Path(temp_directory, "events.parquet"))
        alerted_users = [
            alert["user"]["name"]
            for alert in run_backtest([path], LIVE_FROM, Path(temp_directory, "out"), Settings()).alerts
        ]
    return replace(
        organization,
        events=organization.events.filter(~pl.col("user.name").is_in(alerted_users)),
        directory=organization.directory.filter(~pl.col("account").is_in(alerted_users)),
    )


def make_event(timestamp, user, action, ingested=None, **fields):
    """Return a minimal ECS event. In the keys of `fields`, `_` stands for a dot: `host_name` is `host.name`."""
    ingest_fields = {"event.ingested": ingested.isoformat()} if ingested else {}
    extra_fields = {name.replace("_", "."): value for name, value in fields.items()}
    return (
        {"@timestamp": timestamp.isoformat(), "user.name": user, "event.action": action, "event.dataset": "test"}
        | ingest_fields
        | extra_fields
    )


def make_exfiltration(timestamp, user, ingested=None):
    """Return the events of one extreme hour: a logon, USB connects and many file copies from a share without decoys."""
    actions = ["logon", *["device_connect"] * 6, *["file_to_device"] * 150, *["print"] * 60, *["file_delete"] * 150]
    second = timedelta(seconds=1)
    return [
        make_event(timestamp + n * second, user, action, ingested, host_name="lab-7", file_path=f"/share/{n}.docx")
        for n, action in enumerate(actions)
    ]


@dataclass
class Agent:
    cluster: Cluster
    settings: Settings

    @classmethod
    def create(cls, cluster, directory, **overrides):
        """Return an agent that uses `cluster` and stores its data in `directory / "data"`."""
        connection = {"url": cluster.url, "backoff_seconds": 0.01}
        return cls(cluster, Settings(**{"elasticsearch": connection, "data_dir": directory / "data", **overrides}))

    @property
    def data_directory(self):
        return DataDirectory.from_settings(self.settings)

    def run(self, now):
        data_directory = self.data_directory
        with data_directory.acquire_lock():
            return run_cycle(self.settings, data_directory, now)

    def with_settings(self, **overrides):
        """Return an agent with the same data directory and with `overrides` applied to its settings."""
        return Agent(self.cluster, Settings(**self.settings.model_dump(exclude_unset=True) | overrides))

    def with_proxy(self, proxy, **overrides):
        """Return an agent that connects through `proxy`."""
        return Agent(self.cluster, self.settings.model_copy(update={"elasticsearch": proxy.settings(**overrides)}))

    def get_status(self):
        return get_status(self.settings, self.data_directory)

    def get_health_documents(self, dataset):
        """Return the health documents of `molehill.{dataset}` in time order."""
        documents = self.get_documents("molehill-health").values()
        matching = [document for document in documents if document["event"]["dataset"] == f"molehill.{dataset}"]
        return sorted(matching, key=lambda document: document["@timestamp"])

    def get_alerted_users(self):
        """Return the sorted user names of the alerts that open a case."""
        return sorted(alert["user"]["name"] for alert in self.get_alerts() if alert["molehill"]["sequence"] == 1)

    def get_hits(self, index):
        self.cluster.call_api("POST", f"/{index}/_refresh")
        return {hit["_id"]: hit for page in scroll_hits(self.cluster, index, {"version": True}) for hit in page}

    def get_documents(self, index):
        """Return the documents of `index` by id, without the server-generated `event.ingested`."""
        documents = {id_: hit["_source"] for id_, hit in self.get_hits(index).items()}
        for document in documents.values():
            document["event"].pop("ingested", None)
        return documents

    def get_alerts(self):
        return sorted(
            self.get_documents("molehill-alerts").values(),
            key=lambda alert: (alert["@timestamp"], alert["user"]["name"]),
        )

    def get_risk(self):
        """Return the risk documents in the format of a backtest's risk.parquet."""
        table = pl.json_normalize(list(self.get_documents("molehill-risk-*").values()), infer_schema_length=None)
        return table.with_columns(pl.col("@timestamp").str.to_datetime(time_zone="UTC"))
