import numpy as np
import polars as pl
import pytest
from scipy.stats import genpareto

from molehill.detectors.burst import BURST
from molehill.detectors.drift import DRIFT
from molehill.detectors.onnx_export import Graph
from molehill.detectors.thresholds import fit_threshold
from molehill.errors import MolehillError

ALERT_RATE = 1 / 4000


def compute_threshold(levels, weeks, days=150, method=BURST, is_high_harm=False):
    peaks = pl.DataFrame({"level": levels}).with_row_index("who").with_columns(is_high_harm=is_high_harm)
    return fit_threshold(method, peaks, weeks, ALERT_RATE, days)


@pytest.mark.parametrize("weeks", [2000, 100_000])
@pytest.mark.parametrize("shape", [0, 0.1])
def test_the_threshold_meets_the_budget_even_beyond_the_highest_peak(weeks, shape):
    rng, distribution = np.random.default_rng(0), genpareto(shape, scale=3)
    thresholds = [compute_threshold(distribution.rvs(weeks, random_state=rng), weeks) for _ in range(50)]
    assert 0.4 < distribution.sf(thresholds).mean() / ALERT_RATE < 1.3


def test_the_threshold_has_a_margin_until_baselines_have_their_full_length():
    levels = np.random.default_rng(0).exponential(3, 50_000)
    young, mature, full, older = (compute_threshold(levels, 100_000, days) for days in (30, 100, 148, 155))
    assert young > mature > full == older


def test_one_insider_in_the_history_barely_moves_the_threshold():
    peaks = np.random.default_rng(0).exponential(3, 5000)
    clean, contaminated = (compute_threshold(sample, 5000) for sample in (peaks, np.append(peaks, 500)))
    assert clean <= contaminated < clean * 1.1


def test_several_exfiltrations_in_a_short_history_do_not_raise_the_threshold():
    peaks = np.random.default_rng(0).exponential(1.5, 54)
    clean, contaminated = (compute_threshold(sample, 90, days=45) for sample in (peaks, np.append(peaks, [50] * 6)))
    assert contaminated == clean < 25


def test_many_outliers_in_the_history_raise_the_threshold_only_if_they_are_not_high_harm():
    rng = np.random.default_rng(0)
    peaks = rng.exponential(0.4, 2700)
    contaminated = np.append(peaks, np.linspace(6, 15, 20))
    clean, with_insiders = (
        compute_threshold(sample, 10_000, method=DRIFT, is_high_harm=True) for sample in (peaks, contaminated)
    )
    assert with_insiders < 1.1 * clean < 6
    assert compute_threshold(contaminated, 10_000, method=DRIFT) > 12


def test_an_export_that_differs_from_the_fitted_model_is_rejected():
    graph = Graph(3)
    with pytest.raises(MolehillError, match="differs from its fitted model"):
        graph.export(graph("Mul", "input", 2.0), lambda rows: rows * 2.1, np.ones((4, 3), np.float32))
