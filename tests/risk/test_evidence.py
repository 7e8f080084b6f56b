"""Evidence is reset once an alert has reported it."""

from support.event_builder import EventBuilder


def test_alerted_evidence_does_not_count_toward_a_second_case_but_a_new_spike_alerts(tmp_path):
    builder = EventBuilder(days=56)
    for person, second_count in (("p1", 6), ("p2", 90)):
        builder.add_events(person, 36, 11, "print", 60)
        builder.add_events(person, 52, 11, "print", second_count)
    builder.remove_events("p1", 37, 52)  # evidence barely decays while the person is on leave
    alerts = builder.backtest(tmp_path, live_day=35).alerts

    actual = [(alert["user"]["name"], alert["molehill"]["reasons"][0]["days"]) for alert in alerts]
    assert actual == [("p1", 1), ("p2", 1), ("p2", 1)]
