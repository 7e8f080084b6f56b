"""The contract of every registered detector, on one small dataset. `-k NAME` selects one detector."""

import subprocess
import sys
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from molehill.detectors import onnx_export
from molehill.detectors.registry import BUILTIN_DETECTORS
from molehill.pipeline.score import Scorer
from molehill.pipeline.train import train_bundle
from support.labeled_dataset import ATTACK_NIGHTS, INSIDER, LABELED_NIGHTS, LIVE_FROM, build_labeled_dataset

DAY, HOUR = timedelta(days=1), timedelta(hours=1)


@pytest.fixture(scope="module", params=BUILTIN_DETECTORS)
def detector_run(request):
    """Train the detector once. Return its bundle, the models verified on export, and its backtest's alerts and risk."""
    dataset, exports, model_class = build_labeled_dataset(), [], onnx_export.Model
    settings = dataset.settings(request.param)
    derived_store = dataset.derived_store(settings)

    def record_model(content):
        exports.append(model_class(content))
        return exports[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnx_export, "Model", record_model)
        bundle = train_bundle(derived_store, dataset.training_period, settings, dataset.cases, dataset.labels)
    return bundle, exports, *dataset.backtest(derived_store, bundle)


def test_the_detector_alerts_on_an_injected_pattern_with_reasons(detector_run):
    _, _, alerts, risk = detector_run
    max_risk = risk.group_by("user.name").agg(pl.col("event.risk_score").max()).sort("event.risk_score")
    assert max_risk.filter(~pl.col("user.name").is_in(list(LABELED_NIGHTS)))["user.name"][-1] == INSIDER
    first_alert = next(alert for alert in alerts if alert["user"]["name"] == INSIDER)
    reasons = first_alert["molehill"]["reasons"]
    assert first_alert["@timestamp"] > f"{ATTACK_NIGHTS[0]:%Y-%m-%dT%H}"
    assert any(reason["signal"].startswith(("usb", "unusual_hour")) for reason in reasons)
    assert all(reason["seen"] > 0 and "peers" in reason["text"] for reason in reasons)
    assert np.isclose(sum(reason["share"] for reason in reasons), first_alert["event"]["risk_score"])
    assert len({alert["user"]["name"] for alert in alerts} - {INSIDER, *LABELED_NIGHTS}) <= 3


def test_the_graphs_of_the_bundle_are_created_by_verify_export(detector_run):
    bundle, exports, *_ = detector_run
    assert bundle.detectors[0].evidence in exports
    assert bundle.detectors[0].calibration in exports


def test_incremental_scoring_matches_the_backtests_risk_and_alerts(detector_run):
    bundle, _, alerts, risk = detector_run
    dataset, live_alerts = build_labeled_dataset(), []
    settings = dataset.settings(bundle.detectors[0].manifest.name)
    derived_store = dataset.derived_store(settings, LIVE_FROM)
    since = LIVE_FROM
    start_day = dataset.training_period.scored_since
    for block in dataset.training_period.list_blocks(derived_store, dataset.training_period.start, start_day):
        dataset.training_period.compute_block_signals(derived_store, block, dataset.cases)
    scorer = Scorer(derived_store, bundle, dataset.alert_builder, dataset.training_period.start, LIVE_FROM)
    for until in (ATTACK_NIGHTS[0] + HOUR, ATTACK_NIGHTS[0] + 2 * HOUR, ATTACK_NIGHTS[0] + 11 * HOUR, dataset.end):
        dataset.aggregate(derived_store, settings, since, until)
        for day in pl.date_range(start_day, until.date(), eager=True):
            live_alerts += scorer.score_days(day, day + DAY, live_alerts, since)
        live_risk = dataset.get_risk(derived_store)
        expected_risk = risk.filter(pl.col("@timestamp") <= until)
        assert_frame_equal(live_risk.select(risk.columns), expected_risk, check_row_order=False, abs_tol=0.11)
        since, start_day = until, until.date()
    assert [alert["event"]["id"] for alert in live_alerts] == [alert["event"]["id"] for alert in alerts]


def test_scoring_any_input_imports_no_training_library():
    code = """
import sys, molehill.pipeline.incremental
from molehill.detectors.inputs import INPUTS, load_input_spec
list(map(load_input_spec, INPUTS))
print(*{"onnx", "pandas", "shap", "sklearn", "torch", "xgboost"} & set(sys.modules))"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
