"""Re-identification: resolve a token or alert to names, or a name to its token. Each lookup is audited first."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import cast

import polars as pl

from molehill.alerts.event_query import build_event_queries, get_alert_period
from molehill.alerts.link import LINK_ACTIVITY_COLUMNS, build_link
from molehill.config import Settings
from molehill.crypto.keys import ENTITY_TOKEN_PATTERN, NAME_TOKEN_PATTERN, PERSON_TOKEN_PATTERN, PseudonymKey
from molehill.documents import AlertDocument
from molehill.elastic.client import Cluster
from molehill.elastic.indices import ALERTS_INDEX
from molehill.elastic.search import search_documents
from molehill.errors import InputError
from molehill.feedback.audit import Decision
from molehill.identity.organization import Organization
from molehill.identity.resolution import resolve_activity
from molehill.signals.windows import aggregate_windows
from molehill.sources.profiles import load_profiles
from molehill.storage.data_directory import DataDirectory
from molehill.times import DAY, iter_dates

UNMASK_ACTION = "unmask"
ALERT_ID_PATTERN = re.compile(r"[0-9a-f]{24}")

LookupResult = list[tuple[str, str]]  # (token or label, plaintext) pairs


def reidentify(settings: Settings, data_directory: DataDirectory, raw_input: str, reason: str) -> LookupResult:
    """Look up `raw_input`, a token, alert id or name, and record the lookup in the audit trail.

    An empty result is recorded too, since it reveals who is not monitored.
    """
    if data_directory.key is None:
        raise InputError("Pseudonyms are off, so there is nothing to unmask.")
    if not data_directory.state_database.path.exists():
        raise InputError(f"{data_directory.path} holds no history yet. Run `molehill run` first.")
    reidentifier = Reidentifier(settings, data_directory, data_directory.key, Organization.load_offline(settings))
    requested = raw_input.strip().lower()
    if PERSON_TOKEN_PATTERN.fullmatch(requested):
        lookup_kind, subjects, result = "person", [requested], reidentifier.resolve_people([requested])
    elif ENTITY_TOKEN_PATTERN.fullmatch(requested):
        lookup_kind = "place"
        subjects = [requested]
        result = reidentifier.resolve_entities({requested}, reversed(data_directory.activity_store.list_days()))
    elif NAME_TOKEN_PATTERN.fullmatch(requested):
        lookup_kind = "mention"
        subjects = [requested]
        result = [(requested, name)] if (name := data_directory.key.decrypt_name(requested)) else []
    elif ALERT_ID_PATTERN.fullmatch(requested):
        alert = reidentifier.find_alert(requested)
        lookup_kind, subjects = "alert", [requested, *(sorted(set(PERSON_TOKEN_PATTERN.findall(json.dumps(alert)))))]
        result = list(reidentifier.resolve_alert(alert)) if alert else []
    else:
        result = reidentifier.find_tokens(requested)
        lookup_kind, subjects = "name", [token for token, _ in result]
    Decision(UNMASK_ACTION, subjects, reason, {"asked": lookup_kind, "known": bool(result)}).record(data_directory)
    return result


@dataclass(frozen=True)
class Reidentifier:
    settings: Settings
    data_directory: DataDirectory
    key: PseudonymKey
    organization: Organization

    @cached_property
    def registry(self) -> pl.DataFrame:
        return self.data_directory.activity_store.read_registry()

    @cached_property
    def names(self) -> pl.DataFrame:
        names = self.organization.without_pseudonyms.list_names(self.registry)
        return names.with_columns(token=self.key.tokenize_series("person", names["person"]))

    def resolve_people(self, tokens: Iterable[str]) -> LookupResult:
        """Resolve person `tokens` to accounts. For people no longer in the registry, only `find_tokens` works."""
        rows = self.names.filter(pl.col("token").is_in(list(tokens))).select("token", "person", "accounts").rows()
        return [(token, f"{person} (accounts: {', '.join(accounts)})") for token, person, accounts in rows]

    def find_tokens(self, raw_input: str) -> LookupResult:
        """Return the tokens of the people whose name or account is `raw_input`."""
        try:
            return self.resolve_people(
                [
                    self.organization.get_person_key(
                        self.organization.without_pseudonyms.find_person(raw_input, self.registry)
                    )
                ]
            )
        except InputError:
            if namesakes := self.resolve_people(self.names.filter(name=raw_input)["token"]):
                return namesakes
        token = self.organization.resolve_account(raw_input, self.registry)
        return [(token, f"{raw_input}, who has no stored activity")] if token else []

    def resolve_entities(
        self, tokens: set[str], days: Iterable[date], accounts: list[str] | None = None
    ) -> LookupResult:
        """Resolve host and entity `tokens` by hashing the stored activity of `days`: there is no reverse index."""
        resolved: dict[str, str] = {}
        for day in days:
            if resolved.keys() >= tokens:
                break
            activity_rows = self._read_activity(day, accounts)
            visits = aggregate_windows(activity_rows, self.settings.people.domains, self.settings.files).visits
            # Release 0.1.0 made the token of a host from its spelling in the event.
            hosts = pl.concat(
                [
                    activity_rows["host"],
                    self.data_directory.activity_store.scan(day).select("host").unique().collect()["host"],
                ]
            )
            for kind, texts in (("host", hosts), ("place", pl.concat([activity_rows["target"], visits["place"]]))):
                texts = texts.drop_nulls().unique()
                resolved |= {
                    token: plaintext
                    for token, plaintext in zip(self.key.tokenize_series(kind, texts), texts, strict=True)
                    if token in tokens
                }
        return sorted(resolved.items())

    def find_alert(self, alert_id: str) -> AlertDocument | None:
        """Find `alert_id` in the state database, else in the cluster, which retains alerts longer."""
        matches = [
            alert
            for alert in self.data_directory.state_database.get_prior_alerts(shadow=True)
            if alert["event"]["id"] == alert_id
        ]
        if not matches and (self.settings.elasticsearch.url or self.settings.elasticsearch.cloud_id):
            with Cluster(self.settings.elasticsearch) as cluster:
                matches = cast(
                    list[AlertDocument], search_documents(cluster, ALERTS_INDEX, {"ids": {"values": [alert_id]}})
                )
        return matches[0] if matches else None

    def resolve_alert(self, alert: AlertDocument) -> Iterator[tuple[str, str]]:
        """Yield the plaintext of each token in `alert`, then its event queries and Kibana link."""
        text, person, (start, end) = json.dumps(alert), alert["molehill"]["person"], get_alert_period(alert)
        if not (spellings := self.names.filter(token=person)["accounts"].to_list()):
            return
        accounts, days = spellings[0], list(iter_dates(start.date(), end.date() + DAY))
        yield from self.resolve_people([person])
        yield from self.resolve_people(set(PERSON_TOKEN_PATTERN.findall(text)) - {person})
        yield from self.resolve_entities(set(ENTITY_TOKEN_PATTERN.findall(text)), days, accounts)
        activity_rows = pl.concat(self._read_activity(day, accounts) for day in days)
        activity_rows = activity_rows.with_columns(hour=pl.col("time").dt.truncate("1h"))
        activity_keys = activity_rows.select(LINK_ACTIVITY_COLUMNS).unique().rows()
        profiles = load_profiles(self.settings.reading.profiles)
        for query in build_event_queries(alert, accounts, profiles, self.settings.privacy, activity_keys):
            yield "query", query
        alert_activity = activity_rows.filter(pl.col("hour").is_between(start, end, "left"))
        if link := build_link(self.settings.kibana, alert, accounts, profiles, self.settings.privacy, alert_activity):
            yield "link", link.url

    def _read_activity(self, day: date, accounts: list[str] | None) -> pl.DataFrame:
        is_selected = pl.lit(True) if accounts is None else pl.col("account").is_in(accounts)
        return resolve_activity(
            self.organization.without_pseudonyms,
            self.data_directory.activity_store.scan(day).filter(is_selected).collect(),
            self.registry,
        )
