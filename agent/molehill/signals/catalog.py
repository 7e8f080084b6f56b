"""The declared signals."""

from enum import IntFlag, auto
from importlib.resources import files
from typing import Literal

import polars as pl
import yaml
from pydantic import BaseModel, ConfigDict


class ActivityFlag(IntFlag):
    """Flags on an activity row. PROFILE_FLAGS depend on the person's usage profile, the others on the row alone."""

    outside = auto()
    sensitive = auto()
    decoy = auto()
    program = auto()
    job_search = auto()
    file_sharing = auto()
    hacking_tools = auto()
    unusual_hour = auto()
    others_machine = auto()
    unfamiliar_machine = auto()


PROFILE_FLAGS = ActivityFlag.unusual_hour | ActivityFlag.others_machine | ActivityFlag.unfamiliar_machine


class Signal(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    words: str
    family: str
    of: tuple[str, ...]
    only: tuple[str, ...] = ()
    measure: Literal["count", "bytes", "hours"] = "count"
    new: Literal["host", "target", "detail", "folder", "outside_recipient", "takeover"] | None = None
    harm: float
    alone: bool = True  # whether it may raise an alert without any other signal
    routine: bool = False  # it indicates the day's overall volume of activity
    duty: bool = False  # a lasting increase usually indicates a change of role
    attack: str

    @property
    def flags(self) -> ActivityFlag:
        """The flags that an activity row must have to count toward this signal."""
        return ActivityFlag(sum(ActivityFlag[name] for name in self.only))

    @property
    def needs_usage_profile(self) -> bool:
        """Whether the signal is defined only once the person's usual hours, hosts and entities are known."""
        return bool(self.new or self.flags & PROFILE_FLAGS)

    @property
    def singular_label(self) -> str:
        return self.words.split("|")[0]

    @property
    def plural_label(self) -> str:
        return self.words.split("|")[-1]


SIGNALS_YAML = files(__package__).joinpath("signals.yaml").read_text()
SIGNALS = {entry["name"]: Signal(**entry) for entry in yaml.load(SIGNALS_YAML, yaml.CSafeLoader)}
SIGNAL_DTYPE = pl.Enum(list(SIGNALS))


def get_signals_without_data(activities: set[str]) -> list[Signal]:
    """Return the signals that count none of `activities`."""
    return [signal for signal in SIGNALS.values() if activities.isdisjoint(signal.of)]
