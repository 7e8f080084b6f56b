"""The length limits of the text columns of activity, in UTF-8 bytes."""

import hashlib
from collections import Counter
from itertools import accumulate

import polars as pl

from molehill.url_categories.protected import EMAIL_ACTIVITIES, strip_query

MAX_BYTES = {"account": 512, "sid": 256, "host": 256, "detail": 512, "source": 256}
MAX_DIRECTORY_BYTES, MAX_FILE_NAME_BYTES = 3072, 1023
MAX_TARGET_BYTES = MAX_DIRECTORY_BYTES + 1 + MAX_FILE_NAME_BYTES
MAX_ADDRESS_BYTES = 640  # the half that is kept of its end holds any valid domain
MAX_RECIPIENTS_BYTES = 1 << 16


def shorten_text(text: str, max_bytes: int) -> str:
    """Replace the middle of a text over `max_bytes` by a digest, so that it stays distinct and keeps its suffix."""
    encoded = text.encode()
    if len(encoded) <= max_bytes:
        return text
    marker = f"--{hashlib.sha256(encoded).hexdigest()[:16]}--"
    half = (max_bytes - len(marker)) // 2
    return encoded[:half].decode(errors="ignore") + marker + encoded[-half:].decode(errors="ignore")


def shorten_column(texts: pl.Series, max_bytes: int) -> pl.Series:
    """Apply `shorten_text` to a text column."""
    long_texts = texts.filter(texts.str.len_bytes() > max_bytes).unique()
    return texts.replace({text: shorten_text(text, max_bytes) for text in long_texts}) if len(long_texts) else texts


def limit_lengths(activity: pl.DataFrame) -> pl.DataFrame:
    """Return `activity` with every text within its limit. Applying it again changes nothing."""
    columns = [shorten_column(activity[name], max_bytes) for name, max_bytes in MAX_BYTES.items()]
    activity = activity.with_columns(columns)
    indices = (activity["target"].str.len_bytes() > MAX_TARGET_BYTES).arg_true()
    if indices.is_empty():
        return activity
    # The query is removed first: without its `?`, the end of one could not be recognized later.
    rows = activity[indices].select("activity", strip_query(pl.col("target")), "detail").iter_rows()
    targets = [
        _shorten_recipients(target, detail) if activity_type in EMAIL_ACTIVITIES else _shorten_path(target)
        for activity_type, target, detail in rows
    ]
    return activity.with_columns(activity["target"].scatter(indices, targets))


def _shorten_path(path: str) -> str:
    """Shorten the directory and the file name separately, so that files of one directory still share it."""
    index = max(path.rfind("/"), path.rfind("\\"))
    if index < 0 or len(path.encode()) <= MAX_TARGET_BYTES:
        return shorten_text(path, MAX_TARGET_BYTES)
    directory, separator, name = path[:index], path[index], path[index + 1 :]
    return shorten_text(directory, MAX_DIRECTORY_BYTES) + separator + shorten_text(name, MAX_FILE_NAME_BYTES)


def _shorten_recipients(recipients: str, sender_domain: str | None) -> str:
    """Keep the addresses that fit: each domain's first before any domain's second, and the sender's domain last."""
    domain_counts: Counter[str] = Counter()
    priorities = {}
    for address in recipients.split(";"):
        domain = address.rpartition("@")[2]
        domain_counts[domain] += 1
        is_internal = f".{domain}".endswith(f".{sender_domain}")
        priorities[shorten_text(address, MAX_ADDRESS_BYTES)] = is_internal, domain_counts[domain]
    addresses = sorted(priorities, key=priorities.__getitem__)
    sizes = accumulate(len(address.encode()) + 1 for address in addresses)
    return ";".join(
        sorted(recipient for recipient, size in zip(addresses, sizes, strict=True) if size <= MAX_RECIPIENTS_BYTES)
    )
