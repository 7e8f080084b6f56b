"""YAML schema and loader for attack scenarios, which the CLI calls stories. docs/drills.md describes the keys."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from molehill.activity import ACTIVITY_TYPES
from molehill.config.yaml_loader import format_validation_error, read_yaml_mapping
from molehill.errors import InputError

BUILTIN_DIRECTORY = Path(__file__).with_name("scenarios")
MAX_SUDDEN_DAYS = 5


def validate_activity(activity: str) -> str:
    if activity not in ACTIVITY_TYPES:
        raise ValueError(f"it must be one of {', '.join(ACTIVITY_TYPES)}")
    return activity


ActivityName = Annotated[str, AfterValidator(validate_activity)]


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Action(StrictModel):
    """One activity type and its volume per session."""

    do: ActivityName
    count: float = Field(1, gt=0, le=100_000)
    usual: float = Field(0, ge=0, le=1000)  # multiple of the daily baseline; applies if it exceeds `count`
    fixed: bool = False  # not scaled by strength
    target: Literal["own", "others", "private", "program", "file_sharing", "hacking_tools", "job_search"] = "own"
    size: float = Field(1, gt=0, le=10_000)  # multiple of the median event size
    megabytes: float | None = Field(None, gt=0, le=100_000)


class Phase(StrictModel):
    """A range of a scenario's working days, with the actions of each session."""

    first: int = Field(1, ge=1)
    last: int | None = Field(None, ge=1)
    sittings: float = Field(1, gt=0, le=50)  # sessions per day
    when: Literal["work", "evening", "night"] = "work"
    where: Literal["own", "colleague", "colleagues", "unknown"] = "own"
    account: Literal["own", "colleague"] = "own"
    scales: Literal["acts", "sittings"] = "acts"
    creeps: bool = False
    acts: tuple[Action, ...] = Field((), max_length=20)

    @property
    def has_logon(self) -> bool:
        """Whether sessions need their own logon: outside working hours, or on another host or account."""
        return (self.when, self.where, self.account) != ("work", "own", "own")

    @property
    def activities(self) -> set[str]:
        return {action.do for action in self.acts} | ({"logon"} if self.has_logon else set())


class Scenario(StrictModel):
    """An attack scenario: its metadata, required activities and phases."""

    name: str
    title: str = Field(min_length=1, max_length=100)
    source: str = Field(min_length=1)
    attack: tuple[Annotated[str, Field(pattern=r"^T\d{4}(\.\d{3})?$")], ...] = Field(min_length=1)
    harm: Literal["exfiltration", "sabotage", "misuse"] = "exfiltration"
    days: int = Field(ge=1, le=250)  # working days
    who: ActivityName | None = None  # only people whose baseline includes this activity
    needs: tuple[ActivityName, ...] = Field(min_length=1)
    at_least: int | None = Field(None, ge=1)  # how many of `needs` must be logged; default: all
    scenes: tuple[Phase, ...] = Field(min_length=1, max_length=20)

    @model_validator(mode="after")
    def validate_phases(self) -> Self:
        """Check that the phases cover `needs`, lie within `days` and are not empty."""
        performed = set().union(*(phase.activities for phase in self.scenes))
        if missing := [activity for activity in self.needs if activity not in performed]:
            raise ValueError(f"needs lists {missing[0]}, which occurs in no scene")
        if (self.at_least or 0) > len(self.needs):
            raise ValueError(f"at_least is {self.at_least}, but needs lists only {len(self.needs)}")
        for number, phase in enumerate(self.scenes, 1):
            if not phase.first <= (phase.last or self.days) <= self.days:
                raise ValueError(f"scene {number} must lie within days 1 to {self.days}, with first before last")
            if not phase.activities:
                raise ValueError(f"scene {number} has no activity; add an entry to acts")
        return self

    @property
    def is_slow(self) -> bool:
        return self.days > MAX_SUDDEN_DAYS

    @property
    def has_colleague(self) -> bool:
        return any(phase.where.startswith("colleague") or phase.account == "colleague" for phase in self.scenes)


def load_scenario(path: Path) -> Scenario:
    """Load the scenario in `path`, named after the file. Raise `InputError` with one line per invalid key."""
    try:
        return Scenario.model_validate(read_yaml_mapping(path) | {"name": path.stem})
    except ValidationError as error:
        raise InputError(format_validation_error(path, error)) from None


def load_scenarios(directories: Sequence[Path] = (), names: Sequence[str] = ()) -> list[Scenario]:
    """Load the built-in scenarios and those in `directories`, which override any of the same name.

    If `names` is not empty, return only those scenarios.
    """
    scenarios: dict[str, Scenario] = {}
    for directory in (BUILTIN_DIRECTORY, *directories):
        if not (paths := sorted(path for path in directory.glob("*") if path.suffix.lower() in (".yaml", ".yml"))):
            raise InputError(f"{directory}: not a directory with story files (*.yaml)")
        scenarios |= {path.stem: load_scenario(path) for path in paths}
    if unknown := [name for name in names if name not in scenarios]:
        raise InputError(f"There is no story {unknown[0]!r}; choose from {', '.join(scenarios)}")
    return [scenario for name, scenario in scenarios.items() if name in names or not names]
