"""The false-alert budget is met on heavy-tailed data."""

import numpy as np
import polars as pl

from molehill.config import Settings
from molehill.evaluation.backtest import run_backtest
from support.agent import DAY, HOUR, LIVE_FROM

PERSON_COUNT, TRAINING_DAYS, SCORED_DAYS, ALERTS_PER_PERSON_WEEK = 150, 105, 56, 0.01


def test_heavy_tailed_benign_activity_stays_within_the_budget_after_training(tmp_path):
    days = pl.DataFrame(
        {"@timestamp": [LIVE_FROM + day * DAY + 10 * HOUR for day in range(-TRAINING_DAYS, SCORED_DAYS)]}
    )
    events = days.join(pl.DataFrame({"user.name": [f"p{n}" for n in range(PERSON_COUNT)]}), how="cross")
    events = events.join(pl.DataFrame({"event.action": ["print", "file_to_device", "file_delete"]}), how="cross")
    counts = 1 + (2 * np.random.default_rng(0).pareto(1.5, len(events))).astype(int)  # its variance is infinite
    events[np.repeat(np.arange(len(events)), counts)].write_parquet(tmp_path / "events.parquet")
    settings = Settings(budget={"false_alerts_per_week": ALERTS_PER_PERSON_WEEK * 1000})

    result = run_backtest([tmp_path / "events.parquet"], LIVE_FROM, tmp_path / "out", settings)

    allowed = ALERTS_PER_PERSON_WEEK * PERSON_COUNT * SCORED_DAYS / 7
    is_training = (events["@timestamp"] < LIVE_FROM).to_numpy()
    beyond_four_sigma = (counts[~is_training] > counts[is_training].mean() + 4 * counts[is_training].std()).sum()
    assert beyond_four_sigma > 3 * allowed
    assert 0 < len(result.alerts) <= 1.5 * allowed
