"""The registry of trainable detectors, by name. Each is imported only for training, since scoring needs none."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pkgutil import resolve_name

from molehill.detectors.base import EvidenceDetectorSpec, Learner
from molehill.errors import InputError
from molehill.storage.derived_store import Table


@dataclass(frozen=True)
class BuiltinDetector:
    """What must be known about a detector without importing it, which may need a training library."""

    import_path: str
    optional_tables: tuple[Table, ...] = ()  # the tables it reads that are only aggregated on demand


BUILTIN_DETECTORS = {
    "burst": BuiltinDetector("molehill.detectors.burst:BURST"),
    "drift": BuiltinDetector("molehill.detectors.drift:DRIFT"),
    "iforest": BuiltinDetector("molehill.detectors.outliers:IFOREST"),
    "lof": BuiltinDetector("molehill.detectors.outliers:LOF"),
    "streams": BuiltinDetector("molehill.detectors.streams:STREAMS"),
    "random-forest": BuiltinDetector("molehill.detectors.random_forest:RANDOM_FOREST"),
    "xgboost": BuiltinDetector("molehill.detectors.gradient_boosting:XGBOOST"),
    "mlp": BuiltinDetector("molehill.detectors.neural.mlp:MLP"),
    "ae-mlp": BuiltinDetector("molehill.detectors.neural.mlp:AE_MLP"),
    "autoencoder": BuiltinDetector("molehill.detectors.neural.autoencoder:AUTOENCODER", (Table.QUARTER_HOURS,)),
    "lstm-ae": BuiltinDetector("molehill.detectors.neural.lstm_ae:LSTM_AE", (Table.QUARTER_HOURS,)),
    "graphsage-lstm": BuiltinDetector("molehill.detectors.neural.graphsage_lstm:GRAPHSAGE_LSTM"),
    "transformer": BuiltinDetector("molehill.detectors.neural.transformer:TRANSFORMER", (Table.QUARTER_HOURS,)),
}
TRAINING_LIBRARIES = ("torch", "xgboost")
ENTRY_POINT_GROUP = "molehill.detectors"  # where installed packages declare their detectors
NAME_PATTERN = re.compile("[a-z][a-z0-9-]{0,39}")  # it becomes part of file names and of fields
DAILY_INPUTS = ("day", "person-day")  # the other inputs are for the networks, and are not public API

_registered_learners: dict[str, Learner] = {}


def add_detector(name: str, learner: Learner) -> None:
    """Register `learner` under `name` for the config's `detectors`, in this process. A repeated `name` replaces it."""
    if name in BUILTIN_DETECTORS:
        raise InputError(f"{name!r} is one of Molehill's own detectors; choose another name.")
    _registered_learners[name] = _validate_learner(name, learner)


def normalize_detector_names(names: list[str]) -> list[str]:
    """Return `names` in lower case without duplicates. Raise InputError for an unknown name."""
    requested = list(dict.fromkeys(name.strip().lower() for name in names))
    if external := [name for name in requested if name not in BUILTIN_DETECTORS]:
        known = dict.fromkeys(
            [*BUILTIN_DETECTORS, *_registered_learners, *sorted(entry_points(group=ENTRY_POINT_GROUP).names)]
        )
        if unknown := [name for name in external if name not in known]:
            raise InputError(f"There is no detector named {unknown[0]!r}; choose from {', '.join(known)}.")
    return requested


def get_optional_tables(names: Iterable[str]) -> set[Table]:
    """Return the optional tables that the detectors in `names` read. External detectors read none."""
    detectors = (BUILTIN_DETECTORS.get(name.strip().lower()) for name in names)
    return {table for detector in detectors if detector for table in detector.optional_tables}


def load_detector(name: str) -> EvidenceDetectorSpec | Learner:
    """Import and return the built-in, registered or installed detector `name`."""
    if name not in BUILTIN_DETECTORS:
        return _registered_learners.get(name) or _load_entry_point(entry_points(group=ENTRY_POINT_GROUP)[name])
    try:
        spec: EvidenceDetectorSpec | Learner = resolve_name(BUILTIN_DETECTORS[name].import_path)
    except ModuleNotFoundError as error:
        if (library := (error.name or "").partition(".")[0]) not in TRAINING_LIBRARIES:
            raise
        raise InputError(f"Training {name} needs {library}: pip install 'molehill[train]'") from None
    return spec


def _load_entry_point(entry_point: EntryPoint) -> Learner:
    try:
        return _validate_learner(entry_point.name, entry_point.load())
    except (ImportError, AttributeError) as error:
        raise InputError(f"The detector {entry_point.name} is declared as {entry_point.value}, but {error}.") from error


def _validate_learner(name: str, learner: object) -> Learner:
    if not NAME_PATTERN.fullmatch(name):
        raise InputError(f"{name!r} cannot name a detector; use a-z, then up to 39 of a-z, 0-9 and hyphens.")
    if not isinstance(learner, Learner):
        raise InputError(f"The detector {name} is a {type(learner).__name__}; it must be a molehill.Learner.")
    if learner.reads not in DAILY_INPUTS:
        raise InputError(f"The detector {name} reads {learner.reads!r}; choose from {', '.join(DAILY_INPUTS)}.")
    return learner
