"""Accounts: their spellings, the registry of when each was first seen, and those that are not people."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase, translate
from importlib.resources import files
from typing import NamedTuple

import polars as pl
import yaml

from molehill.activity import TIME_DTYPE

PLACEHOLDER_DOMAINS = {"", "-", ".", "?", "workgroup", "azuread"}
# Other SIDs, such as S-1-5-18 or the null SID of a failed logon, are the same on every machine.
USER_SID_PATTERN = re.compile(r"s-1-(5-21|12-1)(-\d+)+")
IP_ADDRESS_PATTERN = r"^\d+(\.\d+){3}|:"

REGISTRY_SCHEMA = pl.Schema(
    {
        "account": pl.String(),
        "sid": pl.String(),
        "local": pl.Boolean(),  # the account's domain was the host itself
        "failed": pl.Boolean(),  # seen in a failed logon, which accepts any name; null for UNVERIFIED_ACTIVITIES
        "since": TIME_DTYPE,  # the quarter hour of its first activity
        "arrived": TIME_DTYPE,  # identity follows this order, so that a late event cannot take a key from its owner
    }
)
OBSERVATION_KEY = ["account", "sid", "local", "failed"]
MAX_NETBIOS_LENGTH = 15
# Servers log these under whatever name the client sent, so one day of them is no evidence that an account exists.
UNVERIFIED_ACTIVITIES = ["web", "logoff"]
UNVERIFIED_DAYS = 2

IGNORED_ACCOUNT = "account in people.ignore"
MAX_ACCOUNT_LENGTH = 320  # 64 before and 255 after the @ of a mail address
MAX_ACCOUNT_BYTES = 400  # a document id has 512 bytes for a prefix and the person's name and domain


class Account(NamedTuple):
    name: str
    domain: str | None = None


def parse_account(raw_account: str) -> Account:
    r"""Parse `name`, `DOMAIN\name`, an email address or a SharePoint claim into a lowercase `Account`."""
    text = unicodedata.normalize("NFC", raw_account).strip().lower()
    if text.startswith("i:0"):
        text = text.rpartition("|")[2]
    prefix, _, remainder = text.rpartition("\\")
    name, _, suffix = remainder.partition("@")
    domain = (suffix or prefix).strip(" \\.")
    return Account(name.strip(), None if domain in PLACEHOLDER_DOMAINS else domain)


def list_netbios_names(domain: str) -> list[str]:
    """Return the candidate NetBIOS names of the DNS `domain`: every label except the last."""
    return domain.split(".")[:-1]


def matches_any_domain(domain: str, domains: Collection[str]) -> bool:
    """Return True if `domain` is in `domains`, or is the NetBIOS or DNS form of one of them.

    The other form matches only if `domains` has no entry in the same form as `domain`.
    """
    if domain in domains:
        return True
    if any(("." in other) == ("." in domain) for other in domains):
        return False
    return any(domain in list_netbios_names(other) or other in list_netbios_names(domain) for other in domains)


def normalize_host(host: pl.Expr) -> pl.Expr:
    """Return `host` in lowercase and without its domain, so that all sources agree. An IP address is kept whole."""
    name = host.str.to_lowercase().str.replace_all(r"^[\s\\]+|[\s.]+$", "")
    return (
        pl.when(name.str.contains(IP_ADDRESS_PATTERN))
        .then(name)
        .otherwise(name.str.replace(r"(?s)^([^.]+?)\s*\..*", "$1"))
    )


def normalize_hosts(activity: pl.DataFrame) -> pl.DataFrame:
    """Apply `normalize_host` to the `host` column of `activity`, once for each distinct value."""
    raw_hosts = activity["host"].drop_nulls().unique()
    normalized_hosts = raw_hosts.to_frame().select(normalize_host(pl.col("host"))).to_series()
    return (
        activity
        if normalized_hosts.equals(raw_hosts)
        else activity.with_columns(pl.col("host").replace(raw_hosts, normalized_hosts))
    )


def register_accounts(registry: pl.DataFrame, activity: pl.DataFrame) -> pl.DataFrame:
    """Return `registry` with the accounts in `activity` added. The operation is idempotent and order-independent.

    An unverified observation has a row for each of its first UNVERIFIED_DAYS days, and any other has one row.
    """
    is_failed = pl.when(~pl.col("activity").is_in(UNVERIFIED_ACTIVITIES)).then(pl.col("activity") == "logon_failed")
    domain = pl.col("account").str.to_lowercase().str.extract(r"^([^\\]+)\\").str.head(MAX_NETBIOS_LENGTH)
    observations = (
        activity.lazy()
        .filter(pl.col("account").is_not_null())
        .group_by("account", "sid", "host", failed=is_failed, day=pl.col("time").dt.date())
        .agg(pl.col("arrived").min(), since=pl.col("time").min())
        .with_columns(
            pl.col("since").dt.truncate("15m"),
            local=(domain == normalize_host(pl.col("host")).str.head(MAX_NETBIOS_LENGTH)).fill_null(False),
        )
        .select(REGISTRY_SCHEMA.names())
    )
    return (
        pl.concat([registry.lazy(), observations])
        .group_by(*OBSERVATION_KEY, day=pl.when(pl.col("failed").is_null()).then(pl.col("since").dt.date()))
        .agg(pl.col("since", "arrived").min())
        .sort(*OBSERVATION_KEY, "since")
        .with_columns(pl.col("arrived").min().over(OBSERVATION_KEY))
        .filter(pl.int_range(pl.len()).over(OBSERVATION_KEY) < UNVERIFIED_DAYS)
        .drop("day")
        .collect()
    )


def find_first_evidence(observations: pl.DataFrame) -> pl.DataFrame:
    """Return each `person` in `observations`, and the `hour` from which they are known to exist.

    That is the hour of their first verified activity or, if earlier, of the first on their second unverified day.
    """
    since, is_failed = pl.col("since"), pl.col("failed")
    unverified = since.filter(is_failed.is_null())
    repeated = unverified.filter(unverified.dt.date().rank("dense") >= UNVERIFIED_DAYS)
    first_evidence = pl.min_horizontal(since.filter(~is_failed).min(), repeated.min())
    return observations.drop_nulls("person").group_by("person").agg(hour=first_evidence.dt.truncate("1h"))


class AccountPatterns:
    """Account patterns with shell wildcards. A pattern without a domain matches in every domain."""

    def __init__(self, patterns: Iterable[str]) -> None:
        accounts = [parse_account(pattern) for pattern in patterns]
        self._any_domain_pattern = re.compile(
            "|".join(translate(name) for name, domain in accounts if not domain) or "(?!)"
        )
        self._by_domain = [(name, domain) for name, domain in accounts if domain]
        self._name_patterns: dict[str, list[str]] = {}

    def __contains__(self, account: Account) -> bool:
        if self._any_domain_pattern.match(account.name):
            return True
        return account.domain is not None and any(
            fnmatchcase(account.name, n) for n in self._get_name_patterns(account.domain)
        )

    def _get_name_patterns(self, domain: str) -> list[str]:
        if domain not in self._name_patterns:
            self._name_patterns[domain] = [
                n for n, d in self._by_domain if fnmatchcase(domain, d) or matches_any_domain(domain, [d])
            ]
        return self._name_patterns[domain]


class IgnoredAccounts:
    def __init__(self, configured_patterns: Iterable[str]) -> None:
        self.configured = AccountPatterns(configured_patterns)
        self.built_in: dict[str, list[str]] = yaml.safe_load((files(__package__) / "not_people.yaml").read_bytes())
        self._by_reason = {reason: AccountPatterns(patterns) for reason, patterns in self.built_in.items()}

    def get_built_in_reason(self, account: Account) -> str | None:
        if len(account.name) + len(account.domain or "") >= MAX_ACCOUNT_LENGTH:
            return f"account longer than {MAX_ACCOUNT_LENGTH} characters"
        if len(f"{account.name}{account.domain or ''}".encode()) > MAX_ACCOUNT_BYTES:
            return f"account longer than {MAX_ACCOUNT_BYTES} bytes"
        return next((reason for reason, patterns in self._by_reason.items() if account in patterns), None)
