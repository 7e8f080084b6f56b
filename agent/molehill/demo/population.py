"""The invented company's people, and the days and hours on which they work."""

from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

DOMAIN = "example.com"
NEVER = 10**6  # a day offset beyond any simulated period

# fmt: off
FIRST_NAMES = ["alder", "aspen", "beech", "birch", "cedar", "elm", "fir", "hazel", "holly", "juniper", "larch",
         "laurel", "linden", "maple", "oak", "olive", "pine", "poplar", "rowan", "sorrel", "spruce", "teak", "willow",
         "yew"]
LAST_NAMES = ["avocet", "bunting", "crane", "curlew", "dunlin", "egret", "finch", "gannet", "grebe", "heron", "ibis",
         "kestrel", "lark", "linnet", "merlin", "oriole", "petrel", "pipit", "plover", "robin", "siskin", "swift",
         "tern", "warbler", "wren"]
# fmt: on

ROLES = {  # role: department, share of the staff
    "administrator": ("it", 0.05),
    "engineer": ("engineering", 0.30),
    "seller": ("sales", 0.20),
    "accountant": ("finance", 0.10),
    "recruiter": ("people", 0.05),
    "designer": ("marketing", 0.08),
    "operator": ("operations", 0.14),
    "manager": ("management", 0.08),
}
DEPARTMENTS = {role: department for role, (department, _) in ROLES.items()}

HOUR_SECONDS = 3600
TRAVEL_TIME_ZONES = {"GB": "Europe/London", "JP": "Asia/Tokyo", "BR": "America/Sao_Paulo", "SG": "Asia/Singapore"}


@dataclass(frozen=True)
class Office:
    time_zone: str
    country: str
    staff_fraction: float
    holidays: tuple[tuple[int, int], ...]  # month, day


OFFICES = (
    Office("Europe/Berlin", "DE", 0.45, ((1, 1), (5, 1), (10, 3), (12, 24), (12, 25), (12, 26), (12, 31))),
    Office("America/New_York", "US", 0.35, ((1, 1), (6, 19), (7, 4), (11, 11), (12, 25))),
    Office("Asia/Kolkata", "IN", 0.12, ((1, 26), (4, 14), (8, 15), (10, 2), (12, 25))),
    Office("Australia/Sydney", "AU", 0.08, ((1, 1), (1, 26), (4, 25), (12, 25), (12, 26))),
)


def format_account(number: pl.Expr) -> pl.Expr:
    """Return a unique account name for each person `number`."""
    name_count = len(FIRST_NAMES) * len(LAST_NAMES)
    first_names, last_names = pl.lit(pl.Series(FIRST_NAMES)), pl.lit(pl.Series(LAST_NAMES))
    suffix = pl.when(number >= name_count).then((number // name_count + 1).cast(pl.String)).otherwise(pl.lit(""))
    return pl.concat_str(
        first_names.gather(number * 7 % len(FIRST_NAMES)),
        pl.lit("."),
        last_names.gather(number * 11 % len(LAST_NAMES)),
        suffix,
    )


def format_host(number: pl.Expr, prefix: str = "wks") -> pl.Expr:
    return pl.format(prefix + "-{}", number.cast(pl.String).str.zfill(4))


def generate_staff(rng: np.random.Generator, numbers: range, day_count: int) -> pl.DataFrame:
    """Return one row per person in `numbers`. Days are offsets from the start of the simulated period."""
    size = len(numbers)

    def sample_day(annual_rate: float, default: int = NEVER) -> np.ndarray:
        return np.where(rng.random(size) < annual_rate * day_count / 365, rng.integers(1, day_count + 1, size), default)

    roles, shares = np.array(list(ROLES)), [share for _, share in ROLES.values()]
    role = rng.choice(len(roles), size, p=shares)
    role[: len(roles)] = np.arange(len(roles))[:size]  # every role occurs, even in a small organization
    is_shift_worker = roles[role] == "operator"
    join_day, leave_day, move_day = sample_day(0.15, 0), sample_day(0.12), sample_day(0.10)
    leave_day = np.where(leave_day > join_day + 10, leave_day, NEVER)
    return pl.DataFrame(
        {
            "number": np.array(numbers),
            "role": roles[role],
            "next_role": roles[(role + rng.integers(1, len(roles), size)) % len(roles)],
            "office": rng.choice(len(OFFICES), size, p=[office.staff_fraction for office in OFFICES]),
            "shifts": is_shift_worker,
            "rotates": is_shift_worker & (rng.random(size) < 0.3),
            "starts_at": np.where(is_shift_worker, rng.choice([6.0, 14.0, 22.0], size), rng.normal(8.6, 0.8, size)),
            "keen": rng.gamma(0.7, 1 / 0.7, size),  # relative rate of work outside normal hours
            "joins": join_day,
            "leaves": leave_day,
            "moves": np.where((move_day > join_day) & (move_day < leave_day), move_day, NEVER),
            "new_laptop": sample_day(0.33),
        }
    ).with_columns(account=format_account(pl.col("number")))


def build_people_directory(staff: pl.DataFrame, first_day: date) -> pl.DataFrame:
    """Return an HR export: one row per person, and another for each role change."""
    moved = staff.filter(pl.col("moves") != NEVER).with_columns(role="next_role", joins="moves")
    return (
        pl.concat([staff, moved])
        .select(
            "account",
            "role",
            department=pl.col("role").replace_strict(DEPARTMENTS),
            time_zone=pl.col("office").replace_strict(dict(enumerate(office.time_zone for office in OFFICES))),
            valid_from=first_day + pl.col("joins") * timedelta(days=1),
        )
        .with_columns(pl.col("valid_from").cast(pl.Date))
        .sort("account", "valid_from")
    )


def generate_work_periods(rng: np.random.Generator, staff: pl.DataFrame, dates: list[date]) -> pl.DataFrame:
    """Return one row per work period. `midnight` (local) and `begins` are epoch seconds; `lasts` is in seconds.

    `busy` is the workload, where a normal day is 1. `extra` marks a period outside the person's normal hours.
    """
    shape, day = (staff.height, len(dates)), np.arange(len(dates))
    person = {name: staff[name].to_numpy()[:, None] for name in staff.columns if staff[name].dtype != pl.String}
    office = staff["office"].to_numpy()

    def has_role(*roles: str) -> np.ndarray:
        before, after = (staff[column].is_in(roles).to_numpy()[:, None] for column in ("role", "next_role"))
        return np.where(day < person["moves"], before, after)

    def sample_intervals(mean_gap_days: float | np.ndarray, min_days: int, max_days: int) -> np.ndarray:
        """Return a person-by-day mask of random intervals that last from `min_days` to `max_days`."""
        ends = np.where(rng.random(shape) < 1 / mean_gap_days, day + rng.integers(min_days, max_days + 1, shape), 0)
        return np.asarray(np.maximum.accumulate(ends, axis=1) > day)

    weekday = np.array([item.weekday() for item in dates])
    holiday = np.array([[(item.month, item.day) in location.holidays for item in dates] for location in OFFICES])[
        office
    ]
    is_day_off = np.where(person["shifts"], (weekday + person["number"]) % 7 >= 5, (weekday >= 5) | holiday)
    is_absent = sample_intervals(45, 1, 2) | sample_intervals(110, 5, 18) | sample_intervals(2500, 30, 70)
    is_present = (person["joins"] <= day) & (day < person["leaves"]) & ~is_absent
    is_quarter_end = np.array(
        [(item + timedelta(4)).month % 3 == 1 and (item + timedelta(4)).day <= 9 for item in dates]
    )
    is_peak = is_quarter_end & has_role("accountant")
    deadline = sample_intervals(150, 3, 12)
    has_returned = np.roll(is_absent, 1, axis=1) & np.roll(is_absent, 4, axis=1)
    workload = (
        _sample_workload(rng, shape)
        * np.where(is_peak, 2.0, 1)
        * np.where(deadline, 1.5, 1)
        * np.where(has_returned, 1.5, 1)
    )

    trip = sample_intervals(np.where(has_role("seller", "manager"), 70, 600), 3, 7) & ~person["shifts"]
    destination = (person["number"] + np.cumsum(~trip, axis=1)) % len(TRAVEL_TIME_ZONES)
    location = np.where(trip, len(OFFICES) + destination, person["office"])
    zones = [ZoneInfo(zone) for zone in [*(item.time_zone for item in OFFICES), *TRAVEL_TIME_ZONES.values()]]
    noons = np.array([[datetime.combine(item, time(12), zone).timestamp() for item in dates] for zone in zones])
    midnight = noons[location, day] - 12 * HOUR_SECONDS
    countries = pl.Series([*(item.country for item in OFFICES), *TRAVEL_TIME_ZONES])

    def build_periods(mask: np.ndarray, hour: np.ndarray, hours: np.ndarray, *, extra: bool) -> pl.DataFrame:
        person_index, day_index = np.nonzero(mask & is_present)
        return staff[person_index].with_columns(
            day=day_index,
            midnight=midnight[person_index, day_index],
            begins=(midnight + hour * HOUR_SECONDS)[person_index, day_index],
            lasts=hours[person_index, day_index] * HOUR_SECONDS,
            busy=(workload * hours / 8.5)[person_index, day_index],
            country=countries.gather(location[person_index, day_index]),
            back=has_returned[person_index, day_index],
            extra=extra,
        )

    shift = (person["starts_at"] + 8 * person["rotates"] * (day // 14)) % 24
    hour = shift + rng.standard_t(5, shape).clip(-6, 6) * np.where(person["shifts"], 0.1, 0.4)
    hours = (rng.normal(8.5, 0.7, shape) + 2 * is_peak + deadline) * np.where(rng.random(shape) < 0.04, 0.5, 1)
    overtime_rate = person["keen"] * np.where(is_peak | deadline, 6, 1) * ~person["shifts"]
    overtime_hours = rng.lognormal(0, 0.6, shape).clip(0.2, 4)
    is_on_call = has_role("administrator") & (rng.random(shape) < 0.03)
    evening = np.maximum(rng.normal(21, 1, shape), hour + hours + 0.5)
    return _assign_roles_and_hosts(
        rng,
        pl.concat(
            [
                build_periods(~is_day_off, hour, hours, extra=False),
                build_periods(
                    ~is_day_off & (rng.random(shape) < 0.025 * overtime_rate), evening, overtime_hours, extra=True
                ),
                build_periods(
                    is_day_off & (rng.random(shape) < 0.03 * overtime_rate),
                    rng.uniform(9, 18, shape),
                    overtime_hours,
                    extra=True,
                ),
                build_periods(is_on_call, rng.uniform(0, 5, shape), overtime_hours, extra=True),
            ]
        ),
    )


def _sample_workload(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    """Return workload factors by person and day: daily noise, an AR(1) drift and a component common to all people."""
    drift = rng.normal(0, 0.15, shape)
    for day in range(1, shape[1]):
        drift[:, day] = 0.95 * drift[:, day - 1] + np.sqrt(1 - 0.95**2) * drift[:, day]
    return np.asarray(np.exp(drift + rng.normal(0, 0.06, shape[1])) * rng.gamma(12, 1 / 12, shape))


def _assign_roles_and_hosts(rng: np.random.Generator, periods: pl.DataFrame) -> pl.DataFrame:
    """Add each period's role, department and host. Operators use a random shared desk."""
    number, day = pl.col("number"), pl.col("day")
    desk = pl.col("office") * 1000 + number // 100 * 5 + pl.Series(rng.integers(0, 5, periods.height))
    return (
        periods.with_columns(role=pl.when(day < pl.col("moves")).then("role").otherwise("next_role"))
        .with_columns(
            department=pl.col("role").replace_strict(DEPARTMENTS, return_dtype=pl.String),
            host=pl.when(pl.col("role") == "operator")
            .then(format_host(desk, "desk"))
            .when(day >= pl.col("new_laptop"))
            .then(format_host(number, "lap"))
            .otherwise(format_host(number)),
        )
        .drop("next_role", "office", "shifts", "rotates", "starts_at", "keen", "joins", "new_laptop")
        .sort("number", "begins")
    )
