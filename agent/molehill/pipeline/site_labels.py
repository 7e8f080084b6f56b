"""Between ingest and scoring, classify the queued sites and update the labels of stored visits."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import date, datetime, timedelta

import polars as pl
import structlog

from molehill.activity import aggregate_by_quarter_hour
from molehill.alerts.notices import build_notice
from molehill.config import Settings
from molehill.elastic.indices import HEALTH_INDEX
from molehill.storage.data_directory import DataDirectory
from molehill.storage.metadata import MetadataKey
from molehill.url_categories.categories import JOB_SEARCH, OTHER
from molehill.url_categories.classifier import UrlClassifier, apply_site_labels, select_unlabeled_visits

MAX_CACHED_LABELS = 2_000_000  # the oldest are evicted first
MIN_BASELINE_DAYS = 3  # a site visited on fewer days barely affects a baseline

log = structlog.get_logger()


@dataclass(frozen=True)
class LabelingResult:
    warnings: tuple[str, ...] = ()
    changes_history: bool = False  # the fingerprint was cleared, so the baselines must be rebuilt before scoring


def label_stored_visits(settings: Settings, data_directory: DataDirectory, now: datetime) -> LabelingResult:
    """Classify queued sites and relabel stored visits.

    It is safe to interrupt and run again. The caller holds the data directory's lock.
    """
    classifier = UrlClassifier(settings.sites, data_directory.path, True, settings.privacy, data_directory.key)
    apply_site_settings(classifier, data_directory)
    if not settings.sites.has_model:
        return LabelingResult()
    cache, days = classifier.cache, data_directory.activity_store.list_days()
    queued = cache.read("waiting").filter(pl.col("day").is_in(days))
    site_labels = classifier.get_labels(queued, "target").drop_nulls("label")
    relabeled = queued.join(site_labels.filter(pl.col("label") != OTHER), on="target", how="semi")
    rewrite_labels(data_directory, relabeled["day"].unique(), lambda activity: apply_site_labels(activity, site_labels))
    historical = relabeled.filter(pl.col("day") < (now - timedelta(hours=settings.late_hours)).date())
    frequent = historical.filter(pl.col("day").n_unique().over("target") >= MIN_BASELINE_DAYS)
    if changes_history := bool(len(frequent) and data_directory.state_database.checkpoint.fingerprint):
        # Against baselines built without these labels, routine visits would be anomalous.
        data_directory.state_database.invalidate_derived_tables()

    requested, deferred = cache.read("asked"), cache.read("passed")
    if requested["label"].count():
        labels = pl.concat([cache.read("labels"), requested.select("key", "label").drop_nulls()])
        cache.replace("labels", labels.unique("key", maintain_order=True).tail(MAX_CACHED_LABELS))
    queued = queued.join(site_labels, on="target", how="anti").group_by("target", "day").agg(pl.col("count").sum())
    cache.replace("waiting", queued)
    cache.replace("asked")
    cache.replace("passed")

    log.info(
        "sites labelled",
        labelled=requested["label"].count(),
        unusable_replies=len(requested.filter(pl.col("label").is_null(), pl.col("fault").is_null())),
        sites_waiting=queued["target"].n_unique(),
        pages_not_reached=deferred["key"].n_unique(),
    )
    for error in requested["fault"].drop_nulls().head(1):
        message = f"{error}. Sites waiting: {queued['target'].n_unique():,}."
        log.warning(message)
        data_directory.outbox.enqueue(HEALTH_INDEX, [build_notice("site_labelling", f"{now:%Y%m%d}", now, message)])
        return LabelingResult((message,), changes_history)
    return LabelingResult((), changes_history)


def apply_site_settings(classifier: UrlClassifier, data_directory: DataDirectory) -> None:
    """Queue all stored sites if the model changed, and erase job-search labels if `job_search` was disabled."""
    settings = classifier.settings
    before = data_directory.state_database.get_metadata(MetadataKey.SITE_SETTINGS) or {"model": None, JOB_SEARCH: False}
    current = {
        "model": classifier.cache.directory.name if settings.has_model else None,
        JOB_SEARCH: settings.job_search,
    }
    if current == before:
        return
    classifier.cache.delete_stale_caches(include_current=not settings.has_model)
    if before[JOB_SEARCH] and not settings.job_search:
        is_job = (pl.col("activity") == "web") & pl.col("detail").eq_missing(JOB_SEARCH)
        erased = pl.when(is_job).then(pl.lit(OTHER)).otherwise("detail").alias("detail")
        rewrite_labels(
            data_directory, data_directory.activity_store.list_days(), lambda activity: activity.with_columns(erased)
        )
    if settings.has_model:
        classifier.cache.replace("waiting")
        for day in data_directory.activity_store.list_days():
            classifier.enqueue_sites(
                select_unlabeled_visits(data_directory.activity_store.scan(day).filter(activity="web").collect())
            )
    data_directory.state_database.set_metadata(MetadataKey.SITE_SETTINGS, current)


def rewrite_labels(
    data_directory: DataDirectory, days: Iterable[date], transform: Callable[[pl.DataFrame], pl.DataFrame]
) -> None:
    """Apply `transform` to the files of `days`, and mark the hours with changed labels as dirty."""
    for path in [path for day in days for path in data_directory.activity_store.list_files(day)]:
        before = data_directory.activity_store.codec.read(path)
        after = transform(before)
        if len(times := before["time"].filter(before["detail"].ne_missing(after["detail"]))):
            data_directory.state_database.mark_hours_dirty(times.dt.truncate("1h").unique())
            data_directory.activity_store.replace_hours(path.stem.partition("-")[2], aggregate_by_quarter_hour(after))
