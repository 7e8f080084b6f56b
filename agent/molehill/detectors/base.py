"""The interfaces that a detector implements in order to be trained.

An `EvidenceDetectorSpec` maps surprisal to evidence per signal, which escalation accumulates. A `Learner` maps each
sample of any input to one level. Both become two ONNX graphs, the second of which scores 50 at the budget's threshold.

To add a learner, write `fit(examples, options)`. Its graph takes the input's arrays by name and returns a level per
sample, higher if more suspicious; with `patterns`, a second output has a column per pattern. Return it through
`verify_export` or `Graph.export`; onnx_export.py has reusable subgraphs. Declare `Learner(input_name, fit)` and add
one line to BUILTIN_DETECTORS. A new input is an `InputSpec` and one line in INPUTS. Its module is imported for scoring,
so it must not import a training library, and a sample must be identical whether its day is scored alone, in part or
with other days. Sampling, labels, calibration, reasons, Spark and the tests of all detectors then need no change.
A learner can also be defined outside Molehill: see docs/api.md.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from molehill.config.models import MethodSettings
from molehill.detectors.bundle import DetectorSpec
from molehill.detectors.inputs import Arrays, Index
from molehill.detectors.onnx_model import Matrix, Model
from molehill.signals.catalog import SIGNALS

VALIDATION_ROW_COUNT = 2000  # rows on which an export is verified
HARM_WEIGHTS = np.array([signal.harm for signal in SIGNALS.values()], np.float32)


@dataclass(frozen=True)
class EvidenceDetectorSpec:
    """A detector that maps surprisal to evidence for each signal."""

    detector: DetectorSpec
    fit: Callable[[Matrix, NDArray[np.integer]], Model]  # takes surprisal per person-day, and each row's person index
    agreement: float  # the weight of every family of signals after the strongest
    episode_days: int  # how long one excursion of its level lasts
    typical_threshold: float  # in a typical organization, for one false alert in 4,000 person-weeks
    typical_scale: float  # that threshold's increase for a budget e times smaller


@dataclass(frozen=True)
class Examples:
    """Training samples and their attributes, one entry per sample. Only a supervised learner gets labels."""

    arrays: Arrays
    who: Index  # person index
    day: Index
    validating: NDArray[np.bool_]  # a fifth of the people; with only one labeled person, no positives
    positive: NDArray[np.bool_]  # the day so far has labeled activity; that day's earlier hours are omitted
    acted: NDArray[np.bool_]  # the hour itself has labeled activity
    type: NDArray[np.str_]  # the label's type, such as exfiltration or sabotage, or empty


@dataclass(frozen=True)
class Learner:
    """A detector that fits a model to an input and gives each sample one level."""

    reads: str  # one of INPUTS
    fit: Callable[[Examples, MethodSettings], Model]
    supervised: bool = False
    probability: bool = False  # its level lies between 0 and 1, so its tail is fitted as log-odds
    patterns: tuple[str, ...] = ()  # names of the attack patterns that an alert may resemble
    whole_days: bool = False  # train on each day's last hour only
    most: int = 100_000  # approximate maximum number of negative examples, and of positive ones
    calibration_people: int = 10_000


def build_validation_rows(surprisal: Matrix) -> Matrix:
    """Return rows for verifying an export: real ones, and synthetic ones that cover every signal."""
    synthetic = np.random.default_rng(0).exponential(5, (200, surprisal.shape[1])).astype(np.float32)
    return np.concatenate([surprisal[:VALIDATION_ROW_COUNT], synthetic])
