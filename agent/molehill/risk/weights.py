"""Analysts' decisions as weights on evidence. Each weight applies only to hours from its `since` on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from molehill.activity import TIME_DTYPE
from molehill.detectors.onnx_model import Matrix
from molehill.risk.cases import FALSE_POSITIVE_SCHEMA
from molehill.risk.decay import ALERT, WATCH
from molehill.signals.catalog import SIGNALS

NEVER = datetime(9000, 1, 1, tzinfo=UTC)
MAX_SCORE = 99.9  # a score of 100 has no odds
WEIGHT_SCHEMA = pl.Schema(
    {
        "kind": pl.String(),
        "person": pl.String(),  # null for everybody
        "exempt": pl.List(pl.String()),  # people whom it does not cover: the operator who decided it
        "signals": pl.List(pl.String()),
        "since": TIME_DTYPE,
        "until": TIME_DTYPE,  # extended to the end of this local day, or that day's earlier activity would count again
        "ended": TIME_DTYPE,  # when it was undone or ceased to apply; takes effect immediately
        "factor": pl.Float64(),
        "judged": pl.Float64(),  # the highest score of the case that was a false positive; else 0
        "text": pl.String(),
    }
)


class Weight(NamedTuple):
    """A weight as it is listed on an alert."""

    kind: str
    factor: float
    text: str


@dataclass(frozen=True)
class Weights:
    table: pl.DataFrame = field(default_factory=WEIGHT_SCHEMA.to_frame)
    false_positive_alerts: pl.DataFrame = field(default_factory=FALSE_POSITIVE_SCHEMA.to_frame)

    def match_hours(self, hours: pl.DataFrame) -> pl.DataFrame:
        """Return one row for each `row` of `hours` and each weight that applies to it."""
        hour, hour_rows = pl.col("hour"), hours.lazy().select("row", "person", "hour", "clock")
        is_general = pl.col("person").is_null()
        personal, general = self.table.lazy().filter(~is_general), self.table.lazy().filter(is_general).drop("person")
        conditions = (
            hour >= pl.col("since"),
            hour < pl.col("ended"),
            hour - pl.duration(hours="clock") < pl.col("until"),
        )
        is_exempt = pl.col("exempt").list.contains(pl.col("person")).fill_null(False)
        matches = pl.concat([hour_rows.join(personal, on="person"), hour_rows.join(general, how="cross")])
        return matches.filter(*conditions, ~is_exempt).sort("row").collect()


@dataclass(frozen=True)
class AppliedWeights:
    """Weights resolved to hours. They do not stack: only the lowest below 1 and the highest above 1 apply."""

    matches: pl.DataFrame  # see Weights.match_hours
    rows: NDArray[np.uint32]  # indices of the hours that have a weight
    min_factors: Matrix  # for each of `rows` and each signal
    max_factors: Matrix
    dismissed_scores: Matrix  # for each of `rows`

    @classmethod
    def from_weights(cls, weights: Weights, hours: pl.DataFrame) -> Self | None:
        """Resolve `weights` to `hours`. Return None if no weight applies."""
        if weights.table.is_empty() or (matches := weights.match_hours(hours)).is_empty():
            return None
        rows = matches["row"].unique().sort().to_numpy()
        min_factors, max_factors = np.ones((2, len(rows), len(SIGNALS)), np.float32)
        dismissed_scores = np.zeros(len(rows), np.float32)
        for signals, factor, score, weight_rows in (
            matches.group_by("signals", "factor", "judged").agg("row").iter_rows()
        ):
            indices = np.searchsorted(rows, weight_rows)
            cells = np.ix_(indices, build_signal_mask(signals))
            min_factors[cells] = np.minimum(min_factors[cells], factor)
            max_factors[cells] = np.maximum(max_factors[cells], factor)
            dismissed_scores[indices] = np.maximum(dismissed_scores[indices], score)
        return cls(matches, rows, min_factors, max_factors, dismissed_scores)

    def get_carryover_evidence(self, evidence: Matrix, normal_evidence: Matrix) -> Matrix:
        """Return the evidence to carry over to the next day.

        Where a signal's weight is below 1, cap it at `normal_evidence`, so suppressed activity does not accumulate.
        """
        evidence, row_evidence = evidence.copy(), evidence[self.rows]
        evidence[self.rows] = np.where(self.min_factors < 1, np.minimum(row_evidence, normal_evidence), row_evidence)
        return evidence

    def apply_weights(
        self, evidence: Matrix, scores: Matrix, compute_scores: Callable[[Matrix], Matrix], *, accumulates: bool
    ) -> None:
        """Multiply `evidence` by the weights and recompute `scores`, in place.

        After a false-positive verdict, cap the score at `WATCH - 1`, or the other signals' score if higher, unless the
        weighted score exceeds the dismissed case's score or the other signals reach ALERT. The first exception does not
        apply to a detector that `accumulates`, since all its accumulated evidence predates the verdict.
        """
        evidence[self.rows] = weighted = evidence[self.rows] * self.min_factors * self.max_factors
        score = compute_scores(weighted)
        if self.dismissed_scores.any():
            other_scores = compute_scores(weighted * (self.min_factors == 1))
            is_repeat = (
                (self.dismissed_scores > 0)
                & (accumulates | (score.round(1) <= self.dismissed_scores))
                & (other_scores < ALERT)
            )
            score = np.where(is_repeat, np.minimum(score, np.maximum(other_scores, WATCH - 1)), score)
        scores[self.rows] = score

    def get_alert_weights(self, row: int, evidence_mask: NDArray[np.bool_]) -> tuple[Weight, ...]:
        """Return the weights of the hour at `row` that affect a signal in `evidence_mask`."""
        row_weights = self.matches.filter(row=row).sort("kind", "since", "text").select("signals", *Weight._fields)
        return tuple(
            dict.fromkeys(
                Weight(*values)
                for signals, *values in row_weights.rows()
                if evidence_mask[build_signal_mask(signals)].any()
            )
        )


def build_signal_mask(signals: list[str]) -> NDArray[np.bool_]:
    return np.isin(list(SIGNALS), signals)


def build_proportional_scorer(estimate: Matrix, scores: Matrix) -> Callable[[Matrix], Matrix]:
    """Return a function from weighted evidence to a learner's weighted `scores`.

    A learner has no evidence per signal, so its odds are scaled as another detector's would be if `estimate` were
    its evidence.
    """
    total, probability = estimate.sum(axis=1), np.minimum(scores, MAX_SCORE) / 100

    def compute_scores(weighted: Matrix) -> Matrix:
        ratio = np.divide(weighted.sum(axis=1), total, out=np.ones_like(total), where=total > 0)
        odds = probability / (1 - probability) * ratio**3
        return np.where(ratio == 1, scores, 100 * odds / (1 + odds)).astype(np.float32)

    return compute_scores
