"""The inputs of learners: samples, each of which belongs to one active hour."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

import numpy as np
from numpy.typing import NDArray

from molehill.signals.compute import Signals
from molehill.storage.derived_store import DerivedReader

Arrays = dict[str, NDArray[Any]]  # keyed by graph input name; the first axis is the sample
Index = NDArray[np.integer]

# A name that ends in +past replaces the name without that suffix while `methods.own_past` is on.
INPUTS = {
    "day": "molehill.detectors.daily_features:DAY_SO_FAR",
    "day+past": "molehill.detectors.daily_features:DAY_AND_PAST",
    "person-day": "molehill.detectors.daily_features:PERSON_DAY",
    "person-day+past": "molehill.detectors.daily_features:PERSON_DAY_AND_PAST",
    "sessions": "molehill.detectors.sequences.inputs:SESSIONS",
    "sessions+past": "molehill.detectors.sequences.inputs:SESSIONS_AND_PAST",
    "graphs": "molehill.detectors.sequences.inputs:GRAPHS",
    "graphs+past": "molehill.detectors.sequences.inputs:GRAPHS_AND_PAST",
    "events": "molehill.detectors.sequences.inputs:EVENTS",
    "events+past": "molehill.detectors.sequences.inputs:EVENTS_AND_PAST",
}


@dataclass(frozen=True)
class Samples:
    rows: Index  # for each sample, its row of `signals.hours`; an hour may have several samples, or none
    build_batch: Callable[[Index], Arrays]  # builds only the samples at the given indices, to limit memory use


@dataclass(frozen=True)
class InputSpec:
    build_samples: Callable[[DerivedReader, Signals], Samples]  # a sample has no data from after its hour
    mask_signals: Callable[[Arrays, list[int]], Arrays]  # returns a copy without the signals at those indices
    lookback_days: int = 0  # how many earlier days an alert's reasons cover


def load_input_spec(name: str) -> InputSpec:
    input_spec: InputSpec = resolve_name(INPUTS[name])
    return input_spec


def concat_arrays(batches: Iterable[Arrays]) -> Arrays:
    batch_list = list(batches)
    return {name: np.concatenate([batch[name] for batch in batch_list]) for name in batch_list[0]}


def select_samples(arrays: Arrays, selection: Index | NDArray[np.bool_] | slice) -> Arrays:
    return {name: array[selection] for name, array in arrays.items()}
