"""Assign a category to each visited site, from the proxy's category, the config, the cache or a model."""

import time
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import polars as pl
import structlog

from molehill.config import Settings
from molehill.config.models import PrivacySettings, SiteSettings
from molehill.crypto.keys import PseudonymKey
from molehill.errors import MolehillError
from molehill.url_categories.cache import CACHE_SCHEMAS, LabelCache, compute_cache_keys
from molehill.url_categories.categories import OTHER, PAGE_COLUMN, PATH_FIELDS, is_dns_name, map_categories_to_labels
from molehill.url_categories.embedding_model import EmbeddingModel
from molehill.url_categories.llm_client import LlmClient
from molehill.url_categories.protected import PROTECTED_LABEL, PrivacyFilter

# A model that is too small gives every site the same label, although its responses are well-formed.
VALIDATION_SITES = {
    "weather-forecast.example": "other",
    "upload-and-share-files.example": "file_sharing",
    "keylogger-and-hacking-tools.example": "hacking_tools",
    "football-news.example": "other",
}

CLASSIFY_BATCH_SIZE = 100  # after each batch, results are saved and the budget shared by all tasks is checked

log = structlog.get_logger()


def load_model(settings: SiteSettings) -> Callable[[str], str | None]:
    model = LlmClient(settings) if settings.url else EmbeddingModel(settings)
    for site, expected in VALIDATION_SITES.items():
        if (label := model.classify(site)) != expected:
            actual = label or "no label"
            raise MolehillError(
                f"it gave {actual} for the invented site {site}, and not {expected}. Use a better model"
            )
    return model.classify


class UrlClassifier:
    """Labels web visits. It is pickled with the profiles for Spark executors, which reload the cache.

    The agent's classifier is `persistent`: it writes to the cache, observes the per-cycle budget, and queues new sites
    so that they can be ranked over the whole cycle. Any other classifies at once, without a budget or writes.
    """

    def __init__(
        self,
        settings: SiteSettings | None = None,
        data_dir: Path = Path(),
        persistent: bool = False,
        privacy: PrivacySettings | None = None,
        key: PseudonymKey | None = None,
    ) -> None:
        self.settings, self.data_dir, self.persistent = settings or SiteSettings(), data_dir.absolute(), persistent
        self.privacy, self.key = privacy or PrivacySettings(), key
        self.privacy_filter = PrivacyFilter(tuple(self.privacy.protected))
        self._in_memory_results = CACHE_SCHEMAS["asked"].to_frame()

    @classmethod
    def from_settings(cls, settings: Settings, *, persistent: bool = False) -> Self:
        return cls(
            settings.sites, settings.data_dir, persistent, settings.privacy, PseudonymKey.from_settings(settings)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return UrlClassifier, (self.settings, self.data_dir, self.persistent, self.privacy, self.key)

    @cached_property
    def cache(self) -> LabelCache:
        return LabelCache.from_settings(self.settings, self.data_dir, self.key)

    @property
    def page_fields(self) -> tuple[str, ...]:
        """The fields to read from a web event in addition to those in its profile."""
        return (*PATH_FIELDS, self.settings.text_field) if self.settings.pages else ()

    def label_visits(self, visits: pl.DataFrame) -> pl.DataFrame:
        """Return `visits` with the proxy's category in `detail` replaced by a label."""
        visits = visits.with_columns(
            map_categories_to_labels(visits["detail"], self.settings, self.privacy.protected_categories)
        )
        if self.privacy_filter.destinations or visits["detail"].eq_missing(PROTECTED_LABEL).any():
            is_protected = pl.col("detail").eq_missing(PROTECTED_LABEL) | self.privacy_filter.is_protected(
                pl.col("target")
            )
            visits = visits.with_columns(
                target=pl.when(~is_protected).then("target"),
                detail=pl.when(is_protected).then(pl.lit(PROTECTED_LABEL)).otherwise("detail"),
            )
        if not self.settings.has_model:
            return visits
        if PAGE_COLUMN in visits:
            pages = visits.filter(pl.col("detail").is_null(), pl.col(PAGE_COLUMN).is_not_null())
            # The other half of the budget is for sites, the fallback for unclassified pages.
            labels = self.get_labels(pages, PAGE_COLUMN, budget_fraction=0.5)
            if self.persistent:
                self.cache.append("passed", labels.filter(pl.col("label").is_null()))
            visits = _fill_labels(visits, labels, PAGE_COLUMN)
        sites = select_unlabeled_visits(visits)
        labels = self.get_labels(sites, "target", budget_fraction=0 if self.persistent else 1)
        if self.persistent:
            self.enqueue_sites(sites.join(labels.drop_nulls("label"), on="target", how="anti"))
        return apply_site_labels(visits, labels)

    def is_protected(self, destinations: pl.Series, categories: pl.Series) -> pl.Series:
        """Return whether each row has a protected category, or only protected `destinations`."""
        labels = map_categories_to_labels(categories, self.settings, self.privacy.protected_categories)
        if not self.privacy_filter.destinations:
            return labels.eq_missing(PROTECTED_LABEL)
        is_listed = destinations.str.split(";").list.eval(self.privacy_filter.is_protected(pl.element())).list.all()
        return labels.eq_missing(PROTECTED_LABEL) | is_listed.fill_null(False)

    def purge_protected_sites(self) -> None:
        """Remove protected sites from the queue, and clear all labels: their hashed keys do not identify the site."""
        if self.privacy_filter.destinations:
            self.cache.replace(
                "waiting", self.cache.read("waiting").filter(~self.privacy_filter.is_protected(pl.col("target")))
            )
            for table in CACHE_SCHEMAS.keys() - {"waiting"}:
                self.cache.replace(table)

    def enqueue_sites(self, visits: pl.DataFrame) -> None:
        """Queue the sites of `visits` for classification, with their visit counts by day."""
        by_day = visits.group_by("target", day=pl.col("time").dt.date()).agg(pl.col("count").sum())
        self.cache.append("waiting", by_day.drop_nulls())

    def get_labels(self, visits: pl.DataFrame, column: str, budget_fraction: float = 1) -> pl.DataFrame:
        """Return each distinct value of `column` with its `key` and `label`, using `budget_fraction` of the budget."""
        # A site may have been queued before it became protected.
        visits = visits.filter(~self.privacy_filter.is_protected(pl.col("target")))
        requested = visits.group_by(column).agg(pl.col("count").sum()).sort(-pl.col("count"), column).select(column)
        requested = requested.with_columns(compute_cache_keys(requested[column]))
        if budget_fraction:
            self._classify_within_budget(
                requested.join(self._get_cached_labels(requested), on="key", how="anti", maintain_order="left"),
                budget_fraction,
            )
        return requested.join(self._get_cached_labels(requested), on="key", how="left")

    def _get_cached_labels(self, requested: pl.DataFrame) -> pl.DataFrame:
        cached = pl.concat([self.cache.read("labels"), self._get_cycle_results().select("key", "label")])
        return cached.join(requested, on="key", how="semi").group_by("key").agg(pl.col("label").min())

    def _get_cycle_results(self) -> pl.DataFrame:
        return self.cache.read("asked") if self.persistent else self._in_memory_results

    def _classify_within_budget(self, requested: pl.DataFrame, budget_fraction: float) -> None:
        for batch in requested.iter_slices(CLASSIFY_BATCH_SIZE):
            cycle_results, remaining_seconds = self._get_cycle_results(), float("inf")
            if self.persistent:
                batch = batch.head(max(0, int(self.settings.labels_per_cycle * budget_fraction) - len(cycle_results)))
                remaining_seconds = self.settings.seconds_per_cycle * budget_fraction - float(
                    cycle_results["seconds"].sum()
                )
            if batch.is_empty() or remaining_seconds <= 0 or cycle_results["fault"].count():
                return
            results = pl.DataFrame(
                [*self._classify_batch(batch, remaining_seconds)], CACHE_SCHEMAS["asked"], orient="row"
            )
            if self.persistent:
                self.cache.append("asked", results)
                continue
            self._in_memory_results = pl.concat([cycle_results, results])
            for error_message in results["fault"].drop_nulls():
                log.warning(error_message)

    def _classify_batch(
        self, requested: pl.DataFrame, remaining_seconds: float
    ) -> Iterator[tuple[int, str | None, float, str | None]]:
        """Yield the key, label, duration and error of each page, until an error or `remaining_seconds` elapse."""
        model_name = self.settings.url or self.settings.model or self.settings.folder
        for page, key in requested.iter_rows():
            start_time, label, error_message = time.monotonic(), None, None
            try:
                label = self._model(page)
            except Exception as error:  # onnxruntime and hub errors have no narrower base; none may stop a cycle
                error_message = " ".join(str(error).split())[:300] or type(error).__name__
            elapsed = time.monotonic() - start_time
            yield (
                key,
                label,
                elapsed,
                error_message and f"Sites are not being labelled by {model_name}: {error_message}",
            )
            if error_message or (remaining_seconds := remaining_seconds - elapsed) <= 0:
                return

    @cached_property
    def _model(self) -> Callable[[str], str | None]:
        """The model's classification function, loaded on first use."""
        pass

        return load_model(self.settings)


def select_unlabeled_visits(visits: pl.DataFrame) -> pl.DataFrame:
    return visits.filter(pl.col("detail").is_null(), pl.col("activity") == "web", is_dns_name(pl.col("target")))


def apply_site_labels(activity: pl.DataFrame, labels: pl.DataFrame) -> pl.DataFrame:
    """Fill `detail` from `labels`. OTHER stays null, as for a queued site, so stored activity needs no rewrite."""
    return _fill_labels(activity, labels.filter(pl.col("label") != OTHER), "target")


def _fill_labels(activity: pl.DataFrame, labels: pl.DataFrame, column: str) -> pl.DataFrame:
    label = pl.col(column).replace_strict(labels[column], labels["label"], default=None, return_dtype=pl.String)
    return activity.with_columns(pl.coalesce("detail", pl.when(pl.col("activity") == "web").then(label)))
