"""Site labels from the web proxy's URL category."""

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from molehill.config import Settings
from molehill.config.models import SiteSettings
from molehill.sources.profiles import load_configured_profiles
from molehill.url_categories.categories import map_categories_to_labels

ZSCALER = {"event.dataset": "zscaler_zia.web"}, "zscaler_zia.web.url.category.sub"
PANOS = {"event.dataset": "panw.panos", "event.action": "url_filtering"}, "panw.panos.url.category"
SQUID = {"event.dataset": "squid.log"}, "rule.category"
ECS = {}, "rule.category"


def make_visit(proxy, category, site="a.example"):
    fields, name = proxy
    return {**fields, "url.domain": site, name: category}


@pytest.mark.parametrize(
    ("proxy", "category", "label"),
    [
        (ZSCALER, "Job/Employment Search", "job_search"),
        (ZSCALER, "FILE_HOST", "file_sharing"),
        (ZSCALER, "Computer Hacking", "hacking_tools"),
        (ZSCALER, "Miscellaneous or Unknown", None),
        (PANOS, "online-storage-and-backup", "file_sharing"),
        (PANOS, "job-search", "job_search"),
        (PANOS, "shopping", "other"),
        (PANOS, "any", None),
        (SQUID, "filehosting", "file_sharing"),
        (ECS, ["Business", "Hacking"], "hacking_tools"),
        (ECS, "Technology/Internet; File Storage/Sharing", "file_sharing"),
        (ECS, "Job Search & Careers", "job_search"),
    ],
)
def test_a_proxys_category_becomes_a_label(classify_visits, proxy, category, label):
    assert classify_visits([make_visit(proxy, category)], job_search=True) == [label]


def test_by_default_a_job_site_is_labeled_other_for_any_spelling_of_its_category(classify_visits):
    spellings = ["Job/Employment Search", "job_search", "JOB_SEARCH", ["job_search", "News"], "News"]
    assert classify_visits([make_visit(ECS, category) for category in spellings]) == ["other"] * 5


def test_custom_categories_take_precedence_except_over_the_job_search_setting(classify_visits):
    custom_categories = {"Paste sites": "file_sharing", "FileHost": "other", "Headhunters": "job_search"}
    visits = [make_visit(ZSCALER, category) for category in ("PASTE_SITES", "FileHost", "Headhunters")]
    assert classify_visits(visits, categories=custom_categories) == ["file_sharing", "other", "other"]


def test_the_model_is_queried_only_for_sites_without_a_proxy_category(classify_visits, chat_server):
    visits = [
        make_visit(PANOS, "news", "files.example"),
        make_visit(PANOS, "job-search"),
        make_visit(PANOS, "any", "my-files.example"),
    ]
    assert classify_visits(visits, **chat_server.settings()) == ["other", "other", "file_sharing"]
    assert chat_server.requested_addresses == ["my-files.example"]


@given(st.lists(st.text() | st.sampled_from(["job_search", "Jobs, hacking", "unknown"]) | st.none()))
def test_no_raw_category_is_returned(categories):
    site_labels = map_categories_to_labels(pl.Series(categories, dtype=pl.String), SiteSettings())
    assert set(site_labels) <= {"file_sharing", "hacking_tools", "other", None}


def test_only_pages_need_more_fields():
    default, with_model, with_pages = (
        set(load_configured_profiles(Settings(sites=sites)).by_name["zscaler"].fields)
        for sites in ({}, {"model": "a/b"}, {"model": "a/b", "pages": True})
    )
    assert default == with_model
    assert with_pages - default == {"url.path", "url.full", "http.response.body.content"}
