"""The date range and person count of the training period."""

import polars as pl
import pytest

from molehill.pipeline.training_period import TrainingPeriod
from molehill.storage.derived_store import MemoryStore, Table
from support.agent import DAY, LIVE_FROM

STAFF = [f"clerk{number}" for number in range(20)]


def build_training_period(extra_names_by_age):
    derived_store = MemoryStore()
    for age in range(1, 41):
        hour = LIVE_FROM - age * DAY
        derived_store.put(
            Table.HOURS, hour.date(), pl.DataFrame({"person": STAFF + extra_names_by_age.get(age, []), "hour": hour})
        )
    return TrainingPeriod.from_store(derived_store, LIVE_FROM)


@pytest.mark.parametrize("ages", [[1], [7], [7, 8], [40]])
def test_a_burst_of_names_changes_neither_the_period_nor_the_number_of_people(ages):
    names = [f"guess{number}" for number in range(5000)]
    expected, actual = build_training_period({}), build_training_period(dict.fromkeys(ages, names))
    assert (actual.start, actual.person_count, actual.transient_names) == (expected.start, len(STAFF), set(names))


def test_bursts_of_other_names_on_many_days_change_nothing():
    period = build_training_period({age: [f"guess{age}-{number}" for number in range(500)] for age in range(3, 15)})
    assert (period.start, period.person_count) == (build_training_period({}).start, len(STAFF))


def test_occasional_people_are_counted():
    assert build_training_period({3: ["visitor"]}).person_count == len(STAFF) + 1
