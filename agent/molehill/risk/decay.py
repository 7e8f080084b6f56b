"""Risk is the highest recent score, halving every week. An episode lasts while risk stays at or above WATCH."""

import polars as pl

from molehill.activity import TIME_DTYPE

WATCH, ALERT = 25, 50
HALF_LIFE_HOURS = 7 * 24

RISK_STATE_SCHEMA = pl.Schema(
    {
        "person": pl.String(),
        "hour": TIME_DTYPE,  # the last active hour
        "peak": pl.Float64(),  # see `encode_peak`
        "signal": pl.String(),  # the strongest signal at the peak
        "episode": TIME_DTYPE,  # the hour in which the latest episode began
        "days_of_history": pl.Int32(),
        "status": pl.String(),  # in that hour, under the consecutive policy
    }
)


def to_half_lives(hour: pl.Expr) -> pl.Expr:
    """Convert `hour` to the number of half-lives since the epoch."""
    return hour.dt.epoch("s") / (3600 * HALF_LIFE_HOURS)


def encode_peak(score: pl.Expr, hour: pl.Expr) -> pl.Expr:
    """Encode `score` at `hour` as a value that is invariant under decay, so that risk is a running maximum."""
    return score.clip(0.01).log(2) + to_half_lives(hour)


def decode_risk(hour: pl.Expr, peak: pl.Expr) -> pl.Expr:
    """Return the risk at `hour` from an encoded `peak`."""
    return pl.lit(2.0).pow(peak - to_half_lives(hour)).round(1)


def remove_false_positive_risk(hours: pl.DataFrame, false_positive_alerts: pl.DataFrame) -> pl.DataFrame:
    """Remove the `peak` that a false-positive case explains, and restore that of an alert whose verdict was undone.

    `hours` has `peak`, `own_peak`, and the `old_peak` and `old_hour` of the person's risk state.
    """
    if false_positive_alerts.is_empty():
        return hours
    hour, since, hours = pl.col("hour"), pl.col("since"), hours.with_row_index("at")
    is_active, alerted = pl.col("holds"), pl.col("alerted")
    verdicts = (
        hours.select("at", "person", "hour")
        .join(false_positive_alerts.rename({"hour": "alerted"}), on="person")
        .filter(since <= hour)
        .with_columns(holds=hour < pl.col("ended"))
        .group_by("at", "alerted", "score")
        .agg(is_active.any(), pl.col("since", "explains").filter(is_active).max())
        .group_by("at")
        .agg(
            since.max(),
            explained=encode_peak(pl.lit(100.0), pl.col("explains")).filter(is_active).max(),
            restored=encode_peak(pl.col("score"), alerted).filter(~is_active).max(),
        )
    )
    peak_since_verdict = pl.max_horizontal("own_peak", pl.when(pl.col("old_hour") >= since).then("old_peak"))
    replacement_peak = pl.when(pl.col("peak") <= pl.col("explained")).then(
        peak_since_verdict.cum_max().over("person", "since")
    )
    return (
        hours.join(verdicts, on="at", how="left", maintain_order="left")
        .with_columns(peak=pl.max_horizontal(replacement_peak.otherwise("peak"), "restored"))
        .drop("at", "since", "explained", "restored")
    )


def compute_current_risk(risk_state: pl.DataFrame, hour: pl.Expr, false_positive_alerts: pl.DataFrame) -> pl.DataFrame:
    """Return `risk_state` with each person's `risk` at a later `hour` without activity."""
    idle = risk_state.with_columns(old_hour="hour", old_peak="peak", hour=hour, own_peak=encode_peak(pl.lit(0.0), hour))
    people = remove_false_positive_risk(idle, false_positive_alerts).drop("old_hour", "old_peak", "own_peak")
    return people.with_columns(risk=decode_risk(pl.col("hour"), pl.col("peak")))


def add_risk_columns(
    scores: pl.DataFrame, risk_state: pl.DataFrame, false_positive_alerts: pl.DataFrame
) -> pl.DataFrame:
    """Add `risk` and the columns of RISK_STATE_SCHEMA to `scores`, which must be sorted by person and hour."""
    hour, peak = pl.col("hour"), pl.col("peak")
    is_person_start = pl.col("person").ne_missing(pl.col("person").shift())
    previous_state = risk_state.select(
        "person", old_hour="hour", old_peak="peak", old_signal="signal", old_episode="episode"
    )

    def forward_fill(name: str, is_updated: pl.Expr, value: pl.Expr) -> pl.Expr:
        """Return column `name`: `value` where `is_updated`, else the previous value, starting from `risk_state`."""
        source_index = pl.when(is_updated | is_person_start).then(pl.int_range(pl.len())).forward_fill()
        return pl.when(is_updated).then(value).otherwise(f"old_{name}").gather(source_index).alias(name)

    return (
        scores.join(previous_state, on="person", how="left", maintain_order="left")
        .with_columns(own_peak=encode_peak(pl.col("score"), hour))
        .with_columns(peak=pl.max_horizontal("own_peak", "old_peak").cum_max().over("person"))
        .pipe(remove_false_positive_risk, false_positive_alerts)
        .with_columns(
            risk=decode_risk(hour, peak),
            earlier=decode_risk(hour, pl.when(is_person_start).then("old_peak").otherwise(peak.shift())).fill_null(0),
        )
        .with_columns(
            forward_fill("signal", pl.col("own_peak") == peak, pl.col("signal")),
            forward_fill("episode", (pl.col("risk") >= WATCH) & (pl.col("earlier") < WATCH), hour),
        )
        .drop("old_hour", "old_peak", "old_signal", "old_episode", "own_peak", "earlier")
    )
