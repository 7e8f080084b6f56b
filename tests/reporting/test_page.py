import re
from html import unescape

import pytest
from playwright.sync_api import sync_playwright

from molehill.detectors.labels import Incident
from molehill.reporting.backtest_report import format_backtest_summary, write_report
from molehill.reporting.html import build_risk_chart

MARKUP = '"><img src=x><b id="injected">{{ 7 * 7 }}</b></table>'


@pytest.fixture
def render_page_text(tmp_path):
    """Return a function that writes the report of a backtest result and returns its visible text."""

    def page(outcome):
        write_report(tmp_path / "report.html", outcome)
        body = (tmp_path / "report.html").read_text(encoding="utf-8").partition("<body>")[2]
        return " ".join(unescape(re.sub("<[^>]*>", " ", body)).split())

    return page


def test_alerted_people_are_listed_by_risk_before_near_misses(render_page_text, make_result, make_alert):
    text = render_page_text(
        make_result([make_alert("ann", 3, 55), make_alert("bob", 9, 80)], quiet=[("cy", 12), ("di", 49.9), ("ed", 0)])
    )
    assert re.findall(r"(\d+) (ann|bob|cy|di|ed) \d", text)[:4] == [
        ("80", "bob"),
        ("55", "ann"),
        ("49", "di"),
        ("12", "cy"),
    ]
    assert " ed " not in text


def test_two_alerts_of_one_case_share_a_chart_and_give_local_times(render_page_text, make_result, make_alert):
    text = render_page_text(
        make_result([make_alert("ann", 4, 90, case="c", sequence=2), make_alert("ann", 3, case="c")])
    )
    assert text.count("Pins mark alerts") == 1
    assert re.search("1 Thu 4 Jun 2026, 02:00 Europe/Berlin .* 2 Fri 5 Jun .* grew clearly worse", text)


def test_without_labels_no_alert_is_marked_as_a_false_positive(render_page_text, make_result, make_alert):
    assert "false" not in render_page_text(make_result([make_alert("ann", 3)])).lower()


def test_with_labels_the_page_and_summary_list_detections_misses_and_false_positives(
    render_page_text, make_result, make_alert, get_day, tmp_path
):
    incidents = [Incident("2", "ann", get_day(2), get_day(4), {}), Incident("2", "cy", get_day(4), get_day(6), {})]
    result = make_result([make_alert("ann", 3), make_alert("bob", 9)], incidents, quiet=[("cy", 31)])
    text = render_page_text(result)
    assert "missed cy Scenario 2 5 Jun 2026 to 7 Jun 2026 No alert; risk reached 31" in text
    assert "caught ann Scenario 2 3 Jun 2026 to 5 Jun 2026 24 hours after the first act" in text
    assert "Raised Account Alert 10 Jun 2026 bob" in text
    assert format_backtest_summary(result, tmp_path).splitlines() == [
        "Scored 3 people from 1 Jun 2026 to 1 Jul 2026.",
        "Raised 2 alerts on 2 people.",
        "Caught 1 of 2 known incidents (1 by the last act), with 1 false alert.",
        f"Report: {tmp_path / 'report.html'}",
    ]


def test_a_page_without_risk_reports_no_alerts_and_the_skipped_events(render_page_text, make_result):
    text = render_page_text(make_result(incidents=[], text="account"))
    assert "No alert was raised" in text
    assert "100,000 99.9% 1: no account" in text


def test_thousands_of_alerts_give_a_small_page_with_the_omitted_case_count(
    render_page_text, make_result, make_alert, tmp_path
):
    text = render_page_text(
        make_result([make_alert(f"p{number}", 1 + number % 28, 50 + number / 100) for number in range(3000)], [])
    )
    assert "leaves out 2,900 cases" in text
    assert " p2999 " in text
    assert (tmp_path / "report.html").stat().st_size < 600_000


def test_bidirectional_control_characters_are_escaped(render_page_text, make_result, make_alert):
    text = render_page_text(make_result([make_alert("ann", 3, text="plan\u202efdp.exe")]))
    assert "\u202e" not in text
    assert "plan\\u202efdp.exe" in text


def test_a_bar_shows_the_maximum_risk_of_the_hours_that_end_within_it(make_result, make_alert, get_day):
    risk = make_result(
        [make_alert("ann", 0.5, 70), make_alert("ann", 1, 60), make_alert("ann", 2.25, 55), make_alert("ann", 4, 99)]
    ).risk
    assert build_risk_chart(risk, get_day(0), get_day(3), max_bars=3).peaks.tolist() == [70, -1, 55]


def test_in_a_browser_markup_is_escaped_and_the_page_fits_a_mobile_viewport(
    chromium, make_result, make_alert, get_day, tmp_path
):
    alerts = [make_alert(MARKUP, 3, text=MARKUP), make_alert("n" * 300, 20, text="/path" * 200)]
    incidents = [Incident(MARKUP, MARKUP, get_day(2), get_day(4), {})]
    path = tmp_path / "report.html"
    write_report(path, make_result(alerts, incidents, quiet=[(MARKUP + "2", 30)], text=MARKUP))
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        tab, requests, console_messages = browser.new_page(viewport={"width": 360, "height": 700}), [], []
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("console", lambda message: console_messages.append(message.text))
        tab.goto(path.as_uri())
        assert (requests, console_messages) == ([path.as_uri()], [])
        assert tab.locator("img, script, #injected").count() == 0
        assert tab.locator("h1").inner_text() == MARKUP
        assert tab.evaluate("document.documentElement.scrollWidth") == 360
        tab.locator(".people a").first.click()
        assert tab.locator("article:target code").inner_text() == MARKUP
        assert tab.locator("article:target .bars.alert").evaluate("bar => getComputedStyle(bar).stroke") != "none"
