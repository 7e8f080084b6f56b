"""Peer correction: an anomaly in far more peers than expected indicates a deadline, a new tool or a new log source.

While it lasts, only surprisal above the peers' level counts. Each hour uses the peer anomalies known by then, so that
it never depends on a later hour, and those of the preceding days, so that people who start early are not flagged.
"""

from datetime import date

import polars as pl

from molehill.activity import TIME_DTYPE
from molehill.signals.catalog import SIGNAL_DTYPE
from molehill.storage.derived_store import DerivedReader, Table
from molehill.times import DAY

BASELINE_NAMES = ("recent", "older")
EXPECTED_FRACTIONS = {2.0: 0.25, 5.0: 0.04}  # by surprisal, the fraction of active people above it on a normal day
MIN_AFFECTED_PEERS = 6  # fewer may be accomplices; this many suffice if the peer group's baseline is zero
ANOMALY_LOOKBACK = DAY * 3
PEER_ANOMALY_SCHEMA = pl.Schema(
    {
        "day": pl.Date(),
        "peers": pl.String(),
        "hour": TIME_DTYPE,
        "signal": SIGNAL_DTYPE,
        "recent": pl.Float32(),
        "older": pl.Float32(),
    }
)
PEER_CORRECTION_SCHEMA = pl.Schema(
    {"row": pl.UInt32(), "signal": SIGNAL_DTYPE, "recent": pl.Float32(), "older": pl.Float32()}
)


def compute_peer_corrections(
    derived_store: DerivedReader, since: date, hours: pl.DataFrame, new_anomalies: pl.DataFrame
) -> pl.DataFrame:
    """Return the surprisal that each row of `hours` shares with its peers. `new_anomalies` are those from `since`."""
    anomalies = pl.concat(
        [
            derived_store.read_range(Table.PEER_ANOMALIES, since - ANOMALY_LOOKBACK, since, PEER_ANOMALY_SCHEMA),
            new_anomalies,
        ]
    )
    if anomalies.is_empty():
        return PEER_CORRECTION_SCHEMA.to_frame()
    hour_keys, day = ["day", "peers", "hour"], pl.col("day")
    return (
        hours.lazy()
        .select(hour_keys)
        .unique()
        .join(anomalies.lazy(), on="peers", suffix="_then")
        .filter(pl.col("hour_then") <= pl.col("hour"), pl.col("day_then").is_between(day - ANOMALY_LOOKBACK, day))
        .group_by(*hour_keys, "signal")
        .agg(pl.col(BASELINE_NAMES).max())
        .join(hours.lazy(), on=hour_keys)
        .select(PEER_CORRECTION_SCHEMA.names())
        .collect(engine="in-memory")
    )


def find_peer_anomalies(hours: pl.DataFrame, readings: pl.DataFrame) -> pl.DataFrame:
    """Return, for each hour in which a peer anomaly grew, the mean plus two standard deviations of its surprisal."""
    group_keys, value, person_count = (
        ["day", "peers", "signal", "baseline", "cutoff"],
        pl.col("value"),
        pl.col("people"),
    )
    cutoffs = pl.LazyFrame({"cutoff": list(EXPECTED_FRACTIONS), "share": list(EXPECTED_FRACTIONS.values())})
    is_same_group = pl.all_horizontal(
        pl.col(key) == pl.col(key).shift() for key in ("person_day", "signal", "baseline", "cutoff")
    )
    previous = pl.when(is_same_group).then(value.shift()).otherwise(0)
    active = (
        hours.lazy()
        .group_by("day", "peers", "hour")
        .agg(active=pl.col("first").sum())
        .with_columns(pl.col("active").cum_sum().over("day", "peers", order_by="hour"))
    )
    expected_count = pl.col("active") * pl.col("share")
    mean = pl.col("total") / person_count / 100
    deviation = (pl.col("squares") / person_count / 100**2 - mean**2).clip(0).sqrt()
    return (
        readings.filter(pl.max_horizontal(BASELINE_NAMES) > min(EXPECTED_FRACTIONS))
        .lazy()
        .unpivot(
            BASELINE_NAMES,
            index=["day", "peers", "hour", "signal", "person_day", "peers_usual"],
            variable_name="baseline",
        )
        .join(cutoffs, how="cross")
        .filter(value > pl.col("cutoff"))
        .with_columns((value * 100).cast(pl.Int64))  # integer sums do not depend on order
        .sort("baseline", "cutoff", "signal", "person_day", "hour")
        .with_columns(people=previous == 0, total=value - previous, squares=value**2 - previous**2)
        .group_by(*group_keys, "share", "hour")
        .agg(pl.col("people", "total", "squares").sum(), is_baseline_zero=pl.col("peers_usual").max() == 0)
        .with_columns(pl.col("people", "total", "squares").cum_sum().over(group_keys, order_by="hour"))
        .filter(person_count >= MIN_AFFECTED_PEERS)
        .join(active, on=["day", "peers", "hour"])
        .filter(pl.col("is_baseline_zero") | (person_count > 2 + expected_count + 3 * expected_count.sqrt()))
        .select(
            "day",
            "peers",
            "hour",
            "signal",
            *(
                pl.when(baseline=name).then(mean + 2 * deviation).otherwise(0).cast(pl.Float32).alias(name)
                for name in BASELINE_NAMES
            ),
        )
        .collect(engine="in-memory")  # on so few rows, streaming costs twice as much
    )
