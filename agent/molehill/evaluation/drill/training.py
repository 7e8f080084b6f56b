"""Train a supervised detector on injected scenarios, and activate its bundle."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from molehill.config import Settings
from molehill.detectors.base import Learner
from molehill.detectors.bundle import Bundle, BundleRegistry
from molehill.detectors.labels import LABEL_SCHEMA
from molehill.detectors.registry import load_detector, normalize_detector_names
from molehill.errors import InputError
from molehill.evaluation.drill.dataset import DrillDataset
from molehill.evaluation.drill.injection import get_eligible_start_days, inject_scenarios
from molehill.evaluation.drill.scenario import Scenario
from molehill.evaluation.drill.user_profiles import UserProfile
from molehill.pipeline.train import WARM_UP_DAYS, load_training_labels
from molehill.service.status import list_config_mismatches
from molehill.signals.baseline import EXCLUSION_SCHEMA
from molehill.storage.data_directory import DataDirectory
from molehill.storage.derived_store import DerivedStore
from molehill.times import DAY, get_midnight

TRAINING_STRENGTHS = (0.5, 1.0, 2.0)


def with_supervised_detector(settings: Settings, name: str) -> Settings:
    """Return `settings` with `name` as the only detector, or unchanged if `settings.detectors` already lists it."""
    name = normalize_detector_names([name])[0]
    if not (isinstance(method := load_detector(name), Learner) and method.supervised):
        raise InputError(f"--train is {name}, which learns without labels. Drill it with --detectors {name}.")
    return (
        settings
        if name in normalize_detector_names(settings.detectors)
        else settings.model_copy(update={"detectors": [name]})
    )


@dataclass(frozen=True)
class TrainingSet:
    """The derived tables, labels and exclusions that a drill trains on."""

    derived_store: DerivedStore
    labels: pl.DataFrame
    excluded_days: pl.DataFrame  # days with injected activity, which must not be fitted or calibrated on as normal
    scenario_names: list[str]
    test_people: list[UserProfile]  # not involved in the training injection

    @classmethod
    def from_history(cls, dataset: DrillDataset, settings: Settings) -> Self:
        """Return the unchanged history with the configured labels."""
        return cls(
            dataset.derived_store,
            load_training_labels(settings),
            EXCLUSION_SCHEMA.to_frame(),
            [],
            dataset.profiles.people,
        )

    @classmethod
    def from_injection(cls, dataset: DrillDataset, scenarios: list[Scenario], seed: int) -> Self:
        """Inject about half of `scenarios` into the training period of half of the people, and label those rows."""
        rng, period, people = np.random.default_rng([seed, 1]), dataset.training_period, dataset.profiles.people
        training_people = [people[index] for index in sorted(rng.permutation(len(people))[::2])]
        start = get_midnight(period.start + DAY * min(WARM_UP_DAYS, period.day_count // 2))
        eligible = [
            scenario
            for scenario in scenarios
            if get_eligible_start_days(scenario, training_people, start, period.until)
        ]
        if len(scenarios) < 2 or not eligible:
            raise InputError(
                "--train needs at least two stories that these logs can show: one to evaluate on, and one that fits "
                f"into the days from {start:%Y-%m-%d} to {period.until:%Y-%m-%d}."
            )
        # Sort by `is_slow`, so that each half gets both sudden and slow scenarios.
        eligible = sorted(
            (eligible[index] for index in rng.permutation(len(eligible))), key=lambda scenario: scenario.is_slow
        )
        training_scenarios = eligible[::2] if len(eligible) * 2 > len(scenarios) else eligible
        trials = [(scenario, strength) for scenario in training_scenarios for strength in TRAINING_STRENGTHS]
        trials *= -(-len(training_people) // len(trials))
        injection = next(inject_scenarios(dataset.profiles, trials, start, period.until, seed, training_people))

        assignments, time = injection.assignments.with_row_index("part"), pl.col("time")
        harm = pl.col("story").replace_strict({scenario.name: scenario.harm for scenario in training_scenarios})
        insider_rows = injection.rows.join(assignments, on=["part", "account"])
        labels = (
            insider_rows.select("person", start=time, end=time, type=harm)
            .unique(maintain_order=True)
            .cast(LABEL_SCHEMA)
        )
        person = pl.col("account").replace_strict({user.account: user.key for user in people}).alias("person")
        days = injection.rows.group_by(person).agg(
            since=time.min().dt.date() - DAY, until=time.max().dt.date() + DAY * 2
        )
        used_keys = {*days["person"], *(user.key for user in training_people)}
        return cls(
            dataset.apply_injection(injection),
            labels,
            days.with_columns(decided=date.max).sort("person"),  # no verdict, so baselines update as before an alert
            sorted(set(assignments["story"])),
            [user for user in people if user.key not in used_keys],
        )


def activate_drill_bundle(path: Path, settings: Settings) -> Bundle:
    """Activate the bundle at `path`. Raise `InputError` unless it is drill-trained and matches `settings`."""
    bundle, data_directory = Bundle.load(path), DataDirectory.from_settings(settings)
    if not bundle.manifest.drill_stories:
        raise InputError(f"{path}: it is not drill-trained. Use `molehill train` for other bundles.")
    if list_config_mismatches(settings, bundle):
        names = ", ".join(entry.name for entry in bundle.manifest.detectors)
        raise InputError(
            f"{path}: the config must have the bundle's `detectors: [{names}]`, and the `budget`, `escalation` and "
            "`methods` that it was trained with."
        )
    with data_directory.acquire_lock("training"):
        BundleRegistry(data_directory.bundle_directory).activate(bundle)
    return bundle
