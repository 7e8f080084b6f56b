"""Apply an `Organization` to activity: filter it for storage, and resolve stored rows to people."""

import polars as pl

from molehill.activity import ACCEPTED, ACTIVITY_SCHEMA, EVENT_COUNTS_SCHEMA, TIME_DTYPE, ActivityBatch
from molehill.identity.accounts import UNVERIFIED_ACTIVITIES, find_first_evidence, normalize_hosts, register_accounts
from molehill.identity.attribution import attribute_by_session, deduplicate_across_sources
from molehill.identity.organization import Organization
from molehill.identity.pseudonyms import pseudonymize_activity
from molehill.sources.lengths import limit_lengths

UNATTRIBUTED = "no account, and no sole user of the host"
OUT_OF_SCOPE = "person out of scope"
BEFORE_SCOPE_START = "before people.scope.since"


def filter_for_storage(
    organization: Organization, batch: ActivityBatch, registry: pl.DataFrame, logons: pl.DataFrame
) -> ActivityBatch:
    """Return the part of `batch` that may be stored. `logons` is the stored activity of the preceding day."""
    activity = organization.tombstones.redact_targets(organization.privacy_filter.filter_activity(batch.activity))
    registry = register_accounts(registry, activity)
    if activity["account"].has_nulls() and organization.session_hours:
        session_events = pl.concat([logons.select(ACTIVITY_SCHEMA.names()), activity]).filter(
            pl.col("activity").is_in(["logon", "logoff"]), ~pl.col("inferred")
        )
        session_events = organization.resolver.add_person(session_events, registry).drop_nulls("person")
        activity = attribute_by_session(activity, session_events, organization.session_hours)
    rows = _add_drop_reason(organization, activity, registry)
    dropped_counts = (
        rows.drop_nulls("reason").group_by("arrived", "source", outcome="reason").agg(events=pl.col("count").sum())
    )
    accepted_corrections = dropped_counts.with_columns(-pl.col("events"), outcome=pl.lit(ACCEPTED))
    retained = _drop_rejected_rows(rows).select(ACTIVITY_SCHEMA.names())
    return ActivityBatch.concat(
        [
            ActivityBatch(
                retained,
                pl.concat(
                    [batch.event_counts.select(EVENT_COUNTS_SCHEMA.names()), dropped_counts, accepted_corrections]
                ),
            )
        ]
    )


def resolve_activity(
    organization: Organization, activity: pl.DataFrame, registry: pl.DataFrame, *, include_unverified: bool = False
) -> pl.DataFrame:
    """Add `person` and `zone` to stored `activity` under the current config, and deduplicate across sources."""
    retained = _drop_rejected_rows(
        _add_drop_reason(organization, organization.privacy_filter.filter_activity(activity), registry)
    )
    retained = retained if include_unverified else _drop_unverified_accounts(organization, retained, registry)
    retained = normalize_hosts(limit_lengths(retained))  # release 0.1.0 stored text of any length
    return pseudonymize_activity(
        organization.attribute_history.join_as_of(deduplicate_across_sources(retained), ["zone"]), organization.key
    )


def _add_drop_reason(organization: Organization, activity: pl.DataFrame, registry: pl.DataFrame) -> pl.DataFrame:
    """Add `person`, and the `reason` to drop each row, which is null for rows to keep."""
    rows = organization.attribute_history.join_as_of(
        organization.resolver.add_person(activity, registry), ["monitored"]
    )
    conditions = {
        UNATTRIBUTED: pl.col("account").is_null(),
        OUT_OF_SCOPE: ~pl.col("monitored") | organization.tombstones.match_erased_rows(rows),
        BEFORE_SCOPE_START: pl.col("time") < pl.lit(organization.monitored_since).cast(TIME_DTYPE),
    }
    identity_reason = pl.when(pl.col("person").is_null()).then("reason")
    reason = pl.coalesce(
        identity_reason, *(pl.when(condition).then(pl.lit(label)) for label, condition in conditions.items())
    )
    return rows.with_columns(reason).drop("monitored")


def _drop_unverified_accounts(
    organization: Organization, resolved: pl.DataFrame, registry: pl.DataFrame
) -> pl.DataFrame:
    """Drop unverified activity from before the first evidence that its account exists: any name can be typed."""
    latest = registry.with_columns(pl.col("arrived").max())  # an account may have been reassigned since
    evidence = find_first_evidence(organization.resolver.add_person(pl.concat([registry, latest]), registry))
    verified_since = pl.col("person").replace_strict(
        evidence["person"], evidence["hour"], default=None, return_dtype=TIME_DTYPE
    )
    return resolved.filter(
        ~pl.col("activity").is_in(["logon_failed", *UNVERIFIED_ACTIVITIES]) | (pl.col("time") >= verified_since)
    )


def _drop_rejected_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Drop the rows that have a `reason`. The filter is skipped if there are none, as it would copy every row."""
    return (rows.filter(pl.col("reason").is_null()) if rows["reason"].count() else rows).drop("reason")
