"""Export a case as a directory: alerts, HTML page, source events and checksums for `sha256sum -c`."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from molehill.alerts.event_query import (
    LOGON_ACTIVITIES,
    build_event_queries,
    build_logon_queries,
    get_alert_activities,
    get_alert_period,
)
from molehill.atomic_write import write_private_text
from molehill.documents import Document
from molehill.elastic.client import Cluster, Json
from molehill.elastic.search import SOURCE_SEARCH_PARAMS, all_of, scroll_hits, to_millis
from molehill.errors import InputError
from molehill.investigation.records import CaseRepository
from molehill.investigation.render import render_case_page
from molehill.privacy.redaction import redact_fields
from molehill.sources.cluster.scope import SearchScope
from molehill.sources.flatten import flatten_events
from molehill.sources.normalize import normalize_events
from molehill.sources.profiles import load_configured_profiles
from molehill.url_categories.protected import strip_query_from_text

EVENTS_FILE, CHECKSUMS_FILE = "events.ndjson", "SHA256SUMS"


@contextmanager
def export_case(repository: CaseRepository, report: Document, output_directory: Path) -> Iterator[Document]:
    """Stage the export and yield its audit details. On normal exit, atomically move it to `output_directory`."""
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise InputError(f"{output_directory} already exists. Pass a new or empty directory.")
    output_directory = output_directory.resolve()
    output_directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".export-", dir=output_directory.parent) as temp_directory:
        (temp_path := Path(temp_directory, "case")).mkdir(0o700)
        write_private_text(temp_path / "case.json", json.dumps(report, indent=2) + "\n")
        write_private_text(temp_path / "case.html", render_case_page(report))
        if report["alerts"]:
            write_private_text(
                temp_path / "alerts.ndjson", "".join(json.dumps(alert) + "\n" for alert in report["alerts"])
            )
        event_count = (
            None
            if repository.settings.privacy.pseudonyms
            else _write_events(repository, report, temp_path / EVENTS_FILE)
        )
        write_private_text(
            temp_path / CHECKSUMS_FILE,
            "".join(f"{_compute_sha256(path)}  {path.name}\n" for path in sorted(temp_path.iterdir())),
        )
        yield {"events": event_count, "sha256": _compute_sha256(temp_path / CHECKSUMS_FILE)}
        temp_path.replace(output_directory)


def _compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_events(repository: CaseRepository, report: Document, path: Path) -> int:
    """Write the source events to `path` in time order and return their count.

    They are sorted locally, because a server cannot sort across indices that map the timestamp differently.
    """
    with Cluster(repository.settings.elasticsearch) as cluster:
        timed_hits = sorted(_fetch_source_events(cluster, repository, report), key=itemgetter(0))
    documents = ({key: hit.get(key) for key in ("_index", "_id", "_source")} for _, hit in timed_hits)
    write_private_text(path, "".join(json.dumps(hit) + "\n" for hit in documents))
    return len(timed_hits)


def _fetch_source_events(
    cluster: Cluster, repository: CaseRepository, report: Document
) -> Iterator[tuple[datetime, Json]]:
    """Yield the time and redacted hit of each source event in the report's period.

    Hits are normalized and filtered again, because a query cannot distinguish all activity types.
    """
    period, profiles = report["period"], load_configured_profiles(repository.settings)
    stub_alert = {"event": period, "molehill": {"reasons": [{"signal": name} for name in period["signals"]]}}
    accounts = repository.alert_builder.list_accounts(report["person"], datetime.fromisoformat(period["end"]))
    activity_rows = [
        (row["activity"], row["host"] if row["inferred"] else None, datetime.fromisoformat(row["hour"]))
        for row in report["activity"]
    ]
    activities = [*get_alert_activities(stub_alert), *LOGON_ACTIVITIES]
    searches = [
        (query, activities)
        for query in build_event_queries(stub_alert, accounts, profiles, repository.settings.privacy, activity_rows)
    ]
    searches += [(query, [*LOGON_ACTIVITIES]) for query in build_logon_queries(stub_alert, accounts, profiles)]
    protected, seen_ids = repository.aggregator.organization.privacy_filter, set()
    scope = SearchScope(cluster, repository.settings.indices, repository.settings.reading.include_frozen)
    time_filter = scope.match_period(*map(to_millis, get_alert_period(stub_alert)))
    for query, query_activities in searches:
        is_relevant = pl.col("account").is_in(accounts).fill_null(True) & pl.col("activity").is_in(query_activities)
        body = {
            "query": all_of(time_filter, {"query_string": {"query": query, "lenient": True}}),
            "_source": repository.alert_builder.profiles.fields,  # these exclude subject, body and page text
        }
        for hits in scroll_hits(cluster, repository.settings.indices, body, SOURCE_SEARCH_PARAMS):
            events = flatten_events([hit.get("_source", {}) for hit in hits], profiles.fields)
            # Normalization preserves `count`, so that column can carry each hit's 1-based index.
            activity = normalize_events(events.with_row_index("_count", 1), profiles).activity
            for hit_number, time in (
                protected.filter_activity(activity).filter(is_relevant).select("count", "time").sort("count").rows()
            ):
                hit = hits[hit_number - 1]
                if (hit["_index"], hit["_id"]) not in seen_ids and not (
                    protected.destinations and protected.mention_pattern.search(json.dumps(hit))
                ):
                    seen_ids.add((hit["_index"], hit["_id"]))
                    yield time, hit | {"_source": _strip_queries(hit["_source"])}


def _strip_queries(event: Json) -> Json:
    """Remove the query of every URL. Only the `url` fields may hold a relative one, which looks like a file path."""
    return {
        name: redact_fields(value, partial(strip_query_from_text, is_path=name.partition(".")[0] != "url"), f".{name}")
        for name, value in event.items()
    }
