"""Account aliases, from the config, the alias file and the directory's email addresses."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from molehill.errors import InputError
from molehill.identity.accounts import Account, matches_any_domain, parse_account
from molehill.identity.directory import ColumnMapping

ANY_DOMAIN = "*"
ALIAS_COLUMNS = ColumnMapping({"alias": ["alias"], "person": ["person"]}, required=["alias", "person"])


class Aliases:
    def __init__(self, internal_domains: Collection[str]) -> None:
        self._internal_domains = internal_domains
        self._by_email: dict[Account, Account] = {}
        self._by_name: dict[str, dict[str, Account]] = {}

    def add(self, alias: str, person: str, location: str) -> None:
        """Map `alias` to the account `person`. `location` prefixes error messages."""
        (name, domain), target = parse_account(alias), parse_account(person)
        if not (name and target.name and (name + target.name).isprintable()):
            raise InputError(f"{location}: an alias needs an account and a person; found {alias!r} and {person!r}")
        existing_target = self._by_name.setdefault(name, {}).setdefault(domain or ANY_DOMAIN, target)
        if existing_target != target:
            raise InputError(f"{location}: {alias!r} maps to both {person!r} and {existing_target.name!r}")
        self.resolve(Account(name, domain), location)

    def add_file(self, path: Path) -> None:
        for location, alias, person in ALIAS_COLUMNS.read_file(path).fill_null("").iter_rows():
            self.add(alias, person, location)

    def add_email_addresses(self, accounts_and_addresses: Iterable[tuple[str, str | None]]) -> None:
        """Map each email address in the directory to its account, unless several accounts share it."""
        by_email, by_local_part, names = defaultdict(set), defaultdict(set), set()
        for raw_account, address in accounts_and_addresses:
            account = parse_account(raw_account)
            names.add(account.name)
            if address and (email := parse_account(address)).domain:
                by_email[email].add(account)
                by_local_part[email.name].add(account)
        self._by_email = {email: next(iter(accounts)) for email, accounts in by_email.items() if len(accounts) == 1}
        # Some sources give only the part before the @, which may also be another person's account name.
        for name, accounts in by_local_part.items():
            if len(accounts) == 1 and name not in names:
                self._by_email[Account(name)] = next(iter(accounts))

    def resolve(self, account: Account, location: str = "people.aliases") -> Account | None:
        """Return the account at the end of the alias chain of `account`, or None if it has no alias."""
        chain = [account]
        while (target := self._resolve_once(chain[-1])) and target != chain[-1]:
            if target in chain:
                raise InputError(f"{location}: the aliases of {account.name!r} form a cycle")
            chain.append(target)
        return self._by_email.get(chain[-1]) or (chain[-1] if target or len(chain) > 1 else None)

    def list_mappings(self) -> list[tuple[str, ...]]:
        """Return every mapping from an alias or email address to an account, sorted."""
        configured = [
            (name, domain, repr(target))
            for name, by_domain in self._by_name.items()
            for domain, target in by_domain.items()
        ]
        return sorted([*configured, *((repr(email), repr(target)) for email, target in self._by_email.items())])

    def find_aliases(self, names: Collection[str]) -> list[str]:
        """Return the aliases and email addresses that resolve to an account whose name is in `names`."""
        configured = [
            Account(n, None if d == ANY_DOMAIN else d) for n, domains in self._by_name.items() for d in domains
        ]
        matching = [alias for alias in [*configured, *self._by_email] if (self.resolve(alias) or alias).name in names]
        return ["@".join(filter(None, alias)) for alias in matching]

    def is_alias(self, account: Account) -> bool:
        return self._resolve_once(account) is not None

    def _resolve_once(self, account: Account) -> Account | None:
        """Return the direct target of the configured alias `account`, or None."""
        name, domain = account
        if (targets := self._by_name.get(name)) is None:
            return None
        if domain is not None:
            matching_targets = {target for other, target in targets.items() if matches_any_domain(domain, [other])}
            if domain in targets or len(matching_targets) == 1:
                return targets.get(domain) or matching_targets.pop()
            if self._internal_domains and not matches_any_domain(domain, self._internal_domains):
                return None
        return targets.get(ANY_DOMAIN)
