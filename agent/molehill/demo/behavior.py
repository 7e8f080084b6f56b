"""The invented people's ordinary activity, and their harmless anomalies."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time

import numpy as np
import polars as pl

from molehill.demo.population import DOMAIN, HOUR_SECONDS, ROLES, format_account, format_host

DEMO_ACTIVITY_SCHEMA = pl.Schema(
    {
        "at": pl.Float64,  # epoch seconds
        "account": pl.String,
        "activity": pl.String,
        "host": pl.String,
        "country": pl.String,
        "target": pl.String,
        "bytes": pl.Int64,
    }
)
NULL = pl.lit(None)
MAX_EMAIL_BYTES = 35_000_000
EXTERNAL_EMAIL_PROBABILITIES = {"seller": 0.55, "recruiter": 0.45, "accountant": 0.25, "designer": 0.25}


def build_activity(rows: pl.DataFrame, activity: str, target: pl.Expr = NULL, size: pl.Expr = NULL) -> pl.DataFrame:
    """Return `rows` as activity rows of type `activity`, in `DEMO_ACTIVITY_SCHEMA`."""
    activity_rows = rows.with_columns(activity=pl.lit(activity), target=target, bytes=size)
    return activity_rows.select(DEMO_ACTIVITY_SCHEMA.names()).cast(DEMO_ACTIVITY_SCHEMA)


def build_session_rows(
    rows: pl.DataFrame, start_activity: str = "logon", end_activity: str = "logoff"
) -> list[pl.DataFrame]:
    """Return the `start_activity` rows at the start of each period and the `end_activity` rows at its end."""
    target = pl.format("usb-{}", "number") if start_activity == "device_connect" else NULL
    return [
        build_activity(rows.with_columns(at="begins"), start_activity, target),
        build_activity(rows.with_columns(at=pl.col("begins") + pl.col("lasts")), end_activity, target),
    ]


@dataclass(frozen=True)
class Sampler:
    """Random sampling for the demo data. A returned expression is valid only for the rows that it was sampled for."""

    rng: np.random.Generator
    person_count: int

    def sample_rows(self, rows: pl.DataFrame, probability: float | np.ndarray) -> pl.DataFrame:
        """Keep each row with `probability`."""
        return rows.filter(self.rng.random(rows.height) < probability)

    def sample_factors(self, periods: pl.DataFrame, sigma: float, prevalence: float = 1) -> np.ndarray:
        """Return a per-person factor for each row: log-normal with mean 1 for a `prevalence` of people, else 0."""
        numbers, person_index = np.unique(periods["number"].to_numpy(), return_inverse=True)
        factors = self.rng.lognormal(-(sigma**2) / 2, sigma, len(numbers)) * (
            self.rng.random(len(numbers)) < prevalence
        )
        return np.asarray(factors[person_index])

    def sample_events(self, periods: pl.DataFrame, mean: float | np.ndarray, burst_size: float = 1) -> pl.DataFrame:
        """Return one row per event: on average `mean` events per period, in bursts of mean size `burst_size`."""
        bursts = np.repeat(np.arange(periods.height), self.rng.poisson(mean / burst_size, periods.height))
        sizes = self.rng.geometric(1 / burst_size, len(bursts))
        rows = periods[np.repeat(bursts, sizes)]
        offsets = np.repeat(self.rng.uniform(0.01, 0.97, len(bursts)), sizes) * rows["lasts"].to_numpy()
        offsets += self.rng.random(rows.height) * np.repeat(sizes, sizes) * 20
        return rows.with_columns(at=pl.col("begins") + pl.Series(offsets).clip(upper_bound=rows["lasts"] * 0.99))

    def sample_visits(self, periods: pl.DataFrame, mean: float | np.ndarray, minutes: float) -> pl.DataFrame:
        """Return on average `mean` shorter periods that start within each period, with median length `minutes`."""
        rows = self.sample_events(periods, mean)
        return rows.with_columns(begins="at", lasts=self.rng.lognormal(np.log(minutes * 60), 0.5, rows.height))

    def sample_uniform(self, rows: pl.DataFrame, choice_count: int) -> pl.Expr:
        """Return a uniform integer below `choice_count` for each row."""
        return pl.lit(pl.Series(self.rng.integers(0, choice_count, rows.height)))

    def sample_zipf(
        self, rows: pl.DataFrame, choice_count: int, personal_fraction: float = 0, exponent: float = 1.4
    ) -> pl.Expr:
        """Return Zipf-distributed integers below `choice_count`; a `personal_fraction` uses a per-person ranking."""
        rank = pl.lit(pl.Series((self.rng.zipf(exponent, rows.height) - 1) % choice_count))
        is_personal = pl.lit(pl.Series(self.rng.random(rows.height) < personal_fraction))
        return pl.when(is_personal).then((rank * 7919 + pl.col("number") * 104729 + 1) % choice_count).otherwise(rank)

    def sample_size(self, rows: pl.DataFrame, median: float, sigma: float = 1.6, max_bytes: float = 4e9) -> pl.Expr:
        """Return a log-normal size in bytes for each row, from 100 to `max_bytes`."""
        return pl.lit(pl.Series(self.rng.lognormal(np.log(median), sigma, rows.height).clip(100, max_bytes)))

    def sample_path(self, rows: pl.DataFrame, *, is_familiar: bool = True) -> pl.Expr:
        """Return a path in the department's share: Zipf-distributed per person if `is_familiar`, else uniform."""
        number = (
            self.sample_zipf(rows, 20_000, personal_fraction=0.7, exponent=1.25)
            if is_familiar
            else self.sample_uniform(rows, 20_000)
        )
        extension = pl.lit(pl.Series(["docx", "xlsx", "pdf", "pptx", "pdf", "csv", "zip"])).gather(number % 7)
        return pl.format("/shares/{}/project-{}/document-{}.{}", "department", number % 40, number, extension)

    def sample_colleague(self, rows: pl.DataFrame) -> pl.Expr:
        return format_account(self.sample_zipf(rows, self.person_count, personal_fraction=0.9))

    def sample_recipients(self, rows: pl.DataFrame, external_probability: np.ndarray) -> pl.Expr:
        """Return one to three addresses joined by ';'. The first is external with `external_probability`."""
        internal = [pl.format("{}@" + DOMAIN, self.sample_colleague(rows)) for _ in range(3)]
        partner = pl.format(
            "contact{}@partner-{}.example",
            self.sample_uniform(rows, 3),
            self.sample_zipf(rows, 3000, personal_fraction=0.8),
        )
        first = (
            pl.when(pl.Series(self.rng.random(rows.height) < external_probability)).then(partner).otherwise(internal[0])
        )
        recipient_count = pl.lit(pl.Series(self.rng.geometric(0.65, rows.height)))
        others = [pl.when(recipient_count > index).then(internal[index]) for index in (1, 2)]
        return pl.concat_str(first, *others, separator=";", ignore_nulls=True)


@dataclass(frozen=True)
class ActivityRate:
    """The mean daily event count of one activity type."""

    per_day: float
    by_role: dict[str, float] = field(default_factory=dict)  # overrides `per_day`
    prevalence: float = 1  # fraction of people who have this activity
    burst_size: float = 1

    def sample_means(self, sampler: Sampler, periods: pl.DataFrame) -> np.ndarray:
        """Return the expected event count of each period, given its role, person and workload."""
        workload = periods["busy"].to_numpy() * sampler.rng.gamma(5, 1 / 5, periods.height)
        return np.asarray(
            _get_values_by_role(periods, self.per_day, self.by_role)
            * sampler.sample_factors(periods, 0.55, self.prevalence)
            * workload
        )

    def sample_events(self, sampler: Sampler, periods: pl.DataFrame) -> pl.DataFrame:
        return sampler.sample_events(periods, self.sample_means(sampler, periods), self.burst_size)


FILE_RATES = {
    "file_access": ActivityRate(7, {"accountant": 14, "designer": 10, "operator": 4}, burst_size=3),
    "file_write": ActivityRate(2.5, {"accountant": 5, "designer": 5, "operator": 1}, burst_size=2),
    "file_delete": ActivityRate(0.4, burst_size=3),
    "cloud_download": ActivityRate(1.6, {"seller": 3, "designer": 4, "operator": 0.2}, prevalence=0.8, burst_size=2),
    "cloud_upload": ActivityRate(0.7, {"designer": 2.5, "operator": 0.1}, prevalence=0.7, burst_size=2),
    "file_share": ActivityRate(0.25, {"manager": 0.6}, prevalence=0.7),
    "file_share_outside": ActivityRate(0.02, {"seller": 0.3, "designer": 0.3}, prevalence=0.6),
    "print": ActivityRate(0.5, {"accountant": 2, "recruiter": 1.5, "engineer": 0.1}, prevalence=0.6, burst_size=2),
}
WEB_RATE = ActivityRate(25, {"engineer": 32, "operator": 12}, burst_size=3)
EMAIL_RATE = ActivityRate(
    5, {"seller": 12, "manager": 11, "recruiter": 10, "engineer": 3, "operator": 2}, burst_size=1.3
)
USB_RATE = ActivityRate(0.5, {"designer": 1, "administrator": 1}, prevalence=0.2)
CLONE_RATE = ActivityRate(0, {"engineer": 0.8, "administrator": 0.2}, burst_size=1.5)
SERVER_VISIT_RATE = ActivityRate(0, {"administrator": 3, "engineer": 0.3})
SUPPORT_VISIT_RATE = ActivityRate(0, {"administrator": 2})
ACCOUNT_CHANGE_RATE = ActivityRate(0, {"administrator": 1.5}, burst_size=2)


def generate_normal_activity(sampler: Sampler, periods: pl.DataFrame) -> Iterator[pl.DataFrame]:
    yield from _generate_logons(sampler, periods)
    yield from _generate_web_and_email(sampler, periods)
    for activity, rate in FILE_RATES.items():
        rows = rate.sample_events(sampler, periods)
        yield build_activity(rows, activity, sampler.sample_path(rows), sampler.sample_size(rows, 200_000))
    yield from generate_usb_copies(
        sampler, sampler.sample_visits(periods, USB_RATE.sample_means(sampler, periods), minutes=20), mean_files=3
    )
    rows = CLONE_RATE.sample_events(sampler, periods)
    yield build_activity(
        rows,
        "repo_clone",
        pl.format("code/service-{}", sampler.sample_zipf(rows, 150, personal_fraction=0.7, exponent=1.7)),
    )
    yield from _generate_admin_activity(sampler, periods)


def generate_usb_copies(
    sampler: Sampler, visits: pl.DataFrame, mean_files: float, *, is_familiar: bool = True
) -> Iterator[pl.DataFrame]:
    yield from build_session_rows(visits, "device_connect", "device_disconnect")
    rows = sampler.sample_events(visits, mean_files, burst_size=3)
    yield build_activity(
        rows, "file_to_device", sampler.sample_path(rows, is_familiar=is_familiar), sampler.sample_size(rows, 600_000)
    )


def _get_values_by_role(rows: pl.DataFrame, default: float, by_role: dict[str, float]) -> np.ndarray:
    values = {role: float(by_role.get(role, default)) for role in ROLES}
    return rows["role"].replace_strict(values, return_dtype=pl.Float64).to_numpy()


def _generate_logons(sampler: Sampler, periods: pl.DataFrame) -> Iterator[pl.DataFrame]:
    logons, logoffs = build_session_rows(periods)
    yield logons
    yield sampler.sample_rows(logoffs, 0.9)
    yield build_activity(
        sampler.sample_events(periods, periods["busy"].to_numpy() * sampler.sample_factors(periods, 0.6)), "logon"
    )  # after a break
    typos = sampler.sample_rows(logons, 0.07 * sampler.sample_factors(periods, 0.8))
    yield build_activity(typos.with_columns(pl.col("at") - 9), "logon_failed")


def _generate_web_and_email(sampler: Sampler, periods: pl.DataFrame) -> Iterator[pl.DataFrame]:
    rows = WEB_RATE.sample_events(sampler, periods)
    site = pl.format("site-{}.example", sampler.sample_zipf(rows, 50_000, personal_fraction=0.3, exponent=1.35))
    request_bytes = (
        pl.when(sampler.sample_uniform(rows, 100) == 0)
        .then(sampler.sample_size(rows, 80_000, 2))
        .otherwise(sampler.sample_size(rows, 900, 0.7))
    )
    yield build_activity(rows, "web", site, request_bytes)
    rows = EMAIL_RATE.sample_events(sampler, periods)
    attachment_bytes = pl.when(sampler.sample_uniform(rows, 5) == 0).then(
        sampler.sample_size(rows, 300_000, max_bytes=MAX_EMAIL_BYTES)
    )
    external_probability = _get_values_by_role(rows, 0.1, EXTERNAL_EMAIL_PROBABILITIES) * sampler.sample_factors(
        rows, 0.3
    )
    yield build_activity(rows, "email_sent", sampler.sample_recipients(rows, external_probability), attachment_bytes)


def _generate_admin_activity(sampler: Sampler, periods: pl.DataFrame) -> Iterator[pl.DataFrame]:
    servers = sampler.sample_visits(periods, SERVER_VISIT_RATE.sample_means(sampler, periods), minutes=15)
    servers = servers.with_columns(host=format_host(sampler.sample_zipf(servers, 40, personal_fraction=0.5), "srv"))
    support = sampler.sample_visits(periods, SUPPORT_VISIT_RATE.sample_means(sampler, periods), minutes=12)
    visits = pl.concat(
        [servers, support.with_columns(host=format_host(sampler.sample_uniform(support, sampler.person_count)))]
    )
    yield from build_session_rows(visits)
    yield build_activity(
        sampler.sample_events(visits.filter(role="administrator"), 1.2), "privilege_use", pl.lit("root")
    )
    rows = ACCOUNT_CHANGE_RATE.sample_events(sampler, periods)
    yield build_activity(rows, "account_change", sampler.sample_colleague(rows))


def generate_benign_anomalies(sampler: Sampler, periods: pl.DataFrame) -> Iterator[pl.DataFrame]:
    days = periods.filter(~pl.col("extra"))

    forgotten_passwords = sampler.sample_rows(days, 0.002 + 0.08 * days["back"].to_numpy())
    attempts = sampler.sample_events(forgotten_passwords.with_columns(begins=pl.col("begins") - 600, lasts=600), 6)
    yield build_activity(attempts, "logon_failed")

    meetings = sampler.sample_visits(days, 0.04 * sampler.sample_factors(days, 1), minutes=45)
    yield from build_session_rows(
        meetings.with_columns(host=format_host(pl.col("number") // 50 + sampler.sample_uniform(meetings, 3), "room"))
    )
    borrowed = sampler.sample_visits(days, 0.003, minutes=30)
    yield from build_session_rows(
        borrowed.with_columns(host=format_host((pl.col("number") + 1) % sampler.person_count))
    )

    yield from generate_usb_copies(
        sampler, sampler.sample_visits(days, 0.002, minutes=10), mean_files=2
    )  # slides for a talk

    deletions = sampler.sample_events(sampler.sample_visits(days, 0.002, minutes=30), 30, burst_size=15)
    yield build_activity(
        deletions,
        "file_delete",
        sampler.sample_path(deletions, is_familiar=False),
        sampler.sample_size(deletions, 200_000),
    )

    new_host_days = days.filter(pl.col("host").str.starts_with("lap")).unique(
        "number", keep="first", maintain_order=True
    )
    synced = sampler.sample_events(pl.concat([new_host_days, sampler.sample_rows(days, 0.002)]), 25, burst_size=12)
    yield build_activity(synced, "cloud_download", sampler.sample_path(synced), sampler.sample_size(synced, 200_000))

    private_emails = sampler.sample_events(days, 0.05 * sampler.sample_factors(days, 0.8, prevalence=0.3))
    yield build_activity(
        private_emails,
        "email_sent",
        build_private_address(),
        sampler.sample_size(private_emails, 150_000, max_bytes=MAX_EMAIL_BYTES),
    )

    invitations = sampler.sample_events(
        sampler.sample_visits(days.filter(role="seller"), 0.01, minutes=40), 25, burst_size=8
    )
    customer = pl.format("contact0@partner-{}.example", sampler.sample_uniform(invitations, 3000))
    yield build_activity(invitations, "email_sent", customer, sampler.sample_size(invitations, 90_000, 0.1))

    patching = sampler.sample_visits(sampler.sample_rows(periods.filter(role="administrator"), 0.03), 15, minutes=5)
    patching = patching.with_columns(host=format_host(sampler.sample_uniform(patching, 40), "srv"))
    yield from build_session_rows(patching)
    yield build_activity(sampler.sample_events(patching, 2), "privilege_use", pl.lit("root"))


def build_private_address() -> pl.Expr:
    return pl.format("{}@mailbox.example", "account")


def generate_service_activity(sampler: Sampler, dates: list[date]) -> Iterator[pl.DataFrame]:
    """Yield the activity of a service account (nightly file reads) and a machine account (logons at all hours)."""
    midnights = [datetime.combine(day, time(), UTC).timestamp() for day in dates]
    days = pl.DataFrame({"begins": midnights}).with_columns(number=0, department=pl.lit("it"), country=pl.lit("DE"))
    backup = days.with_columns(
        pl.col("begins") + HOUR_SECONDS, lasts=HOUR_SECONDS, account=pl.lit("svc-backup"), host=pl.lit("srv-0001")
    )
    yield from build_session_rows(backup)
    rows = sampler.sample_events(backup, 60, burst_size=4)
    yield build_activity(
        rows, "file_access", sampler.sample_path(rows, is_familiar=False), sampler.sample_size(rows, 200_000)
    )
    machine = days.with_columns(lasts=24 * HOUR_SECONDS, account=pl.lit("SRV-0002$"), host=pl.lit("srv-0002"))
    yield build_activity(sampler.sample_events(machine, 24), "logon")
