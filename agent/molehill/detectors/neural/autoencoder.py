"""The reconstruction error of a sequence of half-hour windows, under an autoencoder trained on benign ones."""

import numpy as np
import torch
from torch import Tensor, nn

from molehill.config.models import MethodSettings
from molehill.detectors.base import Examples, Learner
from molehill.detectors.inputs import Arrays, select_samples
from molehill.detectors.neural.layers import Scaling, build_mlp, get_weighted_surprisal
from molehill.detectors.neural.training import (
    Batch,
    TrainingConfig,
    export_network,
    predict_in_batches,
    seed_torch,
    to_tensors,
    train_network,
)
from molehill.detectors.onnx_model import Model

TRAINING_CONFIG = TrainingConfig(epochs=30, batch_size=32, max_steps=15_000)
THRESHOLD_QUANTILE = 0.95


class Autoencoder(nn.Module):
    def __init__(self, arrays: Arrays) -> None:
        super().__init__()
        self.scaling, self.threshold = Scaling.fit_min_max(arrays["windows"]), 1.0
        self.last_hour_offset = arrays["windows"][0, :-2].size
        width = self.flatten_batch(to_tensors(select_samples(arrays, slice(1)))).shape[1]
        self.layers = build_mlp(width, 32, 16, 32, width)

    def flatten_batch(self, batch: Batch) -> Tensor:
        windows: Tensor = self.scaling(batch["windows"]).flatten(1)
        return torch.cat([windows, get_weighted_surprisal(batch)], 1) if "past" in batch else windows

    def compute_squared_errors(self, batch: Batch) -> Tensor:
        features = self.flatten_batch(batch)
        return torch.square(self.layers(features) - features)

    def compute_last_hour_error(self, batch: Batch) -> Tensor:
        """Return the mean error of the last two windows only, so that a spike is not scored again in later hours."""
        return self.compute_squared_errors(batch)[:, self.last_hour_offset :].mean(1)

    def forward(self, batch: Batch) -> Tensor:
        """Return the error scaled to 0..1, and 0.5 at `threshold`, so that it can be averaged with a probability."""
        error = self.compute_last_hour_error(batch)
        return error / (error + self.threshold)


def train_autoencoder(examples: Examples) -> Autoencoder:
    negatives = select_samples(examples.arrays, ~examples.positive)
    network = Autoencoder(negatives)
    train_network(
        network,
        lambda batch: network.compute_squared_errors(batch).mean(),
        negatives,
        examples.validating[~examples.positive],
        TRAINING_CONFIG,
    )
    network.threshold = max(
        float(np.quantile(predict_in_batches(network.compute_last_hour_error, negatives), THRESHOLD_QUANTILE)), 1e-6
    )
    return network


@seed_torch()
def fit_autoencoder(examples: Examples, options: MethodSettings) -> Model:
    return export_network(train_autoencoder(examples), examples)


AUTOENCODER = Learner("sessions", fit_autoencoder, probability=True, most=50_000)
