"""Accumulate evidence over a person's active days, so that it persists across nights, weekends and leave."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from molehill.detectors.onnx_model import Matrix
from molehill.risk.cases import CASE_COOLDOWN
from molehill.risk.decay import HALF_LIFE_HOURS, WATCH

IntArray = NDArray[np.integer]


@dataclass(frozen=True)
class EvidenceState:
    """The evidence that each person carries over to their next active day. Days are counted from 1970-01-01."""

    evidence: Matrix  # person by signal
    since: NDArray[np.int32]  # the day on which each value began to accumulate
    day: NDArray[np.int32]  # the person's last active day

    @classmethod
    def create_empty(cls, person_count: int, signal_count: int) -> Self:
        shape = person_count, signal_count
        return cls(np.zeros(shape, np.float32), np.zeros(shape, np.int32), np.zeros(person_count, np.int32))

    def to_columns(self, detector_name: str) -> list[pl.Series]:
        """Return the arrays as state columns named `{detector_name}.{field}`."""
        return [pl.Series(f"{detector_name}.{field_name}", values) for field_name, values in vars(self).items()]

    def restore(self, state: pl.DataFrame, detector_name: str) -> None:
        """Fill the first `len(state)` rows from the columns that `to_columns` stored in `state`."""
        for field_name, values in vars(self).items():
            if (name := f"{detector_name}.{field_name}") in state.columns:
                values[: len(state)] = state[name].to_numpy()


@dataclass(frozen=True)
class PriorAlerts:
    """Earlier alerts. Evidence decays more slowly than risk, so unless reset it would contribute to the next case."""

    person_index: IntArray
    day: IntArray  # in UTC, so it may differ by one from the person's local day
    calibration: Callable[[Matrix], Matrix]

    def reset_alerted_evidence(self, evidence_state: EvidenceState, today: int, people: IntArray) -> None:
        """Zero the evidence of `people` that began no later than an alert, once it no longer keeps that case open."""
        is_old = (self.day < today - CASE_COOLDOWN.days) & np.isin(self.person_index, people)
        last_alert_day = np.full(len(evidence_state.day), -2)
        np.maximum.at(last_alert_day, self.person_index[is_old], self.day[is_old])
        person_index = np.unique(self.person_index[is_old])
        evidence = evidence_state.evidence[person_index]
        if (
            is_alerted := (evidence_state.since[person_index] <= last_alert_day[person_index, None] + 1)
            & (evidence > 0)
        ).any():
            decay = np.exp2((evidence_state.day[person_index] - today - 1) * 24 / HALF_LIFE_HOURS)
            is_closed = self.calibration(evidence) * decay < WATCH
            evidence_state.evidence[person_index] = np.where(is_alerted & is_closed[:, None], 0, evidence)


def accumulate_evidence(
    evidence_state: EvidenceState,
    evidence: Matrix,
    person_index: IntArray,
    day: IntArray,
    half_life_days: float,
    prior_alerts: PriorAlerts | None = None,
) -> tuple[Matrix, NDArray[np.int32]]:
    """Return, for each person-day of `evidence`, the evidence carried into it and the day on which that began.

    `evidence_state` is advanced past these days, in place.
    """
    carryover, since = np.zeros_like(evidence), np.empty(evidence.shape, np.int32)
    for today in np.unique(day).tolist():
        rows = np.flatnonzero(day == today)
        people = person_index[rows]
        if half_life_days:
            if prior_alerts:
                prior_alerts.reset_alerted_evidence(evidence_state, today, people)
            carryover[rows] = (
                evidence_state.evidence[people]
                * np.exp2((evidence_state.day[people] - today) / half_life_days)[:, None]
            )
        since[rows] = np.where(carryover[rows] > 0, evidence_state.since[people], today)
        evidence_state.evidence[people] = np.maximum(carryover[rows] + evidence[rows], 0)
        evidence_state.since[people], evidence_state.day[people] = since[rows], today
    return carryover, since
