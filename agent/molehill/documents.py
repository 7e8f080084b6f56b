"""The documents that Molehill writes to the cluster: their types, common fields and length limits.

Text is measured in UTF-16 code units, as Elasticsearch measures it for `ignore_above`.
"""

import hashlib
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NotRequired, TypedDict

import polars as pl

from molehill.times import HOUR, format_timestamp

KEYWORD_LIMIT = 1024  # the `ignore_above` of ECS keywords, and the default for any text
LIST_LIMIT = 100  # the default for any list
NAME_LIMIT = 150  # a name or path inside a sentence; the list beside the sentence has it in full

# An entry also applies to the fields below it.
TEXT_LIMITS = {
    "event.url": 1999,  # ECS allows 2,083; the margin is for redaction, which can lengthen a link
    "message": 8000,  # Kibana copies it to a keyword field, which takes 32,766 bytes
    "molehill.detail": 8000,
    "molehill.full_reason": 32_000,
    "molehill.query": 100_000,
}
# Decisions are restored from these after the loss of a data directory.
LIST_LIMITS = {"molehill.subjects": 100_000, "molehill.detail": 100_000}
IDENTIFIER_FIELDS = {"event.id", "molehill.person", "molehill.subjects", "molehill.other_hands.person"}

ELLIPSIS = "…"
PARTIAL_WORD = re.compile(r"[\w.@-]{1,64}\Z")

DOCUMENT_FORMAT = 1
ECS_VERSION = "8.17.0"
MEDIUM, HIGH, CRITICAL = 47, 73, 99


Document = dict[str, Any]  # any JSON object
ReadOnlyDocument = Mapping[str, Any]  # also accepts the typed documents below, and parts of them

Header = TypedDict("Header", {"@timestamp": str, "ecs": dict[str, str]})


class EventHeader(TypedDict):
    id: str
    module: str
    dataset: str
    kind: str


class MolehillHeader(TypedDict):
    format: int
    truncated: NotRequired[list[str]]  # the fields that were cut to their limits
    full_reason: NotRequired[str]  # present if `event.reason` was cut


class UserFields(TypedDict):
    name: str
    domain: NotRequired[str]


class AlertEvent(EventHeader):
    category: list[str]
    type: list[str]
    risk_score: float
    severity: int
    reason: str
    start: str
    end: str
    timezone: str
    url: NotRequired[str]


class ReasonFields(TypedDict):
    signal: str
    text: str
    share: float
    seen: float
    days: int
    usual: float
    peers: float
    examples: list[str]
    hosts: list[str]


class NoveltyFields(TypedDict):
    """Entities of one `kind` that the person used for the first time."""

    kind: str
    count: int
    names: list[str]


class CoverageGaps(TypedDict):
    absent: list[str]  # log categories without events for four weeks
    quiet: list[str]  # log categories without events in normally busy hours, while other categories had events


class ForeignLogonFields(TypedDict):
    person: str
    name: str
    host: str
    hour: str


class WeightFields(TypedDict):
    kind: str
    factor: float
    text: str


class AlertFields(MolehillHeader):
    person: str
    case: str
    sequence: int
    bundle: str
    pattern: NotRequired[str]
    reasons: list[ReasonFields]
    new: list[NoveltyFields]
    blind: CoverageGaps
    other_hands: list[ForeignLogonFields]
    config: str
    query: NotRequired[str]
    weights: NotRequired[list[WeightFields]]


class AlertDocument(Header):
    message: str
    event: AlertEvent
    user: UserFields
    related: dict[str, list[str]]
    rule: dict[str, str]
    threat: Document
    molehill: AlertFields


class AuditEvent(EventHeader):
    action: str
    reason: str


class AuditFields(MolehillHeader):
    subjects: list[str]
    detail: Document


class AuditDocument(Header):
    event: AuditEvent
    molehill: AuditFields
    user: UserFields


class NoticeEvent(EventHeader):
    severity: int
    reason: str


class NoticeFields(MolehillHeader):
    kind: str


class NoticeDocument(Header):
    event: NoticeEvent
    molehill: NoticeFields
    message: str


class HeartbeatEvent(EventHeader):
    outcome: str


class HeartbeatFields(MolehillHeader):
    events_read: int
    events_skipped: int
    events_too_late: int
    people_scored: int
    alerts_raised: int
    quiet_sources: list[str]
    outbox: int
    held: int
    key: NotRequired[str]  # the id of the pseudonym key
    # The checkpoint, once scoring has started.
    live_from: NotRequired[str]
    scored_since: NotRequired[str]
    scored_until: NotRequired[str]
    lag_hours: NotRequired[float]


class HeartbeatDocument(Header):
    event: HeartbeatEvent
    molehill: HeartbeatFields
    message: str


def build_header(timestamp: datetime) -> Header:
    return {"@timestamp": format_timestamp(timestamp), "ecs": {"version": ECS_VERSION}}


def build_event_header(dataset: str, document_id: str, kind: str) -> EventHeader:
    return {"id": document_id, "module": "molehill", "dataset": dataset, "kind": kind}


def get_limit(limits: dict[str, int], field: str, default: int) -> int:
    """Return the entry of `limits` for the dotted `field` or for its nearest parent."""
    while field and field not in limits:
        field = field.rpartition(".")[0]
    return limits.get(field, default)


def count_utf16_units(text: str) -> int:
    """Return the length of `text` in UTF-16 code units."""
    return len(text.encode("utf-16-le", "surrogatepass")) // 2


def truncate_text(text: str, limit: int) -> str:
    """Return `text` in at most `limit` code units, ending in an ellipsis if it was cut.

    It is not cut inside a word, because redaction would not recognize half of a name.
    """
    if count_utf16_units(text[: limit + 1]) <= limit:
        return text
    head = text[: limit - 1]
    while (excess := count_utf16_units(head) - (limit - 1)) > 0:
        head = head[: -((excess + 1) // 2)]
    return (PARTIAL_WORD.sub("", head) or head) + ELLIPSIS


def truncate_name(name: str) -> str:
    """Return a name or path as it appears inside a sentence."""
    return truncate_text(name, NAME_LIMIT)


def truncate_field(field: str, text: str) -> str:
    """Return `text` within the limit of the dotted `field`. A cut identifier ends in a digest, so it stays unique."""
    limit = get_limit(TEXT_LIMITS, field, KEYWORD_LIMIT)
    truncated = truncate_text(text, limit)
    if truncated == text or field not in IDENTIFIER_FIELDS:
        return truncated
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
    return truncate_text(text, limit - len(digest)) + digest


def truncate_column(field: str) -> pl.Expr:
    """Return `truncate_field` as an expression on the text column named `field`."""

    def truncate_series(texts: pl.Series) -> pl.Series:
        # No text has more code units than UTF-8 bytes.
        candidates = texts.filter(texts.str.len_bytes() > get_limit(TEXT_LIMITS, field, KEYWORD_LIMIT)).unique()
        return texts.replace({text: truncate_field(field, text) for text in candidates}) if len(candidates) else texts

    return pl.col(field).cast(pl.String).map_batches(truncate_series, pl.String, is_elementwise=True)


def get_alert_hour(alert: ReadOnlyDocument) -> datetime:
    """Return the start of the hour for which `alert` was raised."""
    return datetime.fromisoformat(alert["event"]["end"]) - HOUR


def get_alert_time(alert: ReadOnlyDocument) -> datetime:
    return datetime.fromisoformat(alert["@timestamp"])
