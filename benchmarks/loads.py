"""Workloads for the speed benchmark: a stored history, and one hour of events in the server."""

from datetime import timedelta

import numpy as np
import polars as pl

from molehill.activity import ACTIVITY_SCHEMA, TIME_DTYPE, aggregate_by_quarter_hour
from molehill.elastic.bulk import index_documents
from molehill.identity.accounts import REGISTRY_SCHEMA, register_accounts
from molehill.storage.data_directory import DataDirectory

HOUR = timedelta(hours=1)
DATASETS_BY_ACTIVITY = {"web": "proxy.log", "file_access": "files.audit", "logon": "sso.log"}
ACTIVITY_PROBABILITIES = [0.8, 0.15, 0.05]
RUN_LENGTH = 20


def generate_page_views(rng, person_count, hour, view_count):
    """Return page views as in `yardstick load`: each is a run of events from one person to one site or share."""
    return pl.DataFrame(
        {
            "person_index": rng.integers(person_count, size=view_count),
            "site": rng.zipf(1.3, view_count) % 5000,
            "activity": pl.Series(list(DATASETS_BY_ACTIVITY)).gather(
                rng.choice(3, view_count, p=ACTIVITY_PROBABILITIES)
            ),
            "second": np.sort(rng.integers(3600, size=view_count)),
        }
    ).with_columns(
        time=pl.lit(hour, TIME_DTYPE) + pl.duration(seconds="second"),
        account=pl.format("person{}", "person_index"),
        host=pl.format("pc{}", "person_index"),
        source=pl.col("activity").replace_strict(DATASETS_BY_ACTIVITY),
    )


def store_history(data_dir, person_count, days, until, views_per_hour):
    """Store `days` days of activity. Each day, everybody is active in the nine hours ending with `until`'s hour."""
    rng, data_directory, registry = np.random.default_rng(1), DataDirectory(data_dir), REGISTRY_SCHEMA.to_frame()
    data_directory.initialize()
    hours = [
        until - timedelta(days=day, hours=hours_back) for day in range(days, -1, -1) for hours_back in range(8, -1, -1)
    ][:-1]
    targets = {"web": pl.format("site{}.example", "site"), "file_access": pl.format("/share/{}/1.docx", "site")}
    for hour in hours:
        activity = generate_page_views(rng, person_count, hour, person_count * views_per_hour).with_columns(
            target=pl.coalesce(pl.when(activity=kind).then(target) for kind, target in targets.items()),
            bytes=RUN_LENGTH * 750,
            count=RUN_LENGTH,
            inferred=False,
            arrived=hour,
        )
        activity = aggregate_by_quarter_hour(
            activity.match_to_schema(
                ACTIVITY_SCHEMA, missing_columns="insert", extra_columns="ignore", integer_cast="upcast"
            )
        )
        data_directory.activity_store.replace_hours("event.ingested", activity)
        registry = register_accounts(registry, activity) if len(registry) < person_count else registry
    data_directory.activity_store.write_registry(registry)
    data_directory.state_database.mark_hours_dirty(hours)


def load_hour(cluster, index, person_count, hour, event_count):
    """Index the events of `yardstick load` without the unread fields, so that ten million index quickly."""
    keywords = {"match_mapping_type": "string", "mapping": {"type": "keyword"}}
    settings = {"number_of_replicas": 0, "refresh_interval": -1}
    cluster.call_api(
        "PUT", f"/{index}", {"settings": settings, "mappings": {"dynamic_templates": [{"words": keywords}]}}
    )
    views = generate_page_views(np.random.default_rng(0), person_count, hour, event_count // RUN_LENGTH)
    category = pl.col("activity").replace_strict(
        dict(zip(DATASETS_BY_ACTIVITY, ["web", "file", "authentication"], strict=True))
    )
    timestamp, is_web = pl.col("time").dt.strftime("%Y-%m-%dT%H:%M:%SZ"), pl.col("activity") == "web"
    document = pl.struct(
        timestamp.alias("@timestamp"),
        event=pl.struct(
            category=category,
            type=pl.when(activity="logon").then(pl.lit("start")).otherwise(pl.lit("access")),
            dataset="source",
            outcome=pl.lit("success"),
            ingested=timestamp,
        ),
        user=pl.struct(name="account"),
        host=pl.struct(name="host"),
        url=pl.when(is_web).then(pl.struct(domain=pl.format("site{}.example", "site"))),
        http=pl.when(is_web).then(pl.struct(request=pl.struct(bytes=300 + pl.col("n") % 900))),
        file=pl.when(activity="file_access").then(
            pl.struct(path=pl.format("/share/{}/{}.docx", "site", pl.col("n") % 97))
        ),
    )
    for number, chunk in enumerate(views.iter_slices(10_000)):
        rows = chunk[np.arange(len(chunk)).repeat(RUN_LENGTH)].with_row_index("n", number * 10_000 * RUN_LENGTH)
        rows = rows.select(
            index=pl.lit(index), id=pl.col("n").cast(pl.String).str.zfill(9), json=document.struct.json_encode()
        )
        assert index_documents(cluster, rows, create=True).is_empty()
    cluster.call_api("POST", f"/{index}/_refresh")
