"""The context fields that make an alert self-contained."""

import pytest

from support.event_builder import EventBuilder

ALERT_DAY = 64


@pytest.fixture(scope="module")
def alerts(tmp_path_factory):
    builder = EventBuilder(days=67, zone="Europe/Berlin")
    for day in builder.list_weekdays(0, ALERT_DAY + 1):  # after which the web proxy's logs stop
        for number in range(30):
            builder.add_events(f"p{number}", day, 10, "web", url_domain="news.example")
    for day in builder.list_weekdays(0):
        builder.add_events("p9", day, 9, "logon", host_name="pc-p6")
    builder.add_exfiltration("p12", ALERT_DAY + 2, hour=14)
    builder.add_events("p3", ALERT_DAY - 1, 16, "logon", host_name="pc-p5")
    builder.add_exfiltration("p5", ALERT_DAY)
    builder.add_exfiltration("p6", ALERT_DAY)
    builder.add_events("p10", ALERT_DAY - 1, 16, "logon", host_name="pc-p11")
    builder.add_events("p10", ALERT_DAY, 17, "file_access", file_path="/team/plan.docx")
    builder.add_events("p11", ALERT_DAY, 18, "logon", host_name="pc-p10")
    builder.add_events("p6", ALERT_DAY, 2, "web", url_domain="drop.example")
    builder.add_events("p6", ALERT_DAY, 2, "file_access", file_path="/board/minutes/may.docx")
    builder.add_events(
        "p6", ALERT_DAY, 2, "email_sent", email_to_address="me@home.example", email_from_address="p6@corp.example"
    )
    builder.add_exfiltration("p7", ALERT_DAY + 1, hour=10, files=400)
    builder.add_events("p4", ALERT_DAY, 5, "logon", host_name="pc-p6")  # after p6's alert, as are the next two
    builder.add_events("p6", ALERT_DAY, 5, "web", url_domain="later.example")
    builder.add_events("p6", ALERT_DAY, 5, "repo_clone", user_domain="CORP", host_name="later")
    builder.rows = [  # and the last day is a holiday
        row
        for row in builder.rows
        if row["@timestamp"] < builder.get_time(ALERT_DAY + 2, 0) or row["user.name"] == "p12"
    ]
    result = builder.backtest(tmp_path_factory.mktemp("office"), kibana={"url": "https://kibana.example"})
    return {alert["user"]["name"]: alert for alert in reversed(result.alerts)}


def test_an_alert_includes_its_evidence_its_hosts_and_a_link_to_its_events(alerts):
    alert = alerts["p6"]
    new_entities = {entry["kind"]: entry["names"] for entry in alert["molehill"]["new"]}

    assert new_entities == {"sites": ["drop.example"], "folders": ["/board/minutes"], "recipients": ["me@home.example"]}
    assert alert["related"] == {"user": ["p6"], "hosts": ["pc-p6"]}
    assert "Done on pc-p6." in alert["event"]["reason"]
    assert "New sites: drop.example." in alert["event"]["reason"]
    assert 'user.name:"p6"' in alert["molehill"]["query"]
    assert alert["event"]["url"].startswith("https://kibana.example/s/molehill/app/discover#")
    assert "truncated" not in alert["molehill"]


def test_each_alert_of_an_hour_has_observed_baseline_and_peer_values_and_local_time(alerts):
    for alert in (alerts["p5"], alerts["p6"]):
        reasons = alert["molehill"]["reasons"]
        usb = next(reason for reason in reasons if reason["signal"] == "usb_files")
        assert (alert["event"]["start"], alert["event"]["end"]) == ("2026-10-06T00:00:00Z", "2026-10-06T01:00:00Z")
        assert (usb["seen"], usb["usual"], usb["peers"]) == (40, 0, 0)
        assert "between 02:00 and 03:00 Europe/Berlin on 2026-10-06" in usb["text"]
        assert sum(reason["share"] for reason in reasons) == pytest.approx(alert["event"]["risk_score"])


def test_a_possible_takeover_is_noted_after_another_user_s_logon_unless_they_share_the_host(alerts):
    alert = alerts["p5"]
    assert alert["related"] == {"user": ["p5", "p3"], "hosts": ["pc-p5"]}
    assert "other hands" in alert["message"]
    assert "p3 signed in on pc-p5, p5's own machine, between 16:00 and 17:00 Europe/Berlin" in alert["event"]["reason"]
    assert alerts["p6"]["molehill"]["other_hands"] == []


def test_a_visitor_s_alert_names_the_other_account_and_its_time_range_includes_the_visit(alerts):
    alert = alerts["p10"]
    assert alert["related"] == {"user": ["p10", "p11"], "hosts": ["pc-p10", "pc-p11"]}
    assert "the visit was to pc-p11 between 16:00 and 17:00 Europe/Berlin on 2026-10-05" in alert["event"]["reason"]
    assert alert["event"]["start"] <= "2026-10-05T14:00:00Z"


def test_an_alert_lists_absent_log_types_and_outages(alerts):
    at_night, in_outage = (alerts[name]["molehill"]["blind"] for name in ("p6", "p7"))
    assert "doors" in at_night["absent"]
    assert {"web", "files", "sign-ins"}.isdisjoint(at_night["absent"] + in_outage["absent"])
    assert (at_night["quiet"], in_outage["quiet"]) == ([], ["web"])
    assert alerts["p12"]["molehill"]["blind"]["quiet"] == [], "a holiday is not a coverage gap"


def test_an_alert_contains_no_data_from_a_later_hour(alerts):
    assert "repositories" in alerts["p6"]["molehill"]["blind"]["absent"]
    assert not any(text in str(alerts["p6"]) for text in ("later", "CORP", "p4"))
