"""The examples in docs/api.md run, and the API behaves as that page documents."""

import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from types import ModuleType

import pandas as pd
import polars as pl
import pytest
from pandas.testing import assert_frame_equal

import molehill
from molehill.demo.output import serialize_events
from molehill.detectors import registry
from support import manual

PAGE = manual.ROOT / "docs/api.md"
SINCE = datetime(2026, 10, 4, tzinfo=UTC)


@pytest.fixture(scope="module")
def example_namespace(tmp_path_factory):
    """Run the page's examples and return their namespace, with each example's result under `results`."""
    namespace = {"results": [], "directory": tmp_path_factory.mktemp("api")}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(namespace["directory"])
        patch.setattr(registry, "_registered_learners", {})
        manual.run_molehill(*manual.get_block_commands(PAGE)[0])
        for code in manual.get_code_blocks(PAGE, "python"):
            if code.startswith("# my_detectors.py"):
                patch.setitem(sys.modules, "my_detectors", module := ModuleType("my_detectors"))
                exec(code, vars(module))
            else:
                exec(code, namespace)
                namespace["results"].append(namespace["result"])
    return namespace


@pytest.fixture
def examples(example_namespace, monkeypatch):
    """Return the examples' namespace, and change to the directory that their relative paths refer to."""
    monkeypatch.chdir(example_namespace["directory"])
    return example_namespace


def assert_results_equal(actual, expected):
    assert_frame_equal(actual.alerts, expected.alerts)
    assert_frame_equal(
        *(result.risk.sort_values(["@timestamp", "user.name"], ignore_index=True) for result in (actual, expected))
    )
    assert_frame_equal(actual.tally, expected.tally)


def test_scoring_a_frame_with_a_saved_bundle_matches_the_backtest(examples):
    backtest, scored, _ = examples["results"]
    assert len(backtest.alerts) and backtest.tally["events"].sum() == len(examples["events"])
    assert_results_equal(scored, backtest)


def test_a_custom_detectors_bundle_scores_nested_and_shuffled_events_without_its_code(examples):
    trained = examples["results"][-1]
    assert [entry.name for entry in trained.bundle.manifest.detectors] == ["burst", "drift", "pca"]
    rows = [json.loads(line) for line in serialize_events(pl.from_pandas(examples["events"]))]
    for row in rows[::2]:
        row["event"]["action"] = [row["event"]["action"]]  # ECS allows one value or a list
    nested = pd.DataFrame(rows).sample(frac=1, random_state=0)
    nested.index = pd.to_datetime(nested.pop("@timestamp")).dt.tz_convert("Asia/Tokyo")
    assert_results_equal(molehill.score(nested, since=SINCE, bundle=trained.bundle, config=examples["config"]), trained)
    assert "@timestamp" not in nested


def test_a_bundle_trained_on_the_scoring_period_is_rejected(examples):
    with pytest.raises(molehill.InputError, match="was trained until 2026-10-04"):
        molehill.score(examples["events"], since=SINCE - timedelta(1), bundle="trial/bundle")


def test_without_alerts_the_frame_keeps_its_columns(examples):
    bundle, event_counts = examples["result"].bundle, pl.from_pandas(examples["result"].tally)
    alerts = molehill.Result.from_outputs([], pl.DataFrame(), event_counts, bundle).alerts
    assert alerts.empty and alerts["@timestamp"].dtype == examples["result"].alerts["@timestamp"].dtype
    assert all(f"`{column}`" in PAGE.read_text() for column in alerts)


NAIVE_TIME = SINCE.replace(tzinfo=None)
SINGLE_EVENT = pd.DataFrame({"@timestamp": [SINCE]})


@pytest.mark.parametrize(
    ("events", "arguments", "expected_error"),
    [
        (pd.DataFrame({"@timestamp": [None, NAIVE_TIME]}), {}, "2026-10-04 00:00:00, which has no time zone"),
        (pd.DataFrame({"@timestamp": [SINCE, NAIVE_TIME]}), {}, "has no time zone"),
        (pd.DataFrame({"@timestamp": [NAIVE_TIME]}, dtype="timestamp[us][pyarrow]"), {}, "has no time zone"),
        (pd.DataFrame({"@timestamp": [NAIVE_TIME]}).set_index("@timestamp"), {}, "has no time zone"),
        (SINGLE_EVENT, {"since": NAIVE_TIME}, "since is datetime.* must be a datetime with a time zone"),
        (SINGLE_EVENT, {"since": "2026-10-04"}, "since is '2026-10-04'"),
        (pd.DataFrame({"time": [SINCE]}), {}, "no column @timestamp; it has time"),
        (pd.concat([SINGLE_EVENT, SINGLE_EVENT], axis=1), {}, "column @timestamp twice"),
        (pd.concat({"event": SINGLE_EVENT}, axis=1), {}, "join their levels with dots"),
        (SINGLE_EVENT, {"bundle": "nowhere"}, "nowhere is not a bundle"),
        (pl.DataFrame(), {}, "must be a pandas frame"),
        (SINGLE_EVENT, {"config": {"budgt": 1}}, "budgt is an unknown key; did you mean budget"),
        (SINGLE_EVENT, {"config": {"detectors": "pcb"}}, "no detector named 'pcb'"),
        (SINGLE_EVENT[:0], {}, "There is no activity"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(events, arguments, expected_error):
    with pytest.raises(molehill.InputError, match=expected_error):
        molehill.score(events, **{"since": SINCE} | arguments)


@pytest.mark.parametrize(
    ("name", "learner", "expected_error"),
    [
        ("burst", molehill.Learner("day", print), "one of Molehill's own"),
        ("../up", molehill.Learner("day", print), "cannot name a detector"),
        ("mine", print, "must be a molehill.Learner"),
        ("mine", molehill.Learner("week", print), "reads 'week'"),
    ],
)
def test_an_invalid_detector_is_rejected_at_registration(name, learner, expected_error):
    with pytest.raises(molehill.InputError, match=expected_error):
        molehill.add_detector(name, learner)


def test_importing_molehill_loads_no_numeric_library():
    code = "import molehill, sys; assert 'score' in dir(molehill); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "pandas", "polars", "pyarrow", "onnxruntime", "pydantic"} & set(loaded)
    assert all(getattr(molehill, name) for name in molehill.__all__)
