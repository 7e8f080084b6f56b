"""Assertions that compare data directories."""

import polars as pl
from polars.testing import assert_frame_equal


def read_stored_activity(data_directory):
    return data_directory.activity_store.scan(*data_directory.activity_store.list_days()).collect()


def read_derived_table(data_directory, table):
    return pl.concat(
        (data_directory.derived_store.get(table, day) for day in data_directory.derived_store.list_days(table)),
        how="diagonal",
    )


def assert_same_rows(actual, expected):
    assert len(actual)
    sort_columns = [name for name, dtype in actual.schema.items() if not dtype.is_nested()]
    assert_frame_equal(
        actual.sort(sort_columns), expected.sort(sort_columns), check_exact=True, check_column_order=False
    )


def assert_same_data_directories(actual, expected, tables=("windows", "visits", "hours")):
    assert_same_rows(read_stored_activity(actual), read_stored_activity(expected))
    assert_same_rows(actual.activity_store.read_registry(), expected.activity_store.read_registry())
    for table in tables:
        assert_same_rows(read_derived_table(actual, table), read_derived_table(expected, table))
