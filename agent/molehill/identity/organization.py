"""The organization: who owns each account, who is monitored, and their attributes over time."""

import hashlib
import re
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, time
from functools import cached_property
from typing import Self
from zoneinfo import ZoneInfo

import polars as pl

from molehill.activity import ACTIVITY_SCHEMA
from molehill.config import Settings
from molehill.config.models import PeopleSettings
from molehill.crypto.keys import PERSON_TOKEN_PATTERN, PseudonymKey
from molehill.elastic.client import Cluster
from molehill.errors import InputError
from molehill.identity.aliases import Aliases
from molehill.identity.attributes import PERSON_ATTRIBUTES, AttributeHistory
from molehill.identity.directory import read_directory
from molehill.identity.pseudonyms import pseudonymize
from molehill.identity.resolver import IdentityResolver, build_name_table, find_person_by_name
from molehill.identity.tombstones import Tombstones
from molehill.url_categories.protected import PrivacyFilter

DEFAULT_SESSION_HOURS = 12
RESOLVED_ATTRIBUTES = ["zone", "monitored"]


@dataclass(frozen=True)
class Organization:
    """Identity resolution and monitoring scope. If `key` is set, results name people by pseudonymous tokens."""

    resolver: IdentityResolver
    attribute_history: AttributeHistory
    monitored_since: datetime | None
    session_hours: int
    fingerprint: str  # changes if past activity may resolve differently; see also `compute_fingerprint`
    key: PseudonymKey | None = None
    privacy_filter: PrivacyFilter = field(default_factory=PrivacyFilter)
    tombstones: Tombstones = field(default_factory=Tombstones)

    @classmethod
    def from_settings(cls, settings: Settings, cluster: Cluster | None = None) -> Self:
        key, privacy_filter = PseudonymKey.from_settings(settings), PrivacyFilter(tuple(settings.privacy.protected))
        try:
            organization = cls.load(settings.people, cluster)
        except InputError as error:  # redact names: it goes to the log and heartbeat, and has a location
            if key is None:
                raise
            raise InputError(re.sub(r"(?<!column )(?<!\w)(['\"])\S.*?\1(?!\w)", "(hidden)", str(error))) from None
        return replace(
            organization,
            key=key,
            privacy_filter=privacy_filter,
            tombstones=Tombstones.load(settings.data_dir, key, cluster),
        )

    @classmethod
    def load_offline(cls, settings: Settings) -> Self:
        """Load the organization, connecting to the cluster only if the directory is stored in an index."""
        in_cluster = settings.people.directory and settings.people.directory.index
        with Cluster(settings.elasticsearch) if in_cluster else nullcontext() as cluster:
            return cls.from_settings(settings, cluster)

    @property
    def without_pseudonyms(self) -> Self:
        """A copy that returns clear names. Pseudonymize them before storage, and audit before display."""
        return replace(self, key=None)

    def without_aliases(self) -> Self:
        resolver = self.resolver
        return replace(
            self,
            resolver=IdentityResolver(
                resolver.internal_domains,
                Aliases(resolver.internal_domains),
                resolver.ignored,
                resolver.configured_accounts,
            ),
        )

    @classmethod
    def load(cls, config: PeopleSettings, cluster: Cluster | None = None) -> Self:
        scope, entries = config.scope, read_directory(config, cluster)
        resolver = IdentityResolver.load(config, entries)
        # Logons of people out of scope are not stored, so their activity would be attributed to another user.
        default_hours = DEFAULT_SESSION_HOURS if scope.includes_everyone and not scope.unless else 0
        people = resolver.resolve_configured_accounts()
        attribute_history = AttributeHistory(entries, people, config)
        rules = config.model_dump(include={"time_zone": True, "ignore": True, "scope": {"since"}})
        qualified = sorted((account, person) for account, person in people.items() if account != person)
        changes = attribute_history.get_non_default_changes(RESOLVED_ATTRIBUTES).write_csv()
        return cls(
            resolver,
            attribute_history,
            datetime.combine(scope.since, time(), ZoneInfo(config.time_zone)) if scope.since else None,
            default_hours if config.session_hours is None else config.session_hours,
            _compute_digest(
                rules,
                sorted(resolver.internal_domains),
                resolver.ignored.built_in,
                resolver.aliases.list_mappings(),
                qualified,
                attribute_history.defaults,
                changes,
            ),
        )

    def add_attributes(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Add the directory attributes that were valid for each row's `person` at its `time`."""
        return self._display_attributes.join_as_of(rows.drop(PERSON_ATTRIBUTES, strict=False), PERSON_ATTRIBUTES)

    @cached_property
    def _display_attributes(self) -> AttributeHistory:
        return (
            self.attribute_history.with_rows(pseudonymize(self.attribute_history.rows, self.key))
            if self.key
            else self.attribute_history
        )

    def get_person_key(self, person: str) -> str:
        """Return the stored identifier of `person`: a token with pseudonyms on, otherwise `person` itself."""
        return self.key.tokenize("person", person) if self.key else person

    def resolve_account(self, raw_account: str, registry: pl.DataFrame) -> str | None:
        """Return the person key that `raw_account` has or would get. Use it for comparison, never for display."""
        activity = pl.DataFrame({"account": [raw_account.strip()], "activity": "logon", "time": datetime.now(UTC)})
        activity = pl.concat([ACTIVITY_SCHEMA.to_frame(), activity.with_columns(arrived="time")], how="diagonal")
        person = self.resolver.add_person(activity, registry)["person"][0]
        return self.get_person_key(person) if person else None

    def list_names(self, registry: pl.DataFrame) -> pl.DataFrame:
        """Return the name, domain and raw accounts of every person that `registry` can resolve to."""
        if self.key:
            pseudonymized = pseudonymize(self.without_pseudonyms.list_names(registry), self.key).sort("person")
            return pseudonymized.with_columns(
                name="person", domain=pl.lit(None, pl.String), accounts=pl.concat_list("person")
            )
        return build_name_table(self.resolver.get_identities(registry), registry)

    def find_person(self, raw_input: str, registry: pl.DataFrame) -> str:
        """Return the person key for `raw_input`: a name, an email address or any other form of an account."""
        if self.key and not PERSON_TOKEN_PATTERN.fullmatch(
            raw_input.strip().lower()
        ):  # same error for known and unknown names
            raise InputError("Pseudonyms are on, so give the person's token. `molehill unmask NAME --reason` shows it.")
        return find_person_by_name(self.list_names(registry), raw_input)

    def resolves_identically(self, registry: pl.DataFrame, subset: pl.DataFrame) -> bool:
        """Return True if the accounts in `subset` resolve to the same people without the rest of `registry`."""
        before, after = (self.resolver.get_identities(part).sort("account") for part in (registry, subset))
        return before.join(after, on="account", how="semi", maintain_order="left").equals(after)

    def compute_fingerprint(self, until: datetime, registry: pl.DataFrame) -> str:
        """Return a digest that changes only if activity that arrived before `until` may now resolve differently."""
        identities = self.resolver.get_identities(registry.filter(pl.col("arrived") < until)).sort("account")
        people = pl.concat([identities["person"], identities["later"]]).implode()
        changes = self.attribute_history.get_non_default_changes(RESOLVED_ATTRIBUTES).filter(
            pl.col("since") < until, pl.col("person").is_in(people)
        )
        known_identities = identities.with_columns(pl.when(pl.col("turn") < until).then(pl.col("turn", "later")))
        privacy_state = self.key and self.key.id, sorted(self.privacy_filter.destinations), self.tombstones.to_json()
        return _compute_digest(
            self.attribute_history.defaults,
            self.monitored_since,
            known_identities.write_csv(),
            changes.write_csv(),
            privacy_state,
        )


def _compute_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
