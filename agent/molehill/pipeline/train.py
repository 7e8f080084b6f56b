"""Fit detectors on the training period, and derive their thresholds from the alert budget."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date

import numpy as np
import polars as pl

from molehill.config import Settings
from molehill.config.models import BudgetSettings
from molehill.console import track_progress
from molehill.crypto.keys import PseudonymKey
from molehill.detectors.base import EvidenceDetectorSpec, Learner
from molehill.detectors.bundle import Bundle, FittedDetector, Manifest
from molehill.detectors.labels import LABEL_SCHEMA, pseudonymize_labels, read_labels
from molehill.detectors.onnx_model import Matrix
from molehill.detectors.registry import load_detector, normalize_detector_names
from molehill.detectors.thresholds import find_episode_peaks, fit_threshold
from molehill.errors import InputError
from molehill.pipeline.training_period import TrainingPeriod
from molehill.risk.evidence import EvidenceState, accumulate_evidence
from molehill.signals.baseline import expand_excluded_days
from molehill.signals.catalog import SIGNALS
from molehill.signals.compute import Signals
from molehill.storage.derived_store import DerivedStore
from molehill.times import DAY

MAX_SAMPLED_PEOPLE = 10_000
WARM_UP_DAYS = 35  # or half of a shorter history: earlier baselines are not representative


@dataclass(frozen=True)
class TrainingSample:
    days: pl.DataFrame  # who, day
    surprisal: dict[str, Matrix]  # at the end of each of those days, by baseline: "recent" and "older"


def get_detector_specs(settings: Settings) -> dict[str, EvidenceDetectorSpec | Learner]:
    if unknown := [name for name in settings.methods.ignore_signals if name not in SIGNALS]:
        raise InputError(f"methods.ignore_signals: there is no signal {unknown[0]!r}; choose from {', '.join(SIGNALS)}")
    return {name: load_detector(name) for name in normalize_detector_names(settings.detectors)}


def load_training_labels(
    settings: Settings, load_fallback: Callable[[], pl.DataFrame | None] = lambda: None
) -> pl.DataFrame:
    """Return the configured labels, else those of `load_fallback`. Read neither unless a detector is supervised."""
    supervised_names = [
        name for name, spec in get_detector_specs(settings).items() if isinstance(spec, Learner) and spec.supervised
    ]
    if not supervised_names:
        return LABEL_SCHEMA.to_frame()
    labels = read_labels(settings.labels, settings.people.time_zone) if settings.labels else load_fallback()
    if labels is None:
        raise InputError(
            f"{supervised_names[0]} is supervised, and there are no labels. "
            "Name a CSV of person, start, end and type with --labels, or with `labels` in the config."
        )
    return pseudonymize_labels(labels, PseudonymKey.from_settings(settings))


def train_bundle(
    derived_store: DerivedStore,
    period: TrainingPeriod,
    settings: Settings,
    exclusions: pl.DataFrame,
    labels: pl.DataFrame | None = None,
) -> Bundle:
    return prepare_training(derived_store, period, settings, exclusions, labels)(settings.budget, [])


def prepare_training(
    derived_store: DerivedStore,
    period: TrainingPeriod,
    settings: Settings,
    exclusions: pl.DataFrame,
    labels: pl.DataFrame | None = None,
) -> Callable[[BudgetSettings, list[FittedDetector]], Bundle]:
    """Process `period` once, and return a function that builds a bundle from a budget and detectors to reuse.

    Detectors are fitted on the first third of the days after the warm-up, and calibrated on the rest.
    """
    from molehill.pipeline.train_models import ModelTrainer  # lazy: the hourly cycle does not need onnx

    def iter_signals(since: date, until: date) -> Iterator[Signals]:
        blocks = track_progress(period.list_blocks(derived_store, since, until), "Learning")
        return filter(None, (period.compute_block_signals(derived_store, block, exclusions) for block in blocks))

    specs = get_detector_specs(settings)
    labels = (load_training_labels(settings) if labels is None else labels).filter(pl.col("start") < period.until)
    fit_since = period.start + DAY * min(WARM_UP_DAYS, period.day_count // 2)
    calibrate_since = fit_since + DAY * ((period.complete_until - fit_since).days // 3)
    sample = collect_training_sample(derived_store, period, fit_since, exclusions)
    boundaries = fit_since, calibrate_since, period.complete_until
    model_trainer = ModelTrainer(
        derived_store, iter_signals, *boundaries, period.person_count, expand_excluded_days(exclusions), labels
    )

    def fit_detector(name: str, spec: EvidenceDetectorSpec | Learner, rate: float) -> FittedDetector:
        if isinstance(spec, Learner):
            return model_trainer.fit_detector(name, spec, settings.methods, rate)
        return fit_evidence_detector(spec, sample, calibrate_since, rate, period.day_count)

    def build_bundle(budget: BudgetSettings, reused: list[FittedDetector]) -> Bundle:
        rate = budget.get_rate_per_person(period.person_count)
        reused_by_name = {detector.manifest.name: detector for detector in reused}
        detectors = [
            reused_by_name.get(name) or fit_detector(name, spec, rate / len(specs)) for name, spec in specs.items()
        ]
        manifest = Manifest(
            signals=list(SIGNALS),
            trained_since=period.start,
            calibrated_since=calibrate_since,
            trained_until=period.until,
            people=period.person_count,
            false_alerts_per_person_week=rate,
            detectors=[detector.manifest for detector in detectors],
            escalation=settings.escalation,
            options=settings.methods,
        )
        return Bundle(manifest, detectors)

    return build_bundle


def collect_training_sample(
    derived_store: DerivedStore, period: TrainingPeriod, since: date, exclusions: pl.DataFrame
) -> TrainingSample:
    """Compute signals for all of `period`, which stores its baselines, and sample person-days from `since` on."""
    days, surprisal = [], {"recent": [], "older": []}  # type: ignore[var-annotated]
    is_sampled = (pl.col("person").hash() % period.person_count < MAX_SAMPLED_PEOPLE) & ~pl.col("person").is_in(
        list(period.transient_names)
    )
    excluded = expand_excluded_days(exclusions)
    blocks = period.list_blocks(derived_store, period.start, period.complete_until)
    for block in period.iter_with_prefetch(derived_store, blocks, lambda: exclusions, "Learning"):
        if signals := period.compute_block_signals(derived_store, block, exclusions):
            sampled_days = signals.hours.filter("first", is_sampled, pl.col("day") >= since).select(
                "person", "day", "person_day"
            )
            sampled_days = sampled_days.join(excluded, on=["person", "day"], how="anti", maintain_order="left")
            days.append(sampled_days)
            for baseline_name, parts in surprisal.items():
                parts.append(signals.get_daily_surprisal(baseline_name)[sampled_days["person_day"].to_numpy()])
    table = pl.concat(days).select("day", who=pl.col("person").rank("dense") - 1)
    return TrainingSample(table, {baseline_name: np.concatenate(parts) for baseline_name, parts in surprisal.items()})


def fit_evidence_detector(
    spec: EvidenceDetectorSpec, sample: TrainingSample, calibrate_since: date, rate: float, history_days: int
) -> FittedDetector:
    """Fit `spec` on the days before `calibrate_since`, and calibrate it on the rest for the false-alert `rate`."""
    from molehill.detectors.calibration import build_calibration, compute_level

    surprisal, detector = sample.surprisal[spec.detector.reads], spec.detector
    person_index, day = sample.days["who"].to_numpy(), sample.days["day"].to_physical().to_numpy()
    is_held_out = (sample.days["day"] >= calibrate_since).to_numpy()
    model = spec.fit(surprisal[~is_held_out], person_index[~is_held_out])

    evidence = model(surprisal)
    carried_evidence, _ = accumulate_evidence(
        EvidenceState.create_empty(person_index.max() + 1, len(SIGNALS)),
        evidence,
        person_index,
        day,
        detector.half_life_days,
    )
    evidence = np.maximum(evidence + carried_evidence, 0)[is_held_out]
    levels = pl.DataFrame(
        {"who": person_index[is_held_out], "day": day[is_held_out], "level": compute_level(evidence, spec.agreement)}
    )
    peaks = find_episode_peaks(levels, evidence, spec.episode_days)
    observed_days = levels.group_by("who").agg(days=pl.col("day").max() - pl.col("day").min() + 1)["days"]
    alert_threshold = round(fit_threshold(spec, peaks, float(observed_days.sum()) / 7, rate, history_days), 3)

    return FittedDetector.from_models(
        detector, alert_threshold, model, build_calibration(spec, alert_threshold, evidence)
    )
