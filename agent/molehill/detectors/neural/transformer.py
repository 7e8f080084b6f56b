"""A transformer over a person's events, whose errors an ensemble of outlier detectors scores."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from onnx import ModelProto, compose
from sklearn.ensemble import IsolationForest
from sklearn.neighbors import LocalOutlierFactor
from sklearn.svm import OneClassSVM
from torch import Tensor, nn

from molehill.config.models import MethodSettings
from molehill.detectors.base import Examples, Learner
from molehill.detectors.inputs import select_samples
from molehill.detectors.neural.layers import Scaling, get_weighted_surprisal
from molehill.detectors.neural.training import (
    Batch,
    TrainingConfig,
    predict_in_batches,
    seed_torch,
    select_validation_samples,
    to_tensors,
    trace_network,
    train_network,
)
from molehill.detectors.onnx_export import (
    Graph,
    add_isolation_forest,
    add_local_outlier_factor,
    add_one_class_svm,
    verify_export,
)
from molehill.detectors.onnx_model import Matrix, Model
from molehill.detectors.sequences.events import EVENTS_PER_SEQUENCE, VOCABULARY_SIZE
from molehill.errors import InputError

MAX_REFERENCE_ROWS, NEIGHBOR_COUNT, KNOT_COUNT = 1024, 20, 48

HIDDEN_SIZE, HEAD_COUNT, LAYER_COUNT, FEED_FORWARD_SIZE, DROPOUT, GAP_WEIGHT = 128, 4, 2, 256, 0.1, 0.2
TRAINING_CONFIG = TrainingConfig(epochs=5, batch_size=16, max_steps=600)


@dataclass(frozen=True)
class RankTable:
    """A fixed reference distribution: scores, and for each the negative log of the fraction of higher scores."""

    scores: NDArray[np.float64]
    surprisals: NDArray[np.float64]

    @classmethod
    def from_scores(cls, scores: NDArray[np.floating]) -> Self:
        surprisals = np.linspace(0, np.log(len(scores)), KNOT_COUNT)
        knots, first_indices = np.unique(np.quantile(scores, 1 - np.exp(-surprisals)).round(3), return_index=True)
        # Alerts are rarer than the highest training row, so extrapolate the ranks at their mean slope.
        extra_knot = knots[-1] + 3 * max(knots[-1] - knots[0], 1e-3)
        return cls(np.append(knots, extra_knot), np.append(surprisals[first_indices], 4 * surprisals[-1]))

    def add_tail_probability(self, graph: Graph, score: str) -> str:
        """Add the interpolated fraction of reference scores above `score` to `graph`, and return its name."""
        positions = graph("Div", graph("Sub", graph("Unsqueeze", score, [1]), self.scores[:-1]), np.diff(self.scores))
        return graph("Exp", graph("MatMul", graph("Clip", positions, 0.0, 1.0), -np.diff(self.surprisals)))


@dataclass(frozen=True)
class OutlierEnsemble:
    """Three outlier models. The level is `-log(1 - mean rank)`, which separates the highest ranks."""

    models: tuple[IsolationForest, LocalOutlierFactor, OneClassSVM]
    rank_tables: list[RankTable]
    reference_rows: Matrix

    @classmethod
    def fit(cls, rows: Matrix) -> Self:
        reference_rows = np.random.default_rng(0).permutation(np.unique(rows.round(2), axis=0))[:MAX_REFERENCE_ROWS]
        if len(reference_rows) < 2:
            raise InputError("transformer needs sequences of events that differ; in this history all are alike.")
        models = (
            IsolationForest(random_state=0).fit(rows),
            LocalOutlierFactor(min(NEIGHBOR_COUNT, len(reference_rows) - 1), novelty=True).fit(reference_rows),
            OneClassSVM(gamma=1 / rows.shape[1], nu=0.1).fit(reference_rows),
        )
        return cls(models, [RankTable.from_scores(-model.score_samples(rows)) for model in models], reference_rows)

    def __call__(self, rows: Matrix) -> Matrix:
        pairs = zip(self.models, self.rank_tables, strict=True)
        surprisals = np.array(
            [np.interp(-model.score_samples(rows), table.scores, table.surprisals) for model, table in pairs]
        )
        return np.asarray(-np.log(np.exp(-surprisals).mean(axis=0)), np.float32)

    def build_graph(self) -> ModelProto:
        graph, (forest, lof, svm) = Graph(self.reference_rows.shape[1]), self.models
        scores = [
            add_isolation_forest(graph, "input", forest),
            add_local_outlier_factor(graph, "input", lof, self.reference_rows),
            add_one_class_svm(graph, "input", svm),
        ]
        probabilities = [
            table.add_tail_probability(graph, score) for table, score in zip(self.rank_tables, scores, strict=True)
        ]
        return graph.finish((graph("Neg", graph("Log", graph("Mean", *probabilities))), ()))


class EventPredictor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.token_embedding, self.gap_embedding = nn.Embedding(VOCABULARY_SIZE, HIDDEN_SIZE), nn.Linear(1, HIDDEN_SIZE)
        self.position_embedding = nn.Parameter(torch.randn(EVENTS_PER_SEQUENCE, HIDDEN_SIZE) * 0.02)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(HIDDEN_SIZE, HEAD_COUNT, FEED_FORWARD_SIZE, DROPOUT, batch_first=True)
            for _ in range(LAYER_COUNT)
        )
        self.next_token, self.next_gap = nn.Linear(HIDDEN_SIZE, VOCABULARY_SIZE), nn.Linear(HIDDEN_SIZE, 1)

    def forward(self, tokens: Tensor, gaps: Tensor) -> Tensor:
        """Predict each event from its predecessors. Return its cross-entropy, squared gap error and entropy."""
        embeddings = self.token_embedding(tokens) + self.gap_embedding(gaps[:, :, None])
        states = (
            torch.cat([torch.zeros_like(embeddings[:, :1]), embeddings[:, :-1]], 1)
            + self.position_embedding[: tokens.shape[1]]
        )
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        for layer in self.layers:
            states = layer(states, mask, is_causal=True)
        log_probs = self.next_token(states).log_softmax(2)
        token_loss = -log_probs.gather(2, tokens.long()[:, :, None])
        entropy = -(log_probs.exp() * log_probs).sum(2, keepdim=True)
        return torch.cat([token_loss, torch.square(self.next_gap(states) - gaps[:, :, None]), entropy], 2)

    def compute_loss(self, batch: Batch) -> Tensor:
        position_mask = batch["tokens"].any(0)
        tokens, gaps = batch["tokens"][:, position_mask], batch["gaps"][:, position_mask]
        errors: Tensor = self(tokens, gaps)[tokens > 0]
        return (errors[:, 0] + GAP_WEIGHT * errors[:, 1]).mean()


def find_maximal_sequences(batch: Batch) -> Tensor:
    """Return a mask of the samples that are not a prefix of the next sample."""
    tokens, gaps = batch["tokens"], batch["gaps"]
    differs = (tokens[:-1] > 0) & ((tokens[:-1] != tokens[1:]) | (gaps[:-1] != gaps[1:]))
    return torch.cat([differs.float().sum(1), torch.ones(1)]) > 0


class MeanErrors(nn.Module):
    """A sample's mean errors minus `baseline_errors`. Padding positions count as the baseline."""

    def __init__(self, predictor: EventPredictor, baseline_errors: Tensor) -> None:
        super().__init__()
        self.predictor, self.baseline_errors = predictor, nn.Buffer(baseline_errors)

    def forward(self, batch: Batch) -> Tensor:
        # Attention is causal, so one pass over a sequence gives the errors of all its prefixes.
        is_maximal = find_maximal_sequences(batch)
        errors = self.predictor(batch["tokens"][is_maximal], batch["gaps"][is_maximal]) - self.baseline_errors
        sample_errors = errors[is_maximal.long().cumsum(0) - is_maximal.long()]
        means: Tensor = ((batch["tokens"] > 0).float()[:, None] @ sample_errors)[:, 0] / EVENTS_PER_SEQUENCE
        return torch.cat([means, get_weighted_surprisal(batch).sum(1, keepdim=True)], 1) if "past" in batch else means


@seed_torch()
def fit_transformer(examples: Examples, options: MethodSettings) -> Model:
    sequences = {name: examples.arrays[name] for name in ("tokens", "gaps")}
    is_complete = find_maximal_sequences(to_tensors(sequences)).numpy() & sequences["tokens"].any(axis=1)
    sequences, predictor = select_samples(sequences, is_complete), EventPredictor()
    train_network(predictor, predictor.compute_loss, sequences, examples.validating[is_complete], TRAINING_CONFIG)

    subset = select_samples(sequences, np.random.default_rng(0).permutation(is_complete.sum())[:256])
    baseline_errors = predict_in_batches(lambda batch: predictor(**batch)[batch["tokens"] > 0], subset).mean(axis=0)
    errors = MeanErrors(predictor, torch.tensor(baseline_errors)).eval()
    rows = predict_in_batches(errors, examples.arrays)
    scaling = Scaling.fit_standard(rows)
    network, ensemble = nn.Sequential(errors, scaling), OutlierEnsemble.fit(scaling(torch.tensor(rows)).numpy())
    ranking = compose.add_prefix(ensemble.build_graph(), "ensemble.")
    proto = compose.merge_models(
        trace_network(network, examples.arrays, ["errors"]), ranking, [("errors", "ensemble.input")]
    )
    return verify_export(
        proto,
        lambda arrays: ensemble(predict_in_batches(network, arrays)),
        select_validation_samples(examples),
        max_mismatch_rate=0.05,
    )


TRANSFORMER = Learner("events", fit_transformer, calibration_people=2000)
