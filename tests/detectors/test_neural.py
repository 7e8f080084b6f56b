"""Behavior specific to the neural detectors. test_methods.py tests the contract of all detectors."""

import numpy as np
import pytest
import torch

from molehill.config.models import MethodSettings
from molehill.detectors.base import Examples, Learner
from molehill.detectors.inputs import select_samples
from molehill.detectors.neural.training import TrainingConfig, seed_torch, train_network
from molehill.detectors.neural.transformer import OutlierEnsemble
from molehill.detectors.registry import BUILTIN_DETECTORS, get_optional_tables, load_detector
from molehill.pipeline.aggregate import WindowAggregator
from molehill.storage.derived_store import Table
from support.labeled_dataset import build_labeled_dataset

SAMPLE_COUNT = 120
POSITIVE = np.arange(SAMPLE_COUNT) % 4 == 0


def generate_counts(*shape, elevated=POSITIVE, feature=0):
    values = np.random.default_rng(0).poisson(1, (SAMPLE_COUNT, *shape)).astype(np.float32)
    values[elevated, ..., feature] += 9
    return values


def fit_detector(name, arrays, types="", **options):
    person_index, day = np.divmod(np.arange(SAMPLE_COUNT), 12)
    examples = Examples(
        arrays, person_index, day * 3, person_index % 5 == 0, POSITIVE, POSITIVE, np.where(POSITIVE, types, "")
    )
    return load_detector(name).fit(examples, MethodSettings(**options))


def test_training_is_deterministic_and_the_bottleneck_size_changes_the_graph():
    first, repeated, narrow = (
        fit_detector("ae-mlp", {"input": generate_counts(9)}, bottleneck=size).content for size in (16, 16, 8)
    )
    assert first == repeated != narrow


def test_alpha_weighs_the_lstm_against_the_autoencoder():
    arrays = {"windows": generate_counts(5, 16)}
    reconstruction_scores, classifier_scores, fused = (
        fit_detector("lstm-ae", arrays, alpha=alpha)(arrays) for alpha in (0, 1, 0.7)
    )
    assert np.allclose(fused, 0.7 * classifier_scores + 0.3 * reconstruction_scores, atol=1e-5)
    assert (reconstruction_scores[~POSITIVE] > 0.5).mean() == pytest.approx(0.05, abs=0.02)
    assert classifier_scores[POSITIVE].min() > classifier_scores[~POSITIVE].max()


@pytest.mark.parametrize("has_types", [True, False])
def test_the_second_stage_names_a_type_only_if_the_labels_had_types(has_types):
    sabotage = np.arange(SAMPLE_COUNT) % 8 == 0
    person = (
        generate_counts(4, 6)
        + generate_counts(4, 6, elevated=sabotage, feature=1)
        + generate_counts(4, 6, elevated=sabotage, feature=2)
    )
    arrays = {
        "person": person,
        "resources": generate_counts(4, 4, 3, elevated=[]),
        "neighbours": generate_counts(4, 3, 6, elevated=[]),
    }
    types = np.where(sabotage, "sabotage", "exfiltration") if has_types else np.full(SAMPLE_COUNT, "")
    patterns = fit_detector("graphsage-lstm", arrays, types).compute_outputs(arrays)[1].argmax(axis=1)
    predicted_types = np.array(load_detector("graphsage-lstm").patterns)[patterns]
    assert (predicted_types == (types if has_types else "a threat"))[POSITIVE].mean() > 0.9


def test_a_transformers_level_does_not_depend_on_its_batch():
    rng, is_present = np.random.default_rng(0), np.arange(128) <= (np.arange(SAMPLE_COUNT) % 6)[:, None] * 3
    tokens = np.repeat(rng.integers(1, 9, (SAMPLE_COUNT // 6, 128), np.int32), 6, axis=0) * is_present
    tokens[7] = 0  # as when all of its signals are masked
    arrays = {"tokens": tokens, "gaps": (tokens / 9).astype(np.float32)}
    model, order = fit_detector("transformer", arrays), rng.permutation(SAMPLE_COUNT)
    batch_levels = model(arrays)
    assert np.allclose(model(select_samples(arrays, order)), batch_levels[order], atol=0.01)
    assert np.allclose([model(select_samples(arrays, [n]))[0] for n in range(12)], batch_levels[:12], atol=0.01)


def test_ensemble_scores_keep_increasing_beyond_the_training_range():
    rows = np.random.default_rng(0).normal(size=(1000, 3)).astype(np.float32)
    ensemble = OutlierEnsemble.fit(rows)
    assert np.median(1 - np.exp(-ensemble(rows))) == pytest.approx(0.5, abs=0.1)
    assert ensemble(np.full((1, 3), 9, np.float32)) > ensemble(rows).max()


def test_training_stops_early_and_keeps_the_weights_with_the_lowest_validation_loss():
    network, is_validation, calls = torch.nn.Linear(1, 1, bias=False), np.arange(SAMPLE_COUNT) < 20, []
    torch.nn.init.zeros_(network.weight)

    def compute_loss(batch):
        calls.append(network.training)
        return (network.weight - batch["target"]).square().mean()

    with seed_torch():
        train_network(
            network,
            compute_loss,
            {"target": np.where(is_validation, 1.0, 9.0)},
            is_validation,
            TrainingConfig(1000, 8, 150, learning_rate=0.05),
        )
    assert network.weight.item() == pytest.approx(1, abs=0.1)
    assert sum(calls) < 100


def test_quarter_hours_are_aggregated_only_for_detectors_that_read_them_and_change_the_fingerprint():
    dataset = build_labeled_dataset()
    learners = {name: method for name in BUILTIN_DETECTORS if isinstance(method := load_detector(name), Learner)}
    assert {name for name, learner in learners.items() if learner.reads in ("sessions", "events")} == {
        name for name in BUILTIN_DETECTORS if Table.QUARTER_HOURS in get_optional_tables([name])
    }
    hourly_settings = dataset.settings("burst", "graphsage-lstm")
    quarter_hour_settings = dataset.settings("burst", "Transformer")
    assert not dataset.derived_store(hourly_settings).list_days(Table.QUARTER_HOURS)
    assert dataset.derived_store(quarter_hour_settings).list_days(Table.QUARTER_HOURS)
    assert (
        len(
            {
                WindowAggregator.from_settings(settings).compute_fingerprint(dataset.end, dataset.registry)
                for settings in (hourly_settings, quarter_hour_settings)
            }
        )
        == 2
    )
