"""The language of source profiles, as docs/sources.md describes it: rules, and the values that they take.

Each field is one string column. Multiple values are sorted, deduplicated and joined by VALUE_SEPARATOR.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Annotated, Any, Self

import polars as pl
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from molehill.activity import ACTIVITY_TYPES

VALUE_SEPARATOR = "\x1f"
FIELD_PATTERN = r"[@\w][\w.@-]*"
ADDRESS_PATTERN = r"""[^\s<>()\[\],;:"\x1f]+@[\w.-]*\w"""

ANY_VALUE = ["*"]
TEXT_COLUMNS = ("account", "sid", "host", "target", "detail")


def extract_site(url: pl.Expr) -> pl.Expr:
    """Extract the lower-case host of a URL or of `host:port`, without credentials, path or query."""
    host = url.str.extract(r"^(?:(?:[A-Za-z][A-Za-z0-9+.-]*:)?//)?(?:[^/?#\\]*@)?(\[[0-9A-Fa-f:.]+\]|[^/?#:\\\s]+)")
    return host.str.to_lowercase().str.strip_chars_end(".")


def extract_addresses(text: pl.Expr) -> pl.Expr:
    """Extract all email addresses in `text`: lower-case, sorted, unique and joined by ';'."""
    matches = text.str.to_lowercase().str.extract_all(ADDRESS_PATTERN)
    return matches.list.unique().list.eval(pl.element().sort()).list.join(";").replace("", None)


TRANSFORMS: dict[str, Callable[[pl.Expr], pl.Expr]] = {
    "site": extract_site,
    "addresses": extract_addresses,
    "address": lambda text: text.str.extract(ADDRESS_PATTERN, 0),
    "domain": lambda text: text.str.splitn("@", 2).struct[1].str.strip_chars_end("> ").str.to_lowercase(),
    "sid": lambda text: text.str.extract(r"^(?i)S-1-\d+(-\d+)+$", 0),
    "all": lambda text: text.str.replace_all(VALUE_SEPARATOR, ";", literal=True),
    "machine": lambda text: text.str.strip_chars_start("\\"),
}


def build_glob_regex(glob: str, wildcards: dict[str, str]) -> str:
    """Return a Polars regex for `glob`. `wildcards` maps characters to regexes; all other characters are literal."""
    return "".join(wildcards.get(character) or pl.escape_regex(character) for character in glob)


def match_globs(text: pl.Expr, globs: list[str]) -> pl.Expr:
    """Whether any value of the field matches one of `globs`, ignoring case. `*` and `?` are wildcards."""
    patterns = (build_glob_regex(glob, {"*": f"[^{VALUE_SEPARATOR}]*", "?": "."}) for glob in globs)
    return text.str.contains(
        f"(?i)(?:^|{VALUE_SEPARATOR}) *(?:{'|'.join(patterns)}) *(?:$|{VALUE_SEPARATOR})"
    ).fill_null(False)


@dataclass(frozen=True)
class ValueSpec:
    r"""`=text`, a field, or fields joined by one of `\`, `/` and `+`; then any transforms, each after a `|`."""

    fields: tuple[str, ...] = ()
    separator: str = ""
    transforms: tuple[str, ...] = ()
    constant: str | None = None

    @classmethod
    def parse(cls, text: Any) -> Self:
        if not isinstance(text, str):
            raise ValueError("it must be text, such as user.name")
        if text.startswith("="):
            return cls(constant=text[1:].strip())
        head, *transforms = (part.strip() for part in text.split("|"))
        separator = next((character for character in "\\/+" if character in head), "+")
        fields = tuple(name.strip() for name in head.split(separator))
        if not all(re.fullmatch(FIELD_PATTERN, name) for name in fields) or (separator == "\\" and len(fields) > 2):
            raise ValueError(r"it must be a field, domain\name, fields joined by / or +, or =text")
        if unknown := set(transforms) - TRANSFORMS.keys():
            raise ValueError(f"there is no transform {min(unknown)!r}, only {', '.join(TRANSFORMS)}")
        return cls(fields, separator, tuple(transforms))

    def to_expression(self, present_fields: set[str], multivalued: set[str]) -> pl.Expr | None:
        """Return the expression for this value, or None if `present_fields` lacks a required field."""
        if self.constant is not None:
            return pl.lit(self.constant)
        names = [name for name in self.fields if name in present_fields]
        if not names or (self.separator != "+" and len(names) < len(self.fields)):
            return None
        uses_all_values = not {"addresses", "all"}.isdisjoint(self.transforms)
        parts = [
            pl.col(name) if uses_all_values or name not in multivalued else get_first_value(pl.col(name))
            for name in names
        ]
        if len(parts) == 1:
            text = parts[0]
        elif self.separator == "\\":
            domain, name = parts
            text = pl.when(name.str.contains(r"[\\@]")).then(name).otherwise(domain + "\\" + name)
        elif self.separator == "/":
            text = pl.concat_str([part.str.strip_chars_end("/") for part in parts], separator="/")
        else:
            text = pl.concat_str(parts, separator=" ", ignore_nulls=True).replace("", None)
        return text.map_batches(self._apply_transforms, pl.String) if self.transforms else text

    def _apply_transforms(self, texts: pl.Series) -> pl.Series:
        """Transform each distinct text once: a lookup is several times faster than a regular expression."""
        distinct = texts.unique().to_frame("text")
        result = reduce(lambda expression, name: TRANSFORMS[name](expression), self.transforms, pl.col("text"))
        lookup = distinct.with_columns(result=result)
        return texts.to_frame("text").join(lookup, on="text", how="left", maintain_order="left")["result"]


def get_first_value(text: pl.Expr) -> pl.Expr:
    """Return the first of a field's sorted values."""
    return text.str.splitn(VALUE_SEPARATOR, 2).struct[0]


def _ensure_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _validate_field_name(name: str) -> str:
    if not re.fullmatch(FIELD_PATTERN, name):
        raise ValueError("it is not the dotted name of a field")
    return name


def _validate_activity(name: str) -> str:
    if name not in ACTIVITY_TYPES:
        raise ValueError(f"it must be one of {', '.join(ACTIVITY_TYPES)}")
    return name


FieldName = Annotated[str, AfterValidator(_validate_field_name)]
StringList = Annotated[list[str], BeforeValidator(_ensure_list)]
Condition = dict[FieldName, Annotated[StringList, Field(min_length=1)]]
Conditions = Annotated[list[Condition], BeforeValidator(_ensure_list)]
ValueSpecs = Annotated[list[Annotated[ValueSpec, BeforeValidator(ValueSpec.parse)]], BeforeValidator(_ensure_list)]


class ColumnMapping(BaseModel):
    """The event fields from which each activity column is read. The first non-empty value is used."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    account: ValueSpecs = []
    sid: ValueSpecs = []
    host: ValueSpecs = []
    target: ValueSpecs = []
    detail: ValueSpecs = []
    bytes: Annotated[list[FieldName], BeforeValidator(_ensure_list)] = []


class Rule(ColumnMapping):
    """Matches an event if any `when` condition is true and no `unless` condition is. A condition ANDs its fields."""

    when: Conditions = [{}]
    unless: Conditions = []
    activity: Annotated[str, AfterValidator(_validate_activity)] | None = None
    skip: str | None = None
    use: str | None = None
    by_host: bool = False

    @model_validator(mode="after")
    def _require_one_result(self) -> Self:
        if sum(map(bool, (self.activity, self.skip, self.use))) != 1:
            raise ValueError("a rule needs exactly one of activity, skip and use")
        return self

    @cached_property
    def predicates(self) -> list[tuple[str, list[str]]]:
        """The (field, globs) pairs of all conditions."""
        return [predicate for condition in self.when + self.unless for predicate in condition.items()]

    @cached_property
    def fields(self) -> set[str]:
        """The fields that the rule reads as text."""
        value_fields = {name for column in TEXT_COLUMNS for value in getattr(self, column) for name in value.fields}
        return value_fields | {name for name, _ in self.predicates}


class ProfileSpec(ColumnMapping):
    """The contents of a profile file. Its column mapping is the default for its rules."""

    title: str = ""
    datasets: StringList
    aggregate: bool = True
    empty: StringList = []
    activities: dict[Annotated[str, AfterValidator(_validate_activity)], ColumnMapping] = {}
    rules: Annotated[list[Rule], Field(min_length=1)]

    def apply_defaults(self, rule: Rule) -> Rule:
        """Return `rule` with its unset columns filled from the defaults of its activity, then of the profile."""
        if rule.activity is None:
            return rule
        layers = (self, self.activities.get(rule.activity, self), rule)
        overrides = {name: getattr(layer, name) for layer in layers for name in layer.model_fields_set}
        return rule.model_copy(
            update={name: overrides[name] for name in ColumnMapping.model_fields if name in overrides}
        )
