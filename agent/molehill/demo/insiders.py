"""Insider scenarios of the demo. Each is added to the normal activity of a person with a matching role."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from molehill.demo.behavior import (
    MAX_EMAIL_BYTES,
    Sampler,
    build_activity,
    build_private_address,
    build_session_rows,
    generate_usb_copies,
)
from molehill.demo.population import HOUR_SECONDS, NEVER, format_account, format_host


@dataclass(frozen=True)
class DemoScenario:
    name: str
    roles: tuple[str, ...]
    workdays: int
    generate: Callable[[Sampler, pl.DataFrame], Iterator[pl.DataFrame]]
    is_leaver: bool = False


def _sample_night_periods(sampler: Sampler, days: pl.DataFrame) -> pl.DataFrame:
    hour = pl.Series(sampler.rng.uniform(23, 26.5, days.height))
    return days.with_columns(begins=pl.col("midnight") + hour * HOUR_SECONDS, lasts=1.5 * HOUR_SECONDS)


def _generate_night_usb_copies(sampler: Sampler, days: pl.DataFrame) -> Iterator[pl.DataFrame]:
    nights = _sample_night_periods(sampler, days.gather_every(2))
    yield from build_session_rows(nights)
    usb_sessions = nights.with_columns(pl.col("begins") + 300, pl.col("lasts") - 600)
    yield from generate_usb_copies(sampler, usb_sessions, mean_files=30, is_familiar=False)


def _generate_slow_exfiltration(sampler: Sampler, days: pl.DataFrame) -> Iterator[pl.DataFrame]:
    ramp = np.linspace(0.1, 1, days.height)
    rows = sampler.sample_events(days, 24 * ramp, burst_size=3)
    yield build_activity(
        rows, "cloud_download", sampler.sample_path(rows, is_familiar=False), sampler.sample_size(rows, 500_000)
    )
    rows = sampler.sample_events(days, 6 * ramp, burst_size=2)
    yield build_activity(rows, "web", pl.lit("drive.mailbox.example"), sampler.sample_size(rows, 4_000_000, 1))


def _generate_snooping(sampler: Sampler, days: pl.DataFrame) -> Iterator[pl.DataFrame]:
    visits = sampler.sample_visits(days, 1.5, minutes=15)
    colleague = (pl.col("number") + 1 + sampler.sample_uniform(visits, sampler.person_count - 1)) % sampler.person_count
    visits = visits.with_columns(host=format_host(colleague), owner=format_account(colleague))
    yield from build_session_rows(visits)
    rows = sampler.sample_events(visits, 5, burst_size=2)
    path = pl.format("/home/{}/document-{}.docx", "owner", sampler.sample_uniform(rows, 500))
    yield build_activity(rows, "file_access", path, sampler.sample_size(rows, 200_000))


def _generate_email_exfiltration(sampler: Sampler, days: pl.DataFrame) -> Iterator[pl.DataFrame]:
    rows = sampler.sample_events(days, 20, burst_size=5)
    yield build_activity(
        rows, "email_sent", build_private_address(), sampler.sample_size(rows, 8_000_000, 0.7, MAX_EMAIL_BYTES)
    )


def _generate_sabotage(sampler: Sampler, days: pl.DataFrame) -> Iterator[pl.DataFrame]:
    night = _sample_night_periods(sampler, days).with_columns(host=pl.lit("srv-0001"))
    yield from build_session_rows(night)
    yield build_activity(sampler.sample_events(night, 8), "privilege_use", pl.lit("root"))
    rows = sampler.sample_events(night, 10)
    yield build_activity(rows, "account_change", format_account(sampler.sample_uniform(rows, sampler.person_count)))
    rows = sampler.sample_events(night, 150, burst_size=10)
    yield build_activity(
        rows, "file_delete", sampler.sample_path(rows, is_familiar=False), sampler.sample_size(rows, 200_000)
    )
    yield build_activity(night.with_columns(at=pl.col("begins") + pl.col("lasts") - 60), "audit_clear")


DEMO_SCENARIOS = (
    DemoScenario("Copying to USB at night", ("engineer", "accountant"), 7, _generate_night_usb_copies),
    DemoScenario(
        "Slow collecting before leaving",
        ("engineer", "seller", "designer"),
        18,
        _generate_slow_exfiltration,
        is_leaver=True,
    ),
    DemoScenario("Snooping on colleagues' machines", ("recruiter", "manager", "accountant"), 8, _generate_snooping),
    DemoScenario("Mailing large files outside", ("seller", "manager", "designer"), 2, _generate_email_exfiltration),
    DemoScenario("Sabotage by an administrator", ("administrator",), 1, _generate_sabotage),
)


def generate_insider_activity(
    sampler: Sampler, periods: pl.DataFrame, start: float, end: float
) -> Iterator[tuple[DemoScenario, pl.DataFrame]]:
    """Yield each scenario with its activity rows, between the epoch times `start` and `end`.

    A scenario is skipped if no person has a matching role and working days in that range.
    """
    days = periods.filter(
        ~pl.col("extra"),
        pl.col("begins") >= start,
        pl.col("midnight") + 30 * HOUR_SECONDS < end,
        pl.col("leaves") == NEVER,
    )
    for scenario in DEMO_SCENARIOS:
        eligible = days.filter(pl.col("role").is_in(scenario.roles))
        eligible = eligible.filter(
            pl.len().over("account") >= pl.len().over("account").max().clip(upper_bound=scenario.workdays)
        )
        if eligible.is_empty():
            continue
        account = sampler.rng.choice(eligible["account"].unique(maintain_order=True).to_list())
        insider_days = eligible.filter(account=account)
        first_index = int(sampler.rng.integers(max(insider_days.height - scenario.workdays, 0) + 1))
        activity_rows = pl.concat(
            scenario.generate(sampler, insider_days.slice(first_index, scenario.workdays))
        ).filter(pl.col("at") < end)
        days = days.filter(pl.col("account") != account)
        if not activity_rows.is_empty():
            yield scenario, activity_rows
