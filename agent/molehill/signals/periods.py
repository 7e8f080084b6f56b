"""The baseline periods that each week is compared with.

All baselines and usage profiles are refitted on Mondays, from periods that end some days earlier.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import Self

from molehill.times import DAY

RECENT_DAYS, OLDER_DAYS, HOST_DAYS, ENTITY_DAYS = 90, 120, 28, 120
RECENT_LAG, OLDER_LAG = 7, 28
MIN_LAG = 2  # when Monday begins in the east, Saturday has not ended in the west
HISTORY_DAYS = OLDER_DAYS + OLDER_LAG + 7


@dataclass(frozen=True)
class Week:
    monday: date
    recent_end: date
    older_end: date

    @classmethod
    def from_day(cls, day: date, history_start: date) -> Self:
        """Return the week that contains `day`. The lags are shorter in a short history, and grow with its length."""
        monday = day - DAY * day.weekday()
        age = (monday - history_start).days
        recent, older = min(RECENT_LAG, age // 5), min(OLDER_LAG, age // 3)
        return cls(monday, monday - DAY * max(MIN_LAG, recent), monday - DAY * max(MIN_LAG, older))

    @property
    def recent_start(self) -> date:
        return self.recent_end - DAY * RECENT_DAYS

    @property
    def older_start(self) -> date:
        return self.older_end - DAY * OLDER_DAYS

    @property
    def complete_until(self) -> date:
        """The day before which all days had ended in every time zone when the week began."""
        return self.monday - DAY * MIN_LAG


def split_by_week(since: date, until: date, max_days: int = 7) -> Iterator[tuple[date, date]]:
    """Split the days from `since` up to `until` into ranges of at most `max_days` that each lie in one week."""
    while since < until:
        end = min(until, since + DAY * min(max_days, 7 - since.weekday()))
        yield since, end
        since = end
