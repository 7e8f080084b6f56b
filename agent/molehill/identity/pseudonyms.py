"""Replace the names of people, hosts and locations with tokens, in tables and in free text."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

import polars as pl

from molehill.crypto.keys import ENTITY_TOKEN_PATTERN, NAME_TOKEN_PATTERN, PERSON_TOKEN_PATTERN, PseudonymKey
from molehill.identity.accounts import normalize_host, parse_account

QUOTES = "\"'`\u2018\u2019\u201c\u201d"
EXTENSION_PATTERN = r"\.(?:[^\W\d_]|\d[^\W\d_])\w*+"
LOCATOR_PATTERN = re.compile(
    rf"""
    # A quoted path or file name, which may hold any spaces.
    (?<=[{QUOTES}])(?<!\w.)(?=[^{QUOTES}\n]{{0,260}}?(?:[\\/]|{EXTENSION_PATTERN}[{QUOTES}]))[^{QUOTES}\n]{{1,260}}(?=[{QUOTES}](?!\w))
    | (?<![^\s{QUOTES}(<\[])(?:
        # A URL.
        [a-z][a-z0-9+.-]{{0,30}}://\S+
        # A path. It continues over up to 3 spaces if a further separator or an extension follows them.
        | (?!(?:and/or|n/a|i/o|w/o|[\d/]+)[.,;:!?)]*(?!\S))(?=[^\s{QUOTES}(<\[])[^\s\\/]{{0,260}}[\\/]
          (?:(?!\S*{EXTENSION_PATTERN}\W*(?!\S))\S*[^\s.,;:!?)]
             (?:\ [\w&()-]++){{0,2}}\ (?=[\w&()-]++(?:[\\/]|{EXTENSION_PATTERN}(?!\.\w))))*
          \S*
    )
    # An IPv6 or MAC address. A time of day has at most 2 colons and no empty group.
    | (?<![\w:])(?:(?:[0-9a-f]{{1,4}}:){{5,7}}|(?:[0-9a-f]{{1,4}}:){{1,6}}:(?:[0-9a-f]{{1,4}}:){{0,5}}|::(?:ffff:)?)
      [0-9a-f][\w.%]*
    | (?<![\w-])(?:[0-9a-f]{{2}}-){{5}}[0-9a-f]{{2}}\b
    # An IPv4 address.
    | (?<![\d.])\d{{1,3}}(?:\.\d{{1,3}}){{3}}(?!\d)
    # A DNS or file name, unless it is an abbreviation such as "e.g." or part of an email address.
    | (?<![\w.+@-])(?!(?:\w\.)+\w\b(?!\.\w)|[\w.+'-]{{1,64}}@)[\w.+-]*{EXTENSION_PATTERN}(?:[.-]\w+)*
    """,
    re.IGNORECASE | re.VERBOSE,
)
TRAILING_PUNCTUATION = ".,;:!?)>]" + QUOTES

TOKEN_KIND_BY_COLUMN = {"person": "person", "manager": "person", "host": "host", "target": "place"}
TOKEN_PATTERN = re.compile(
    f"({PERSON_TOKEN_PATTERN.pattern}|{ENTITY_TOKEN_PATTERN.pattern}|{NAME_TOKEN_PATTERN.pattern})"
)
WORD_PATTERN = re.compile(r"(?<![\w.+'-])[\w.+'-]+@[\w.-]*\w|\w+(?:[.-]\w+)*")
MIN_NAME_PART_LENGTH = 3


def split_locators(text: str) -> Iterator[tuple[str, bool]]:
    """Yield consecutive parts of `text`, each with whether it is a locator."""
    position = 0
    for match in LOCATOR_PATTERN.finditer(text):
        if re.search(r"\w", locator := match[0].rstrip(TRAILING_PUNCTUATION)):
            yield text[position : match.start()], False
            yield locator, True
            position = match.start() + len(locator)
    yield text[position:], False


def pseudonymize(rows: pl.DataFrame, key: PseudonymKey | None) -> pl.DataFrame:
    """Replace the person, manager, host and target columns of `rows` with tokens. Do nothing if `key` is None."""
    if key is None:
        return rows
    return rows.with_columns(
        key.tokenize_series(kind, rows[name]) for name, kind in TOKEN_KIND_BY_COLUMN.items() if name in rows
    )


def pseudonymize_activity(resolved: pl.DataFrame, key: PseudonymKey | None) -> pl.DataFrame:
    """Pseudonymize `resolved` activity. Clear `detail` for email only: a family's domain can identify a person."""
    if key is None:
        return resolved
    detail = pl.when(pl.col("activity") != "email_sent").then("detail")
    return pseudonymize(resolved, key).with_columns(detail, account="person", sid=pl.lit(None, pl.String))


def list_name_variants(raw_accounts: Iterable[str]) -> set[str]:
    """Return the words by which a text may name `raw_accounts`: ann.lee also gives ann and lee.

    Any component of a path may be a name.
    """
    components = (re.split(r"[\\/]", raw) if "/" in raw or raw.count("\\") > 1 else [raw] for raw in raw_accounts)
    names = {parse_account(component).name for component in chain.from_iterable(components)}
    return names | {
        part for name in names for part in re.findall(r"[^\W\d_]+", name) if len(part) >= MIN_NAME_PART_LENGTH
    }


def list_entity_names(activity: pl.LazyFrame) -> set[str]:
    """Return the hosts and targets in `activity` that are one word, so that no syntax identifies them in a text."""
    hosts = normalize_host(pl.col("host").unique())
    targets = pl.col("target").filter(pl.col("target").str.contains(r"^[\w-]+$")).unique().str.to_lowercase()
    return set(activity.select(hosts.append(targets).drop_nulls()).collect().to_series())


def pseudonymize_text(text: str, known_names: set[str], key: PseudonymKey) -> str:
    """Replace each locator, email address and word that is or contains one of `known_names` with a reversible token."""

    def mask_word(match: re.Match[str]) -> str:
        word = match[0].lower()
        is_known = "@" in word or known_names & {*list_name_variants([word]), *re.split("[.-]", word)}
        return key.encrypt_name(word) if is_known else match[0]

    def mask_segment(segment: str) -> str:
        parts = split_locators(segment)
        return "".join(
            key.encrypt_name(part) if is_locator else WORD_PATTERN.sub(mask_word, part) for part, is_locator in parts
        )

    return "".join(part if TOKEN_PATTERN.fullmatch(part) else mask_segment(part) for part in TOKEN_PATTERN.split(text))
