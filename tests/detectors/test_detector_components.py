"""Labels, the registry, the consecutive policy, and signals that may not alert alone."""

import json
import sys
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest

from molehill.alerts.feature_attribution import AttributionInput, compute_shap_values
from molehill.alerts.risk_documents import encode_risk_document
from molehill.config.models import EscalationSettings
from molehill.detectors.bundle import DetectorSpec, FittedDetector
from molehill.detectors.burst import BURST
from molehill.detectors.calibration import build_calibration, fit_learner_calibration
from molehill.detectors.daily_features import hash_person_names
from molehill.detectors.inference import SUPPORTING_COLUMNS, DetectorInput, compute_hourly_scores
from molehill.detectors.inputs import Samples, load_input_spec
from molehill.detectors.labels import read_labels
from molehill.detectors.onnx_export import Graph
from molehill.detectors.registry import load_detector, normalize_detector_names
from molehill.errors import InputError
from molehill.pipeline.train import load_training_labels, train_bundle
from molehill.risk.cases import apply_consecutive_policy
from molehill.signals.catalog import SIGNALS
from support.labeled_dataset import INSIDER, build_labeled_dataset

USB_INDEX, JOB_SITES_INDEX = list(SIGNALS).index("usb_connects"), SUPPORTING_COLUMNS[0]


def test_labels_accept_a_title_line_semicolons_and_local_dates(tmp_path):
    (path := tmp_path / "labels.csv").write_text("Cases\nPerson;Start;End\n\nAnn;30.01.2026 09:00;31.01.2026\n")
    start, end = datetime(2026, 1, 30, 8, tzinfo=UTC), datetime(2026, 1, 31, 22, 59, 59, 999999, tzinfo=UTC)
    assert read_labels(path, "Europe/Berlin").rows() == [("ann", start, end, "")]


@pytest.mark.parametrize(
    ("row", "expected_error"),
    [("ann,soon,2026-01-02", "2: 'soon' is no date"), ("ann,2026-01-03,2026-01-02", "before its start")],
)
def test_an_invalid_label_is_rejected_with_its_line_number(tmp_path, row, expected_error):
    (path := tmp_path / "labels.csv").write_text(f"person,start,end\n{row}\n")
    with pytest.raises(InputError, match=expected_error):
        read_labels(path, "UTC")


def test_only_a_supervised_detector_requires_labels():
    assert load_training_labels(build_labeled_dataset().settings("burst", "iforest"), pytest.fail).is_empty()
    with pytest.raises(InputError, match="xgboost is supervised, and there are no labels"):
        load_training_labels(build_labeled_dataset().settings("xgboost"))


def test_an_unknown_name_lists_all_and_a_missing_library_names_its_extra(monkeypatch):
    with pytest.raises(InputError, match="'forest'; choose from burst, drift, iforest"):
        normalize_detector_names(["Forest"])
    for module in ("xgboost", "xgboost.sklearn"):  # an earlier import may have cached the submodule
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "molehill.detectors.gradient_boosting", raising=False)
    with pytest.raises(InputError, match=r"molehill\[train\]"):
        load_detector("xgboost")


def test_job_sites_add_to_other_evidence_but_never_alert_alone():
    evidence = np.zeros((3, len(SIGNALS)), np.float32)
    evidence[:, JOB_SITES_INDEX], evidence[:, USB_INDEX] = 1000, [0, 1, 7]
    assert (build_calibration(BURST, 10, evidence)(evidence) >= 50).tolist() == [False, False, True]

    rows = np.pad(
        evidence * np.where(np.arange(len(SIGNALS)) == USB_INDEX, 1.4, 1).astype(np.float32), ((0, 0), (4, 0))
    )
    graph, levels = Graph(rows.shape[1]), np.linspace(0, 10, 400, dtype=np.float32)
    total = graph.export(graph("ReduceSum", "input", [1], keepdims=0), lambda rows: rows.sum(axis=1), rows)
    entry = DetectorSpec(name="sum", reads="day", half_life_days=0)
    learner = FittedDetector.from_models(
        entry, 0, total, fit_learner_calibration(levels, levels, 10, is_probability=False)[1]
    )
    detector_input = DetectorInput(
        load_input_spec("day"), Samples(np.arange(3), lambda indices: {"input": rows[indices]}), []
    )
    assert (compute_hourly_scores(learner, detector_input, 3) >= 50).tolist() == [False, False, True]


def test_shap_values_add_up_to_the_graphs_score():
    evidence = np.zeros((1, len(SIGNALS)), np.float32)
    evidence[0, [0, 3, USB_INDEX]] = 2, 4, 7
    scale = build_calibration(BURST, 10, evidence)
    values = compute_shap_values(
        AttributionInput.from_evidence(FittedDetector.from_models(BURST.detector, 10, scale, scale), evidence)
    )
    assert next(iter(values)) == "usb_connects"
    assert sum(values.values()) == pytest.approx(scale(evidence)[0], abs=0.01)


@pytest.mark.parametrize("split_index", range(1, 8))
def test_the_consecutive_counter_resets_and_persists_across_steps(split_index):
    hours = pl.DataFrame({"person": "ann", "score": [90.0, 90, 10, 66, 66, 66, 99, 99]})
    policy = EscalationSettings(policy="consecutive")
    first_step, state = apply_consecutive_policy(hours[:split_index], pl.DataFrame(), policy)
    combined = pl.concat([first_step, apply_consecutive_policy(hours[split_index:], state, policy)[0]])
    assert combined["due"].to_list() == [False] * 5 + [True] * 3
    assert combined["status"].to_list() == ["Trusted"] * 7 + ["High Risk"]


def test_fused_detectors_under_the_consecutive_policy_alert_at_the_third_hour_and_publish_a_status():
    dataset = build_labeled_dataset()
    settings = dataset.settings("burst", "xgboost", escalation={"policy": "consecutive", "windows": 3})
    bundle = train_bundle(
        derived_store := dataset.derived_store(settings),
        dataset.training_period,
        settings,
        dataset.cases,
        dataset.labels,
    )
    alerts, risk = dataset.backtest(derived_store, bundle)

    assert [alert["@timestamp"][11:13] for alert in alerts if alert["user"]["name"] == INSIDER][:1] == ["04"]
    assert risk.filter(pl.col("molehill.status") == "High Risk")["user.name"].unique().to_list() == [INSIDER]
    document = json.loads(dataset.get_risk(derived_store).select(encode_risk_document("people", "bundle")).item(0, 0))
    assert document["molehill"]["status"] == "Trusted"


def test_configured_traits_raise_the_evidence_and_appear_in_the_alert(tmp_path):
    dataset = build_labeled_dataset()
    (path := tmp_path / "traits.csv").write_text("user_id,O\nP00,90\n" + "".join(f"P{n},2{n}\n" for n in range(10, 20)))
    settings = dataset.settings("streams", methods={"traits": {"psychometric": path}, "own_past": False})
    bundle = train_bundle(
        derived_store := dataset.derived_store(settings), dataset.training_period, settings, dataset.cases
    )
    day = {
        "input": np.zeros((2, 4 + len(SIGNALS)), np.float32),
        "person": hash_person_names(pl.Series([INSIDER, "p15"])),
    }
    outlier_level, typical_level = bundle.detectors[0].evidence(day)

    assert outlier_level > typical_level + 5
    assert "psychometric record" in dataset.backtest(derived_store, bundle)[0][0]["event"]["reason"]
