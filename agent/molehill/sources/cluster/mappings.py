"""Determine from an index's mapping which fields can be read unaltered from doc values.

Doc values are several times faster to read than _source, but the mapping may have altered or dropped a value.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from molehill.elastic.client import Json, encode_index_path
from molehill.elastic.search import any_of, match_exists, match_terms
from molehill.sources.cluster.scope import DATE_TYPES, INTEGER_TYPES, DocValueColumn, SearchScope
from molehill.sources.profiles import TIME_FIELD, Profiles

INDICES_PER_REQUEST = 10  # names have up to 255 bytes, and a request line up to 4,096


@dataclass(frozen=True)
class FieldAccessPlan:
    columns: frozenset[DocValueColumn]  # fields whose doc values are lossless
    source_only_fields: frozenset[str]  # fields that an event may have in _source without being indexed

    def get_columns(self, fields: Collection[str]) -> list[DocValueColumn]:
        return sorted(column for column in self.columns if column.field in fields)

    def match_source_required(self, fields: Collection[str]) -> Json:
        """Match events whose doc values are incomplete: a value was ignored, or a field has no column.

        This includes a field that is first mapped during the read.
        """
        columns = self.get_columns(fields)
        others = sorted(set(fields) - self.source_only_fields - {column.field for column in columns})
        dropped = match_terms("_ignored", sorted({*fields, *(column.name for column in columns)}))
        return any_of([dropped, *map(match_exists, others)])


def group_by_access_plan(
    scope: SearchScope, indices: list[str], profiles: Profiles
) -> dict[FieldAccessPlan, list[str]]:
    """Group `indices` by access plan. An index whose mapping is unavailable is read from _source."""
    local_indices = [name for name in indices if ":" not in name]
    mappings: Json = {}
    for offset in range(0, len(local_indices), INDICES_PER_REQUEST):
        path = f"/{encode_index_path(local_indices[offset : offset + INDICES_PER_REQUEST])}/_mapping"
        mappings |= scope.cluster.call_api("GET", path, params={"ignore_unavailable": True}, ignore=[403, 404])
    groups: dict[FieldAccessPlan, list[str]] = {}
    for name in indices:
        mapping = mappings.get(name, {}).get("mappings", {"enabled": False})
        groups.setdefault(build_access_plan(mapping, profiles, scope.reports_ignored_values), []).append(name)
    return groups


def build_access_plan(mapping: Json, profiles: Profiles, reports_ignored_values: bool) -> FieldAccessPlan:
    mapped = dict(_walk_properties(mapping, ""))
    copy_targets = (spec["copy_to"] for spec in mapped.values() if "copy_to" in spec)
    derived = {
        *mapping.get("runtime", ()),
        *(name for targets in copy_targets for name in ([targets] if isinstance(targets, str) else targets)),
    }
    has_source = mapping.get("_source", {}).get("enabled", True)
    columns, source_only = set(), set()
    for field in profiles.fields:
        path_parts = field.split(".")
        parents = [
            mapping,
            *filter(None, (mapped.get(".".join(path_parts[:depth])) for depth in range(1, len(path_parts)))),
        ]
        spec = mapped.get(field)
        if field in derived or not _is_indexed(parents, spec):
            source_only.add(field)
        elif spec:
            lossless_types = _get_lossless_types(field, profiles, reports_ignored_values)
            variants = {field: spec} | {f"{field}.{name}": variant for name, variant in spec.get("fields", {}).items()}
            complete = {
                variant_name: variant
                for variant_name, variant in variants.items()
                if reports_ignored_values or not has_source or _has_no_length_limit(variant)
            }
            if name := next(
                (name for name, variant in complete.items() if _is_lossless(variant, lossless_types)), None
            ):
                columns.add(DocValueColumn(field, name, variants[name]["type"]))
            elif field not in complete or spec.get("index") is False:
                source_only.add(field)
    return FieldAccessPlan(frozenset(columns), frozenset(source_only if has_source else ()))


def _walk_properties(node: Json, prefix: str) -> Iterator[tuple[str, Json]]:
    for name, spec in node.get("properties", {}).items():
        yield prefix + name, spec
        yield from _walk_properties(spec, f"{prefix}{name}.")


def _is_indexed(parents: list[Json], spec: Json | None) -> bool:
    """Whether a value below `parents` is indexed as a field of the root document."""
    if any(parent.get("type", "object") != "object" or parent.get("enabled") is False for parent in parents):
        return False
    dynamic = next((parent["dynamic"] for parent in reversed(parents) if "dynamic" in parent), True)
    return spec is not None or str(dynamic).lower() in ("true", "strict")


def _get_lossless_types(field: str, profiles: Profiles, with_wildcard: bool) -> Collection[str]:
    if field == TIME_FIELD:
        return DATE_TYPES
    if field in profiles.byte_fields:
        return INTEGER_TYPES
    # On OpenSearch a wildcard field may lack doc values, and those of a constant_keyword are the index's name.
    return ("keyword", "boolean", *INTEGER_TYPES, *(["wildcard", "constant_keyword"] if with_wildcard else []))


def _has_no_length_limit(spec: Json) -> bool:
    return "ignore_above" not in spec


def _is_lossless(spec: Json, lossless_types: Collection[str]) -> bool:
    altered = spec.keys() & {"normalizer", "null_value", "script"}
    return spec.get("type") in lossless_types and not altered and spec.get("doc_values") is not False
