"""Resolve accounts to people, and find a person by name. An account gets its person when it is first seen."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

import polars as pl

from molehill.activity import TIME_DTYPE
from molehill.config.models import PeopleSettings
from molehill.errors import InputError
from molehill.identity.accounts import (
    IGNORED_ACCOUNT,
    USER_SID_PATTERN,
    Account,
    IgnoredAccounts,
    list_netbios_names,
    matches_any_domain,
    parse_account,
    register_accounts,
)
from molehill.identity.aliases import Aliases
from molehill.identity.attributes import MIN_TIME

# An unqualified name that was unambiguous for this long has a baseline, and keeps it after a name collision.
AMBIGUITY_PERIOD = timedelta(days=7)

UNKNOWN_DOMAIN = "?"
UNKNOWN_SID = "SID not yet seen with a person's account"
IDENTITY_SCHEMA = pl.Schema(
    {
        "account": pl.String(),
        "domain": pl.String(),
        "person": pl.String(),
        "reason": pl.String(),  # the skip reason, if `person` is null
        "turn": TIME_DTYPE,  # from this hour of arrival on, the account resolves to `later` instead
        "later": pl.String(),
    }
)


class AccountMatcher:
    """Assigns accounts to people. Accounts must be passed in the order in which they were first seen."""

    def __init__(self, internal_domains: Collection[str]) -> None:
        self.ambiguous_since: dict[str, datetime] = {}  # names that are known in two domains, and since when
        self.people_by_sid: dict[str, tuple[str, datetime]] = {}
        self._internal_domains = internal_domains
        self._people: dict[Account, str] = {}
        self._claimed_names: set[str] = set()
        self._first_unqualified_use: dict[str, datetime] = {}
        self._local_accounts: set[Account] = set()
        self._paired_accounts: set[Account] = set()
        self._dns_forms: dict[Account, list[Account]] = defaultdict(list)

    def assign_person(
        self, account: Account, seen_at: datetime, sid: str = "", is_local: bool = False, is_failed: bool = False
    ) -> str:
        """Return the person key of `account`, and record the assignment."""
        name, domain = account
        sid_person = self.people_by_sid[sid][0] if sid in self.people_by_sid else None
        if domain is None and not is_failed:
            self._first_unqualified_use.setdefault(name, seen_at)
        # A failed logon claims no name for its domain, or the real owner would later get another key.
        is_unclaimed = is_failed and not (is_local or self._internal_domains or name in self._claimed_names)
        if domain is None or matches_any_domain(domain, self._internal_domains) or is_unclaimed:
            return self._people.setdefault(Account(name), sid_person or name)
        if account not in self._people:
            if is_local:
                self._local_accounts.add(account)
                self._people[account] = f"{name}@{domain}"
            elif self._internal_domains or name in self._claimed_names:
                self._people[account] = self._pair_domain_forms(name, domain) or sid_person or f"{name}@{domain}"
            else:
                self._claimed_names.add(name)
                self._people[account] = self._people.setdefault(Account(name), sid_person or name)
            for label in list_netbios_names(domain):
                self._dns_forms[Account(name, label)].append(account)
        person = self._people[account]
        is_name_collision = (
            not (is_failed or self._internal_domains or account in self._local_accounts)
            and person != self._people[Account(name)]
        )
        if is_name_collision and seen_at - self._first_unqualified_use.get(name, seen_at) < AMBIGUITY_PERIOD:
            self.ambiguous_since.setdefault(name, seen_at)
        return person

    def _pair_domain_forms(self, name: str, domain: str) -> str | None:
        """Return the person with `name` in the other form of `domain`. One NetBIOS name pairs with one DNS name."""
        account = Account(name, domain)
        forms = self._dns_forms.get(account) or [Account(name, label) for label in list_netbios_names(domain)]
        unpaired = {
            form
            for form in forms
            if form in self._people and form not in self._paired_accounts and form not in self._local_accounts
        }
        if len(unpaired) != 1:
            return None
        self._paired_accounts |= {account, *unpaired}
        return self._people[unpaired.pop()]


@dataclass
class IdentityResolver:
    internal_domains: frozenset[str]
    aliases: Aliases
    ignored: IgnoredAccounts
    # Accounts that the directory or the scope names. Assigned first, so that their keys depend on no event.
    configured_accounts: dict[str, datetime]
    _cached: tuple[pl.DataFrame, pl.DataFrame] | None = None  # the last registry and its identities

    @classmethod
    def load(cls, config: PeopleSettings, entries: pl.DataFrame) -> Self:
        """Build the resolver from `config` and the directory's `entries`."""
        domains = frozenset(domain.strip(" @.").lower() for domain in config.domains)
        aliases = Aliases(domains)
        for alias, person in config.aliases.items():
            aliases.add(alias, person, "people.aliases")
        if config.alias_file:
            aliases.add_file(config.alias_file)
        aliases.add_email_addresses(entries.select("account", "email").unique().iter_rows())
        configured_accounts = dict(
            entries.group_by("account").agg(pl.col("since").min()).sort("since", "account").iter_rows()
        )
        configured_accounts |= dict.fromkeys(
            sorted(set(config.scope.accounts or []) - set(configured_accounts)), MIN_TIME
        )
        return cls(domains, aliases, IgnoredAccounts(config.ignore), configured_accounts)

    def resolve_configured_accounts(self) -> dict[str, str]:
        """Return the person key of each account in the directory or the scope."""
        return self._assign_configured_accounts(AccountMatcher(self.internal_domains))

    def get_identities(self, registry: pl.DataFrame) -> pl.DataFrame:
        """Return one IDENTITY_SCHEMA row for each raw account in `registry`."""
        if (cached := self._cached) is None or not cached[0].equals(registry):
            cached = self._cached = registry, self._build_identities(registry)
        return cached[1]

    def add_person(self, activity: pl.DataFrame, registry: pl.DataFrame) -> pl.DataFrame:
        """Add the columns `person`, not pseudonymized, and `reason`, the skip reason where `person` is null."""
        accounts = activity.select(pl.col("account").unique().drop_nulls())
        if not accounts.join(registry, on="account", how="anti").is_empty():
            registry = register_accounts(registry, activity)
        identities = self.get_identities(registry).join(accounts, on="account", how="semi")
        reassignment_count = identities["turn"].count()
        person = (
            pl.when(pl.col("arrived") >= pl.col("turn")).then("later").otherwise("person")
            if reassignment_count
            else "person"
        )
        rows = activity.lazy().join(identities.lazy(), on="account", how="left", maintain_order="left")
        return activity.with_columns(rows.select(person=person, reason="reason").collect())

    def _build_identities(self, registry: pl.DataFrame) -> pl.DataFrame:
        matcher = AccountMatcher(self.internal_domains)
        self._assign_configured_accounts(matcher)
        sort_keys = ["arrived", "failed", ~pl.col("local"), pl.col("sid").is_null(), "account", "sid"]
        observations = (
            registry.with_columns(pl.col("failed").fill_null(False))
            .sort(sort_keys)
            .select("account", pl.col("sid").str.to_lowercase().fill_null(""), "local", "failed", "arrived")
            .unique(maintain_order=True)
        )
        resolved: dict[str, tuple[Account, bool, str | None, str | None]] = {}
        for raw_account, sid, is_local, is_failed, arrived in observations.iter_rows():
            account = parse_account(raw_account)
            alias, reason = self.aliases.resolve(account), self._get_skip_reason(account)
            person = None if reason else matcher.assign_person(alias or account, arrived, sid, is_local, is_failed)
            if person and USER_SID_PATTERN.fullmatch(sid):
                matcher.people_by_sid.setdefault(sid, (person, arrived))
            resolved[raw_account] = account, alias is None and account.domain is None, person, reason

        rows = []
        for raw_account, ((name, domain), is_unqualified, person, reason) in resolved.items():
            later_person, reassigned_at = None, None
            if reason == UNKNOWN_SID and name in matcher.people_by_sid:
                later_person, reassigned_at = matcher.people_by_sid[name]
            elif is_unqualified and person and name in matcher.ambiguous_since:
                later_person, reassigned_at = f"{name}@{UNKNOWN_DOMAIN}", matcher.ambiguous_since[name]
            rows.append((raw_account, domain, person, reason, reassigned_at, later_person))
        return pl.DataFrame(rows, IDENTITY_SCHEMA, orient="row")

    def _assign_configured_accounts(self, matcher: AccountMatcher) -> dict[str, str]:
        accounts = {raw_account: parse_account(raw_account) for raw_account in self.configured_accounts}
        return {
            raw: matcher.assign_person(self.aliases.resolve(account) or account, self.configured_accounts[raw])
            for raw, account in accounts.items()
        }

    def _get_skip_reason(self, account: Account) -> str | None:
        if account in self.ignored.configured:
            return IGNORED_ACCOUNT
        if self.aliases.is_alias(account):
            return None
        return UNKNOWN_SID if USER_SID_PATTERN.fullmatch(account.name) else self.ignored.get_built_in_reason(account)


def build_name_table(identities: pl.DataFrame, registry: pl.DataFrame) -> pl.DataFrame:
    """Return each person's name, domain and raw accounts, and when the person and the domain were first seen."""
    first_seen = registry.group_by("account").agg(pl.col("since", "arrived").min())
    accounts = identities.join(first_seen, on="account")
    before = accounts.filter((pl.col("arrived") < pl.col("turn")).fill_null(True))
    after = accounts.with_columns(pl.max_horizontal("since", "turn"), person="later")
    key_parts = pl.col("person").str.splitn("@", 2).struct
    return (
        pl.concat([before, after])
        .drop_nulls("person")
        .sort("arrived", "account")
        .group_by("person")
        .agg(
            pl.col("domain").drop_nulls().first(),
            pl.col("since").min(),
            accounts=pl.col("account").sort(),
            domain_since=pl.col("since").filter(pl.col("domain").is_not_null()).min(),
        )
        .with_columns(name=key_parts[0], domain=pl.coalesce(key_parts[1], "domain").replace(UNKNOWN_DOMAIN, None))
        .select("person", "name", "domain", "accounts", "since", "domain_since")
        .sort("person")
    )


def get_domain_at(time: pl.Expr) -> pl.Expr:
    """Return a name table row's `domain`, or null if it was not yet known at `time`."""
    return pl.when(pl.col("domain_since") < time).then("domain")


def find_person_by_name(names: pl.DataFrame, raw_input: str) -> str:
    """Return the one person in `names` that `raw_input` matches: by person key, then raw account, then name."""
    query = raw_input.strip().lower()
    matches_account = pl.col("accounts").list.eval(pl.element().str.to_lowercase()).list.contains(query)
    for condition in (pl.col("person") == query, matches_account, pl.col("name") == parse_account(query).name):
        if len(people := names.filter(condition)["person"]) == 1:
            return str(people[0])
        if len(people):
            raise InputError(f"{raw_input!r} may be any of {', '.join(people)}. Name one of them.")
    raise InputError(f"Nobody is known as {raw_input!r}. Give an account's name as the logs spell it.")
