"""Source profiles: YAML files that map each event of a log source to an activity and an account."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import yaml
from pydantic import ValidationError

from molehill.config import Settings
from molehill.config.yaml_loader import format_validation_error
from molehill.errors import InputError
from molehill.sources.rules import ProfileSpec, Rule
from molehill.url_categories.classifier import UrlClassifier

BUILT_IN_DIRECTORY = Path(__file__).with_name("builtin_profiles")
FALLBACK_PROFILE = "ecs"
TIME_FIELD = "@timestamp"
ID_FIELD = "event.id"
SOURCE_FIELDS = ("data_stream.dataset", "event.dataset", "winlog.channel", "event.module")
UNNAMED_SOURCE = "unnamed"


@dataclass(frozen=True)
class Profile:
    """A source's ordered rules, and the profiles to which they delegate events."""

    name: str
    spec: ProfileSpec
    delegates: Mapping[str, Profile]
    classifier: UrlClassifier

    @cached_property
    def rules(self) -> list[Rule]:
        return [self.spec.apply_defaults(rule) for rule in self.spec.rules]

    @cached_property
    def byte_fields(self) -> list[str]:
        """The fields that are only summed."""
        names = {name for rule in self.rules for name in rule.bytes}
        return sorted(names.union(*(delegate.byte_fields for delegate in self.delegates.values())))

    @cached_property
    def fields(self) -> list[str]:
        """All fields that the rules read, including byte fields. TIME_FIELD and SOURCE_FIELDS are not added."""
        names = {name for rule in self.rules for name in rule.fields}
        names.update(self.classifier.page_fields if any(rule.activity == "web" for rule in self.rules) else ())
        return sorted(names.union(self.byte_fields, *(delegate.fields for delegate in self.delegates.values())))

    @property
    def should_aggregate(self) -> bool:
        """Whether to try server-side aggregation."""
        return self.spec.aggregate


@dataclass(frozen=True)
class Profiles:
    """All profiles by name, custom profiles first."""

    by_name: Mapping[str, Profile]
    classifier: UrlClassifier

    def __iter__(self) -> Iterator[Profile]:
        return iter(self.by_name.values())

    @cached_property
    def fields(self) -> list[str]:
        """Every field that the normaliser may read, and the id by which duplicates are found."""
        return sorted({TIME_FIELD, ID_FIELD, *SOURCE_FIELDS}.union(*(profile.fields for profile in self)))

    @cached_property
    def byte_fields(self) -> list[str]:
        return sorted({name for profile in self for name in profile.byte_fields})

    def get_for_source(self, name: str | None) -> Profile:
        """Return the first profile whose `datasets` match the source `name`, or else the fallback profile."""
        source = (name or UNNAMED_SOURCE).lower()
        matching = (
            profile for profile in self if any(fnmatchcase(source, glob.lower()) for glob in profile.spec.datasets)
        )
        return next(matching, self.by_name[FALLBACK_PROFILE])


def load_configured_profiles(settings: Settings, *, persistent: bool = False) -> Profiles:
    """Load the profiles with the configured site classifier. Set `persistent` only for activity that is stored."""
    return load_profiles(settings.reading.profiles, UrlClassifier.from_settings(settings, persistent=persistent))


def load_profiles(directory: Path | None = None, classifier: UrlClassifier | None = None) -> Profiles:
    """Load the built-in profiles and those in `directory`, which override built-in ones of the same name."""
    if directory is not None and not directory.is_dir():
        raise InputError(f"{directory}: there is no such directory of source profiles")
    paths: dict[str, Path] = {}
    for search_directory in filter(None, (directory, BUILT_IN_DIRECTORY)):
        for path in sorted(search_directory.iterdir()):
            if path.suffix.lower() in (".yaml", ".yml"):
                paths.setdefault(path.stem.lower(), path)
    specs = {name: _load_spec(path) for name, path in paths.items()}
    dependencies = {name: {rule.use for rule in spec.rules if rule.use} for name, spec in specs.items()}
    for name, delegate_names in dependencies.items():
        if unknown := delegate_names - specs.keys():
            raise InputError(f"{paths[name]}: use names {min(unknown)!r}; the profiles are {', '.join(sorted(paths))}")
    built: dict[str, Profile] = {}
    classifier = classifier or UrlClassifier()
    try:
        for name in TopologicalSorter(dependencies).static_order():
            built[name] = Profile(
                name, specs[name], {delegate: built[delegate] for delegate in dependencies[name]}, classifier
            )
    except CycleError as error:
        cycle = error.args[1]
        raise InputError(f"{paths[cycle[0]]}: use forms a cycle: {', '.join(cycle)}") from None
    profiles = Profiles({name: built[name] for name in paths}, classifier)
    _validate_byte_fields(profiles, paths)
    return profiles


def _load_spec(path: Path) -> ProfileSpec:
    try:
        # The base loader does not convert scalars: event code 0x10 and action `off` remain strings.
        return ProfileSpec.model_validate(yaml.load(path.read_bytes(), yaml.CBaseLoader))
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"{path}: {error}") from None
    except ValidationError as error:
        raise InputError(format_validation_error(path, error)) from None


def _validate_byte_fields(profiles: Profiles, paths: Mapping[str, Path]) -> None:
    """Raise InputError if a rule reads a byte field as text: an aggregation bucket has only the field's sum."""
    for profile in profiles:
        if conflicts := {name for rule in profile.rules for name in rule.fields}.intersection(profiles.byte_fields):
            raise InputError(
                f"{paths[profile.name]}: {min(conflicts)} is summed as bytes, so no rule may read it as text"
            )
