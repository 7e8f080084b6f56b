"""Compare alert counts on synthetic organizations without insiders with each alert budget, pooled over seeds."""

import argparse
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from molehill.config import Settings
from molehill.config.models import PeopleSettings
from molehill.demo import output
from molehill.demo.generator import generate_chunks
from molehill.evaluation.drill.runner import DrillPlan, run_drill

BUDGETS = [0.5, 1, 2, 5]
END = datetime(2026, 11, 2, tzinfo=UTC)


def measure_budgets(options, seed):
    end = END + timedelta(days=seed % 91)  # varies where quarter ends fall in the history
    with TemporaryDirectory() as temp_directory:
        output_directory, days = Path(temp_directory), options.history + options.scored
        output.write_dataset(
            output_directory, generate_chunks(options.people, days, end=end, seed=seed, insiders=False)
        )
        settings = Settings.model_construct(
            people=PeopleSettings() if options.bare else output.build_people_config(output_directory)
        )
        plan = DrillPlan(scenarios=[], strengths=[], budgets=BUDGETS, repeats=0, seed=seed)
        return run_drill(
            [output_directory / output.EVENTS_FILE], end - timedelta(options.scored), output_directory, settings, plan
        )["budgets"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--people", type=int, default=200)
    parser.add_argument("--history", type=int, default=150, help="days to learn from")
    parser.add_argument("--scored", type=int, default=150, help="days after them")
    parser.add_argument("--expected", type=float, default=100, help="alerts that the smallest budget allows, in all")
    parser.add_argument("--bare", action="store_true", help="with no directory, so no roles or time zones")
    parser.add_argument("--seed", type=int, default=1000, help="the first")
    options, alert_counts, allowed = parser.parse_args(), Counter(), Counter()
    for run_count in count(1):
        for budget, result in zip(BUDGETS, measure_budgets(options, options.seed + 7 * run_count), strict=True):
            alert_counts[budget] += result["unplanted_alerts"]
            allowed[budget] += result["alerts_allowed"]
        pooled = (
            f"{budget}: {alert_counts[budget]} of {allowed[budget]:.0f}, {alert_counts[budget] / allowed[budget]:.2f}"
            for budget in BUDGETS
        )
        print(f"{run_count} x {options.people:,} people", *pooled, sep=" | ", flush=True)
        if allowed[BUDGETS[0]] >= options.expected:
            break


if __name__ == "__main__":
    main()
