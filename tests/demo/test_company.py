from datetime import UTC, datetime, timedelta

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from molehill.activity import ACCEPTED
from molehill.demo.generator import generate_chunks, generate_dataset
from molehill.demo.population import format_account
from molehill.errors import InputError
from molehill.sources.normalize import normalize_events
from molehill.sources.profiles import load_profiles

END = datetime(2026, 10, 19, tzinfo=UTC)
TIMESTAMP = pl.col("@timestamp")


@pytest.fixture(scope="module")
def dataset():
    return generate_dataset(120, 120, end=END)


@pytest.fixture(scope="module")
def benign_dataset():
    return generate_dataset(120, 120, end=END, insiders=False)


@pytest.fixture(scope="module")
def staff_events(benign_dataset):
    """Return the benign events of human accounts, with each person's first role and local time."""
    staff = benign_dataset.directory.unique("account", keep="first")
    events = benign_dataset.events.join(staff, left_on="user.name", right_on="account")
    return pl.concat(
        rows.with_columns(local=TIMESTAMP.dt.convert_time_zone(zone).dt.replace_time_zone(None))
        for (zone,), rows in events.group_by("time_zone")
    )


def test_the_dataset_is_deterministic_for_a_seed():
    first, repeated, other = (generate_dataset(30, 20, end=END, seed=seed) for seed in (1, 1, 2))
    assert first.events.equals(repeated.events)
    assert first.incidents == repeated.incidents
    assert not first.events.equals(other.events)


def test_every_event_normalizes_to_the_activity_in_its_action(dataset):
    batch = normalize_events(dataset.events, load_profiles())
    assert batch.event_counts["outcome"].unique().to_list() == [ACCEPTED]
    assert dict(batch.activity["activity"].value_counts().rows()) == dict(
        dataset.events["event.action"].value_counts().rows()
    )
    sizes = pl.sum_horizontal("file.size", "http.request.bytes", "email.attachments.file.size").sum()
    assert batch.activity["bytes"].sum() == dataset.events.select(sizes).item()
    untargeted = batch.activity.filter(pl.col("target").is_null())["activity"]
    assert set(untargeted) == {"logon", "logon_failed", "logoff", "audit_clear"}


@settings(max_examples=15)
@given(st.integers(2, 30), st.integers(1, 15), st.integers(0, 99), st.integers(0, 24 * 365))
def test_any_dataset_is_sorted_and_within_its_time_range(staff_events, day_count, seed, hours):
    dataset = generate_dataset(staff_events, day_count, end=END + timedelta(hours=hours), seed=seed)
    times = dataset.events["@timestamp"]
    assert times.is_sorted()
    assert dataset.start <= times.min() <= times.max() < dataset.end
    assert dataset.events["event.id"].is_unique().all()
    assert all(dataset.start <= incident.start <= incident.end < dataset.end for incident in dataset.incidents)


def test_chunks_partition_the_dataset_by_person():
    chunks, whole = list(generate_chunks(520, 4, end=END)), generate_dataset(520, 4, end=END)
    assert [chunk.directory["account"].n_unique() for chunk in chunks] == [250, 250, 20]
    assert whole.directory["account"].n_unique() == 520
    assert pl.concat(chunk.events for chunk in chunks).sort("event.id").equals(whole.events.sort("event.id"))


def test_account_names_are_unique():
    assert pl.select(format_account(pl.int_range(50_000))).n_unique() == 50_000


def test_insiders_differ_from_the_benign_dataset_only_within_their_incidents(dataset, benign_dataset):
    added = dataset.events.drop("event.id").join(
        benign_dataset.events, on=["@timestamp", "user.name", "event.action"], how="anti"
    )
    spans = added.group_by("user.name").agg(start=TIMESTAMP.min(), end=TIMESTAMP.max())
    assert set(spans.rows()) == {(incident.person, incident.start, incident.end) for incident in dataset.incidents}
    assert len(dataset.incidents) == 5
    assert spans["start"].min() >= END - timedelta(40)
    assert benign_dataset.incidents == []


def test_no_incident_starts_before_insiders_from():
    incidents = generate_dataset(50, 40, end=END, insiders_from=END - timedelta(9)).incidents
    assert min(incident.start for incident in incidents) >= END - timedelta(9)


def test_weekend_and_night_activity_is_rare_except_for_shift_workers(staff_events):
    local = pl.col("local").dt
    fractions = staff_events.group_by(shifts=pl.col("role") == "operator").agg(
        weekend=(local.weekday() > 5).mean(), night=(local.hour() < 5).mean()
    )
    office, shifts = fractions.sort("shifts").to_dicts()
    assert 0 < office["weekend"] < 0.03 < 0.15 < shifts["weekend"]
    assert 0 < office["night"] < 0.03 < 0.08 < shifts["night"]


def test_daily_counts_are_overdispersed(staff_events):
    daily = staff_events.filter(pl.col("event.action") == "web").group_by("user.name", pl.col("local").dt.date()).len()
    dispersion = daily.group_by("user.name").agg(pl.col("len").var() / pl.col("len").mean())
    assert dispersion["len"].median() > 5


def test_finance_activity_peaks_at_the_end_of_the_quarter(staff_events):
    daily = staff_events.filter(role="accountant").group_by(day=pl.col("local").dt.date()).len()
    counts_by_day = dict(daily.select(pl.col("day").dt.to_string("%m-%d"), "len").rows())
    assert counts_by_day["09-29"] + counts_by_day["09-30"] > 1.5 * (counts_by_day["09-08"] + counts_by_day["09-09"])


def test_the_benign_dataset_contains_benign_anomalies(benign_dataset, staff_events):
    host_counts = staff_events.group_by("role", "user.name").agg(pl.col("host.name").n_unique())
    assert host_counts.filter(role="administrator")["host.name"].median() > 30
    assert {"wks", "lap", "desk", "room", "srv"} == set(staff_events["host.name"].str.extract("([a-z]+)"))
    assert staff_events["source.geo.country_iso_code"].drop_nulls().n_unique() > 4
    assert benign_dataset.directory["account"].is_duplicated().any()
    assert set(benign_dataset.events["user.name"]) - set(benign_dataset.directory["account"]) == {
        "svc-backup",
        "SRV-0002$",
    }


def test_every_domain_is_one_reserved_for_examples(dataset):
    events = dataset.events
    domains = pl.concat([events["url.domain"], events["email.to.address"].explode()]).drop_nulls()
    assert domains.str.contains(r"(\.example|@example\.com)$").all()


def test_an_end_without_a_time_zone_is_rejected():
    with pytest.raises(InputError, match="has no time zone"):
        generate_dataset(end=END.replace(tzinfo=None))
