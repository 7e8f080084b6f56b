"""A real ONNX text model, loaded by name."""

import sys
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from molehill.activity import ActivityBatch
from molehill.config import Settings
from molehill.sources.files.reader import read_paths
from molehill.sources.profiles import load_configured_profiles

MODEL = "Xenova/all-MiniLM-L6-v2"
SITES = {
    "https://jobs-and-careers.example/": "job_search",
    "https://www.fileupload.example/": "file_sharing",
    "https://best-keylogger.example/": "hacking_tools",
    "https://www.gardening.example/": None,
    "https://trade-union.example/": None,
    "https://cdn7.example/": None,
}


@pytest.fixture(scope="module")
def model_directory():
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(MODEL, "onnx/model.onnx")
        return Path(hub.hf_hub_download(MODEL, "tokenizer.json")).parent
    except (OSError, hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"the hub cannot be reached: {error}")


def test_a_model_loaded_by_name_or_from_a_directory_labels_sites_by_their_names(classify_visits, model_directory):
    assert classify_visits(SITES, model=MODEL, job_search=True) == list(SITES.values())
    assert classify_visits(SITES, folder=model_directory) == [None, *list(SITES.values())[1:]]


def test_pages_of_one_site_are_classified_by_their_text(classify_visits, model_directory):
    texts = {
        "<h1>We are hiring</h1> Senior engineer, full time. Five years of experience. Send your resume.": "job_search",
        "<h1>Our pumps</h1> Stainless steel, up to 40 litres a minute, with two years of warranty.": "other",
    }
    visits = [{"url.full": "https://acme.example/index.php", "page.text": text} for text in texts]
    assert classify_visits(visits, model=MODEL, job_search=True, pages=True, text_field="page.text") == list(
        texts.values()
    )


def test_cert_page_text_is_read_when_pages_is_enabled(model_directory, tmp_path):
    (tmp_path / "http.csv").write_text(
        "id,date,user,pc,url,content\n"
        "1,01/04/2010 08:03:00,ANN,PC-1,http://acme.example/1.html,job opening salary resume recruiter experience\n"
    )
    for pages, label in ((True, "job_search"), (False, None)):
        profiles = load_configured_profiles(Settings(sites={"model": MODEL, "job_search": True, "pages": pages}))
        assert ActivityBatch.concat(read_paths([tmp_path], profiles)).activity["detail"].to_list() == [label]


def test_a_missing_or_corrupt_model_is_reported_and_reading_continues(classify_visits, tmp_path, monkeypatch):
    pytest.importorskip("tokenizers")
    visits = ["http://a.example", {"url.full": "http://b.example", "rule.category": "Hacking"}]
    with capture_logs() as logs:
        assert classify_visits(visits, folder=tmp_path / "absent") == [None, "hacking_tools"]
        for name in ("model.onnx", "tokenizer.json"):
            (tmp_path / name).write_text("half a download")
        assert classify_visits(visits, folder=tmp_path) == [None, "hacking_tools"]
        monkeypatch.setitem(sys.modules, "tokenizers", None)
        assert classify_visits(visits, folder=tmp_path) == [None, "hacking_tools"]
    absent, corrupt, uninstalled = (line["event"] for line in logs)
    assert "must be a folder with tokenizer.json" in absent
    assert "model.onnx" in corrupt
    assert "Install molehill[sites]" in uninstalled
