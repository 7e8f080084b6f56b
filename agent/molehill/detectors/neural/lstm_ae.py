"""Session risk: the weighted mean of a supervised LSTM over half-hour windows and the autoencoder."""

from torch import Tensor, nn

from molehill.config.models import MethodSettings
from molehill.detectors.base import Examples, Learner
from molehill.detectors.inputs import Arrays
from molehill.detectors.neural.autoencoder import Autoencoder, train_autoencoder
from molehill.detectors.neural.layers import BaselineConcat, Scaling, build_cross_entropy_loss, build_mlp
from molehill.detectors.neural.training import (
    Batch,
    TrainingConfig,
    assign_strata,
    export_network,
    seed_torch,
    train_network,
)
from molehill.detectors.onnx_model import Model

HIDDEN_SIZE, DROPOUT = 64, 0.3
TRAINING_CONFIG = TrainingConfig(epochs=30, batch_size=64, max_steps=6000)


class LstmClassifier(nn.Module):
    def __init__(self, arrays: Arrays) -> None:
        super().__init__()
        windows = arrays["windows"]
        self.scaling, self.lstm = Scaling.fit_min_max(windows), nn.LSTM(windows.shape[2], HIDDEN_SIZE, batch_first=True)
        self.dropout, self.baseline_concat = nn.Dropout(DROPOUT), BaselineConcat(arrays, DROPOUT)
        self.head = build_mlp(HIDDEN_SIZE + self.baseline_concat.width, 32, 1, dropout=DROPOUT)

    def forward(self, batch: Batch) -> Tensor:
        _, (hidden_state, _) = self.lstm(self.scaling(batch["windows"]))
        logits: Tensor = self.head(self.baseline_concat(self.dropout(hidden_state[0]), batch))
        return logits[:, 0]


class Fusion(nn.Module):
    def __init__(self, classifier: LstmClassifier, autoencoder: Autoencoder, alpha: float) -> None:
        super().__init__()
        self.classifier, self.autoencoder, self.alpha = classifier, autoencoder, alpha

    def forward(self, batch: Batch) -> Tensor:
        level: Tensor = self.alpha * self.classifier(batch).sigmoid() + (1 - self.alpha) * self.autoencoder(batch)
        return level


@seed_torch()
def fit_lstm_ae(examples: Examples, options: MethodSettings) -> Model:
    classifier, arrays = LstmClassifier(examples.arrays), examples.arrays | {"positive": examples.positive}
    train_network(
        classifier,
        build_cross_entropy_loss(classifier),
        arrays,
        examples.validating,
        TRAINING_CONFIG,
        assign_strata(examples.who, examples.positive),
    )
    return export_network(Fusion(classifier, train_autoencoder(examples), options.alpha), examples)


LSTM_AE = Learner("sessions", fit_lstm_ae, supervised=True, probability=True, most=50_000)
