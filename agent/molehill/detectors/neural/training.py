"""Train a PyTorch network, and export it to ONNX."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from molehill.detectors.base import Examples
from molehill.detectors.inputs import Arrays, Index, select_samples
from molehill.detectors.onnx_export import IR_VERSION, OPSETS, verify_export
from molehill.detectors.onnx_model import Model

Batch = dict[str, Tensor]
MAX_EVALUATIONS, EARLY_STOP_EVALUATIONS, MAX_VALIDATION_BATCHES = 15, 4, 20
MIN_STEPS = 30


@dataclass(frozen=True)
class TrainingConfig:
    epochs: int
    batch_size: int
    max_steps: int
    learning_rate: float = 1e-3


@contextmanager
def seed_torch() -> Iterator[None]:
    """Make training deterministic. One thread fixes the order of additions, and leaves a core for scoring."""
    torch.set_num_threads(1)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def assign_strata(person_index: Index, is_positive: NDArray[np.bool_]) -> Index:
    """Return each sample's class: 0 for unlabeled people, 1 for labeled people's benign days, 2 for positives.

    Without class 1, a network learns who the labeled people are, and when they were active.
    """
    return np.where(is_positive, 2, np.isin(person_index, person_index[is_positive]).astype(int))


def to_tensors(arrays: Arrays) -> Batch:
    return {name: torch.tensor(array) for name, array in arrays.items()}


def train_network(
    network: nn.Module,
    compute_loss: Callable[[Batch], Tensor],
    arrays: Arrays,
    is_validation: NDArray[np.bool_],
    config: TrainingConfig,
    classes: Index | None = None,
) -> None:
    """Train `network` and restore the weights with the lowest validation loss. `classes` are sampled equally."""
    rng = np.random.default_rng(0)
    class_indices = np.zeros(len(is_validation), int) if classes is None else np.unique(classes, return_inverse=True)[1]
    splits = [
        [np.flatnonzero(split_mask & (class_indices == class_index)) for class_index in range(class_indices.max() + 1)]
        for split_mask in (~is_validation, is_validation)
    ]
    training, validation = splits
    for class_index in range(len(training)):
        # A class that is missing from one split would be left out of training or of early stopping: use it in both.
        if not (len(training[class_index]) and len(validation[class_index])):
            training[class_index] = validation[class_index] = np.flatnonzero(class_indices == class_index)

    def sample_batch(groups: Sequence[Index]) -> Batch:
        return to_tensors(
            select_samples(
                arrays, np.concatenate([rng.choice(group, config.batch_size // len(groups)) for group in groups])
            )
        )

    steps = (
        int(np.clip(config.epochs * len(class_indices) // config.batch_size, MIN_STEPS, config.max_steps))
        // MAX_EVALUATIONS
    )
    validation_batches = [sample_batch(validation) for _ in range(min(MAX_VALIDATION_BATCHES, max(steps // 8, 1)))]
    optimizer = torch.optim.Adam(network.parameters(), config.learning_rate, fused=True)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
    losses: list[float] = []
    best_state = deepcopy(network.state_dict())
    while len(losses) < MAX_EVALUATIONS and (
        len(losses) <= EARLY_STOP_EVALUATIONS or min(losses) in losses[-EARLY_STOP_EVALUATIONS:]
    ):
        network.train()
        for _ in range(steps):
            optimizer.zero_grad()
            torch.autograd.backward(compute_loss(sample_batch(training)))
            nn.utils.clip_grad_norm_(network.parameters(), 5)
            optimizer.step()
        network.eval()
        with torch.no_grad():
            losses.append(sum(float(compute_loss(batch)) for batch in validation_batches))
        scheduler.step(losses[-1])
        if losses[-1] == min(losses):
            best_state = deepcopy(network.state_dict())
    network.load_state_dict(best_state)


@torch.no_grad()
def predict_in_batches(forward: Callable[[Batch], Tensor], arrays: Arrays) -> NDArray[np.float32]:
    starts = range(0, len(next(iter(arrays.values()))), 256)
    return torch.cat(
        [forward(to_tensors(select_samples(arrays, slice(start, start + 256)))) for start in starts]
    ).numpy()


def trace_network(network: nn.Module, arrays: Arrays, output_names: list[str]) -> onnx.ModelProto:
    """Export `network`, which takes one dictionary of tensors, by tracing it on the first samples of `arrays`."""
    buffer = io.BytesIO()
    # The tracing exporter writes an LSTM as ONNX's own operator, in a second and with no further package. It warns
    # that it is deprecated, and about batch sizes; `verify_export` covers batch sizes other than the traced one.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(),
            (to_tensors(select_samples(arrays, slice(3))), {}),
            buffer,  # type: ignore[arg-type]
            input_names=list(arrays),
            output_names=output_names,
            dynamic_axes={name: {0: "samples"} for name in [*arrays, *output_names]},
            opset_version=OPSETS[""],
            dynamo=False,
        )
    proto = onnx.load_from_string(buffer.getvalue())
    proto.ir_version = IR_VERSION
    return proto


def select_validation_samples(examples: Examples) -> Arrays:
    """Return samples for verifying an export: the first 300, and up to 100 positive ones."""
    return select_samples(
        examples.arrays, np.r_[: min(300, len(examples.who)), np.flatnonzero(examples.positive)[:100]]
    )


def export_network(network: nn.Module, examples: Examples) -> Model:
    """Export and verify a `network` that returns one level per sample."""
    proto = trace_network(network, examples.arrays, ["level"])
    return verify_export(proto, lambda arrays: predict_in_batches(network, arrays), select_validation_samples(examples))
