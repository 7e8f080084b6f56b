"""Validation of requests against Elastic's specification: its OpenAPI description and its rest-api-spec files."""

import json
import re
import sys
from functools import cache, lru_cache
from pathlib import Path

import jsonschema

from molehill.elastic.client import Cluster

GLOBAL_PARAMETERS = {"error_trace", "filter_path", "human", "pretty"}
BULK_ACTION = {"$ref": "#/components/schemas/_global.bulk.OperationContainer"}
# Accepted by the server and present in the specification's source, but missing from its OpenAPI form.
ALIASES = {"aggs": "aggregations"}
KEYED_BY_FIELD = ("_types.SortOptions", "_types.query_dsl.TermsQuery", "indices._types.IndexSettings")
SHORTHAND = re.compile(
    r"\.((Term|Match|MatchPhrase|Prefix|Regexp|Wildcard)Query|FieldAndFormat|SourceFilter|Script|Id)$"
)


def wrap_call_raw(spec, violations):
    """Return a replacement for Cluster.call_raw that appends to `violations`. Calls made by test code are exempt."""
    call_raw = Cluster.call_api_raw
    tests_directory = str(Path(__file__).parents[1])

    def validating_call_raw(cluster, method, path, body=None, params=None, **options):
        caller = sys._getframe(1)
        if caller.f_code is Cluster.call_api.__code__:
            caller = caller.f_back
        if not caller.f_code.co_filename.startswith(tests_directory):
            violations.extend(spec.find_violations(method, path, body, params))
        return call_raw(cluster, method, path, body, params, **options)

    return validating_call_raw


class ApiSpec:
    def __init__(self, directory):
        self._openapi = json.loads((directory / "openapi/elasticsearch-serverless-openapi.json").read_bytes())
        self._routes = {}
        for path, operations in self._openapi["paths"].items():
            for method, operation in operations.items():
                parameters = map(self._resolve, operation.get("parameters", []))
                params = {parameter["name"] for parameter in parameters if parameter["in"] == "query"}
                content = self._resolve(operation.get("requestBody", {})).get("content", {})
                self._add_route(method, path, params, next((media["schema"] for media in content.values()), None))
        for file in (directory / "rest-api-spec").glob("*.json"):
            [api] = json.loads(file.read_bytes()).values()
            for url in api["url"]["paths"]:
                for method in url["methods"]:
                    self._add_route(method, url["path"], api.get("params", {}), {} if "body" in api else None)
        self._build_validator = cache(self._build_validator)
        self._find_body_violations = lru_cache(1000)(self._find_body_violations)

    def find_violations(self, method, path, body=None, params=None):
        """Return a message for each way in which the request violates the specification."""
        matching_routes = [key for key in self._routes if key[0] == method and re.fullmatch(key[1], path)]
        if not matching_routes:
            return [f"{method} {path}: no such API"]
        key = min(matching_routes, key=lambda key: key[1].count("[^/]"))
        known_params, schema = self._routes[key]
        violations = [f"no parameter {name}" for name in params or {} if name not in known_params | GLOBAL_PARAMETERS]
        if body is not None and schema is None:
            violations.append("takes no body")
        elif isinstance(body, bytes):
            violations += self._find_body_violations(None, body[: body.find(b"\n")]) if path.endswith("/_bulk") else []
            violations += [] if body.endswith(b"\n") else ["the body does not end in a newline"]
        elif body is not None:
            violations += self._find_body_violations(key, json.dumps(body, default=str))
        return [f"{method} {path}: {violation}" for violation in violations]

    def _add_route(self, method, path, params, schema):
        pattern = re.sub(r"\{\w+\}", "[^/]+", re.sub(r"^/\{", "/(?!_){", path))
        self._routes.setdefault((method.upper(), pattern), (set(), schema))[0].update(params)

    def _find_body_violations(self, key, text):
        error = jsonschema.exceptions.best_match(self._build_validator(key).iter_errors(json.loads(text)))
        return [f"{error.json_path}: {error.message[:200]}"] if error else []

    def _build_validator(self, key):
        definitions = {}
        root = self._build_strict_schema(self._routes[key][1] if key else BULK_ACTION, definitions)
        return jsonschema.Draft202012Validator({**root, "$defs": definitions})

    def _build_strict_schema(self, schema, definitions, *, restrict_keys=True):
        """Convert `schema` to a JSON Schema that rejects unknown keys, as the server does.

        `oneOf` becomes `anyOf`, because its alternatives overlap.
        """
        if schema.get("type") == "object" and not schema.keys() & {"properties", "additionalProperties"}:
            return {}  # the OpenAPI form's notation for "any value"
        strict = {key: schema[key] for key in ("type", "enum", "required") if key in schema}
        if schema.get("nullable") and "type" in schema:
            strict["type"] = [schema["type"], "null"]
        if "$ref" in schema:
            name = schema["$ref"].rpartition("/")[2]
            strict["$ref"] = f"#/$defs/{name}"
            if name not in definitions:
                definitions[name] = {}
                definitions[name] = self._build_strict_schema(self._resolve(schema), definitions, restrict_keys=False)
                if SHORTHAND.search(name):
                    definitions[name] = {"anyOf": [definitions[name], {"not": {"type": "object"}}]}
        if "properties" in schema:
            properties = {
                name: self._build_strict_schema(subschema, definitions)
                for name, subschema in schema["properties"].items()
            }
            strict["properties"] = {
                alias: properties[name] for alias, name in ALIASES.items() if name in properties
            } | properties
        for key in ("items", "additionalProperties"):
            if isinstance(schema.get(key), dict):
                strict[key] = self._build_strict_schema(schema[key], definitions)
        if "allOf" in schema:
            strict["allOf"] = [
                self._build_strict_schema(subschema, definitions, restrict_keys=False) for subschema in schema["allOf"]
            ]
        if "oneOf" in schema:
            strict["anyOf"] = [self._build_strict_schema(subschema, definitions) for subschema in schema["oneOf"]]
        if restrict_keys and (keys := self._get_allowed_keys(schema)):
            strict["propertyNames"] = {"enum": [*keys, *(alias for alias in ALIASES if ALIASES[alias] in keys)]}
        return strict

    def _get_allowed_keys(self, schema):
        """Return every key that an object may have, or None if the keys are not fixed."""
        if schema.get("$ref", "").endswith(KEYED_BY_FIELD):
            return None
        schema = self._resolve(schema)
        if "additionalProperties" in schema or "oneOf" in schema:
            return None
        inherited = [self._get_allowed_keys(subschema) for subschema in schema.get("allOf", [])]
        return None if None in inherited else set(schema.get("properties", [])).union(*inherited)

    def _resolve(self, node):
        while "$ref" in node:
            _, _, kind, name = node["$ref"].split("/")
            node = self._openapi["components"][kind][name]
        return node
