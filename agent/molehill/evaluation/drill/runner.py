"""Run a drill: inject scenarios into a copy of history, score it, and grade the alerts."""

import json
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import polars as pl

from molehill.atomic_write import create_private_directory, write_private_text
from molehill.config import Settings
from molehill.detectors.bundle import Bundle
from molehill.evaluation.drill.dataset import DrillDataset, open_drill_dataset
from molehill.evaluation.drill.injection import get_eligible_start_days, inject_scenarios
from molehill.evaluation.drill.results import GRADE_SCHEMA, grade_assignments, summarize_grades
from molehill.evaluation.drill.scenario import Scenario
from molehill.evaluation.drill.training import TrainingSet
from molehill.pipeline.score import score_with_bundles
from molehill.pipeline.train import prepare_training
from molehill.service.retraining import mark_drill_trained
from molehill.storage.derived_store import CopyOnWriteStore, DerivedStore

RESULT_FORMAT = 1


@dataclass(frozen=True)
class DrillPlan:
    scenarios: list[Scenario]
    strengths: list[float]
    budgets: list[float]  # in the config's unit; cases at the first budget are excluded from baselines
    repeats: int
    seed: int
    is_supervised: bool = False  # train supervised detectors on injected scenarios


def run_drill(
    paths: list[Path], train_until: datetime | None, output_directory: Path, settings: Settings, plan: DrillPlan
) -> dict[str, Any]:
    """Run `plan`, write the result to drill.json in `output_directory` and return it."""
    with open_drill_dataset(paths, train_until, output_directory, settings) as dataset:
        profiles, period = dataset.profiles, (dataset.training_period.until, dataset.end)
        unsupported = {
            scenario.name: reason
            for scenario in plan.scenarios
            if (reason := profiles.get_unsupported_reason(scenario))
        }
        scenarios = [scenario for scenario in plan.scenarios if scenario.name not in unsupported]
        training_set = (
            TrainingSet.from_injection(dataset, scenarios, plan.seed)
            if plan.is_supervised
            else TrainingSet.from_history(dataset, settings)
        )
        train_bundle = prepare_training(
            training_set.derived_store,
            dataset.training_period,
            settings,
            training_set.excluded_days,
            training_set.labels,
        )
        budgets = [settings.budget.model_copy(update={"false_alerts_per_week": value}) for value in plan.budgets]
        bundles = [mark_drill_trained(train_bundle(budget, []), training_set.scenario_names) for budget in budgets]
        if plan.is_supervised:  # baselines must come from the real training period, without injections
            dataset.training_period.build_daily_totals(dataset.derived_store, dataset.training_period.complete_until)

        scenarios = [scenario for scenario in scenarios if scenario.name not in training_set.scenario_names]
        too_long = {
            scenario.name: scenario.days
            for scenario in scenarios
            if not get_eligible_start_days(scenario, training_set.test_people, *period)
        }
        trials = [(scenario, strength) for scenario in scenarios for strength in plan.strengths] * plan.repeats
        control_alerts, replay_count = replay_drill_period(dataset, CopyOnWriteStore(dataset.derived_store), bundles), 1
        grades = [GRADE_SCHEMA.to_frame() for _ in bundles]
        for injection in inject_scenarios(profiles, trials, *period, plan.seed, training_set.test_people):
            alerts = replay_drill_period(dataset, dataset.apply_injection(injection), bundles)
            replay_count += 1
            for index, previous in enumerate(grades):
                grades[index] = pl.concat(
                    [previous, grade_assignments(injection.assignments, alerts[index], control_alerts[index])]
                )

    manifest = bundles[0].manifest
    result = {
        "format": RESULT_FORMAT,
        "seed": plan.seed,
        "trained_since": str(manifest.trained_since),
        "trained_until": period[0].isoformat(),
        "drilled_until": period[1].isoformat(),
        "people": manifest.people,
        "replays": replay_count,
        "detectors": [entry.name for entry in manifest.detectors],
        "drill_trained_on": training_set.scenario_names,
        "budget_per": settings.budget.per,
        "budgets": [
            summarize_budget(*value, dataset)
            for value in zip(plan.budgets, bundles, control_alerts, grades, strict=True)
        ],
        "cannot_show": unsupported,
        "too_long_for_history": too_long,
    }
    if plan.is_supervised:
        bundles[0].save(create_private_directory(output_directory / "bundle"))
    write_private_text(output_directory / "drill.json", json.dumps(result, indent=2) + "\n")
    return result


def replay_drill_period(
    dataset: DrillDataset, derived_store: DerivedStore, bundles: list[Bundle]
) -> list[pl.DataFrame]:
    """Return the `person` and `hour` of each bundle's alerts on `derived_store`, a view of the tables of `dataset`."""
    return score_with_bundles(derived_store, dataset.training_period, bundles, dataset.alert_builder)


def summarize_budget(
    budget: float, bundle: Bundle, control_alerts: pl.DataFrame, grades: pl.DataFrame, dataset: DrillDataset
) -> dict[str, Any]:
    weeks = (dataset.end - dataset.training_period.until) / timedelta(weeks=1)
    return {
        "false_alerts_per_week": budget,
        "alerts_allowed": round(bundle.manifest.false_alerts_per_person_week * bundle.manifest.people * weeks, 1),
        "unplanted_alerts": len(control_alerts),
        **summarize_grades(grades),
        "stories": {name: summarize_grades(grades.filter(story=name)) for name in sorted(set(grades["story"]))},
    }
