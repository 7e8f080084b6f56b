"""Build the Lucene query that finds an alert's source events, without those that are unrelated or protected."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from urllib.parse import quote

from molehill.activity import ACTIVITY_TYPES
from molehill.alerts.lucene import (
    Query,
    all_of,
    any_of,
    get_host_attributed_activities,
    match_activities,
    match_actor,
    match_anonymous_events,
    match_terms,
    match_time_range,
    translate_glob,
)
from molehill.config.models import KibanaSettings, PrivacySettings
from molehill.documents import KEYWORD_LIMIT, ReadOnlyDocument
from molehill.signals.catalog import SIGNALS
from molehill.sources.profiles import FALLBACK_PROFILE, Profile, Profiles
from molehill.times import HOUR
from molehill.url_categories.protected import TRANSFER_ACTIVITIES

URL_FIELDS = ("url.domain", "url.full", "url.original")
RECIPIENT_FIELDS = ("email.to.address", "email.cc.address", "email.bcc.address")
NON_WEB_CATEGORIES = ("authentication", "session", "file", "email", "iam")
# Stems of the most common protected URL categories. Lucene regexes have no word boundaries.
PROTECTED_STEMS = (
    "health|medic|pharmac|abortion|sex ed|counsel|self harm|suicide|union|advocacy|religio|spiritual|belief"
)
MAX_PATTERN_LENGTH = 900  # characters; the server's limit is 1,000

DATA_VIEW = "molehill-events"
PERSONAL_ACTIVITIES = {"web", "email_sent", "email_read", "email_rule"}
LOGON_ACTIVITIES = ("logon", "logoff")
HOST_LIMIT = 255  # the longest DNS name
MAX_QUERY_LENGTH = 30_000  # OpenSearch takes 32,000 characters
MAX_HOST_INTERVALS = 24  # the server limits the number of clauses

ActivityKey = tuple[str, str | None, datetime]  # activity, host and hour


def generate_exclusions(profiles: Profiles, activities: Collection[str], privacy: PrivacySettings) -> Iterator[Query]:
    """Yield the clauses to exclude. Selecting sources is not enough: plain ECS has all activities in one source."""
    relevant_profiles = [
        p for p in profiles if p.name != FALLBACK_PROFILE and any(rule.activity in activities for rule in p.rules)
    ]
    has_web, has_email = "web" in activities, not {"email_sent", "email_read", "email_rule"}.isdisjoint(activities)
    has_transfers = not TRANSFER_ACTIVITIES.isdisjoint(activities)
    domain_patterns = [rf"/(.*[.\/@])?({names})([\/:?].*)?/" for names in _build_alternations(privacy.protected)]
    categories = [*PROTECTED_STEMS.split("|"), "whistle", *privacy.protected_categories]
    category_patterns = [f"/.*({names}).*/" for names in _build_alternations(categories, allow_capitals=True)]
    category_patterns.append("/(.*[^a-zA-Z])?[Ll](egal|aw)([^a-z].*)?/")  # not illegal
    yield from (
        match_terms(field, category_patterns)
        for field in _get_category_fields(profiles if has_web else relevant_profiles)
    )
    if has_web or has_transfers:
        yield from (match_terms(field, domain_patterns) for field in (*URL_FIELDS, "destination.domain"))
    if has_email or has_transfers:
        yield from (match_terms(field, domain_patterns) for field in RECIPIENT_FIELDS)
    if not has_web:
        yield _match_unrelated_events(
            URL_FIELDS, relevant_profiles, activities, match_terms("event.category", NON_WEB_CATEGORIES)
        )
        yield from (match_activities(profile, {"web"}, activities) for profile in relevant_profiles)
    if not has_email:
        yield _match_unrelated_events(RECIPIENT_FIELDS, relevant_profiles, activities)
        yield from (
            match_activities(profile, {"email_sent", "email_read"}, activities) for profile in relevant_profiles
        )


def _match_unrelated_events(
    fields: Collection[str], relevant_profiles: list[Profile], activities: Collection[str], *exemptions: Query
) -> Query:
    """Match events with one of `fields`, unless their dataset, action or `exemptions` suggest one of `activities`."""
    modules = sorted(
        {name.split(".")[0].rstrip("*") for p in relevant_profiles for name in p.spec.datasets if name.islower()}
    )
    related = [
        match_terms(r"\*.dataset", (translate_glob(f"{name}*") for name in modules)),
        match_terms("event.action", sorted(activities)),
    ]
    return all_of(any_of(f"{field}:*" for field in fields), exclude=[*related, *exemptions])


def _get_category_fields(profiles: Iterable[Profile]) -> list[str]:
    """Return the fields in which `profiles` find the URL category of a web event."""
    web_rules = [rule for profile in profiles for rule in profile.rules if rule.activity == "web"]
    return sorted({field for rule in web_rules for value in rule.detail for field in value.fields})


def _build_alternations(texts: Collection[str], *, allow_capitals: bool = False) -> list[str]:
    """Escape `texts` and join them into regex alternations of about MAX_PATTERN_LENGTH characters at most.

    Lucene regexes cannot ignore case, so `allow_capitals` matches each word's first letter in both cases.
    """
    patterns = [""]
    for text in texts:
        pattern = re.sub(r"\W", r"\\\g<0>", text.replace("\\", ""))
        if allow_capitals:
            pattern = re.sub(r"\b[^\W\d_]", lambda first: f"[{first[0].upper()}{first[0].lower()}]", pattern)
        if len(patterns[-1]) + len(pattern) > MAX_PATTERN_LENGTH:
            patterns.append("")
        patterns[-1] += f"|{pattern}"
    return [pattern[1:] for pattern in patterns if pattern]


def get_alert_period(alert: ReadOnlyDocument) -> tuple[datetime, datetime]:
    return datetime.fromisoformat(alert["event"]["start"]), datetime.fromisoformat(alert["event"]["end"])


def get_alert_activities(alert: ReadOnlyDocument) -> set[str]:
    """Return the activities of all signals in the families of the alert's reasons.

    A copy to USB thus includes the device connection, whichever signal got the share. PERSONAL_ACTIVITIES are
    included only for a signal on that one activity: an unusual hour does not justify showing browsing or mail.
    """
    signal_names = {reason["signal"] for reason in alert["molehill"]["reasons"]}
    families = {signal.family for signal in SIGNALS.values() if signal.name in signal_names}
    activity_sets = [signal.of for signal in SIGNALS.values() if signal.family in families]
    activities = {
        activity
        for names in activity_sets
        for activity in names
        if len(names) == 1 or activity not in PERSONAL_ACTIVITIES
    }
    return activities or set(ACTIVITY_TYPES) - PERSONAL_ACTIVITIES


def select_activities(alert: ReadOnlyDocument, activity_keys: Collection[ActivityKey]) -> set[str]:
    """Return the activities behind the alert's reasons, narrowed to those in the person's `activity_keys`."""
    activities = get_alert_activities(alert)
    performed = activities & {activity for activity, _, _ in activity_keys}
    return performed if performed and alert["molehill"]["reasons"] else activities


def build_event_queries(
    alert: ReadOnlyDocument,
    accounts: Collection[str],
    profiles: Profiles,
    privacy: PrivacySettings,
    activity_keys: Collection[ActivityKey] = (),
) -> list[str]:
    """Return Lucene queries for an alert's events. There is only one unless `accounts` is very long.

    `accounts` are the person's plaintext account names. `activity_keys` narrows the queries to the sources of those
    activities, and makes the first query also match events without a user, on the person's hosts and hours.
    """
    activities = select_activities(alert, activity_keys)
    host_clause = match_host_only_events(alert, profiles, activities, activity_keys)
    return _split_queries(
        alert, accounts, profiles, activities, host_clause, [*generate_exclusions(profiles, activities, privacy)]
    )


def build_logon_queries(alert: ReadOnlyDocument, accounts: Collection[str], profiles: Profiles) -> list[str]:
    """Return queries for the person's events in every source that can hold logons. The caller filters the hits."""
    return _split_queries(alert, accounts, profiles, LOGON_ACTIVITIES, None, [])


def match_host_only_events(
    alert: ReadOnlyDocument, profiles: Profiles, activities: set[str], activity_keys: Collection[ActivityKey]
) -> Query:
    """Match events that have a host but no user, for the hosts and hours of `activity_keys` in the alert's period."""
    (start, end), host_only = get_alert_period(alert), activities & get_host_attributed_activities(profiles)
    host_hours = {
        (host, hour)
        for activity, host, hour in activity_keys
        if host and len(host) <= HOST_LIMIT and activity in host_only and start <= hour < end
    }
    return match_anonymous_events(profiles, host_only, _match_host_intervals(host_hours))


def restrict_to_period(alert: ReadOnlyDocument, *required: Query, excluded: Collection[Query]) -> str:
    """Return the whole query for events in the alert's period that match all `required` and none `excluded`."""
    query = all_of(match_time_range(*get_alert_period(alert)), *required, exclude=["event.module:molehill", *excluded])
    return (query or "(NOT *:*)")[1:-1]


def _split_queries(
    alert: ReadOnlyDocument,
    accounts: Collection[str],
    profiles: Profiles,
    activities: Collection[str],
    host_clause: Query,
    excluded: Collection[Query],
) -> list[str]:
    """Bisect `accounts` until each query fits MAX_QUERY_LENGTH. Skip names too long for a keyword field to index."""
    searchable = sorted(account for account in accounts if len(account) <= KEYWORD_LIMIT)
    query = restrict_to_period(
        alert, any_of([match_actor(profiles, activities, searchable), host_clause]), excluded=excluded
    )
    if len(query) <= MAX_QUERY_LENGTH or (half := len(searchable) // 2) == 0:
        return [query]
    halves = (searchable[:half], host_clause), (searchable[half:], None)
    return [
        subquery
        for part, hosts in halves
        for subquery in _split_queries(alert, part, profiles, activities, hosts, excluded)
    ]


def _match_host_intervals(host_hours: set[tuple[str, datetime]]) -> dict[str, Query]:
    """Return a time clause per host, merging consecutive `host_hours`. Keep the latest MAX_HOST_INTERVALS."""
    intervals = defaultdict(list)
    for start, host in sorted((hour, host) for host, hour in host_hours if (host, hour - HOUR) not in host_hours)[
        -MAX_HOST_INTERVALS:
    ]:
        end = start
        while (host, end) in host_hours:
            end += HOUR
        intervals[host].append(match_time_range(start, end))
    return {host: any_of(clauses) for host, clauses in intervals.items()}


def build_discover_link(kibana: KibanaSettings, alert: ReadOnlyDocument, query: str) -> str | None:
    """Return a link, of any length, that opens `query` in Discover over the alert's period."""
    if not kibana.url:
        return None
    time_state = f"_g=(time:(from:'{alert['event']['start']}',to:'{alert['event']['end']}'))"
    return f"{get_space_url(kibana)}/app/discover#/?{time_state}&_a=(index:'{DATA_VIEW}',{encode_query(query)})"


def get_space_url(kibana: KibanaSettings) -> str:
    return str(kibana.url).rstrip("/") + ("" if kibana.space == "default" else f"/s/{kibana.space}")


def encode_query(query: str) -> str:
    """Return the query as Kibana's Rison state, where `!` escapes. It follows the `#`, so no proxy logs the names."""
    text = quote(query.replace("!", "!!").replace("'", "!'"), safe=":@*/()[]|")
    return f"query:(language:lucene,query:'{text}')"
