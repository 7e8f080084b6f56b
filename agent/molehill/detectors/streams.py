"""One Isolation Forest per log stream, combined into one level by a weighted sum."""

from pathlib import Path

import numpy as np
import polars as pl
from sklearn.ensemble import IsolationForest

from molehill.config.models import MethodSettings
from molehill.detectors.base import VALIDATION_ROW_COUNT, Examples, Learner
from molehill.detectors.daily_features import find_varying_columns, get_signal_index, hash_person_names
from molehill.detectors.inputs import Arrays, select_samples
from molehill.detectors.onnx_export import Graph, add_isolation_forest, verify_export
from molehill.detectors.onnx_model import Matrix, Model
from molehill.errors import InputError
from molehill.signals.catalog import SIGNALS
from molehill.sources.files.csv import read_table
from molehill.sources.files.streams import LINE_COLUMN

STREAM_WEIGHTS = {"logon": 1.2, "device": 1, "email": 1, "web": 1, "decoy": 1.8, "other": 1}
STREAM_WEIGHTS |= {"profile": 0.5, "psychometric": 0.6}
STREAM_BY_FAMILY = {
    **dict.fromkeys(["logon", "country", "time", "machine"], "logon"),
    **dict.fromkeys(["mail", "forwarding"], "email"),
    **dict.fromkeys(["web", "site", "leaving"], "web"),
    "device": "device",
    "decoy": "decoy",
}
PERSON_COLUMNS, NAME_COLUMNS = ("person", "user_id"), ("name", "employee_name", "email")


def fit_streams(examples: Examples, options: MethodSettings) -> Model:
    """Fit a forest per stream, its score scaled to 0..1 over `examples`. A stream without data has no weight."""
    rows = examples.arrays["input"]
    signal_streams = [STREAM_BY_FAMILY.get(signal.family, "other") for signal in SIGNALS.values()]
    streams: dict[str, list[int]] = {}
    for column in find_varying_columns(rows).tolist():
        signal = get_signal_index(column)
        streams.setdefault("logon" if signal is None else signal_streams[signal], []).append(column)
    weight_scale = 100 / sum(STREAM_WEIGHTS[stream] for stream in [*streams, *options.traits])
    graph, forests, terms, trait_tables = Graph(rows.shape[1]), [], [], []
    for stream, columns in streams.items():
        forest, scores = fit_and_score_forest(rows[:, columns])
        min_score, factor = scores.min(), weight_scale * STREAM_WEIGHTS[stream] / max(float(np.ptp(scores)), 0.01)
        forests.append((forest, columns, min_score, factor))
        score = add_isolation_forest(graph, graph("Gather", "input", columns, axis=1), forest)
        terms.append(graph("Mul", graph("Sub", score, min_score), factor))
    if options.traits:
        graph.add_keys("person")
    for stream, path in options.traits.items():
        trait_tables.append(table := compute_trait_scores(path, weight_scale * STREAM_WEIGHTS[stream]))
        lookup = {"keys_int64s": list(table), "values_floats": list(table.values()), "default_float": 0.0}
        terms.append(graph("LabelEncoder", "person", domain="ai.onnx.ml", **lookup))

    def compute_levels(arrays: Arrays) -> Matrix:
        total = sum(
            (-forest.score_samples(arrays["input"][:, indices]) - min_score) * scale
            for forest, indices, min_score, scale in forests
        )
        return np.asarray(
            total + np.array([sum(table.get(key, 0) for table in trait_tables) for key in arrays["person"]])
        )

    return verify_export(
        graph.finish((graph("Sum", *terms), ())),
        compute_levels,
        select_samples(examples.arrays, slice(VALIDATION_ROW_COUNT)),
    )


def fit_and_score_forest(rows: Matrix) -> tuple[IsolationForest, Matrix]:
    forest = IsolationForest(random_state=0).fit(rows)
    return forest, -forest.score_samples(rows)


def compute_trait_scores(path: Path, max_score: float) -> dict[int, float]:
    """Return each person's outlier score in the traits table at `path`, from 0 to `max_score`, by person hash.

    A text value is encoded as the number of people who have it.
    """
    table = read_table(path, PERSON_COLUMNS)
    people = table[next(name for name in PERSON_COLUMNS if name in table)].fill_null("").str.to_lowercase()
    traits = []
    for column in table.drop(LINE_COLUMN, *PERSON_COLUMNS, *NAME_COLUMNS, strict=False):
        numbers = column.str.replace(",", ".").cast(pl.Float64, strict=False)
        frequencies = column.to_frame().select(pl.len().over(column.name)).to_series()
        traits.append(numbers.fill_null(numbers.median()) if 0 < numbers.count() == column.count() else frequencies)
    if not traits or len(table) < 2:
        raise InputError(f"{path}: it needs at least two people, and a column of traits")
    scores = fit_and_score_forest(np.column_stack(traits))[1]
    scaled = max_score * (scores - scores.min()) / max(float(np.ptp(scores)), 0.01)
    return dict(zip(hash_person_names(people).tolist(), scaled.tolist(), strict=True))


STREAMS = Learner("person-day", fit_streams)
