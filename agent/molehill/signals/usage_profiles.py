"""Each person's usual hours, hosts and entities, and the deviations from them: first visits and takeovers.

An attacker leaves little under their own account except a visit to the owner's host, where a password can be captured.
If the owner's account later has an anomalous logon on a host that the visitor has just used, the takeover is attributed
to the visitor.
"""

from datetime import date, timedelta

import numpy as np
import polars as pl

from molehill.activity import TIME_DTYPE
from molehill.signals.catalog import ActivityFlag
from molehill.signals.periods import ENTITY_DAYS, HOST_DAYS, Week
from molehill.signals.rates import PersonDays, build_group_sum_matrix
from molehill.signals.windows import VISIT_SCHEMA
from molehill.storage.derived_store import DerivedReader, Table
from molehill.times import DAY

MIN_PROFILE_DAYS = 3  # with fewer, a person has no usage profile yet
MAX_RARE_FRACTION = 0.1
MIN_WEEKDAY_PROFILE_DAYS = 15  # active days before an unworked weekday counts as unusual
ALL_HOURS_MASK = (1 << 24) - 1
HOST_LOGON_SCHEMA = pl.Schema(  # with the hour of the day's first logon, and whether any was at a usual time
    {"person": pl.String(), "day": pl.Date(), "host": pl.String(), "hour": TIME_DTYPE, "in_habit": pl.Boolean()}
)
IS_USUAL_TIME = pl.col("usual") & pl.col("time") == pl.col("time")

FIRST_VISIT_SCHEMA = pl.Schema({**VISIT_SCHEMA, "day": pl.Date(), "key": pl.UInt64()})
KNOWN_ENTITY_SCHEMA = pl.Schema({"key": pl.UInt64(), "day": pl.Date()})
ENTITY_KEY = pl.struct("person", pl.col("signal").to_physical(), "place").hash().alias("key")

VISIT_AGE_RANGE = timedelta(hours=2), timedelta(days=7)  # the visit is neither in the same session nor stale
HOST_USE_LAGS = timedelta(0), timedelta(hours=1)  # the same hour, or the one before


def encode_time_bits() -> pl.Expr:
    """Encode an hour's local time and weekday in the bit layout of `fit_usual_times`."""
    two = pl.lit(2, pl.Int64)
    return two.pow(pl.col("clock")) + two.pow(pl.col("day").dt.weekday() + 23)


def fit_usual_times(days: PersonDays) -> pl.DataFrame:
    """Return a bit mask per person: 24 bits for the local hours in or next to which they work, 7 for weekdays."""
    hours, weekday = days.rows["hours"].to_numpy(), days.rows["day"].dt.weekday().to_numpy().astype(np.int64)
    adjacent_hours = (hours | hours << 1 | hours >> 1 | hours >> 23 | hours << 23) & ALL_HOURS_MASK
    time_masks = (adjacent_hours | 1 << weekday + 23).astype("<u4")
    bits = np.unpackbits(time_masks.view(np.uint8), bitorder="little").reshape(-1, 32)
    # uint8 cannot overflow: a baseline has fewer than 256 days.
    day_counts = build_group_sum_matrix(days.person_index, len(days.people)).astype(np.uint8) @ bits
    active_days = day_counts[:, 24:].sum(axis=1, keepdims=True)
    is_usual = day_counts > MAX_RARE_FRACTION * active_days
    is_usual[:, 24:] = (day_counts[:, 24:] > MAX_RARE_FRACTION * active_days / 5) | (
        active_days < MIN_WEEKDAY_PROFILE_DAYS
    )
    return days.people.with_columns(usual=pl.Series(is_usual @ (1 << np.arange(32)))).filter(
        active_days[:, 0] >= MIN_PROFILE_DAYS
    )


def find_host_users(derived_store: DerivedReader, week: Week) -> pl.DataFrame:
    """Return the hosts that each person uses regularly, with `own` if on more days than all other users together."""
    logons = derived_store.read_range(
        Table.HOST_LOGONS, week.recent_end - DAY * HOST_DAYS, week.recent_end, HOST_LOGON_SCHEMA
    ).lazy()
    days = pl.col("days")
    return (
        logons.group_by("person", "host")
        .agg(days=pl.len())
        .with_columns(share=days / days.max().over("person"), other_user_days=(days.sum().over("host") - days))
        .filter(days >= MIN_PROFILE_DAYS, pl.col("share") >= 0.4)
        .select("person", "host", own=days > pl.col("other_user_days"))
        .collect(engine="in-memory")
    )


def add_profile_flags(windows: pl.DataFrame, host_users: pl.DataFrame, recent_logons: pl.DataFrame) -> pl.DataFrame:
    """Add the PROFILE_FLAGS to `windows`, which have the person's `usual` mask and their hour's `time` bits.

    `recent_logons` starts before the end of the period that `host_users` was fitted on.
    """
    owned_hosts = host_users.filter("own")
    visits = (
        windows.with_row_index("window_index")
        .select("window_index", "person", "host", "day")
        .drop_nulls("host")
        .join(host_users, on=["person", "host"], how="anti")
        .join(find_host_changes(recent_logons, owned_hosts), on=["person", "host"], how="left")
        .filter(pl.col("day") <= pl.col("change_day").fill_null(date.max))
    )
    is_owned = visits["host"].is_in(owned_hosts["host"].implode()).cast(pl.UInt16)
    visit_flags = is_owned * int(ActivityFlag.others_machine) + int(ActivityFlag.unfamiliar_machine)
    host_flags = pl.zeros(len(windows), pl.UInt16, eager=True).scatter(visits["window_index"], visit_flags)
    flags = pl.col("marks") + (~IS_USUAL_TIME).cast(pl.UInt16) * int(ActivityFlag.unusual_hour) + host_flags
    return windows.with_columns(marks=flags.fill_null(pl.col("marks")))


def find_host_changes(recent_logons: pl.DataFrame, owned_hosts: pl.DataFrame) -> pl.DataFrame:
    """Return the first day on which a person worked on exactly one host, not their own: a new desk or laptop."""
    other_host_logons = recent_logons.filter("in_habit").join(owned_hosts, on=["person", "host"], how="anti")
    sole_logons = recent_logons.join(other_host_logons, on=["person", "day"], how="semi").filter(
        pl.struct("person", "day").is_unique()
    )
    return sole_logons.group_by("person", "host").agg(change_day=pl.col("day").min())


def find_first_visits(
    derived_store: DerivedReader, week: Week, since: date, visits: pl.DataFrame, known_entities: pl.DataFrame
) -> pl.DataFrame:
    """Return the rows of `visits`, which start on `since`, that are a person's first visit to an entity."""
    known_keys = known_entities["key"]
    visits = visits.with_columns(ENTITY_KEY)
    if not known_keys.is_empty():
        nearest = known_keys.gather(known_keys.search_sorted(visits["key"]).clip(0, len(known_keys) - 1))
        visits = visits.filter(nearest != visits["key"])
    recent_first_visits = derived_store.read_range(
        Table.FIRST_VISITS, week.complete_until - DAY, since, FIRST_VISIT_SCHEMA
    )
    return visits.join(recent_first_visits, on="key", how="anti").filter(
        pl.col("hour") == pl.col("hour").min().over("key")
    )


def build_known_entities(derived_store: DerivedReader, week: Week) -> pl.DataFrame:
    """Return the sorted hashes of all (person, entity) pairs visited within ENTITY_DAYS, with the last visit's day."""
    earlier_mondays = [monday for monday in derived_store.list_days(Table.KNOWN_ENTITIES) if monday < week.monday]
    since = earlier_mondays[-1] - DAY * 7 if earlier_mondays else date.min
    previous = derived_store.get_latest(Table.KNOWN_ENTITIES, week.monday)
    parts = [KNOWN_ENTITY_SCHEMA.to_frame() if previous is None else previous]
    for day in derived_store.list_days(Table.VISITS):
        # Visits are stored by UTC day, which may end half a day after a person's local day.
        if since <= day < week.complete_until and (visits := derived_store.get(Table.VISITS, day)) is not None:
            parts.append(visits.select(ENTITY_KEY, day=pl.lit(day)))
    recent = pl.concat(parts).lazy().filter(pl.col("day") >= week.monday - DAY * ENTITY_DAYS)
    return recent.group_by("key").agg(pl.col("day").max()).sort("key").collect()


def find_takeovers(windows: pl.DataFrame, host_users: pl.DataFrame, recent_logons: pl.DataFrame) -> pl.DataFrame:
    """Return each takeover: the visitor as `person`, their latest `row`, and the logon's `hour`, `host`, `owner`."""
    owners = host_users.lazy().filter("own").select("host", owner="person")
    visits = recent_logons.lazy().join(host_users.lazy(), on=["person", "host"], how="anti").join(owners, on="host")
    first_visit_days = visits.group_by(owner="person").agg(first_visit_day=pl.col("day").min())
    hour, flags, host_owner = pl.col("hour"), pl.col("marks"), pl.col("host_owner")
    logons = (
        windows.lazy()
        .filter(pl.col("activity") == "logon", flags & int(ActivityFlag.unusual_hour | ActivityFlag.others_machine) > 0)
        .select("host", "day", "hour", "marks", owner="person")
        .join(visits, on="owner", how="semi")
        .join(owners.rename({"owner": "host_owner"}), on="host")
        .join(first_visit_days, on="owner", how="left")
    )
    host_uses = windows.lazy().join(visits, on="person", how="semi")
    host_uses = host_uses.select(
        "person", "host", "day", "row", hour=pl.concat_list(hour + lag for lag in HOST_USE_LAGS)
    )
    host_uses = host_uses.explode("hour").group_by("person", "host", "day", "hour").agg(pl.col("row").max())
    # A host has one owner, so each join has one row for each key on one side, however many accounts share the host.
    own_host_logons = logons.filter(host_owner == pl.col("owner"), flags & int(ActivityFlag.unusual_hour) > 0)
    # Exclude accounts that already log on to other people's hosts, as the help desk does.
    visitor_host_logons = logons.filter((pl.col("day") <= pl.col("first_visit_day")).fill_null(True))
    columns, logon_keys = ["person", "hour", "host", "owner", "row"], ["host", "day", "hour"]
    candidates = pl.concat(
        [
            own_host_logons.unique(logon_keys).join(host_uses, on=logon_keys).select(columns),
            visitor_host_logons.rename({"host_owner": "person"})
            .join(host_uses, on=["person", *logon_keys])
            .select(columns),
        ]
    )
    return (
        candidates.with_columns(latest_visit=hour - VISIT_AGE_RANGE[0])
        .sort("latest_visit")
        .join_asof(
            visits.select("owner", "person", latest_visit="hour").sort("latest_visit"),
            on="latest_visit",
            by=["owner", "person"],
            tolerance=VISIT_AGE_RANGE[1] - VISIT_AGE_RANGE[0],
            coalesce=False,
            check_sortedness=False,
        )
        .drop_nulls("latest_visit_right")
        .group_by("person", "hour", "host", "owner")
        .agg(pl.col("row").max())
        .collect(engine="in-memory")
    )
