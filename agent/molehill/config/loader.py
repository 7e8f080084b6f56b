"""Load the settings from the config file and the environment, and report invalid keys and values."""

import difflib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from molehill.config.models import Settings
from molehill.config.yaml_loader import read_yaml_mapping
from molehill.errors import InputError

KeyPath = tuple[str, ...]

ENV_PREFIX = "MOLEHILL_"
COMMA_SEPARATED_KEYS = ("indices", "detectors", "domains")  # in other lists, a comma may be part of an item

# Molehill's variables that are not config keys, and those that Kubernetes sets for a Service named molehill*.
IGNORED_VARIABLE_PATTERN = re.compile(r"CONFIG=|TEST_|(\w+_)?(SERVICE_(HOST|PORT)|PORT_\d|PORT=tcp:)")

SECRET_PATTERN = re.compile("key|password|secret|token|url|cloud_id|elasticsearch", re.IGNORECASE)
URL_SCHEME_PATTERN = re.compile(r"\s*[a-z][a-z0-9+]+:/+", re.IGNORECASE)
MESSAGE_REPLACEMENTS = {
    "Value error, ": "",
    "Input should": "it must",
    "greater than or equal to": "at least",
    "less than or equal to": "at most",
    "greater than": "above",
    "valid tuple": "list, such as [a, b]",
    "valid list": "list, such as [a, b]",
    "valid date or datetime": "date such as 2026-03-31",
    "valid dictionary": "mapping of keys and values",
}


def load_settings(path: Path | None) -> Settings:
    """Load the settings from the file at `path`, if any, and the environment.

    Paths in the file are relative to its directory, so that the working directory cannot change `data_dir`.
    """
    values: dict[str, Any] = {}
    errors: list[str] = []
    if path:
        values = {
            "data_dir": str(Settings.model_fields["data_dir"].default),
            **read_yaml_mapping(path := path.expanduser()),
        }
        errors += _describe_urls_in_paths(values, str(path))
        values = coerce_value(values, Settings, path.absolute().parent if path.is_file() else Path())
    origins: dict[KeyPath, str] = {(): str(path or "the environment")}
    for key, value in _read_environment_overrides(errors):
        origins[key] = ENV_PREFIX + "__".join(key).upper()
        for name in reversed(key):
            value = {name: value}
        errors += _describe_urls_in_paths(value, origins[key])
        values = _deep_merge(values, coerce_value(value, Settings, Path()))
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        errors += [format_config_error(error_details, origins) for error_details in error.errors()]
    if errors:
        raise InputError("\n".join(errors))
    return settings


def coerce_value(value: Any, annotation: Any, base_directory: Path, name: str = "") -> Any:
    """Coerce `value` towards `annotation`, and leave invalid values for validation to report.

    Paths are relative to `base_directory`, choices are case-insensitive, and a single item becomes a list.
    """
    annotation = _unwrap_annotation(annotation)
    origin, type_args = get_origin(annotation), get_args(annotation)
    if isinstance(value, dict) and is_section(annotation):
        annotations = {key: field.annotation for key, field in annotation.model_fields.items()}
        return {key: coerce_value(item, annotations.get(key), base_directory, key) for key, item in value.items()}
    if isinstance(value, dict) and origin is dict:
        return {key: coerce_value(item, type_args[1], base_directory) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if annotation is Path:
        return base_directory / os.path.expanduser(value) if value.strip() else None  # noqa: PTH111  (Path's raises for ~nobody)
    if origin is Literal:
        return value.lower() if value.lower() in type_args else value
    if origin in (list, tuple) and (name in COMMA_SEPARATED_KEYS or "," not in value):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value


def format_config_error(error_details: ErrorDetails, origins: dict[KeyPath, str]) -> str:
    """Format a validation error with the file or variable that caused it, and its value unless that may be secret."""
    key, value = tuple(map(str, error_details["loc"])), error_details["input"]
    origin = origins[max((prefix for prefix in origins if key[: len(prefix)] == prefix), key=len)]
    if error_details["type"] == "extra_forbidden":
        name = re.split("[:= ]", key[-1])[0]  # in `password:abc`, YAML takes the secret for part of the key
        return f"{origin}: {'.'.join([*key[:-1], name])} is an unknown key{_suggest_key(key[:-1], name)}"
    message = re.sub(r" or instance of \w+", "", error_details["msg"])
    for original, replacement in MESSAGE_REPLACEMENTS.items():
        message = message.replace(original, replacement)
    if error_details["type"] == "model_type" and (section_keys := _list_section_keys(key)):
        message += f", such as {{{section_keys[0]}: ...}}"
    location = f"{origin}: {'.'.join(key)}" if key else origin
    if not isinstance(value, str) or SECRET_PATTERN.search(f"{key[-1:]} {value}"):
        return f"{location}: {message}"
    return f"{location} is {value if re.fullmatch(r'-?[0-9.]{1,20}', value) else repr(value[:200])}; {message}"


def iter_config_keys(section: type[BaseModel] = Settings, prefix: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the path and type of every key in `section`. A section precedes its keys."""
    for name, field in section.model_fields.items():
        annotation = _unwrap_annotation(field.annotation)
        yield (*prefix, name), annotation
        if is_section(annotation):
            yield from iter_config_keys(annotation, (*prefix, name))


def is_section(annotation: Any) -> bool:
    return hasattr(annotation, "model_fields")


def _unwrap_annotation(annotation: Any) -> Any:
    """Return `annotation` without its constraints and without `| None`."""
    return (
        _unwrap_annotation(get_args(annotation)[0])
        if get_origin(annotation) in (Annotated, Union, UnionType)
        else annotation
    )


def _is_nested(annotation: Any) -> bool:
    return is_section(annotation) or get_origin(annotation) in (list, tuple, dict)


def _read_environment_overrides(errors: list[str]) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the key path and value of each override, sections before their keys. Append invalid ones to `errors`."""
    known_keys = {"__".join(key).upper(): (key, annotation) for key, annotation in iter_config_keys()}
    for variable, text in sorted(os.environ.items(), key=lambda item: item[0].upper()):
        name = variable.upper().removeprefix(ENV_PREFIX)
        if not variable.upper().startswith(ENV_PREFIX) or not text or IGNORED_VARIABLE_PATTERN.match(f"{name}={text}"):
            continue
        section, _, entry = name.rpartition("__")
        if name in known_keys:
            key, annotation = known_keys[name]
            try:
                yield key, json.loads(text) if _is_nested(annotation) and text.lstrip().startswith(("[", "{")) else text
            except ValueError, RecursionError:
                errors.append(f'{variable}: a list or mapping must be JSON, such as ["a", "b"]')
        elif section in known_keys and get_origin(known_keys[section][1]) is dict:
            yield (*known_keys[section][0], entry.lower()), text
        elif suggested := _suggest_variable(name, list(known_keys)):
            errors.append(f"{variable} is an unknown key; did you mean {ENV_PREFIX}{suggested}?")
        elif section:
            errors.append(f"{variable} is an unknown key")


def _suggest_variable(name: str, names: list[str]) -> str | None:
    without_section = [known for known in names if known.endswith(f"__{name}")]
    return next(iter(difflib.get_close_matches(name, names, 1, cutoff=0.8) + without_section), None)


def _describe_urls_in_paths(values: dict[str, Any], origin: str) -> Iterator[str]:
    """Yield an error for each path key that holds a URL, which Path would turn into a local directory name."""
    for key in (key for key, annotation in iter_config_keys() if annotation is Path):
        value: Any = values
        for name in key:
            value = value.get(name) if isinstance(value, dict) else None
        if isinstance(value, str) and (scheme := URL_SCHEME_PATTERN.match(value)):
            yield f"{origin}: {'.'.join(key)} is a URL ({scheme[0]}...); it must be a local or mounted path"


def _deep_merge(base: Any, override: Any) -> Any:
    if isinstance(base, dict) and isinstance(override, dict):
        return base | {key: _deep_merge(base.get(key), value) for key, value in override.items()}
    return override


def _suggest_key(section: KeyPath, name: str) -> str:
    """Return the hint to append to the error for the unknown key `name` in `section`."""
    key_paths = [key for key, _ in iter_config_keys()]
    close_matches = difflib.get_close_matches(name.lower(), _list_section_keys(section), 1)
    misplaced = [".".join(key) for key in key_paths if name in (key[-1], ".".join(key)) and key != (*section, name)]
    if "." in name and misplaced:
        return f"; write it as {name.replace('.', ': {', 1)}: ...}}"
    if suggestions := [*close_matches, *misplaced[:1]]:
        return f"; did you mean {' or '.join(suggestions)}?"
    return f"; choose from {', '.join(section_keys)}" if (section_keys := _list_section_keys(section)) else ""


def _list_section_keys(section: KeyPath) -> list[str]:
    return [key[-1] for key, _ in iter_config_keys() if key[:-1] == section]
