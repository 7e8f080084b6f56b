"""Learn each person's daily rate of each signal, and compute the surprisal of an observed amount.

A person's rate is their own mean, shrunk toward their peers' mean to the extent that peers are similar and the person's
history is short. A new person therefore starts at the peer mean, with the variance between peers as uncertainty.
"""

from dataclasses import dataclass
from datetime import date
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.sparse import csc_array
from scipy.special import gammaincc, gammaln

from molehill.signals.catalog import SIGNALS

# (day_count, ratio): a person's highest `day_count` days are outliers where they exceed `ratio` times the next highest.
# A level that recurs may be a monthly task, so several days need a higher ratio than one.
OUTLIER_RULES = ((5, 50), (1, 10))
MIN_REFERENCE = 10  # events, or 3 MB: small amounts are not outliers, however rare
MIN_OUTLIER = MIN_REFERENCE * min(ratio for _, ratio in OUTLIER_RULES)

FloatArray = NDArray[np.float64]
Index = NDArray[np.integer]

MIN_PEERS = 8  # a smaller group gives an unreliable prior, so the whole organization is used instead
MIN_RATE = 3e-4  # about once in ten working years
MIN_DISPERSION = 0.5  # variance over mean: a floor, since a very regular history understates future variance
PRIOR_DAYS = 5  # the weight of the peers' dispersion, in days of the person's history
SIZE_UNIT = 30_000  # bytes, about one mail. Sizes vary far more than counts, so their square roots are compared
RATE_COLUMNS = ("mean", "variance", "days", "usual", "peers_usual")  # the last two are plain averages, for display
MOMENT_BATCH_SIZE = 200_000

MIN_PROBABILITY = 1e-300
MAX_SURPRISAL = 120.0  # far above any threshold, and small enough not to overflow float32 in the detectors


def replace_outliers(totals: pl.Series, person_index: NDArray[np.integer], day: NDArray[np.integer]) -> pl.Series:
    """Return one signal's daily `totals` with each outlier replaced by that person's next highest total.

    An outlier also exceeds the ratio times the organization's reference: the upper quartile of a median day.
    """
    if not (totals > MIN_OUTLIER).any():
        return totals
    rows = pl.DataFrame({"total": totals, "person": person_index, "day": day}).with_row_index()
    total = pl.col("total")
    quartiles = rows.group_by("day").agg(total.filter(total > 0).quantile(0.75, "lower").fill_null(0))
    reference = quartiles.select(total.median().clip(MIN_REFERENCE)).item()
    result = totals.clone()
    for day_count, ratio in OUTLIER_RULES:
        rows = rows.with_columns(total=result)
        candidates = rows.filter(total > ratio * reference)
        if candidates.is_empty():
            continue
        ranked = total.sort(descending=True).get(day_count, null_on_oob=True).fill_null(0)
        next_highest = rows.join(candidates, on="person", how="semi").group_by("person").agg(next_highest=ranked)
        outliers = candidates.join(next_highest, on="person").filter(total > ratio * pl.col("next_highest"))
        result = result.scatter(outliers["index"], outliers["next_highest"])
    return result


@dataclass(frozen=True)
class PersonDays:
    """A row per person and active day, sorted by day, with a column for each signal that has a nonzero total."""

    rows: pl.DataFrame
    people: pl.DataFrame  # person, peers: a change of peer group starts a new baseline
    person_index: Index  # for each row, its index in `people`

    @classmethod
    def from_rows(cls, rows: pl.DataFrame) -> Self:
        people = rows.select("person", "peers").unique().sort("person", "peers")
        return cls(rows, people, find_key_indices(rows, people))

    def slice_days(self, since: date, until: date) -> PersonDays:
        start, end = self.rows["day"].search_sorted(pl.Series([since, until]), side="left")
        return PersonDays(self.rows[start:end], self.people, self.person_index[start:end])


def fit_rates(days: PersonDays) -> pl.DataFrame:
    """Return `person`, `peers`, and for each of RATE_COLUMNS an array over all signals.

    A row with a null `person` applies to a new member of that peer group, and with null `peers` to any new person.
    """
    groups = days.people.select("peers").unique(maintain_order=True)
    group = np.concatenate([find_key_indices(days.people, groups), np.arange(len(groups) + 1)])
    has_column = np.array([name in days.rows.columns for name in SIGNALS])
    statistics = np.zeros((len(RATE_COLUMNS), len(group), len(SIGNALS)), np.float32)
    statistics[:2], statistics[2] = MIN_RATE, np.bincount(days.person_index, minlength=len(group))[:, None]
    if has_column.any() and len(days.rows):
        names = [name for name in SIGNALS if name in days.rows.columns]
        is_bytes = np.array([SIGNALS[name].measure == "bytes" for name in names])
        statistics[:, :, has_column] = estimate_rates(
            *compute_moments(days, names, len(group)), group=group, is_bytes=is_bytes
        )
    keys = pl.concat([days.people, groups, pl.DataFrame({"peers": [None]}, groups.schema)], how="diagonal")
    return keys.with_columns(pl.Series(name, values) for name, values in zip(RATE_COLUMNS, statistics, strict=True))


def find_key_indices(rows: pl.DataFrame, keys: pl.DataFrame) -> Index:
    """Return the index in `keys` of each of `rows`."""
    matched = rows.select(keys.columns).join(keys.with_row_index("at"), on=keys.columns, maintain_order="left")
    return matched["at"].to_numpy().astype(np.int32)


def build_group_sum_matrix(group_index: Index, group_count: int) -> csc_array:
    """Return a sparse matrix `m` such that `m @ values` sums the rows of `values` by `group_index`."""
    return csc_array(
        (np.ones(len(group_index), np.float32), group_index, np.arange(len(group_index) + 1, dtype=np.int32)),
        (group_count, len(group_index)),
    )


def compute_moments(days: PersonDays, names: list[str], person_count: int) -> FloatArray:
    """Return, for each person and signal: the day count, the total, the sum of squares and the nonzero day count."""
    day = days.rows["day"].rle_id().to_numpy().astype(np.int32)
    totals = days.rows.select(names).fill_null(0).iter_columns()
    values = pl.DataFrame([replace_outliers(column, days.person_index, day) for column in totals]).to_numpy(order="c")
    needs_profile = np.array([SIGNALS[name].needs_usage_profile for name in names])
    has_profile = days.rows["judged"].to_numpy()
    by_day = build_group_sum_matrix(day, day[-1] + 1)
    active_count = np.where(needs_profile, (by_day @ has_profile)[:, None], np.bincount(day)[:, None])
    has_coverage = ~find_outage_days(active_count, by_day @ np.sign(values))
    # Signals that need a usage profile are undefined on a day without one, so that day is not counted for them.
    day_masks = np.concatenate([has_coverage & ~needs_profile, has_coverage]).astype(np.float32)
    sums = np.zeros((4, person_count, len(names)))
    for start in range(0, len(values), MOMENT_BATCH_SIZE):
        rows = slice(start, start + MOMENT_BATCH_SIZE)
        mask = day_masks[day[rows] + len(has_coverage) * has_profile[rows]]
        by_person = build_group_sum_matrix(days.person_index[rows], person_count)
        observed = values[rows] * mask
        sums += [by_person @ amounts for amounts in (mask, observed, observed * observed, np.sign(observed))]
    return sums


def find_outage_days(active_count: FloatArray, nonzero_count: FloatArray) -> NDArray[np.bool_]:
    """Return a mask of the days on which a signal was almost absent: its log source was down, or not yet added."""
    top_days = np.argsort(nonzero_count, axis=0, kind="stable")[-3:]
    fraction = np.take_along_axis(nonzero_count, top_days, 0).min(0) / np.take_along_axis(
        active_count, top_days, 0
    ).max(0).clip(1)
    return np.asarray((active_count * fraction >= 5) & (nonzero_count < active_count * fraction / 5))


def winsorize_top(amounts: FloatArray) -> FloatArray:
    """Clip the highest few `amounts` to the next highest, so that one backup job cannot inflate the peers' prior."""
    index = max(len(amounts) - 3 - len(amounts) // 100, 0)
    return amounts.clip(max=np.partition(amounts, index, axis=0)[index])


def estimate_rates(
    days: FloatArray,
    total: FloatArray,
    squares: FloatArray,
    nonzero_count: FloatArray,
    *,
    group: Index,
    is_bytes: NDArray[np.bool_],
) -> list[FloatArray]:
    """Return the values of RATE_COLUMNS, using a gamma prior fitted to the peers' rates."""
    person_mean = total / np.maximum(days, 1)
    squared_deviations = np.maximum(squares - total * person_mean, 0)
    by_group = build_group_sum_matrix(group, group[-1] + 1)
    has_enough_peers = (by_group @ np.sign(days))[group] >= MIN_PEERS

    def sum_over_peers(amounts: FloatArray) -> FloatArray:
        return np.asarray(np.where(has_enough_peers, (by_group @ amounts)[group], amounts.sum(axis=0)))

    peer_days = np.maximum(sum_over_peers(days), 1)
    clipped_mean = winsorize_top(person_mean)
    peer_mean = sum_over_peers(days * clipped_mean) / peer_days
    peer_variance = np.maximum(sum_over_peers(days * clipped_mean**2) / peer_days - peer_mean**2, peer_mean**2 / 4)
    prior_days = np.clip(peer_mean / np.maximum(peer_variance, 1e-12), 0.01, 100)
    mean = np.maximum((total + prior_days * peer_mean) / (days + prior_days), MIN_RATE)

    peer_dispersion = (sum_over_peers(winsorize_top(squared_deviations)) + 1) / (
        sum_over_peers((days - 1).clip(0) * clipped_mean) + 1
    )
    weight = np.maximum(np.minimum(nonzero_count, days - 1), 0)
    person_dispersion = squared_deviations / np.maximum(total - person_mean, 1e-12)
    dispersion = np.maximum(
        (weight * person_dispersion + PRIOR_DAYS * peer_dispersion) / (weight + PRIOR_DAYS), MIN_DISPERSION
    )
    variance = mean * (dispersion + np.maximum(dispersion, 1) / (days + prior_days))

    amounts = np.where(is_bytes, squares * SIZE_UNIT, total)
    peer_average = sum_over_peers(amounts) / peer_days
    return [mean, variance, days, np.where(days > 0, amounts / np.maximum(days, 1), peer_average), peer_average]


def compute_surprisal(
    observed: FloatArray, rates: pl.DataFrame, person_index: Index, signal_index: Index
) -> FloatArray:
    """Return the surprisal of `observed` under a gamma distribution, damped more where the history is short."""
    above = np.flatnonzero(observed - 0.5 > rates["mean"].to_numpy()[person_index, signal_index])
    mean, variance, days = (
        rates[column].to_numpy()[person_index[above], signal_index[above]].astype(float)
        for column in ("mean", "variance", "days")
    )
    scale = variance / mean
    shape, standardized = mean / scale, (observed[above] - 0.5) / scale
    probability = gammaincc(shape, standardized)
    raw, is_underflow = -np.log(np.maximum(probability, MIN_PROBABILITY)), probability < MIN_PROBABILITY
    # Where the probability underflows, use the first term of its asymptotic expansion.
    raw[is_underflow] = np.maximum(
        raw[is_underflow],
        standardized[is_underflow]
        - (shape[is_underflow] - 1) * np.log(standardized[is_underflow])
        + gammaln(shape[is_underflow]),
    )
    damping_scale = 5 + days / 2
    result = np.zeros(len(observed))
    result[above] = np.minimum(damping_scale * np.log1p(raw / damping_scale), MAX_SURPRISAL)
    return result
