"""Write the tables that the signal stages return. The stages themselves only read the derived store."""

from datetime import date
from typing import cast

import polars as pl

from molehill.signals.baseline import Baseline
from molehill.signals.compute import Signals, compute_signals
from molehill.signals.periods import Week
from molehill.signals.usage_profiles import build_known_entities
from molehill.signals.windows import AddAttributes, WindowTables, build_stored_tables, read_active_hours
from molehill.storage.derived_store import DerivedStore, Table


def write_windows(
    derived_store: DerivedStore, window_tables: WindowTables, add_attributes: AddAttributes
) -> date | None:
    """Replace the stored rows for the hours in `window_tables`, and return the first local day among them."""
    tables = build_stored_tables(window_tables, add_attributes)
    is_replaced = pl.col("hour").is_in(tables[Table.HOURS]["hour"].unique().implode())
    for table, rows in tables.items():
        by_day = rows.with_columns(utc=pl.col("hour").dt.date()).partition_by("utc", include_key=False, as_dict=True)
        for (day,), partition in by_day.items():
            if (stored := derived_store.get(table, day)) is not None:
                partition = pl.concat([stored.filter(~is_replaced), partition], how="diagonal")
            derived_store.put(table, day, partition)
    return cast(date | None, tables[Table.HOURS]["day"].min())


def ensure_weekly_tables(
    derived_store: DerivedStore, week: Week, exclusions: pl.DataFrame
) -> tuple[Baseline, pl.DataFrame]:
    """Return the baseline and the known entities of `week`. Compute and store whichever is missing."""
    if (baseline := Baseline.load(derived_store, week)) is None:
        baseline = Baseline.fit(derived_store, week, exclusions)
        for table, rows in baseline.get_tables().items():
            derived_store.put(table, week.monday, rows)
    if (known_entities := derived_store.get(Table.KNOWN_ENTITIES, week.monday)) is None:
        known_entities = build_known_entities(derived_store, week)
        derived_store.put(Table.KNOWN_ENTITIES, week.monday, known_entities)
    return baseline, known_entities


def compute_and_store_signals(
    derived_store: DerivedStore, week: Week, since: date, until: date, exclusions: pl.DataFrame
) -> Signals | None:
    """Return the signals from `since` up to `until`, which lie in `week`, or None if nobody was active.

    Store the tables that later days and weeks read, so days must be processed in order.
    """
    hours = read_active_hours(derived_store, since, until)
    if hours.is_empty():
        return None
    baseline, known_entities = ensure_weekly_tables(derived_store, week, exclusions)
    signals, history = compute_signals(derived_store, week, since, hours, baseline, known_entities)
    derived_store.put_by_day(Table.HOST_LOGONS, history.host_logons)
    derived_store.put_by_day(Table.FIRST_VISITS, history.first_visits)
    derived_store.put_by_day(Table.DAILY_TOTALS, history.daily_totals)
    for day in signals.hours["day"].unique():  # an empty partition replaces the anomalies of an earlier run
        derived_store.put(Table.PEER_ANOMALIES, day, history.peer_anomalies.filter(day=day))
    return signals
