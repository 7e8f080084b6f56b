"""The usernames under which people may sign in to Kibana."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from molehill.config import Settings
from molehill.identity.accounts import parse_account
from molehill.identity.organization import Organization
from molehill.identity.pseudonyms import pseudonymize

# A number, UUID or digest, as single sign-on assigns. Elastic's own audit logs make it look like a separate person.
OPAQUE_NAME = re.compile(r"[0-9]+|[0-9a-f-]{16,}|(?=.*[0-9])[\w+/=|-]{20,}", re.IGNORECASE)


@dataclass(frozen=True)
class KibanaUsernames:
    settings: Settings
    organization: Organization
    registry: pl.DataFrame

    def list_for_person(self, person: str) -> set[str]:
        """Return every username or profile uid that may belong to `person`, a stored key."""
        rows = self._accounts.filter(person=person)
        usernames = self._expand_spellings([*rows["name"], *rows["accounts"].explode()])
        usernames |= self._expand_spellings(self._list_aliases(rows["name"]))
        users = self.settings.kibana.users
        return usernames | self._expand_case(name for name in users if parse_account(users[name]).name in usernames)

    @cached_property
    def identified_usernames(self) -> set[str]:
        """The usernames and profile uids whose owner the config, the directory or the logs identify."""
        configured = [*self.organization.resolver.configured_accounts, *self.settings.people.aliases]
        rows = self.organization.without_pseudonyms.list_names(self.registry.filter(~pl.col("failed")))
        configured += self._list_aliases([*rows["name"], *(parse_account(account).name for account in configured)])
        logged = [
            account for account in rows["accounts"].explode() if not OPAQUE_NAME.fullmatch(parse_account(account).name)
        ]
        return self._expand_spellings([*configured, *logged]) | self._expand_case(self.settings.kibana.users)

    @cached_property
    def _accounts(self) -> pl.DataFrame:
        names = self.organization.without_pseudonyms.list_names(self.registry)
        return pseudonymize(names.select("person", "name", "accounts"), self.organization.key)

    def _list_aliases(self, account_names: Iterable[str]) -> list[str]:
        names, aliases = set(account_names), self.settings.people.aliases
        configured_aliases = [alias for alias, target in aliases.items() if parse_account(target).name in names]
        return [*configured_aliases, *self.organization.resolver.aliases.find_aliases(names)]

    def _expand_spellings(self, accounts: list[str]) -> set[str]:
        """Each account as given, without its domain, and at each of people.domains."""
        names = {parse_account(account).name for account in accounts}
        addresses = (f"{name}@{domain}" for name in names for domain in self.settings.people.domains)
        return self._expand_case([*accounts, *names, *addresses])

    @staticmethod
    def _expand_case(names: Iterable[str]) -> set[str]:
        """A profile uid is a digest of the username, so letter case matters."""
        return {variant for name in names for variant in (name, name.lower(), name.upper(), name.title())}
