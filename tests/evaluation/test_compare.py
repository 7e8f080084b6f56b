import json

import polars as pl
import pytest

from molehill.config.models import PrivacySettings
from molehill.errors import InputError
from molehill.evaluation.backtest import run_backtest
from molehill.evaluation.compare import build_variants, compare_detectors
from molehill.evaluation.ranking_metrics import (
    assign_folds,
    bootstrap_average_precision,
    compute_p_values,
    compute_ranking_metrics,
)
from support.labeled_dataset import ATTACK_NIGHTS, INSIDER, LIVE_FROM, build_labeled_dataset, generate_events
from support.permissions import list_exposed_paths


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("planted")
    generate_events().write_parquet(directory / "events.parquet")
    test_period_label = f"{INSIDER},{ATTACK_NIGHTS[0]:%Y-%m-%d},{ATTACK_NIGHTS[-1]:%Y-%m-%d %H:%M},exfiltration\n"
    (directory / "labels.csv").write_text(
        build_labeled_dataset().labels.write_csv(datetime_format="%Y-%m-%d %H:%M") + test_period_label
    )
    return directory


def test_a_detector_and_its_sweep_are_graded_on_a_held_out_insider(input_directory, tmp_path):
    privacy = PrivacySettings(pseudonyms=True, key="k" * 32)  # the labels have cleartext names and must still match
    settings = build_labeled_dataset().settings("xgboost", labels=input_directory / "labels.csv", privacy=privacy)
    table = compare_detectors(
        [input_directory / "events.parquet"], LIVE_FROM, tmp_path, settings, ["k=40"], fold_count=2
    )

    assert table["detector"].to_list() == ["xgboost", "xgboost k=40"]
    assert table["of"].to_list() == [1, 1]
    assert table["caught"].to_list() == [1, 0]
    assert table["day AP"][0] == table["folds AP"][0] == 1
    assert pl.read_csv(tmp_path / "comparison.csv").shape == table.shape
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")
    assert list_exposed_paths(tmp_path) == []


@pytest.mark.parametrize("detector", ["burst", "random-forest"])
def test_every_explainer_ranks_an_injected_signal_first(input_directory, tmp_path, detector):
    settings = build_labeled_dataset().settings(detector, labels=input_directory / "labels.csv")
    if detector == "burst":  # the labeled people would raise its threshold
        settings = settings.model_copy(update={"budget": type(settings.budget)(false_alerts_per_week=200)})
    run_backtest([input_directory / "events.parquet"], LIVE_FROM, tmp_path, settings, explain=True)

    assert list_exposed_paths(tmp_path) == []
    explanations = json.loads((tmp_path / "explanations.json").read_text())
    alert = next(alert for alert in explanations["alerts"] if alert["person"] == INSIDER)
    for weights in (alert["shap"], alert["lime"], *explanations["detectors"][detector].values()):
        assert next(iter(weights)).startswith(("usb", "unusual_hour"))


def test_metrics_match_manually_computed_values():
    days = pl.DataFrame({"person": list("abcd"), "day": 0, "score": [90.0, 60, 40, 5], "positive": [True, False] * 2})
    metrics = compute_ranking_metrics(days, allowed_alerts=0)

    assert (metrics["day AUROC"], metrics["day MCC"], metrics["MRR"]) == (0.75, 0, 0.75)
    assert metrics["day AP"] == pytest.approx((1 + 2 / 3) / 2)
    assert metrics["above the budget's false people"] == 1
    assert compute_p_values(days, resampled := bootstrap_average_precision(days), days, resampled) == {
        "p AP": 1,
        "p ranks": 1,
    }
    assert assign_folds(days, pl.Series("person", ["y", "z"]), 2) == [["y", "b", "a"], ["z", "d", "c"]]


@pytest.mark.parametrize(
    ("sweep", "expected_error"), [("k", "expected KEY=1,2,3"), ("k=0", "'0'"), ("alpha=1", "only to lstm-ae")]
)
def test_an_invalid_sweep_is_rejected_before_any_run(sweep, expected_error):
    with pytest.raises(InputError, match=expected_error):
        build_variants(build_labeled_dataset().settings("burst"), [sweep])
