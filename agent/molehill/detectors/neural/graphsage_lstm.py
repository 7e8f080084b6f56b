"""GraphSAGE embeds each half day, an LSTM reads a week of them, and two heads predict a threat and its type."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from molehill.config.models import MethodSettings
from molehill.detectors.base import Examples, Learner
from molehill.detectors.inputs import Arrays, select_samples
from molehill.detectors.neural.layers import BaselineConcat, Scaling
from molehill.detectors.neural.training import (
    Batch,
    TrainingConfig,
    assign_strata,
    predict_in_batches,
    seed_torch,
    select_validation_samples,
    trace_network,
    train_network,
)
from molehill.detectors.onnx_export import verify_export
from molehill.detectors.onnx_model import Model

THREAT_TYPES = ("exfiltration", "sabotage")
GENERIC_THREAT = "a threat"  # the pattern if no label has one of THREAT_TYPES
HIDDEN_SIZE, DROPOUT, NOISE_STD, FOCAL_GAMMA = 32, 0.4, 0.01, 2
DEFAULT_SABOTAGE_THRESHOLD = 0.275
TRAINING_CONFIG = TrainingConfig(epochs=30, batch_size=64, max_steps=4500)


class GraphSage(nn.Module):
    """Two GraphSAGE layers with the mean aggregator, on a star graph whose center is the person."""

    def __init__(self, arrays: Arrays) -> None:
        super().__init__()
        people, resources = (np.log1p(arrays[name][:, -1]) for name in ("person", "resources"))
        self.person_scaling, self.resource_scaling = Scaling.fit_standard(people), Scaling.fit_standard(resources)
        self.person_projection = nn.Linear(people.shape[1], HIDDEN_SIZE)
        self.resource_projection = nn.Parameter(torch.randn(*resources.shape[1:], HIDDEN_SIZE) / 3)  # one per kind
        self.self_layer, self.neighbor_layer, self.output_layer = (
            nn.Linear(input_size, HIDDEN_SIZE) for input_size in (HIDDEN_SIZE, HIDDEN_SIZE, 2 * HIDDEN_SIZE)
        )

    def add_noise(self, features: Tensor) -> Tensor:
        return features + NOISE_STD * torch.randn_like(features) if self.training else features

    def forward(self, batch: Batch) -> Tensor:
        person, neighbors = (
            self.person_projection(self.add_noise(self.person_scaling(batch[name].log1p())))
            for name in ("person", "neighbours")
        )
        resources = self.add_noise(self.resource_scaling(batch["resources"].log1p()))
        leaves = torch.cat([neighbors, torch.einsum("ntkf,kfw->ntkw", resources, self.resource_projection)], 2)
        node_mask = (torch.cat([batch["neighbours"].sum(3), batch["resources"].sum(3)], 2) > 0).float()
        mean_weights = (node_mask / node_mask.sum(2, keepdim=True).clamp(min=1))[:, :, None]
        center = torch.relu(self.self_layer(person) + self.neighbor_layer((mean_weights @ leaves)[:, :, 0]))
        leaves = torch.relu(self.self_layer(leaves) + self.neighbor_layer(person)[:, :, None])
        return torch.relu(self.output_layer(torch.cat([center, (mean_weights @ leaves)[:, :, 0]], 2)))


class TwoStageClassifier(nn.Module):
    def __init__(self, arrays: Arrays, has_types: bool) -> None:
        super().__init__()
        self.sage = GraphSage(arrays)
        self.dropout = nn.Dropout(DROPOUT)
        self.baseline_concat = BaselineConcat(arrays, DROPOUT)
        self.lstm = nn.LSTM(HIDDEN_SIZE, HIDDEN_SIZE, num_layers=2, dropout=DROPOUT, batch_first=True)
        self.attention = nn.Linear(HIDDEN_SIZE, 1)
        self.heads = nn.Linear(HIDDEN_SIZE + self.baseline_concat.width, 1 + len(THREAT_TYPES))
        self.has_types, self.sabotage_threshold = has_types, DEFAULT_SABOTAGE_THRESHOLD

    def compute_logits(self, batch: Batch) -> Tensor:
        """Return the logit of a threat, then one logit for each of THREAT_TYPES."""
        step_mask = (batch["person"].sum(2, keepdim=True) > 0).float()
        states, _ = self.lstm(self.dropout(self.sage(batch)) * step_mask)
        weights = (self.attention(states) - 1e4 * (1 - step_mask)).softmax(1)
        logits: Tensor = self.heads(self.baseline_concat(self.dropout((weights * states).sum(1)), batch))
        return logits

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the log-odds of a threat, and one column per pattern, of which the highest is the prediction."""
        logits = self.compute_logits(batch)
        margin = logits[:, 1:].softmax(1)[:, 1] - self.sabotage_threshold
        return logits[:, 0], torch.stack([-margin, margin, torch.full_like(margin, -1 if self.has_types else 1)], 1)


def get_type_indices(examples: Examples) -> NDArray[np.int64]:
    """Return each example's index in THREAT_TYPES, or -1. Sabotage is brief, so its label extends a day each way."""
    key = examples.who.astype(np.int64) << 32 | examples.day
    is_near_sabotage = np.isin(key, key[examples.type == "sabotage"][:, None] + [-1, 0, 1])
    return np.select([examples.type == "exfiltration", is_near_sabotage], [0, 1], -1)


def tune_sabotage_threshold(probabilities: NDArray[np.float32], is_sabotage: NDArray[np.bool_]) -> float:
    """Return the threshold with the best balanced recall of both types; of ties, the nearest to the paper's."""
    candidates = sorted(np.arange(1, 40) / 40, key=lambda value: abs(value - DEFAULT_SABOTAGE_THRESHOLD))
    return float(
        max(
            candidates,
            key=lambda threshold: (
                (probabilities[is_sabotage] > threshold).mean() + (probabilities[~is_sabotage] <= threshold).mean()
            ),
        )
    )


@seed_torch()
def fit_graphsage_lstm(examples: Examples, options: MethodSettings) -> Model:
    types = get_type_indices(examples)
    positive, counts = examples.positive | (types >= 0), np.bincount(types + 1, minlength=3)[1:]
    network = TwoStageClassifier(examples.arrays, has_types=bool(counts.any()))
    weights = torch.tensor(counts.sum() / np.maximum(2 * counts, 1), dtype=torch.float32)
    negatives, rng = np.flatnonzero(~examples.positive), np.random.default_rng(1)

    def compute_loss(batch: Batch) -> Tensor:
        if network.training:  # resample in both classes, or unusual neighbors would leak the label
            half = batch["neighbours"][::2]
            half[:] = torch.tensor(examples.arrays["neighbours"][rng.choice(negatives, len(half))])
        logits = network.compute_logits(batch)
        threat_loss = nn.functional.binary_cross_entropy_with_logits(
            logits[:, 0], batch["positive"].float(), reduction="none"
        )
        type_loss = nn.functional.cross_entropy(
            logits[:, 1:], batch["type"], weights, ignore_index=-1, reduction="none"
        )
        return ((1 - (-threat_loss).exp()) ** FOCAL_GAMMA * threat_loss + type_loss / 4).mean()

    arrays = examples.arrays | {"positive": positive, "type": types}
    train_network(
        network, compute_loss, arrays, examples.validating, TRAINING_CONFIG, assign_strata(examples.who, positive)
    )
    if len(set(types[tuning_mask := examples.validating & (types >= 0)])) == len(THREAT_TYPES):
        probabilities = predict_in_batches(
            lambda batch: network.compute_logits(batch)[:, 1:].softmax(1)[:, 1],
            select_samples(examples.arrays, tuning_mask),
        )
        network.sabotage_threshold = tune_sabotage_threshold(probabilities, types[tuning_mask] == 1)
    proto = trace_network(network, examples.arrays, ["level", "patterns"])
    return verify_export(
        proto,
        lambda arrays: predict_in_batches(lambda batch: network(batch)[0], arrays),
        select_validation_samples(examples),
    )


GRAPHSAGE_LSTM = Learner(
    "graphs", fit_graphsage_lstm, supervised=True, patterns=(*THREAT_TYPES, GENERIC_THREAT), most=50_000
)
