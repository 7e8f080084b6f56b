"""Assign scenarios to people, and generate the synthetic activity that is injected for them."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from molehill.activity import ACTIVITY_SCHEMA, TIME_DTYPE
from molehill.evaluation.drill.scenario import Action, Phase, Scenario
from molehill.evaluation.drill.user_profiles import LogProfile, UsageProfiles, UserProfile
from molehill.signals.peer_correction import MIN_AFFECTED_PEERS

SESSION_DURATION = timedelta(minutes=45)
MAX_ROWS_PER_ACTION = 200  # per session; above this, a row has count > 1
VOLUME_SIGMA = 0.3  # standard deviation of the log of a session's volume
SITE_CATEGORIES = ("file_sharing", "hacking_tools", "job_search")
UNASSIGNED_COUNTRY = "ZZ"  # ISO 3166 assigns this code to no country
ActivityRow = dict[str, Any]

ASSIGNMENT_SCHEMA = pl.Schema(
    {
        "story": pl.String(),
        "strength": pl.Float64(),
        "person": pl.String(),  # an alert on this person counts as a detection
        "account": pl.String(),
        "first": TIME_DTYPE,  # 15-minute interval of the first activity
        "last": TIME_DTYPE,
    }
)
MAX_INSIDER_FRACTION = 0.25  # of all people, per replay
PEOPLE_PER_CONCURRENT_INSIDER = 40
MAX_COLLEAGUES = 12
MAX_ATTEMPTS = 20
GRACE_PERIOD = timedelta(hours=24)  # an alert this long after the last activity still counts as a detection


@dataclass(frozen=True)
class Session:
    phase: Phase
    start: datetime
    scale: float  # volume multiplier


@dataclass(frozen=True)
class ActivityGenerator:
    """Generates one person's activity for one scenario at one strength."""

    scenario: Scenario
    strength: float
    person: UserProfile
    profiles: UsageProfiles
    rng: np.random.Generator

    def schedule_sessions(self, first_day_index: int) -> list[Session]:
        """Return the scenario's sessions, if it starts on the working day `person.days[first_day_index]`."""
        sessions, midnight = [], self.person.midnight_hour
        for phase in (phase for phase in self.scenario.scenes if phase.activities & self.profiles.logs.keys()):
            days = range(first_day_index + phase.first - 1, first_day_index + (phase.last or self.scenario.days))
            frequency, scale = (self.strength, 1.0) if phase.scales == "sittings" else (1.0, self.strength)
            session_count = max(1, round(len(days) * phase.sittings * frequency))
            for index in np.sort(np.resize(self.rng.permutation(len(days)), session_count)):
                start = self._sample_start(
                    phase, self.person.days[days[index]], self.person.hour_masks[days[index]], midnight
                )
                sessions.append(Session(phase, start, scale * ((index + 1) / len(days) if phase.creeps else 1)))
        return sessions

    def _sample_start(self, phase: Phase, day: date, hour_mask: int, midnight: float) -> datetime:
        """Return a random UTC start time on `day`, in the part of the day that `phase.when` names."""
        active_hours = [hour for hour in range(24) if hour_mask >> hour & 1]
        hour = {
            "work": int(self.rng.choice(active_hours[1:-1] or active_hours)),
            "evening": active_hours[-1] + self.rng.uniform(1, 2.5),
            "night": midnight + 24 * (midnight < active_hours[-1]) + self.rng.uniform(-2.5, 1.5),
        }[phase.when]
        return (datetime.combine(day, time(), ZoneInfo(self.person.time_zone)) + timedelta(hours=hour)).astimezone(UTC)

    def generate_activity(self, sessions: list[Session], colleagues: list[UserProfile]) -> pl.DataFrame:
        """Return the activity rows of `sessions`. A scenario's `colleague` refers to `colleagues[0]`."""
        rows = [row for session in sessions for row in self._generate_session_rows(session, colleagues)]
        quarter = pl.col("time").dt.truncate("15m")
        return pl.DataFrame(rows, ACTIVITY_SCHEMA).with_columns(
            quarter, inferred=False, arrived=quarter.dt.truncate("1h")
        )

    def _generate_session_rows(self, session: Session, colleagues: list[UserProfile]) -> Iterator[ActivityRow]:
        phase, host = session.phase, self.person.host
        if phase.where == "unknown":
            host = f"unknown-{self._person_index}"
        elif phase.where != "own":
            host = colleagues[self.rng.integers(len(colleagues)) if phase.where == "colleagues" else 0].host
        user = colleagues[0] if phase.account == "colleague" else self.person
        logon_actions = [Action(do="logon", fixed=True), Action(do="logoff", fixed=True)] if phase.has_logon else []
        for action in (*logon_actions, *phase.acts):
            if (log_profile := self.profiles.logs.get(action.do)) is None:
                continue
            for row in self._generate_action_rows(action, log_profile, user, session.scale):
                offset = {"logon": 0, "device_connect": 0, "logoff": 1}.get(action.do, self.rng.random())
                row |= {
                    "account": user.account,
                    "host": host if log_profile.has_host else None,
                    "source": log_profile.source,
                }
                if action.do.startswith("logon") and phase.where == "unknown" and log_profile.has_detail:
                    row["detail"] = UNASSIGNED_COUNTRY
                yield row | {"activity": action.do, "time": session.start + SESSION_DURATION * offset}
                if action.do == "device_connect" and "device_disconnect" in self.profiles.logs:
                    yield row | {"activity": "device_disconnect", "time": session.start + SESSION_DURATION}

    def _generate_action_rows(
        self, action: Action, log_profile: LogProfile, user: UserProfile, scale: float
    ) -> Iterator[ActivityRow]:
        """Yield the target, detail, count and bytes of each row for `action`, with its volume scaled by `scale`."""
        amount = max(action.count, action.usual * max(user.daily_means.get(action.do, 0), log_profile.daily_mean))
        if not action.fixed:
            amount *= scale * self.rng.lognormal(-(VOLUME_SIGMA**2) / 2, VOLUME_SIGMA)
        event_count = max(1, int(amount + self.rng.random()))
        row_count = min(event_count, MAX_ROWS_PER_ACTION)
        size = (
            action.megabytes * 1e6
            if action.megabytes and log_profile.median_bytes
            else action.size * log_profile.median_bytes
        )
        sizes = size * self.rng.lognormal(0, 0.5, row_count)
        for index, (target, detail) in enumerate(self._sample_targets(action, log_profile, user, row_count)):
            count = event_count // row_count + (index < event_count % row_count)
            yield {"target": target, "detail": detail, "count": count, "bytes": int(count * sizes[index])}

    def _sample_targets(
        self, action: Action, log_profile: LogProfile, user: UserProfile, row_count: int
    ) -> list[tuple[str | None, str | None]]:
        """Return `row_count` (target, detail) pairs, from real events if possible, for realistic paths and labels."""
        is_user = pl.col("person") == user.key
        pool = log_profile.examples.filter(~is_user if action.target == "others" else is_user)
        pool = pool if len(pool) else log_profile.examples
        targets = pool[self.rng.integers(len(pool), size=row_count)].select("target", "detail").rows()
        if action.target == "private":
            sender = pool["detail"].mode().sort()[0] if action.do == "email_sent" else None
            targets = [(f"private-{self._person_index}@mailbox.example", sender)] * row_count
        elif action.target == "program":
            targets = [("tool.exe", None)] * row_count
        elif action.target in SITE_CATEGORIES:
            # Job sites are categorized only if the config enables it.
            has_category = (
                action.target in log_profile.examples["detail"]
                if action.target == "job_search"
                else log_profile.has_detail
            )
            targets = [
                (
                    f"site-{self._person_index}-{SITE_CATEGORIES.index(action.target)}.example",
                    action.target if has_category else None,
                )
            ] * row_count
        return [(target if log_profile.has_target else None, detail) for target, detail in targets]

    @property
    def _person_index(self) -> int:
        """Index of the person, which makes synthetic hosts, sites and addresses unique per insider."""
        return self.profiles.people.index(self.person)


@dataclass(frozen=True)
class Injection:
    """The synthetic activity that is added to history for one replay."""

    rows: pl.DataFrame  # activity rows; column `part` is the row index in `assignments`
    assignments: pl.DataFrame

    @property
    def activity(self) -> pl.DataFrame:
        return self.rows.drop("part")


@dataclass
class InjectionBuilder:
    """Accumulates the scenario assignments of one replay."""

    profiles: UsageProfiles
    rng: np.random.Generator
    assigned: set[UserProfile] = field(default_factory=set)
    insider_counts: Counter[tuple[date, str]] = field(default_factory=Counter)  # by (day, activity)
    activity_tables: list[pl.DataFrame] = field(default_factory=list)
    assignments: list[tuple[object, ...]] = field(default_factory=list)

    def add_scenario(self, scenario: Scenario, strength: float, start_days: dict[UserProfile, range]) -> bool:
        """Assign `scenario` to a random unassigned person in `start_days`. Return False if it does not fit."""
        people = self.profiles.people
        candidates = [person for person in start_days if person not in self.assigned]
        if not candidates or len(self.assignments) >= max(1, MAX_INSIDER_FRACTION * len(people)):
            return False
        max_concurrent = np.clip(len(people) // PEOPLE_PER_CONCURRENT_INSIDER, 2, MIN_AFFECTED_PEERS - 1)
        for _ in range(MAX_ATTEMPTS):
            person = candidates[self.rng.integers(len(candidates))]
            generator = ActivityGenerator(scenario, strength, person, self.profiles, self.rng)
            sessions = generator.schedule_sessions(start_days[person][self.rng.integers(len(start_days[person]))])
            day_activities = {
                (session.start.date(), activity) for session in sessions for activity in session.phase.activities
            }
            if all(self.insider_counts[key] < max_concurrent for key in day_activities):
                break
        else:
            return False
        colleagues = self._sample_colleagues(person) if scenario.has_colleague else []
        if scenario.has_colleague and not colleagues:
            return False
        rows = generator.generate_activity(sessions, colleagues).with_columns(part=len(self.assignments))
        self.assigned |= {person, *colleagues[:1]}
        self.insider_counts.update(day_activities)
        self.activity_tables.append(rows)
        self.assignments.append(
            (scenario.name, strength, person.key, person.account, rows["time"].min(), rows["time"].max())
        )
        return True

    def _sample_colleagues(self, person: UserProfile) -> list[UserProfile]:
        """Return random unassigned people who own a host, from the time zone of `person` if possible."""
        owners = [
            other
            for other in self.profiles.people
            if other.is_host_owner and other is not person and other not in self.assigned
        ]
        owners = [other for other in owners if other.time_zone == person.time_zone] or owners
        return [owners[index] for index in self.rng.permutation(len(owners))[:MAX_COLLEAGUES]]


def get_eligible_start_days(
    scenario: Scenario, people: Sequence[UserProfile], start: datetime, end: datetime
) -> dict[UserProfile, range]:
    """Return, per person who can complete `scenario` from `start` to `end`, the indices of possible first days."""
    # A local day may begin 14 hours before UTC's, and a night session extends into the next day.
    first_day, end_day = (start + timedelta(hours=38)).date(), (end - GRACE_PERIOD * 2).date()
    start_days = {
        person: range(bisect_left(person.days, first_day), bisect_left(person.days, end_day) - scenario.days + 1)
        for person in people
        if scenario.who is None or scenario.who in person.daily_means
    }
    return {person: days for person, days in start_days.items() if days}


def inject_scenarios(
    profiles: UsageProfiles,
    trials: Sequence[tuple[Scenario, float]],
    start: datetime,
    end: datetime,
    seed: int,
    candidates: Sequence[UserProfile] | None = None,
) -> Iterator[Injection]:
    """Yield as many injections as it takes to run each (scenario, strength) pair in `trials` once.

    Scenarios for which no person is eligible are skipped.
    """
    rng = np.random.default_rng(seed)
    scenarios = {scenario.name: scenario for scenario, _ in trials if not profiles.get_unsupported_reason(scenario)}
    start_days = {
        name: get_eligible_start_days(scenario, candidates or profiles.people, start, end)
        for name, scenario in scenarios.items()
    }
    pending = [
        trials[index] for index in rng.permutation(len(trials)).tolist() if start_days.get(trials[index][0].name)
    ]
    while pending:
        builder = InjectionBuilder(profiles, rng)
        pending = [
            (scenario, strength)
            for scenario, strength in pending
            if not builder.add_scenario(scenario, strength, start_days[scenario.name])
        ]
        if not builder.assignments:
            return
        rows = pl.concat(builder.activity_tables).select(*ACTIVITY_SCHEMA, "part")
        yield Injection(rows, pl.DataFrame(builder.assignments, ASSIGNMENT_SCHEMA, orient="row"))
