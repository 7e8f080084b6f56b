"""Parts that several networks share. Scaling is a layer, so it is exported with them."""

from collections.abc import Callable
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from molehill.detectors.base import HARM_WEIGHTS
from molehill.detectors.daily_features import SIGNAL_FEATURES, TIME_FEATURES
from molehill.detectors.inputs import Arrays
from molehill.detectors.neural.training import Batch
from molehill.detectors.onnx_model import Matrix


class Scaling(nn.Module):
    """Scale along the last axis. A feature that was constant in training has a scale of 1."""

    def __init__(self, offset: Matrix, scale: Matrix) -> None:
        super().__init__()
        self.offset = nn.Buffer(torch.tensor(offset, dtype=torch.float32))
        self.scale = nn.Buffer(torch.tensor(np.where(scale > 1e-6, scale, 1), dtype=torch.float32))

    @classmethod
    def fit_min_max(cls, values: Matrix) -> Self:
        """Fit min-max scaling with a range of at least 1.

        Otherwise a baseline mean that varies only with the baseline's age would be amplified and leak the date.
        """
        rows = values.reshape(-1, values.shape[-1])
        return cls(rows.min(axis=0), np.maximum(np.ptp(rows, axis=0), 1))

    @classmethod
    def fit_standard(cls, rows: Matrix) -> Self:
        return cls(rows.mean(axis=0, dtype=float), rows.std(axis=0, dtype=float))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.offset) / self.scale


def build_mlp(*widths: int, dropout: float = 0) -> nn.Sequential:
    """Return linear layers of the given `widths`, with ReLU and dropout between them."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU(), nn.Dropout(dropout))]
    return nn.Sequential(*layers[:-2])


class BaselineConcat(nn.Module):
    """Append the encoded baseline features, if the input has them, to a supervised network's sequence summary."""

    def __init__(self, arrays: Arrays, dropout: float) -> None:
        super().__init__()
        self.width = 32 if "past" in arrays else 0
        if self.width:
            baseline_features = arrays["past"]
            self.encoder = nn.Sequential(
                Scaling.fit_min_max(baseline_features),
                nn.Linear(baseline_features.shape[1], self.width),
                nn.ReLU(),
                nn.Dropout(dropout),
            )

    def forward(self, summary: Tensor, batch: Batch) -> Tensor:
        return torch.cat([summary, self.encoder(batch["past"])], 1) if self.width else summary


def get_weighted_surprisal(batch: Batch) -> Tensor:
    """Return the baseline features that are useful without labels: each signal's recent surprisal times its harm."""
    start = len(TIME_FEATURES) + SIGNAL_FEATURES.index("recent surprise") * len(HARM_WEIGHTS)
    return batch["past"][:, start : start + len(HARM_WEIGHTS)] * torch.tensor(HARM_WEIGHTS)


def build_cross_entropy_loss(compute_logit: Callable[[Batch], Tensor]) -> Callable[[Batch], Tensor]:
    return lambda batch: nn.functional.binary_cross_entropy_with_logits(compute_logit(batch), batch["positive"].float())
