import json
import random
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from molehill.detectors.labels import Incident, read_incidents
from molehill.reporting.grading import grade_alerts


@pytest.fixture
def grade_incident(make_alert, get_day):
    """Return a function that grades alerts (name, day) against ann's incident, from noon of day 20 to day 22."""

    def graded(*alerts, scenario="Copying", until=30):
        incident = Incident(scenario, "ann", get_day(20.5), get_day(22), {"bob": get_day(21)})
        return grade_alerts([make_alert(*item) for item in alerts], [incident], get_day(0), get_day(until))

    return graded


@pytest.mark.parametrize(("day_", "caught"), [(19.99, 0), (20, 1), (23, 1), (23.01, 0)])
def test_an_alert_counts_from_the_first_day_until_a_day_after_the_last_activity(grade_incident, day_, caught):
    result = grade_incident(("ann", day_))
    assert (len(result.detected), len(result.false_alerts)) == (caught, 1 - caught)


def test_only_certs_first_scenario_counts_alerts_from_two_weeks_before(grade_incident):
    assert grade_incident(("ann", 6), scenario="1").detected
    assert not grade_incident(("ann", 6), scenario="2").detected


def test_a_third_alert_on_one_incident_is_a_false_positive(grade_incident):
    result = grade_incident(("ann", 22), ("ann", 21), ("ann", 21.5))
    assert [alert["event"]["id"] for alert in result.false_alerts] == ["ann-22"]
    assert result.median_delay == timedelta(hours=12)


def test_an_account_that_was_taken_over_counts_from_the_first_logon(grade_incident):
    result = grade_incident(("bob", 20.9), ("bob", 22.5))
    assert (len(result.false_alerts), result.in_time_count, result.detected[0].is_victim_only) == (1, 0, True)


def test_an_incident_that_ends_after_the_period_gives_no_result_and_no_false_positive(grade_incident):
    result = grade_incident(("ann", 21), until=21.5)
    assert (result.incident_results, result.false_alerts) == ([], [])


@pytest.mark.parametrize("seed", range(5))
def test_grades_agree_with_the_reference_grader(shared, tmp_path, make_alert, seed):
    corpus, rng = shared / "data" / "cert-population", random.Random(seed)
    incidents = read_incidents(corpus)
    hours = [
        (
            name,
            rng.choice([item.start, item.end]).replace(minute=0, second=0)
            + timedelta(hours=rng.randint(-max_lead_hours, 40)),
        )
        for item in incidents
        for name in [item.person, *item.accounts, "nobody"]
        for max_lead_hours in rng.choices([30, 400], k=rng.randrange(5))
    ]
    alerts = [make_alert(name, 0) | {"@timestamp": timestamp.isoformat()} for name, timestamp in hours]
    (tmp_path / "alerts").write_text("\n".join(map(json.dumps, alerts)))
    command = [shared / "bin" / "judge", tmp_path / "alerts", corpus, "--from", "2010-06-01", "--to", "2010-12-01"]
    expected = json.loads(subprocess.check_output([sys.executable, *command]))
    result = grade_alerts(alerts, incidents, datetime(2010, 6, 1, tzinfo=UTC), datetime(2010, 12, 1, tzinfo=UTC))
    actual = {
        "incidents": len(result.incident_results),
        "caught": len(result.detected),
        "in_time": result.in_time_count,
        "named_only_the_victim": sum(finding.is_victim_only for finding in result.incident_results),
        "by_scenario": {name: f"{caught}/{total}" for name, (caught, total) in result.counts_by_scenario.items()},
        "false_alerts": len(result.false_alerts),
        "median_delay_days": round(result.median_delay / timedelta(1), 1),
    }
    assert actual == {key: expected[key] for key in actual}
