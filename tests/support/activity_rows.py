"""Builders of small activity tables, and helpers that pass them through filtering and identity resolution."""

from datetime import UTC, datetime, timedelta

import polars as pl

from molehill.activity import ACCEPTED, ACTIVITY_SCHEMA, ActivityBatch, aggregate_by_quarter_hour
from molehill.config.models import PeopleSettings
from molehill.identity.accounts import REGISTRY_SCHEMA, register_accounts
from molehill.identity.organization import Organization
from molehill.identity.resolution import filter_for_storage, resolve_activity

START = datetime(2025, 3, 3, tzinfo=UTC)
EMPTY_REGISTRY = REGISTRY_SCHEMA.to_frame()
EMPTY_ACTIVITY = ACTIVITY_SCHEMA.to_frame()


def load_organization(**config):
    return Organization.load(PeopleSettings(**config))


def make_activity(account, hour=0, activity="file_access", **overrides):
    time = hour if isinstance(hour, datetime) else START + timedelta(hours=hour)
    arrived = time.replace(minute=0, second=0, microsecond=0)
    defaults = {"bytes": 0, "count": 1, "source": "a", "inferred": False, "arrived": arrived}
    return {"time": time, "account": account, "activity": activity, **defaults, **overrides}


def make_table(activity_rows):
    return pl.DataFrame(activity_rows, ACTIVITY_SCHEMA)


def make_hourly_activity(*accounts):
    """Return one activity row for each of `accounts`, in consecutive hours."""
    return [make_activity(account, hour) for hour, account in enumerate(accounts)]


def filter_activity(organization, activity_rows, registry=EMPTY_REGISTRY, logons=EMPTY_ACTIVITY):
    """Return the batch that the ingest filter of `organization` makes of `activity_rows`."""
    activity = make_table(activity_rows)
    event_counts = activity.select("arrived", "source", outcome=pl.lit(ACCEPTED), events="count")
    return filter_for_storage(organization, ActivityBatch(activity, event_counts), registry, logons)


def count_outcomes(batch):
    return dict(batch.event_counts.group_by("outcome").agg(pl.col("events").sum()).iter_rows())


def filter_and_resolve(organization, activity_rows):
    stored = aggregate_by_quarter_hour(filter_activity(organization, activity_rows).activity)
    return resolve_activity(organization, stored, register_accounts(EMPTY_REGISTRY, stored)).sort(
        "time", "target", "source"
    )


def resolve_people(activity_rows, **config):
    """Return the person that each stored row resolves to, in time order."""
    return filter_and_resolve(load_organization(**config), activity_rows)["person"].to_list()
