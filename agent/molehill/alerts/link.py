"""An alert's link into Kibana, within the length limit of `event.url`.

The alert's own query covers every profile, and is too long. The link covers only the sources that the person had.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from molehill.alerts.event_query import (
    build_discover_link,
    encode_query,
    generate_exclusions,
    get_space_url,
    match_host_only_events,
    restrict_to_period,
    select_activities,
)
from molehill.alerts.lucene import (
    any_of,
    match_accounts,
    match_actor,
    match_sources,
    minify_query,
    narrow_profiles,
    quote_phrase,
)
from molehill.config.models import KibanaSettings, PrivacySettings
from molehill.documents import TEXT_LIMITS, ReadOnlyDocument
from molehill.sources.profiles import FALLBACK_PROFILE, Profiles

LINK_LIMIT = TEXT_LIMITS["event.url"]
PERSON_DASHBOARD = "molehill-person"
PARTIAL_SOURCE_LIMIT = 4  # in a link that cannot cover all of them
LINK_ACTIVITY_COLUMNS = ("activity", "host", "hour")


class Link(NamedTuple):
    url: str
    is_exact: bool  # it finds what the alert's query finds in the person's sources


def build_link(
    kibana: KibanaSettings,
    alert: ReadOnlyDocument,
    accounts: Collection[str],
    profiles: Profiles,
    privacy: PrivacySettings,
    activity_rows: pl.DataFrame,
) -> Link | None:
    """Return the most precise link to the alert's events that fits, or else a link to the person's dashboard.

    `activity_rows` is the person's activity in the alert's period: LINK_ACTIVITY_COLUMNS and, if known, `source` and
    `inferred`. Every link to events applies `generate_exclusions`. Return None if `kibana.url` is not set.
    """
    if not kibana.url:
        return None
    for rank, query in enumerate(_generate_queries(alert, sorted(accounts), profiles, privacy, activity_rows)):
        if (url := build_discover_link(kibana, alert, minify_query(query))) and len(url) <= LINK_LIMIT:
            return Link(url, is_exact=rank == 0)
    return Link(build_dashboard_link(get_space_url(kibana), alert), is_exact=False)


def build_dashboard_link(space_url: str, alert: ReadOnlyDocument) -> str:
    """Return a link to the person's dashboard. If even their name does not fit, the analyst selects them there."""
    dashboard = f"{space_url}/app/dashboards#/view/{PERSON_DASHBOARD}"
    person = encode_query(f"molehill.person:{quote_phrase(alert['molehill'].get('person', '')[:LINK_LIMIT])}")
    link = f"{dashboard}?_g=(time:(from:'{alert['event']['start']}||-14d',to:now))&_a=({person})"
    return link if len(link) <= LINK_LIMIT else dashboard


def _generate_queries(
    alert: ReadOnlyDocument,
    accounts: list[str],
    profiles: Profiles,
    privacy: PrivacySettings,
    activity_rows: pl.DataFrame,
) -> Iterator[str]:
    """Yield for each scope the exact query, and then the one by `match_accounts`."""
    inferred = (
        activity_rows.filter(pl.col("inferred").fill_null(True)) if "inferred" in activity_rows else activity_rows
    )
    for activities, sources in _generate_scopes(alert, activity_rows):
        is_known = bool(sources)
        used_profiles = narrow_profiles(profiles, sources) if is_known else profiles
        source_clauses = [match_sources(used_profiles)] if is_known else []
        host_clause = match_host_only_events(
            alert, used_profiles, activities, inferred.select(LINK_ACTIVITY_COLUMNS).rows()
        )
        # Any source may have the category field of plain ECS.
        with_fallback = replace(
            used_profiles, by_name={FALLBACK_PROFILE: profiles.by_name[FALLBACK_PROFILE], **used_profiles.by_name}
        )
        excluded = [*generate_exclusions(with_fallback, activities, privacy)]
        for actor_matcher in (match_actor, match_accounts):
            actor = any_of([actor_matcher(used_profiles, activities, accounts), host_clause])
            yield restrict_to_period(alert, *source_clauses, actor, excluded=excluded)
        if not is_known:  # over all profiles, the clause for host-only events takes half of LINK_LIMIT
            yield restrict_to_period(alert, match_accounts(used_profiles, activities, accounts), excluded=excluded)


def _generate_scopes(alert: ReadOnlyDocument, activity_rows: pl.DataFrame) -> Iterator[tuple[set[str], list[str]]]:
    """Yield activities with their sources, which are empty if any is unknown.

    All reasons come first. The weakest are then dropped one by one, and last the main reason's least used sources.
    """
    reasons, rows = alert["molehill"]["reasons"], activity_rows.select(LINK_ACTIVITY_COLUMNS).unique().rows()
    for reason_count in range(len(reasons) or 1, 0, -1):
        activities = select_activities({"molehill": {"reasons": reasons[:reason_count]}}, rows)
        counts = Counter(
            activity_rows.filter(pl.col("activity").is_in(activities)).get_column("source", default=[None])
        )
        sources = [] if None in counts else sorted(counts, key=lambda source: (-counts[source], source))
        yield activities, sources
    for source_count in range(min(len(sources) - 1, PARTIAL_SOURCE_LIMIT), 0, -1):
        yield activities, sources[:source_count]
