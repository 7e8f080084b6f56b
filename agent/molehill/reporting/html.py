"""Render self-contained HTML pages and their charts."""

from base64 import b64encode
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from importlib.resources import files

import numpy as np
import polars as pl
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from molehill.alerts import formatting
from molehill.alerts.formatting import describe_context
from molehill.documents import get_alert_time
from molehill.risk.decay import ALERT, WATCH
from molehill.times import HOUR

MAX_TICKS = 6

MAX_TABLE_ROWS = 100
SEVERITY_LABELS = {21: "low", 47: "medium", 73: "high", 99: "critical"}


@dataclass(frozen=True)
class RiskChart:
    start: datetime
    end: datetime
    hours_per_bar: int
    peaks: np.ndarray  # the highest risk in each bar, rounded down; -1 without activity

    @property
    def paths(self) -> dict[str, str]:
        """An SVG path for each band of risk, in a box one unit wide for each bar and 100 high."""
        bands = {"normal": (0, WATCH), "watch": (WATCH, ALERT), "alert": (ALERT, 101)}
        peaks = self.peaks.tolist()
        return {
            band: "".join(f"M{x}.5 100v-{max(peak, 2)}" for x, peak in enumerate(peaks) if low <= peak < high)
            for band, (low, high) in bands.items()
        }

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The x position, in percent, and the label of each date tick."""
        days = (self.end - self.start).days
        step = -(-days // MAX_TICKS) or 1
        timestamps = [self.start + timedelta(day) for day in range(0, days + 1, step)]
        return [
            (self.get_x_percent(timestamp), f"{timestamp.day} {timestamp:%b}")
            for timestamp in timestamps
            if self.get_x_percent(timestamp) < 88
        ]

    def get_x_percent(self, timestamp: datetime) -> float:
        """Return the position of `timestamp` as a percentage of the chart's width, clamped to 0-100."""
        return round(min(max((timestamp - self.start) / (self.end - self.start), 0), 1) * 100, 2)


def build_risk_chart(risk: pl.DataFrame, start: datetime, end: datetime, max_bars: int) -> RiskChart:
    """Return a chart of one person's `risk` in at most `max_bars` bars, from the UTC midnight before `start`."""
    start = start.astimezone(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    total_hours = max(-((start - end) // HOUR), 1)
    min_hours = -(-total_hours // max_bars)
    hours_per_bar = next(
        (divisor for divisor in (1, 2, 3, 4, 6, 8, 12) if divisor >= min_hours), 24 * -(-min_hours // 24)
    )
    peaks = np.full(-(-total_hours // hours_per_bar), -1)
    # A risk document's @timestamp is the end of its hour.
    bar_index = (risk["@timestamp"].to_numpy() - np.datetime64(start.replace(tzinfo=None) + HOUR)) // np.timedelta64(
        hours_per_bar, "h"
    )
    in_range = (bar_index >= 0) & (bar_index < len(peaks))
    np.maximum.at(peaks, bar_index[in_range], risk["event.risk_score"].to_numpy()[in_range].astype(int))
    return RiskChart(start, start + len(peaks) * hours_per_bar * HOUR, hours_per_bar, peaks)


def render_template(template: str, **values: object) -> str:
    """Render `template` with `values`, the inline stylesheet and its hash for the Content Security Policy."""
    style = (files(__package__) / "templates" / "style.css").read_text(encoding="utf-8")
    style_hash = b64encode(sha256(style.encode()).digest()).decode()
    return _create_environment().get_template(template).render(values, style=Markup(style), style_hash=style_hash)


def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=formatting.escape_invisible_characters,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = (
        formatting.format_count,
        formatting.format_date,
        formatting.format_duration,
        formatting.format_local_time,
        formatting.format_percent,
        formatting.format_rate,
        get_alert_time,
    )
    environment.filters.update({function.__name__: function for function in filters}, commas="{:,}".format)
    environment.globals.update(
        WATCH=WATCH,
        ALERT=ALERT,
        MAX_TABLE_ROWS=MAX_TABLE_ROWS,
        SEVERITY_LABELS=SEVERITY_LABELS,
        remarks=describe_context,
    )
    return environment
