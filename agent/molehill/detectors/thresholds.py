"""Convert a false-alert budget into a threshold. History has few exceedances or none, so its tail is fitted."""

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import boxcox

from molehill.detectors.base import EvidenceDetectorSpec
from molehill.detectors.onnx_model import Matrix
from molehill.signals.catalog import SIGNALS
from molehill.signals.periods import OLDER_DAYS, OLDER_LAG

TYPICAL_ALERT_RATE = 1 / 4000
TAIL_SHAPE = 0.25  # fixed: a history has too few peaks to estimate it, and real tails are heavier than exponential
MATURE_DAYS = 100
GROWTH_MARGIN = 0.4
MARGIN_BY_HISTORY_DAYS = {28: 1, MATURE_DAYS: 0.1, OLDER_DAYS + OLDER_LAG: 0}  # fraction of GROWTH_MARGIN
BULK_FRACTIONS = 0.12, 0.03  # upper fractions of peaks; between them, benign people far outnumber insiders
IS_HIGH_HARM = np.array([signal.harm >= 1 and not signal.duty for signal in SIGNALS.values()])

Peaks = NDArray[np.floating]


def find_episode_peaks(days: pl.DataFrame, evidence: Matrix, episode_days: int) -> pl.DataFrame:
    """Return each person's maximum `level` in every period of `episode_days`.

    `days` has `who`, `day` and `level`. The result's `is_high_harm` describes the strongest signal.
    """
    period_index = (pl.col("day").max() - pl.col("day")) // episode_days
    days = days.with_columns(is_high_harm=pl.Series(IS_HIGH_HARM[evidence.argmax(axis=1)]), period_index=period_index)
    return (
        days.sort("level", "is_high_harm")
        .unique(["who", "period_index"], keep="last")
        .select("who", "level", "is_high_harm")
    )


def fit_threshold(
    spec: EvidenceDetectorSpec, peaks: pl.DataFrame, person_weeks: float, rate: float, history_days: int
) -> float:
    """Return the level that is exceeded `rate` times per person-week, estimated from `history_days` of `peaks`.

    With little history, the result stays close to or above a typical organization's threshold. A margin is added where
    levels will rise later: in a short history, as baselines narrow, and where accumulated evidence has a much heavier
    tail than its bulk predicts, which results from lasting changes such as new roles.
    """
    allowed_count, levels = person_weeks * rate, peaks["level"].to_numpy()
    maturity = min(1, history_days / MATURE_DAYS) ** 2
    growth = np.interp(history_days, list(MARGIN_BY_HISTORY_DAYS), list(MARGIN_BY_HISTORY_DAYS.values()))
    typical = spec.typical_threshold + spec.typical_scale * np.log(TYPICAL_ALERT_RATE / rate)
    max_benign_level = max(extrapolate_quantile(levels, person_weeks * TYPICAL_ALERT_RATE), spec.typical_threshold)
    benign_peaks = exclude_peaks_above_gap(exclude_high_harm_outliers(peaks, max_benign_level), allowed_count, spec)
    if (tail := fit_tail(benign_peaks, allowed_count, TAIL_SHAPE * maturity)) is None:
        return max(float(typical), 1.0)
    tail_ratio = (
        tail[0] / max(extrapolate_quantile(levels, allowed_count), typical, 1) if spec.detector.half_life_days else 0
    )
    fitted = tail[0] * (1 + GROWTH_MARGIN * max(growth, np.interp(tail_ratio, [0.8, 1.1], [0, 1])))
    confidence = maturity * allowed_count / (allowed_count + 1)
    return max(float(fitted + (1 - confidence) * max(typical - fitted, 0)), 1.0)


def extrapolate_quantile(peaks: Peaks, allowed_count: float) -> float:
    """Return the level that `allowed_count` of `peaks` would exceed, extrapolated from the BULK_FRACTIONS quantiles."""
    low, high = np.quantile(peaks, 1 - np.array(BULK_FRACTIONS))
    steps = boxcox(BULK_FRACTIONS[0] * len(peaks) / allowed_count, TAIL_SHAPE) / boxcox(
        BULK_FRACTIONS[0] / BULK_FRACTIONS[1], TAIL_SHAPE
    )
    return float(low + (high - low) * steps)


def exclude_high_harm_outliers(peaks: pl.DataFrame, max_benign_level: float) -> Peaks:
    """Return the peak levels, without people who have a high-harm peak above `max_benign_level`.

    They are probable insiders and would inflate the threshold.
    """
    is_outlier = pl.col("is_high_harm") & (pl.col("level") > max_benign_level)
    return peaks.filter(~is_outlier.any().over("who"))["level"].to_numpy()


def exclude_peaks_above_gap(peaks: Peaks, allowed_count: float, spec: EvidenceDetectorSpec) -> Peaks:
    """Return `peaks` in descending order, without those above a gap far beyond the typical threshold.

    A benign tail has no gap, so such peaks are probable insiders, whatever their signal.
    """
    ranked = np.sort(peaks)[::-1]
    top_peaks = ranked[: get_tail_size(peaks, allowed_count) + 1]
    gaps = np.flatnonzero(top_peaks[:-1] > 2 * np.maximum(top_peaks[1:], spec.typical_threshold))
    return ranked[gaps.max(initial=-1) + 1 :]


def get_tail_size(peaks: Peaks, allowed_count: float) -> int:
    return int(min(max(25, 10 * allowed_count), len(peaks) / 4))


def fit_tail(peaks: Peaks, allowed_count: float, shape: float = 0) -> tuple[float, float] | None:
    """Return the level that `allowed_count` of `peaks` exceed, and the tail's scale; None if there are too few.

    The tail is a generalized Pareto distribution with the given `shape`, where 0 is exponential.
    """
    tail_size = get_tail_size(peaks, allowed_count)
    if tail_size < 5:
        return None
    top_peaks = np.sort(peaks)[::-1][: tail_size + 1].astype(float)
    excess = top_peaks[:-1] - top_peaks[-1]
    scale = np.minimum(excess, 5 * np.median(excess)).mean()  # so that one peak cannot inflate it
    return top_peaks[-1] + scale * (1 - shape) * boxcox(tail_size / allowed_count, shape), scale
