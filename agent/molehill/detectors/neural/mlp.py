"""A multilayer perceptron on the daily features, alone or after an autoencoder's bottleneck."""

from torch import Tensor, nn

from molehill.config.models import MethodSettings
from molehill.detectors.base import Examples, Learner
from molehill.detectors.neural.layers import Scaling, build_cross_entropy_loss, build_mlp
from molehill.detectors.neural.training import (
    Batch,
    TrainingConfig,
    assign_strata,
    export_network,
    seed_torch,
    train_network,
)
from molehill.detectors.onnx_model import Model

DROPOUT = 0.2
TRAINING_CONFIG = TrainingConfig(epochs=50, batch_size=64, max_steps=15_000)


class Perceptron(nn.Module):
    def __init__(self, encoder: nn.Module, width: int) -> None:
        super().__init__()
        self.encoder, self.layers = encoder, build_mlp(width, 128, 64, 1, dropout=DROPOUT)

    def forward(self, batch: Batch) -> Tensor:
        """Return log-odds. After training on balanced classes, a probability saturates at 1 on too many benign days."""
        logits: Tensor = self.layers(self.encoder(batch["input"]))
        return logits[:, 0]


def train_classifier(examples: Examples, encoder: nn.Module, width: int) -> Model:
    """Train and export a perceptron on the output of `encoder`, whose weights are not changed."""
    network, arrays = Perceptron(encoder.eval(), width), examples.arrays | {"positive": examples.positive}
    train_network(
        network.layers,
        build_cross_entropy_loss(network),
        arrays,
        examples.validating,
        TRAINING_CONFIG,
        assign_strata(examples.who, examples.positive),
    )
    return export_network(network, examples)


@seed_torch()
def fit_mlp(examples: Examples, options: MethodSettings) -> Model:
    rows = examples.arrays["input"]
    return train_classifier(examples, Scaling.fit_min_max(rows), rows.shape[1])


@seed_torch()
def fit_ae_mlp(examples: Examples, options: MethodSettings) -> Model:
    rows = examples.arrays["input"]
    scaling, widths = Scaling.fit_min_max(rows), (rows.shape[1], 64, options.bottleneck)
    encoder = build_mlp(*widths, dropout=DROPOUT)
    autoencoder = nn.Sequential(encoder, build_mlp(*reversed(widths), dropout=DROPOUT))

    def compute_loss(batch: Batch) -> Tensor:
        scaled = scaling(batch["input"])
        return nn.functional.mse_loss(autoencoder(scaled), scaled)

    train_network(
        autoencoder,
        compute_loss,
        examples.arrays,
        examples.validating,
        TRAINING_CONFIG,
        assign_strata(examples.who, examples.positive),
    )
    return train_classifier(examples, nn.Sequential(scaling, encoder.requires_grad_(False)), options.bottleneck)


MLP = Learner("day", fit_mlp, supervised=True)
AE_MLP = Learner("day", fit_ae_mlp, supervised=True)
