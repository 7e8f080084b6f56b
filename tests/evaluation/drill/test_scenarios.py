import re
from pathlib import Path

import pytest

from molehill.errors import InputError
from molehill.evaluation.drill.scenario import load_scenarios

VALID_SCENARIO = """
title: Prints a lot
source: Our own audit
attack: [T1052]
days: 2
needs: [print]
scenes:
  - acts: [{do: print, count: 50}]
"""


def test_every_attack_type_has_a_sudden_and_a_slow_scenario():
    scenarios = load_scenarios()
    for kind in ("usb", "cloud", "mail", "print", "repos", "sabotage", "privilege", "snooping", "stolen"):
        assert {scenario.is_slow for scenario in scenarios if scenario.name.startswith(kind)} == {True, False}, kind
    assert any(phase.creeps for scenario in scenarios for phase in scenario.scenes)


def test_the_manual_lists_every_scenario():
    manual = (Path(__file__).parents[3] / "docs/drills.md").read_text()
    assert [scenario.name for scenario in load_scenarios() if f"`{scenario.name}`" not in manual] == []


def test_custom_scenarios_extend_the_built_in_ones_and_override_them_by_name(tmp_path):
    for name in ("ours.yml", "usb-slow.yaml"):
        (tmp_path / name).write_text(VALID_SCENARIO)
    scenarios = {scenario.name: scenario for scenario in load_scenarios([tmp_path])}
    assert len(scenarios) == len(load_scenarios()) + 1
    assert scenarios["ours"].title == scenarios["usb-slow"].title == "Prints a lot"


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "expected_error"),
    [
        ("do: print", "do: fax", "scenes.1.acts.1.do is 'fax': it must be one of logon"),
        ("count: 50", "count: -1", "scenes.1.acts.1.count is '-1'"),
        ("count: 50", "cuont: 50", "scenes.1.acts.1.cuont"),
        ("T1052", "1052", "attack.1 is '1052'"),
        ("needs: [print]", "needs: [web]", "needs lists web, which occurs in no scene"),
        ("- acts", "- first: 3\n    acts", "scene 1 must lie within days 1 to 2"),
        ("source: Our own audit", "", "source: Field required"),
        ("days: 2", "days: 2\ndays: 3", "days is given twice"),
    ],
)
def test_an_invalid_scenario_is_rejected_with_its_file_and_key(tmp_path, valid_text, invalid_text, expected_error):
    (tmp_path / "ours.yaml").write_text(VALID_SCENARIO.replace(valid_text, invalid_text))
    with pytest.raises(InputError, match=f"ours.yaml.*{re.escape(expected_error)}"):
        load_scenarios([tmp_path])


def test_an_unknown_scenario_or_a_missing_directory_is_rejected(tmp_path):
    with pytest.raises(InputError, match="no story 'usb'; choose from"):
        load_scenarios(names=["usb"])
    with pytest.raises(InputError, match="not a directory with story files"):
        load_scenarios([tmp_path / "absent"])
