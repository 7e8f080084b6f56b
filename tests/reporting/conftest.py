from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

from molehill.activity import ACCEPTED, EVENT_COUNTS_SCHEMA, TIME_DTYPE
from molehill.reporting.grading import BacktestResult

START = datetime(2026, 6, 1, tzinfo=UTC)
RISK_SCHEMA = {
    "@timestamp": TIME_DTYPE,
    "user.name": pl.String,
    "user.domain": pl.String,
    "event.risk_score": pl.Float64,
    "molehill.person": pl.String,
    "molehill.signal": pl.String,
}


def _make_alert(name, day, risk=60, *, text="7 USB connects; usually none", case=None, sequence=1):
    timestamp = START + timedelta(day)
    reason = {"signal": "usb", "text": text, "share": risk, "seen": 7, "usual": 0, "peers": 0.2, "examples": [text]}
    return {
        "@timestamp": timestamp.isoformat(),
        "message": f"{name}: {text}",
        "event": {
            "kind": "alert",
            "id": f"{name}-{day}",
            "risk_score": risk,
            "severity": 47,
            "reason": text,
            "start": (timestamp - timedelta(hours=3)).isoformat(),
            "end": timestamp.isoformat(),
            "timezone": "Europe/Berlin",
        },
        "user": {"name": name},
        "rule": {"name": "burst"},
        "threat": {"technique": {"id": ["T1052.001"]}},
        "molehill": {"person": name, "case": case or f"{name}-{day}", "sequence": sequence, "reasons": [reason]},
    }


def _make_result(alerts=(), incidents=None, quiet=(), text="Example"):
    """Return a 30-day result with a risk row for each alert, and one on day 5 for each (name, risk) of `quiet`."""
    hours = [
        (datetime.fromisoformat(document["@timestamp"]), document["user"]["name"], document["event"]["risk_score"])
        for document in alerts
    ]
    hours += [(START + timedelta(5), name, risk) for name, risk in quiet]
    risk = pl.DataFrame(
        [(timestamp, name, None, score, name, text) for timestamp, name, score in hours], RISK_SCHEMA, orient="row"
    )
    event_counts = pl.DataFrame(
        [(START, text, ACCEPTED, 99_999), (START, text, f"no {text}", 1)], EVENT_COUNTS_SCHEMA, orient="row"
    )
    return BacktestResult(
        text, START, START + timedelta(30), risk, list(alerts), event_counts, {text: text}, [text], incidents
    )


@pytest.fixture(scope="session")
def make_alert():
    return _make_alert


@pytest.fixture(scope="session")
def make_result():
    return _make_result


@pytest.fixture(scope="session")
def get_day():
    return lambda number: START + timedelta(number)
