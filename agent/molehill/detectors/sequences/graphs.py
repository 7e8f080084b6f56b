"""Sequences of half-day graphs: a person, their resources and their co-active neighbors.

A graph holds its half day's totals at the end of one of the person's hours.
"""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from molehill.detectors.inputs import Arrays, Index
from molehill.detectors.sequences.context import (
    COUNT_FEATURES,
    OFF_HOURS_FEATURES,
    SequenceContext,
    Sequences,
    append_zero_row,
    build_feature_mask,
    get_trailing_indices,
)
from molehill.signals.windows import VISIT_SCHEMA, WINDOW_SCHEMA
from molehill.storage.derived_store import Table

GRAPHS_PER_SEQUENCE = 14
NEIGHBOR_COUNT = 3
PERSON_FEATURES = [*COUNT_FEATURES, "outside_bytes", "active_hours", *OFF_HOURS_FEATURES]
RESOURCE_SIGNALS = {  # a node for each kind, from the signals whose visits are of that kind
    "machines": ["new_machines", "new_doors"],
    "sites": ["new_sites"],
    "correspondents": ["new_recipients", "new_mailboxes"],
    "folders": ["new_folders", "new_repos"],
}


def build_graph_sequences(context: SequenceContext) -> Sequences:
    """Return, for each scored hour, the `person`, `resources` and `neighbours` features of the latest graphs."""
    half_day = pl.col("person_day").cast(pl.Int64) * 2 + pl.col("clock") // 12
    hours = context.hours.with_columns(window=half_day.rle_id())
    window = hours["window"].to_numpy()
    person_features = accumulate_by_window(compute_person_features(context), window)
    resource_features = accumulate_by_window(compute_resource_features(context, hours["window"]), window)
    neighbors = np.pad(find_neighbors(hours), [(0, 1), (0, 0)], constant_values=-1)
    ends, scored = hours.filter(pl.col("window").is_last_distinct()), hours.drop_nulls("row")
    person_index, window_ends = (
        ends["person_index"].to_numpy(),
        np.append(ends["hour_index"].cast(pl.Int64).to_numpy(), -1),
    )
    scored_indices = scored["hour_index"].to_numpy()

    def build_batch(indices: Index) -> Arrays:
        latest = scored_indices[indices]
        windows = get_trailing_indices(person_index, window[latest], GRAPHS_PER_SEQUENCE)
        hour_indices = window_ends[windows]
        hour_indices[:, -1] = latest
        return {
            "person": person_features[hour_indices],
            "resources": resource_features[hour_indices],
            "neighbours": person_features[neighbors[hour_indices]],
        }

    return scored["row"].to_numpy(), build_batch


def mask_graph_signals(arrays: Arrays, signals: set[str]) -> Arrays:
    feature_mask = build_feature_mask(PERSON_FEATURES, signals)
    resource_mask = np.array([[signals.isdisjoint(kind_signals)] for kind_signals in RESOURCE_SIGNALS.values()])
    masks = {"person": feature_mask, "neighbours": feature_mask, "resources": resource_mask}
    return {name: arrays[name] * mask for name, mask in masks.items()}


def accumulate_by_window(amounts: NDArray[np.int64], window: Index) -> NDArray[np.float32]:
    """Return the running totals of `amounts` within each `window`, with a final row of zeros."""
    totals = amounts.cumsum(axis=0)
    return append_zero_row(totals - (totals - amounts)[np.searchsorted(window, window)])


def compute_person_features(context: SequenceContext) -> NDArray[np.int64]:
    """Return the PERSON_FEATURES of each hour."""
    windows = context.read_table(
        Table.WINDOWS, pl.Schema({name: WINDOW_SCHEMA[name] for name in WINDOW_SCHEMA if name != "zone"})
    )
    outside_bytes = pl.col("bytes") * (COUNT_FEATURES["outside_mails"] > 0)
    sums = (
        context.join_hours(windows)
        .select("hour_index", outside_bytes=outside_bytes, **COUNT_FEATURES)
        .group_by("hour_index")
        .sum()
    )
    hours = context.hours.lazy().join(sums, on="hour_index", how="left", maintain_order="left")
    features = hours.with_columns(active_hours=1, **OFF_HOURS_FEATURES).select(pl.col(PERSON_FEATURES).cast(pl.Int64))
    return features.fill_null(0).collect().to_numpy(order="c")


def compute_resource_features(context: SequenceContext, window: pl.Series) -> NDArray[np.int64]:
    """Return three counts per hour and kind: resources new to the window, those used by others, and those users."""
    kinds = {signal: index for index, signals in enumerate(RESOURCE_SIGNALS.values()) for signal in signals}
    visits = (
        context.read_table(Table.VISITS, VISIT_SCHEMA)
        .filter(pl.col("signal").is_in(list(kinds)))
        .select("person", "hour", "signal", place=pl.struct("signal", "place").hash())
        .sort("hour")
        .with_columns(users=pl.struct("person", "place").is_first_distinct())
    )
    other_users = (
        visits.group_by("place", "hour", maintain_order=True)
        .agg(pl.col("users").sum())
        .select("place", "hour", others=pl.col("users").cum_sum().over("place") - 1)
    )
    window_visits = context.join_hours(visits.join(other_users, on=["place", "hour"])).sort("hour_index").collect()
    window_visits = window_visits.with_columns(window.gather(window_visits["hour_index"])).filter(
        pl.struct("window", "place").is_first_distinct()
    )
    kind = window_visits["signal"].cast(pl.String).replace_strict(kinds, return_dtype=pl.Int64).to_numpy()
    amounts = np.zeros((len(window), len(RESOURCE_SIGNALS), 3), np.int64)
    other_user_counts = window_visits["others"].to_numpy()
    np.add.at(
        amounts,
        (window_visits["hour_index"].to_numpy(), kind),
        np.c_[np.ones_like(other_user_counts), other_user_counts > 0, other_user_counts],
    )
    return amounts


def find_neighbors(hours: pl.DataFrame) -> NDArray[np.int64]:
    """Return, per hour, the same hour's index for the next active peers by name, wrapping around; -1 if too few."""
    ring = hours.select("hour_index", group=pl.struct("peers", "day", "hour").rank("dense")).sort("group", "hour_index")
    group, order = ring["group"].to_numpy(), ring["hour_index"].cast(pl.Int64).to_numpy()
    start = np.searchsorted(group, group)[:, None]
    group_size = np.searchsorted(group, group, "right")[:, None] - start
    offsets = np.arange(1, NEIGHBOR_COUNT + 1)
    neighbors = np.empty((len(hours), NEIGHBOR_COUNT), np.int64)
    positions = start + (np.arange(len(order))[:, None] - start + offsets) % group_size
    neighbors[order] = np.where(offsets < group_size, order[positions], -1)
    return neighbors
