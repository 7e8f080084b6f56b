from datetime import date

import polars as pl

from molehill.storage.derived_store import ParquetStore, Table

RELEASED_DIRECTORY_NAMES = (
    "crowds days firsts hours known machines older quarters recent risk sent-people sent-risk state times users "
    "visits windows"
)


def test_tables_are_stored_under_their_released_directory_names(tmp_path):
    for table in Table:
        ParquetStore(tmp_path).put(table, date(2026, 3, 9), pl.DataFrame({"count": [1]}))
    assert " ".join(sorted(path.name for path in tmp_path.iterdir())) == RELEASED_DIRECTORY_NAMES
