"""Explicitly listed events of a small office, for tests of signals and risk scoring that need no server."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from molehill.config import Settings
from molehill.evaluation.backtest import run_backtest

START = datetime(2026, 8, 3, tzinfo=UTC)  # a Monday
LIVE_DAY = 63


class EventBuilder:
    """Starts with 30 people who work weekdays from 09:00 to 17:00 on their own hosts. `p0` also uses USB lightly."""

    def __init__(self, days=91, zone="UTC", seed=0):
        self.days, self.zone, self.rows = days, zone, []
        self.rng = np.random.default_rng(seed)
        for day in self.list_weekdays(0):
            for number in range(30):
                self.add_workday(f"p{number}", day)

    def list_weekdays(self, since, until=None):
        return [day for day in range(since, until or self.days) if day % 7 < 5]

    def get_time(self, day, hour):
        """Return the UTC time of the local `hour` on `day`, counted from START."""
        local_time = (START + timedelta(days=day, hours=hour)).replace(tzinfo=ZoneInfo(self.zone))
        return local_time.astimezone(UTC)

    def add_events(self, person, day, hour, action, times=1, **fields):
        """Add `times` identical events. In the keys of `fields`, `_` stands for a dot."""
        row = {
            "@timestamp": self.get_time(day, hour),
            "user.name": person,
            "event.action": action,
            "host.name": f"pc-{person}",
        }
        self.rows += [row | {name.replace("_", "."): value for name, value in fields.items()}] * times

    def add_workday(self, person, day, start=9, **fields):
        self.add_events(person, day, start, "logon", **fields)
        for hour in range(start, start + 8, 2):
            self.add_events(
                person, day, hour, "file_access", self.rng.poisson(2), file_path="/team/plan.docx", **fields
            )
        self.add_events(person, day, start + 3, "print", self.rng.poisson(1), **fields)
        self.add_events(person, day, start + 5, "device_connect", self.rng.poisson(2) * (person == "p0"), **fields)
        self.add_events(person, day, start + 8, "logoff", **fields)

    def add_exfiltration(self, person, day, hour=2, files=40, **fields):
        self.add_events(person, day, hour, "logon", **fields)
        self.add_events(person, day, hour, "device_connect", 3, **fields)
        self.add_events(person, day, hour, "file_to_device", files, file_path="E:/plans.docx", **fields)

    def remove_events(self, person, since, until=None):
        start, end = self.get_time(since, 0), self.get_time(until or self.days, 0)
        self.rows = [row for row in self.rows if not (row["user.name"] == person and start <= row["@timestamp"] < end)]

    def backtest(self, directory, live_day=LIVE_DAY, **overrides):
        directory.mkdir(exist_ok=True)
        pl.DataFrame(self.rows, infer_schema_length=None).write_parquet(directory / "events.parquet")
        settings = Settings(**overrides | {"people": {"time_zone": self.zone} | overrides.get("people", {})})
        return run_backtest([directory / "events.parquet"], self.get_time(live_day, 0), directory / "out", settings)


def get_alerted_users(result):
    return [alert["user"]["name"] for alert in result.alerts]


def get_person_risk(result, person):
    return result.risk.filter(pl.col("user.name") == person).sort("@timestamp")
