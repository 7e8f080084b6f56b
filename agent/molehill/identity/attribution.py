"""Attribute activity: give events without an account their host's user, and count once what several sources saw."""

import polars as pl

from molehill.identity.accounts import normalize_host

HOST_QUARTER_KEY = {"normalized_host": normalize_host(pl.col("host")), "quarter": pl.col("time").dt.truncate("15m")}

DEDUPLICATION_KEY = ["person", "activity", "quarter"]
MAX_SOURCES = 6  # compared for each DEDUPLICATION_KEY group; smaller sources are merged into one
MERGED_SOURCE = MAX_SOURCES + 1
HAS_HOST, HAS_TARGET = 1, 2  # the bits of a report's `pattern`


def attribute_by_session(activity: pl.DataFrame, logons: pl.DataFrame, session_hours: int) -> pl.DataFrame:
    """Give each row without an account the account of its host's sole user. `logons` includes logoffs and `person`."""
    has_no_account = pl.col("account").is_null()
    unattributed = activity.with_row_index().filter(has_no_account).select("index", **HOST_QUARTER_KEY)
    session_events = logons.with_columns(**HOST_QUARTER_KEY).join(unattributed, on="normalized_host", how="semi")
    attributed = unattributed.join(_find_sole_users(session_events, session_hours), on=list(HOST_QUARTER_KEY)).select(
        "index", user="account"
    )
    return (
        activity.with_row_index()
        .join(attributed, on="index", how="left", maintain_order="left")
        .with_columns(
            account=pl.coalesce("account", "user"), inferred=pl.col("inferred") | pl.col("user").is_not_null()
        )
        .select(activity.columns)
    )


def _find_sole_users(session_events: pl.DataFrame, session_hours: int) -> pl.DataFrame:
    """Return, for each host and quarter hour, the account of its only user, if still logged on at its end."""
    # Order within a quarter hour is not stored. Equal logon and logoff counts, as from a screen unlock, have no effect.
    balance = pl.when(pl.col("activity") == "logon").then("count").otherwise(-pl.col("count")).sum()
    logon_account = pl.col("account").filter(pl.col("activity") == "logon").min()
    quarters = (
        session_events.group_by("normalized_host", "person", "quarter")
        .agg(logon_account, balance=balance)
        .sort("quarter")
    )
    next_change = pl.col("quarter").shift(-1).over("normalized_host", "person")
    end = pl.min_horizontal(next_change, pl.col("quarter") + pl.duration(hours=session_hours))
    logged_on = (
        quarters.filter(pl.col("balance") != 0)
        .with_columns(end=end)
        .filter(pl.col("balance") > 0)
        .select(
            "normalized_host", "person", "account", quarter=pl.datetime_ranges("quarter", "end", "15m", closed="left")
        )
        .explode("quarter")
    )
    transient = quarters.select("normalized_host", "person", pl.lit(None, pl.String).alias("account"), "quarter")
    present = (
        pl.concat([logged_on, transient])
        .group_by(*HOST_QUARTER_KEY)
        .agg(pl.col("person").n_unique(), pl.col("account").min())
    )
    return present.filter(pl.col("person") == 1).drop("person")


def deduplicate_across_sources(activity: pl.DataFrame) -> pl.DataFrame:
    """Drop rows that another source also reported, with a higher count. Each quarter hour is compared separately."""
    sources = activity.group_by("activity", "source").len()
    multi_source_activities = sources.filter(pl.col("activity").is_duplicated())["activity"]
    if multi_source_activities.is_empty():
        return activity
    rows = (
        activity.lazy()
        .with_row_index()
        .filter(pl.col("activity").is_in(multi_source_activities.implode()))
        .with_columns(quarter=pl.col("time").dt.truncate("15m"))
        .filter(pl.col("source").n_unique().over(DEDUPLICATION_KEY) > 1)
    )
    target = pl.col("target").str.to_lowercase()
    reports = (
        rows.group_by(*DEDUPLICATION_KEY, "source", "host", target)
        .agg("index", pl.col("count", "bytes").sum())
        .with_row_index("report")
        .with_columns(group_id=pl.col("report").min().over(DEDUPLICATION_KEY))
        .collect()
    )
    candidates = _merge_small_sources(reports.drop("index", *DEDUPLICATION_KEY))
    retained = candidates.join(_find_redundant_reports(candidates), on="report", how="anti")
    duplicate_indices = reports.join(retained, on="report", how="anti")["index"].explode()
    return activity.filter(~pl.int_range(pl.len(), dtype=pl.UInt32).is_in(duplicate_indices.implode()))


def _merge_small_sources(reports: pl.DataFrame) -> pl.DataFrame:
    """Add `known_field_count` and `source_rank`. Among merged sources, keep the best report per host and target."""
    sources = (
        reports.group_by("group_id", "source")
        .agg(pl.col("count").sum())
        .sort(-pl.col("count"), "source")
        .select("group_id", "source", source_rank=pl.int_range(1, pl.len() + 1).over("group_id").clip(1, MERGED_SOURCE))
    )
    known_field_count = (
        pl.col("host").is_not_null().cast(pl.Int8) + pl.col("target").is_not_null() + (pl.col("bytes") > 0)
    )
    return (
        reports.join(sources, on=["group_id", "source"])
        .with_columns(pl.col("source").rank("dense"), known_field_count=known_field_count)
        .sort(-pl.col("count"), -pl.col("known_field_count"), "source")
        .unique(["group_id", "source_rank", "host", "target"], keep="first")
        .with_columns(pl.col("source").min().over("group_id", "source_rank"))
    )


def _find_redundant_reports(reports: pl.DataFrame) -> pl.DataFrame:
    """Return the reports that are made redundant by a better report that is itself retained.

    Two reports of different sources match if they agree on the host and target that both have. Matching pairs can be
    quadratic in number, so they are never listed: each report has one probe for each other source and pattern, and all
    probes of one key match all probes of the mirrored key.
    """
    host, target = pl.col("host"), pl.col("target")
    reports = reports.with_columns(pattern=host.is_not_null() * HAS_HOST + target.is_not_null() * HAS_TARGET)
    others = reports.select("group_id", other_source="source", other_pattern="pattern").unique()
    probes = (
        reports.join(others, on="group_id")
        .filter(pl.col("source") != pl.col("other_source"))
        .with_columns(
            pl.when(pl.col("other_pattern") & HAS_HOST > 0).then(host),
            pl.when(pl.col("other_pattern") & HAS_TARGET > 0).then(target),
        )
    )
    key = ["group_id", "host", "target", "source", "pattern", "other_source", "other_pattern"]
    mirrored_key = ["group_id", "host", "target", "other_source", "other_pattern", "source", "pattern"]

    def join_matches(rows: pl.DataFrame, matches: pl.DataFrame, summary: pl.Expr) -> pl.DataFrame:
        summaries = matches.group_by(key).agg(summary).rename(dict(zip(key, mirrored_key, strict=True)))
        return rows.join(summaries, on=key, nulls_equal=True)

    # A report without a host or target is compared with the sum of all that it matches. Of two matching reports, drop
    # the one with the larger opposing count; then the one with fewer known fields (at most 3); then the later source.
    probes = join_matches(probes, probes, pl.col("count").sum().alias("other_count"))
    probes = probes.with_columns(
        drop_priority=pl.col("other_count").sum().over("report", "other_source") * 4 - pl.col("known_field_count")
    )

    def find_outranked(competitors: pl.DataFrame) -> pl.DataFrame:
        drop_priority, best = pl.col("drop_priority"), pl.col("best")
        is_later = pl.col("source") > pl.col("other_source")
        compared = join_matches(probes, competitors, drop_priority.min().alias("best"))
        return compared.filter((best < drop_priority) | ((best == drop_priority) & is_later)).select("report")

    return find_outranked(probes.join(find_outranked(probes), on="report", how="anti"))
