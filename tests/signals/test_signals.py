import re
from datetime import UTC, date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from molehill.activity import ACTIVITY_TYPES
from molehill.config.models import FileSettings
from molehill.signals.catalog import SIGNALS, ActivityFlag
from molehill.signals.periods import MIN_LAG, Week, split_by_week
from molehill.signals.rates import SIZE_UNIT, PersonDays, compute_surprisal, fit_rates
from molehill.signals.usage_profiles import find_takeovers
from molehill.signals.windows import aggregate_windows, matches_path_patterns

DATES = st.dates(date(2020, 1, 1), date(2030, 1, 1))


@pytest.mark.parametrize("signal", SIGNALS.values(), ids=list(SIGNALS))
def test_every_signal_is_declared_in_full(signal):
    assert set(signal.of) <= set(ACTIVITY_TYPES)
    assert set(signal.only) <= {flag.name for flag in ActivityFlag}
    assert re.fullmatch(r"T\d{4}(\.\d{3})?", signal.attack)
    assert ("|" in signal.words) == (signal.measure != "bytes")
    assert 0 < signal.harm <= 2.5


@pytest.mark.parametrize(
    "recipients, domains, outside",
    [
        ("bo@corp.example;cy@mail.corp.example", [], []),
        ("bo@corp.example;di@notcorp.example", [], ["di@notcorp.example"]),
        ("bo@sister.example;di@else.example", ["Sister.example"], ["di@else.example"]),
    ],
)
def test_a_recipient_is_external_unless_in_the_senders_or_a_configured_domain(recipients, domains, outside):
    mail = {"person": "ann", "zone": "UTC", "host": "pc", "activity": "email_sent", "count": 1, "bytes": 9}
    mail |= {"time": datetime(2026, 1, 1, tzinfo=UTC), "target": recipients, "detail": "corp.example"}
    tables = aggregate_windows(pl.DataFrame([mail]), domains, FileSettings())

    assert tables.visits["place"].to_list() == outside
    assert tables.windows.select("marks", "count").rows() == [(ActivityFlag.outside if outside else 0, 1)]


@given(st.text(st.characters(codec="ascii", min_codepoint=33, exclude_characters="*/\\"), min_size=1))
def test_a_path_pattern_is_literal_except_for_wildcards(name):
    paths = pl.DataFrame({"path": [f"C:\\{name}\\a.txt", f"C:\\{name}x\\a.txt", None]})
    assert paths.select(matches_path_patterns(pl.col("path"), (f"c:/{name}",))).to_series().to_list() == [
        True,
        False,
        False,
    ]


@given(st.floats(0.001, 1e4), st.floats(0.5, 100), st.integers(0, 120))
def test_surprisal_is_one_sided_and_monotonic(mean, dispersion, days):
    observed = np.concatenate([[0, mean], mean + np.geomspace(1, 1e12, 50)])
    parameters = {"mean": mean, "variance": mean * dispersion, "days": days}
    rates = pl.DataFrame({name: np.array([[value]]) for name, value in parameters.items()})
    zero_indices = np.zeros(len(observed), int)
    result = compute_surprisal(observed, rates, zero_indices, zero_indices)
    assert result[0] == result[1] == 0
    assert np.isfinite(result).all() and (np.diff(result) >= 0).all()


@given(DATES, st.integers(0, 400), st.integers(1, 7))
def test_a_block_never_trains_on_incomplete_days(start, length, max_days):
    date_ranges = list(split_by_week(start, start + timedelta(length), max_days))
    assert sum((end_day - start_day).days for start_day, end_day in date_ranges) == length
    for start_day, end_day in date_ranges:
        week = Week.from_day(start_day, start)
        assert week == Week.from_day(end_day - timedelta(1), start)
        assert week.older_end <= week.recent_end <= start_day - timedelta(MIN_LAG)


def test_outage_days_do_not_lower_the_baseline():
    rows = [
        {"person": f"p{n}", "peers": "", "day": date(2026, 1, 1) + timedelta(day), "judged": True}
        | {"web_requests": 0.0 if 10 <= day < 30 else 100.0}
        for day in range(40)
        for n in range(20)
    ]
    rates, column = fit_rates(PersonDays.from_rows(pl.DataFrame(rows))), list(SIGNALS).index("web_requests")
    assert (rates["usual"][0][column], rates["days"][0][column]) == (100, 20)


def fit_rates_with_totals(signal, total, is_affected):
    """Fit rates to 12 people's totals of 8 to 10 on 30 days, with `total` where `is_affected(person, day)`."""
    rows = [
        {"person": f"p{person}", "peers": "", "day": date(2026, 1, 1) + timedelta(day), "judged": True}
        | {signal: float(total if is_affected(person, day) else 8 + (person + day) % 3)}
        for day in range(30)
        for person in range(12)
    ]
    rates = fit_rates(PersonDays.from_rows(pl.DataFrame(rows)))
    return np.array([rates[part].to_numpy()[:, list(SIGNALS).index(signal)] for part in ("mean", "variance")])


@pytest.mark.parametrize("amount", [2**50, 2**40, 10**11])
@pytest.mark.parametrize(("person_count", "day_count"), [(1, 1), (1, 5), (12, 2)])
@pytest.mark.parametrize("signal", ["cloud_download_bytes", "cloud_downloads"])
def test_a_few_extreme_outlier_days_change_no_baseline(signal, person_count, day_count, amount):
    total = (amount / SIZE_UNIT) ** 0.5 if SIGNALS[signal].measure == "bytes" else amount
    rates = fit_rates_with_totals(signal, total, lambda person, day: person < person_count and day < day_count)
    np.testing.assert_allclose(rates, fit_rates_with_totals(signal, 0, lambda *_: False), rtol=0.05)


@pytest.mark.parametrize(("total", "interval"), [(10_000, 5), (300, 15)], ids=["weekly", "monthly"])
def test_a_recurring_high_amount_enters_the_baseline(total, interval):
    means, _ = fit_rates_with_totals("cloud_downloads", total, lambda person, day: person == 0 and day % interval == 0)
    assert means[0] > total / interval / 2


def test_a_takeover_is_found_on_a_host_with_20000_visitors():
    hour, people = datetime(2026, 1, 9, 3, tzinfo=UTC), [f"p{n}" for n in range(20_000)]
    hosts = [f"h{n}" for n in range(20_000)]
    users = pl.DataFrame({"person": "owner", "host": hosts, "own": True})
    visited = hour - timedelta(1)
    visits = pl.DataFrame({"person": people, "day": visited.date(), "host": "h0", "hour": visited})
    logons = pl.DataFrame({"person": ["owner"] * len(hosts) + ["p7"], "host": [*hosts, "h1"]}).with_row_index("row")
    logons = logons.with_columns(
        activity=pl.lit("logon"), day=hour.date(), hour=hour, marks=int(ActivityFlag.unusual_hour)
    )
    assert find_takeovers(logons, users, visits).select("person", "host", "owner").rows() == [("p7", "h1", "owner")]
