"""Fit a model detector on a bounded sample of the training period, and calibrate it on held-out later days."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date

import numpy as np
import polars as pl

from molehill.config.models import MethodSettings
from molehill.detectors.base import Examples, Learner
from molehill.detectors.bundle import DetectorSpec, FittedDetector
from molehill.detectors.calibration import fit_learner_calibration
from molehill.detectors.inference import DetectorInput
from molehill.detectors.inputs import INPUTS, concat_arrays
from molehill.detectors.labels import add_label_columns
from molehill.detectors.onnx_model import Model
from molehill.errors import InputError
from molehill.signals.compute import Signals
from molehill.storage.derived_store import DerivedStore

VALIDATION_STRIDE = 5
EPISODE_DAYS = 14


def is_in_training_set(labels: pl.DataFrame) -> pl.Expr:
    """Whether a person's days after `calibrate_since` are training data, and so excluded from calibration."""
    person = pl.col("person")
    return (person.is_in(labels["person"].implode()) | (person.hash(1) % 2 == 0)) & (len(labels) > 0)


@dataclass(frozen=True)
class ModelTrainer:
    derived_store: DerivedStore
    iter_signals: Callable[[date, date], Iterator[Signals]]
    since: date
    calibrate_since: date
    until: date
    person_count: int
    excluded_days: pl.DataFrame  # person, day
    labels: pl.DataFrame

    def fit_detector(self, name: str, learner: Learner, options: MethodSettings, rate: float) -> FittedDetector:
        input_with_past = f"{learner.reads}+past"
        detector = DetectorSpec(
            name=name,
            reads=input_with_past if options.own_past and input_with_past in INPUTS else learner.reads,
            half_life_days=0,
            supervised=learner.supervised,
            ignores=list(options.ignore_signals),
            patterns=list(learner.patterns),
        )
        labels = self.labels if learner.supervised else self.labels.clear()
        model = learner.fit(self.sample_examples(detector, learner, labels), options)
        levels = self.compute_held_out_levels(detector, learner, model, labels)
        episode = (pl.col("day").max() - pl.col("day")).dt.total_days() // EPISODE_DAYS
        peaks = levels.group_by("person", episode).agg(pl.col("level").max())["level"].to_numpy()
        observed_days = levels.group_by("person").agg(
            days=(pl.col("day").max() - pl.col("day").min()).dt.total_days() + 1
        )
        allowed_alerts = float(observed_days["days"].sum()) / 7 * rate
        alert_threshold, calibration_model = fit_learner_calibration(
            levels["level"].to_numpy(), peaks, allowed_alerts, learner.probability
        )
        return FittedDetector.from_models(detector, alert_threshold, model, calibration_model)

    def sample_examples(self, detector: DetectorSpec, learner: Learner, labels: pl.DataFrame) -> Examples:
        """Sample training examples from the days before `calibrate_since`.

        Labels are scarce, so they are taken from the whole period, with the later days of half the unlabeled people.
        If all negatives were early days, a model would learn to predict the date.
        """
        rng, tables, arrays = np.random.default_rng(0), [], []
        is_early = pl.col("day") < self.calibrate_since
        is_usable = pl.col("so_far") | pl.col("type").is_null() & ~pl.col("unlearnt")
        until = self.until if len(labels) else self.calibrate_since
        effective_days = (self.calibrate_since - self.since).days + (until - self.calibrate_since).days / 2
        for signals in self.iter_signals(self.since, until):
            detector_input = DetectorInput.from_spec(detector, self.derived_store, signals)
            samples = self._describe_samples(signals, detector_input, labels)
            samples = samples.filter(
                is_early | is_in_training_set(labels), is_usable, pl.col("last") | (not learner.whole_days)
            )
            day_count = signals.hours["day"].n_unique()
            candidate_count = (
                int(signals.hours["first"].sum()) if learner.whole_days else len(detector_input.samples.rows)
            )
            negative_rate = learner.most * day_count / effective_days / max(candidate_count, 1)
            is_positive = samples["so_far"].to_numpy()
            positive_rate = learner.most * day_count / (self.until - self.since).days / max(is_positive.sum(), 1)
            if len(
                samples := samples.filter(
                    rng.random(len(samples)) < np.where(is_positive, positive_rate, negative_rate)
                )
            ):
                tables.append(samples.select("person", "day", "so_far", "acted", "type"))
                arrays.append(detector_input.build_batch(samples["sample"].to_numpy()))
        if not tables:
            raise InputError(f"{detector.name} has no training samples before {self.calibrate_since}.")
        table = pl.concat(tables).with_columns(who=pl.col("person").rank("dense") - 1)
        if learner.supervised and (table["so_far"].all() or not table["so_far"].any()):
            raise InputError(
                f"{detector.name} is supervised, and needs both labelled and ordinary days of activity from "
                f"{self.since} to {self.until}. Labels name people as `molehill inspect` does."
            )
        # Stratified, so that the training and validation sets both get some of the few labeled people.
        person_rank = pl.col("who").rank("dense").over(pl.col("so_far").any().over("who"))
        return Examples(
            concat_arrays(arrays),
            who=table["who"].to_numpy(),
            day=table["day"].to_physical().to_numpy(),
            validating=table.select(person_rank % VALIDATION_STRIDE == 2).to_series().to_numpy(),
            positive=table["so_far"].to_numpy(),
            acted=table["acted"].to_numpy(),
            type=table["type"].fill_null("").to_numpy().astype(str),
        )

    def compute_held_out_levels(
        self, detector: DetectorSpec, learner: Learner, model: Model, labels: pl.DataFrame
    ) -> pl.DataFrame:
        """Return the maximum `level` of each held-out person-day from `calibrate_since` on."""
        person, days = pl.col("person"), []
        is_selected = (person.hash() % self.person_count < learner.calibration_people) & ~is_in_training_set(labels)
        for signals in self.iter_signals(self.calibrate_since, self.until):
            detector_input = DetectorInput.from_spec(detector, self.derived_store, signals)
            samples = self._describe_samples(signals, detector_input, labels.clear()).filter(
                is_selected, ~pl.col("unlearnt")
            )
            samples = samples.with_columns(level=detector_input.compute_levels(model, samples["sample"].to_numpy()))
            days.append(samples.group_by("person", "day").agg(pl.col("level").max()))
        if not sum(map(len, days)):
            raise InputError(f"{detector.name} has no calibration days from {self.calibrate_since} on.")
        return pl.concat(days).sort("person", "day")

    def _describe_samples(self, signals: Signals, detector_input: DetectorInput, labels: pl.DataFrame) -> pl.DataFrame:
        """Return one row per sample, with its person, time, labels and exclusion flag."""
        excluded = self.excluded_days.unique().with_columns(unlearnt=True)
        hours = add_label_columns(signals.hours.select("row", "person", "hour", "day", "clock", "first"), labels)
        hours = hours.join(excluded, on=["person", "day"], how="left", maintain_order="left")
        return hours.with_columns(pl.col("unlearnt").fill_null(False))[detector_input.samples.rows].with_row_index(
            "sample"
        )
