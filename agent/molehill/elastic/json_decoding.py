"""Decode JSON in which single values are invalid, so that one value cannot invalidate its event or a response."""

import math
import re
from typing import Any

import orjson

MAX_DEPTH = 1000  # orjson refuses more than 1,024 levels
_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_SCALAR = re.compile(rf"{_STRING}|-?(?:NaN|Infinity|[0-9]++(?:\.[0-9]++)?(?:[eE][+-]?[0-9]++)?)", re.DOTALL)
_BRACKET = re.compile(rf"{_STRING}|([\[{{])|([\]}}])", re.DOTALL)
_ESCAPE = re.compile(r"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(\\u[dD][89a-fA-F]\w\w)|\\.")


def decode_json(text: str) -> Any:
    """Decode `text`, or raise orjson.JSONDecodeError.

    A number that is not a finite float becomes a string. An unpaired surrogate, which a shipper leaves by truncating
    text, becomes U+FFFD.
    """
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if "recursion" in error.msg or "depth" in error.msg:
            raise
        return orjson.loads(_SCALAR.sub(_repair_scalar, text))


def prune_nesting(text: str) -> str:
    """Replace each array or object below MAX_DEPTH levels by null."""
    parts, start, depth = [], 0, 0
    for match in _BRACKET.finditer(text):
        if match[1] and (depth := depth + 1) == MAX_DEPTH + 1:
            parts += [text[start : match.start()], "null"]
        elif match[2] and (depth := depth - 1) == MAX_DEPTH:
            start = match.end()
    return "".join([*parts, text[start:]])


def _repair_scalar(match: re.Match[str]) -> str:
    token = match[0]
    if token.startswith('"'):
        return _ESCAPE.sub(lambda escape: "\ufffd" if escape[1] else escape[0], token)
    return token if math.isfinite(float(token)) else f'"{token}"'
