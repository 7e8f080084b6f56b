"""Aggregate activity into hourly windows, and read stored windows by each person's local day."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date

import polars as pl

from molehill.activity import ACTIVITY_TYPES, TIME_DTYPE, sum_saturating
from molehill.config.models import FileSettings
from molehill.signals.catalog import SIGNAL_DTYPE, SIGNALS, ActivityFlag
from molehill.sources.rules import build_glob_regex
from molehill.storage.derived_store import DerivedReader, Table
from molehill.times import DAY

ACTIVITY_DTYPE = pl.Enum(list(ACTIVITY_TYPES))
WINDOW_SCHEMA = pl.Schema(
    {
        "person": pl.String(),
        "hour": TIME_DTYPE,  # its start
        "zone": pl.String(),
        "host": pl.String(),
        "activity": ACTIVITY_DTYPE,
        "marks": pl.UInt16(),
        "count": pl.Int64(),
        "bytes": pl.Int64(),
        # For an alert's link. Both are null in windows that 0.1.0 stored.
        "source": pl.String(),
        "inferred": pl.Boolean(),
    }
)
VISIT_SCHEMA = pl.Schema({"person": pl.String(), "hour": TIME_DTYPE, "signal": SIGNAL_DTYPE, "place": pl.String()})
QUARTER_HOUR_SCHEMA = pl.Schema(
    {
        "person": pl.String(),
        "hour": TIME_DTYPE,
        "quarter": pl.Int8(),  # of that hour, 0 to 3
        "activity": ACTIVITY_DTYPE,
        "marks": pl.UInt16(),
        "count": pl.Int64(),
    }
)
PROVENANCE = pl.selectors.by_name("source", "inferred", require_all=False)
EXECUTABLE_PATTERN = r"(?i)\.(exe|dll|msi|scr|com|bat|cmd|ps1|vbs|jar|sh)$"
FILE_ACTIVITIES = SIGNALS["sensitive_files"].of

AddAttributes = Callable[[pl.DataFrame], pl.DataFrame]

HOUR_SCHEMA = pl.Schema(
    {
        "person": pl.String(),
        "hour": WINDOW_SCHEMA["hour"],
        "zone": pl.String(),
        "peers": pl.String(),
        "day": pl.Date(),
        "clock": pl.Int8(),
    }
)


@dataclass(frozen=True)
class WindowTables:
    windows: pl.DataFrame
    visits: pl.DataFrame  # the entities that "new" signals track, once for each person and hour
    quarters: pl.DataFrame = field(default_factory=QUARTER_HOUR_SCHEMA.to_frame)  # only if a detector needs them


def aggregate_windows(
    activity: pl.DataFrame, domains: list[str], files: FileSettings, by_quarter_hour: bool = False
) -> WindowTables:
    """Aggregate resolved `activity`, which has `person` and `zone`. `domains` are the organization's mail domains."""
    activity_rows = activity.select(
        "person",
        "zone",
        "host",
        "target",
        "detail",
        "count",
        "bytes",
        PROVENANCE,
        pl.col("activity").cast(ACTIVITY_DTYPE),
        hour=pl.col("time").dt.truncate("1h"),
    ).with_row_index("activity_index")
    external_recipients = find_external_recipients(activity_rows, domains)
    flagged = activity_rows.lazy().with_columns(
        marks=compute_activity_flags(external_recipients["activity_index"], files)
    )
    windows = flagged.group_by("person", "hour", "zone", "host", "activity", "marks", PROVENANCE).agg(
        pl.col("count").sum(), sum_saturating(pl.col("bytes"))
    )
    tables = [windows, extract_visits(activity_rows.lazy(), external_recipients.lazy())]
    if by_quarter_hour:
        with_quarter = flagged.with_columns(quarter=activity["time"].dt.minute() // 15)
        tables.append(
            with_quarter.group_by("person", "hour", "quarter", "activity", "marks").agg(pl.col("count").sum())
        )
    return WindowTables(*pl.collect_all(tables))


def find_external_recipients(activity_rows: pl.DataFrame, domains: list[str]) -> pl.DataFrame:
    """Return one row for each recipient who is in neither the sender's domain nor one of `domains`."""
    address, sender_domain = pl.col("outside_recipient"), pl.col("detail")
    is_internal = [address.str.ends_with(f"{edge}{domain.lower()}") for domain in domains for edge in "@."]
    is_sender_subdomain = address.str.ends_with("." + sender_domain).fill_null(not domains)
    candidates = (  # most mail stays in the sender's domain, so the later filters process few rows
        activity_rows.lazy()
        .filter(pl.col("activity") == "email_sent")
        .select(
            "activity_index",
            "detail",
            sender_suffix="@" + sender_domain,
            outside_recipient=pl.col("target").str.split(";"),
        )
        .explode("outside_recipient")
        .filter(~address.str.ends_with(pl.col("sender_suffix")).fill_null(False))
        .collect()
    )
    external = candidates.filter(
        address.str.contains("@", literal=True), ~pl.any_horizontal(is_sender_subdomain, *is_internal)
    )
    return activity_rows.select("activity_index", "person", "hour", "activity")[
        external["activity_index"]
    ].with_columns(external["outside_recipient"])


def compute_activity_flags(external_mail_indices: pl.Series, files: FileSettings) -> pl.Expr:
    """Return an expression for the flags that depend on the activity row alone."""
    is_file = pl.col("activity").is_in(FILE_ACTIVITIES)
    path, label = pl.when(is_file).then("target"), pl.when(is_file).then("detail")
    conditions = {
        ActivityFlag.outside: pl.col("activity_index").is_in(external_mail_indices.implode()),
        ActivityFlag.sensitive: matches_path_patterns(path, files.sensitive_paths)
        | matches_path_patterns(label, files.sensitive_labels),
        ActivityFlag.decoy: matches_path_patterns(path, files.decoys),
        ActivityFlag.program: pl.when(pl.col("activity") == "file_to_device")
        .then("target")
        .str.contains(EXECUTABLE_PATTERN),
    }
    site_category = pl.when(pl.col("activity") == "web").then("detail")
    conditions |= {
        flag: site_category == flag.name
        for flag in (ActivityFlag.job_search, ActivityFlag.file_sharing, ActivityFlag.hacking_tools)
    }
    return pl.sum_horizontal(condition.cast(pl.UInt16) * int(flag) for flag, condition in conditions.items()).cast(
        pl.UInt16
    )


def matches_path_patterns(text: pl.Expr, patterns: tuple[str, ...]) -> pl.Expr:
    """Return whether `text` equals one of `patterns` or is a path below one.

    `*` matches any text. Case and the direction of slashes are ignored.
    """
    if not patterns:
        return pl.lit(False)
    text = text.str.to_lowercase().str.replace_all("\\", "/", literal=True)
    normalized = [pattern.lower().replace("\\", "/").rstrip("/") for pattern in patterns]
    escaped = (build_glob_regex(pattern, {"*": ".*"}) for pattern in normalized)
    return text.str.contains(f"^(?:{'|'.join(escaped)})(?:/|$)").fill_null(False)


def extract_visits(activity_rows: pl.LazyFrame, external_recipients: pl.LazyFrame) -> pl.LazyFrame:
    """Return the distinct entities per person and hour, for each signal that counts first-seen entities."""
    entity_expressions = {"folder": pl.col("target").str.extract(r"^(.*)[/\\]")}
    return pl.concat(
        (external_recipients if signal.new == "outside_recipient" else activity_rows)
        .filter(pl.col("activity").is_in(signal.of))
        .select(
            "person",
            "hour",
            signal=pl.lit(signal.name, SIGNAL_DTYPE),
            place=entity_expressions.get(signal.new, pl.col(signal.new)),
        )
        .drop_nulls("place")
        .unique()
        for signal in SIGNALS.values()
        if signal.new not in (None, "takeover")
    )


def build_stored_tables(window_tables: WindowTables, add_attributes: AddAttributes) -> dict[Table, pl.DataFrame]:
    """Return `window_tables` in their stored form, in which each hour's time zone is in the table of active hours."""
    active_hours = window_tables.windows.select("person", "hour", "zone").unique(["person", "hour"])
    return {
        Table.WINDOWS: window_tables.windows.drop("zone"),
        Table.VISITS: window_tables.visits,
        Table.QUARTER_HOURS: window_tables.quarters,
        Table.HOURS: localize_hours(active_hours, add_attributes),
    }


def localize_hours(hours: pl.DataFrame, add_attributes: AddAttributes) -> pl.DataFrame:
    """Add each hour's peer group, and the local `day` and `clock` hour in which it starts."""
    attributed = add_attributes(hours.with_columns(time="hour")).with_columns(pl.col("peers").fill_null(""))
    parts = [HOUR_SCHEMA.to_frame()]
    for (zone,), part in attributed.partition_by("zone", as_dict=True).items():
        local_time = pl.col("hour").dt.convert_time_zone(zone)
        parts.append(
            part.select("person", "hour", "zone", "peers", day=local_time.dt.date(), clock=local_time.dt.hour())
        )
    return pl.concat(parts)


def read_active_hours(derived_store: DerivedReader, since: date, until: date) -> pl.DataFrame:
    """Return a row per active hour of the local days from `since` up to `until`, sorted by person and time."""
    hours = derived_store.read_range(Table.HOURS, since - DAY, until + DAY, HOUR_SCHEMA).filter(
        pl.col("day").is_between(since, until, "left")
    )
    return add_row_indices(hours)


def add_row_indices(hours: pl.DataFrame) -> pl.DataFrame:
    """Sort `hours` and add the indices `row` and `person_day`, and `first`, which marks a person-day's first hour."""
    person, day = pl.col("person"), pl.col("day")
    return (
        hours.sort("person", "day", "hour")
        .with_columns(first=person.ne_missing(person.shift()) | day.ne_missing(day.shift()))
        .with_columns(pl.when("first").then("peers").forward_fill(), person_day=pl.col("first").cum_sum() - 1)
        .with_row_index("row")
    )


def read_windows(derived_store: DerivedReader, hours: pl.DataFrame) -> WindowTables:
    """Return the windows and visits of `hours`, each with its hour's `row` and `day`."""
    days = hours["hour"].dt.date().unique().sort()
    keys = hours.select("person", "hour", "row", "day")
    stored_schema = pl.Schema({name: dtype for name, dtype in WINDOW_SCHEMA.items() if name != "zone"})
    windows = derived_store.read_range(Table.WINDOWS, days[0], days[-1] + DAY, stored_schema)
    visits = derived_store.read_range(Table.VISITS, days[0], days[-1] + DAY, VISIT_SCHEMA)
    return WindowTables(windows.join(keys, on=["person", "hour"]), visits.join(keys, on=["person", "hour"]))
