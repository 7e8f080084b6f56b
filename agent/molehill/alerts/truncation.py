"""Fit a document to the limits in `documents.py`, keeping what is cut wherever another field can hold it."""

import re
from collections.abc import Iterator
from typing import Any, cast

from molehill.alerts.formatting import COMPROMISE_CAVEAT, TRAIT_CAVEAT, describe_context
from molehill.alerts.link import build_dashboard_link
from molehill.documents import (
    KEYWORD_LIMIT,
    LIST_LIMIT,
    LIST_LIMITS,
    TEXT_LIMITS,
    AlertDocument,
    ReadOnlyDocument,
    count_utf16_units,
    get_limit,
    truncate_field,
    truncate_text,
)

FULL_REASON_NOTE = "The full text is in molehill.full_reason."
ESSENTIAL_WEIGHT_COUNT = 3
SENTENCE_PATTERN = re.compile(r".*?(?:[.!?](?= )|\Z)", re.DOTALL)
# Part of a link or a query would be invalid, or would match other events.
INDIVISIBLE_FIELDS = {"event.url", "molehill.query"}


def limit_document[T: ReadOnlyDocument](document: T) -> T:
    """Return a copy of an alert, notice, heartbeat or audit document with every text and list within its limit.

    `molehill.truncated` names the fields that were cut, and `molehill.full_reason` holds the text of a cut
    `event.reason`. A document that is within the limits is returned unchanged, so the call can be repeated.
    """
    event, molehill_fields = dict(document["event"]), dict(document["molehill"])
    truncated: set[str] = set()
    if count_utf16_units(event.get("reason", "")) > KEYWORD_LIMIT:
        molehill_fields.setdefault("full_reason", event["reason"])
        event["reason"] = _shorten_reason(document)
        truncated.add("event.reason")
    if count_utf16_units(event.get("url", "")) > TEXT_LIMITS["event.url"] and "person" in molehill_fields:
        event["url"] = build_dashboard_link(event["url"].rpartition("/app/discover#")[0], document)
        truncated.add("event.url")
    limited: T = _limit_value({**document, "event": event, "molehill": molehill_fields}, "", truncated)
    if truncated:
        limited["molehill"]["truncated"] = sorted(truncated.union(molehill_fields.get("truncated", ())))
    return limited


def get_full_reason(document: ReadOnlyDocument) -> str:
    """Return `event.reason` as it was before `limit_document`."""
    return str(document["molehill"].get("full_reason", document["event"]["reason"]))


def _limit_value(value: Any, field: str, truncated: set[str]) -> Any:
    """Return `value` within the limits of the dotted `field`, and add each field that was cut to `truncated`."""
    if isinstance(value, dict):
        children = ((key, f"{field}.{key}".removeprefix("."), child) for key, child in value.items())
        limited = ((key, name, _limit_value(child, name, truncated)) for key, name, child in children)
        return {key: child for key, name, child in limited if name not in INDIVISIBLE_FIELDS or child == value[key]}
    if isinstance(value, list | tuple):
        if len(value) > (limit := get_limit(LIST_LIMITS, field, LIST_LIMIT)):
            truncated.add(field)
        return [_limit_value(item, field, truncated) for item in value[:limit]]
    if isinstance(value, str) and (text := truncate_field(field, value)) != value:
        truncated.add(field)
        return text
    return value


def _shorten_reason(document: ReadOnlyDocument) -> str:
    """Return the essential sentences and as many of the others as fit, in their original order."""
    sentences = list(_split_sentences(document))
    essential = _find_essential_sentences(document, sentences)
    selected, remaining = {}, KEYWORD_LIMIT - len(FULL_REASON_NOTE)
    # Shortest first: each gets an equal share of what remains, so only the longest are cut.
    for rank, sentence in enumerate(sorted(essential, key=count_utf16_units)):
        selected[sentence] = truncate_text(sentence, remaining // (len(essential) - rank) - 1)
        remaining -= count_utf16_units(selected[sentence]) + 1
    for sentence in (sentence for sentence in dict.fromkeys(sentences) if sentence not in essential):
        if (remaining := remaining - count_utf16_units(sentence) - 1) < 0:
            break
        selected[sentence] = sentence
    return " ".join(
        [*(selected[sentence] for sentence in dict.fromkeys(sentences) if sentence in selected), FULL_REASON_NOTE]
    )


def _split_sentences(document: ReadOnlyDocument) -> Iterator[str]:
    """Yield the sentences of `event.reason`. An alert's are looked up, because a file name may hold a full stop."""
    molehill_fields, text, start = document["molehill"], document["event"]["reason"], 0
    known = [f"{part['text']}." for part in (*molehill_fields.get("reasons", ()), *molehill_fields.get("weights", ()))]
    known += describe_context(cast(AlertDocument, document)) if "reasons" in molehill_fields else ()
    while (match := SENTENCE_PATTERN.match(text, start)) and start < len(text):
        sentence = next((sentence for sentence in known if text.startswith(sentence, start)), match[0])
        yield sentence
        start += len(sentence) + 1


def _find_essential_sentences(document: ReadOnlyDocument, sentences: list[str]) -> list[str]:
    """Return the main reason, the weights, the trait caveat and the latest logon by somebody else."""
    weights = {f"{weight['text']}." for weight in document["molehill"].get("weights", ())}
    essential = [
        sentences[0],
        *[sentence for sentence in sentences if sentence in weights][:ESSENTIAL_WEIGHT_COUNT],
        *[sentence for sentence in sentences if sentence.startswith(TRAIT_CAVEAT)][:1],
        *[sentence for sentence in sentences if sentence.startswith(COMPROMISE_CAVEAT)][-1:],
    ]
    return list(dict.fromkeys(essential))
