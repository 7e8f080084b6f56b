"""The categories of web sites, and the page text from which a model may derive them."""

import re
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from typing import get_args

import polars as pl
import yaml

from molehill.config.models import SiteLabel, SiteSettings
from molehill.url_categories.protected import PROTECTED_LABEL

JOB_SEARCH, OTHER, UNKNOWN = "job_search", "other", "unknown"
# In order of precedence.
SITE_LABELS: tuple[str, ...] = get_args(SiteLabel)
# Keywords, since every proxy has different names for health, unions, religion, legal advice and whistleblowing.
PROTECTED_CATEGORY_PATTERN = re.compile(
    r"\b(health\w*|medic\w+|pharmac\w+|abortion|sex ed\w*|counsell?ing|self harm|suicide"
    r"|(?<!credit )unions?|works councils?|(labou?r|workers?) organi[sz]ations?|advocacy"
    r"|religio\w+|spiritual\w*|beliefs?|cults?|new age|legal|law|lawyers?|whistle ?blow\w+)\b"
)

PAGE_COLUMN = "page"
PATH_FIELDS = ("url.path", "url.full", "url.original")
MAX_SITE_LENGTH, MAX_PATH_LENGTH, MAX_TEXT_LENGTH = 253, 200, 1_000
MAX_MARKUP_LENGTH = 200_000
MARKUP_PATTERN = r"(?is)<script\b.*?(?:</script>|$)|<style\b.*?(?:</style>|$)|<[/!a-z][^<>]*>"


def get_enabled_labels(settings: SiteSettings) -> list[str]:
    return [label for label in SITE_LABELS if settings.job_search or label != JOB_SEARCH]


@cache
def load_packaged_yaml(name: str) -> dict[str, list[str]]:
    """Load this package's file `name`.yaml."""
    return dict(yaml.load(Path(__file__).with_name(f"{name}.yaml").read_bytes(), yaml.CBaseLoader))


def map_categories_to_labels(
    categories: pl.Series, settings: SiteSettings, protected_categories: Sequence[str] = ()
) -> pl.Series:
    """Map proxy `categories` to labels, or to null if unknown.

    No category is passed through, so with `job_search` off a job site is indistinguishable from any other.
    """
    if (distinct := categories.drop_nulls().unique()).is_empty():
        return categories
    label_by_name = {
        _normalize_category(name): choose_label
        for choose_label, names in load_packaged_yaml("categories").items()
        for name in names
    }
    label_by_name |= {_normalize_category(name): choose_label for name, choose_label in settings.categories.items()} | {
        "": UNKNOWN
    }
    label_by_name |= {
        _normalize_category(name): PROTECTED_LABEL for name in protected_categories if _normalize_category(name)
    }

    def look_up_label(name: str) -> str:
        is_protected = PROTECTED_CATEGORY_PATTERN.search(re.sub(r"[\W_]+", " ", name.casefold()))
        return label_by_name.get(_normalize_category(name), PROTECTED_LABEL if is_protected else OTHER)

    def choose_label(category: str) -> str | None:
        names = [category] if _normalize_category(category) in label_by_name else re.split("[,;|]", category)
        matched = set(map(look_up_label, names)) - {UNKNOWN}
        return (
            next(
                (candidate for candidate in [PROTECTED_LABEL, *get_enabled_labels(settings)] if candidate in matched),
                OTHER,
            )
            if matched
            else None
        )

    return categories.replace_strict(distinct, pl.Series(map(choose_label, distinct), dtype=pl.String), default=None)


def _normalize_category(category: str) -> str:
    return re.sub(r"[\W_]+", "", category.casefold().replace("&", "and"))


def is_dns_name(site: pl.Expr) -> pl.Expr:
    """Return whether `site` is a DNS name. A model cannot classify an IP address."""
    return ~site.str.contains(r"^[\d.]+$|^\[") & (site.str.len_bytes() <= MAX_SITE_LENGTH)


def build_page_input(site: pl.Expr, fields: Collection[str], text_field: str) -> pl.Expr:
    """Return the model input, or null if the event has only a site. Credentials, parameters and query are removed."""
    urls = (pl.col(name).str.replace(r"^[^/?#]*//", "") for name in PATH_FIELDS if name in fields)
    paths = (url.str.extract(r"^[^/?#\p{Cc}]*(/[^?#;\s\p{Cc}]+)") for url in urls)
    path = pl.coalesce(*paths, pl.lit("")).str.head(MAX_PATH_LENGTH)
    text = pl.col(text_field).fill_null("") if text_field in fields else pl.lit("")
    text = text.str.head(MAX_MARKUP_LENGTH).str.replace_all(MARKUP_PATTERN, " ").str.replace_all(r"[\s\p{Cc}]+", " ")
    path_and_text = (path + "\n" + text.str.strip_chars().str.head(MAX_TEXT_LENGTH)).str.strip_chars_end()
    return pl.when(path_and_text != "").then(site.str.head(MAX_SITE_LENGTH) + path_and_text)
