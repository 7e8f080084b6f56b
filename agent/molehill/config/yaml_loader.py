"""Load YAML files and describe their errors. No syntax error quotes the file, which may contain secrets."""

import os
import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from molehill.errors import InputError

DEFAULT_CONFIG_PATH = Path("molehill.yaml")
MAX_CONFIG_BYTES = 10_000_000
MAX_VALUE_COUNT = 500_000
MAX_NESTING_DEPTH = 20


class StrictYamlLoader(yaml.SafeLoader):
    """Loads scalars as strings, for the schema to convert: YAML would read the password 0123 as 83."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self.depth = self.value_count = 0
        self.node_sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Enforce the depth and size limits. An alias counts with its expanded size."""
        if self.depth > MAX_NESTING_DEPTH or self.value_count > MAX_VALUE_COUNT:
            problem = (
                f"a config may nest {MAX_NESTING_DEPTH} deep and hold {MAX_VALUE_COUNT:,} values, aliases included"
            )
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=parent.start_mark if parent else None)
        initial_count = self.value_count
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        self.value_count = initial_count + self.node_sizes.setdefault(node, self.value_count - initial_count + 1)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Reject duplicate keys, of which YAML would keep the last. Omit null values, so that defaults apply."""
        seen_keys = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen_keys.add(key.value)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items() if value is not None}


def find_default_config() -> Path | None:
    """Return DEFAULT_CONFIG_PATH if it exists, or None. Raise InputError if another non-root user owns it.

    A config determines where credentials are sent and which Python Spark runs, so it must be trusted.
    """
    try:
        owner_uid = DEFAULT_CONFIG_PATH.lstat().st_uid
    except OSError:
        return None
    if owner_uid not in (0, os.geteuid()):
        raise InputError(
            f"{DEFAULT_CONFIG_PATH.absolute()} belongs to another user. If you trust it, "
            f"pass --config {DEFAULT_CONFIG_PATH}"
        )
    return DEFAULT_CONFIG_PATH


def read_yaml_mapping(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            if len(content := file.read(MAX_CONFIG_BYTES + 1)) > MAX_CONFIG_BYTES:
                raise InputError(f"{path}: it is over {MAX_CONFIG_BYTES:,} bytes, too large for a config")
        mapping = yaml.load(content, StrictYamlLoader) or {}
    except OSError as error:
        raise InputError(f"{path}: the config cannot be read: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}:{line}: {_explain_yaml_error(error.problem or '')}") from None
    except yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError:  # the last four: a tag such as !!int
        raise InputError(f"{path}: it is not plain YAML in UTF-8, or in UTF-16 with a byte order mark") from None
    if not isinstance(mapping, dict):
        raise InputError(f"{path}: it must hold keys and values, such as `indices: [logs-*]`")
    return mapping


def format_validation_error(path: Path, error: ValidationError) -> str:
    """Return one line for each invalid key of the file at `path`, with list items numbered from 1.

    Values are quoted, so it is not for the config, which may contain secrets.
    """
    lines = []
    for details in error.errors():
        key, value = (
            ".".join(str(part + 1 if isinstance(part, int) else part) for part in details["loc"]),
            details["input"],
        )
        if not key and not isinstance(value, dict):
            key = "the file"
        subject = f"{key} is {value!r}" if isinstance(value, str) else key
        lines.append(": ".join(filter(None, (str(path), subject, details["msg"].removeprefix("Value error, ")))))
    return "\n".join(lines)


def _explain_yaml_error(problem: str) -> str:
    if r"'\t'" in problem:
        return "YAML allows no tab here; use spaces"
    if re.search(r"undefined alias|\btag\b|alphabetic|any token", problem):
        return "a value that starts with one of * & ! % @ ` must be in quotes"
    if "escape" in problem:
        return "a value with a backslash must be in single quotes"
    return problem
