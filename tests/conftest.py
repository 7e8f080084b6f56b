import os
import warnings
from contextlib import chdir
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import hypothesis
import pytest

from molehill.config.models import ElasticsearchSettings
from molehill.elastic.client import Cluster
from support import cluster_resources, programs
from support.isolation import isolate_environment
from support.opensearch import OpenSearch
from support.proxy import Proxy
from support.spec import ApiSpec, wrap_call_raw

pytest_plugins = ["support.agent_fixtures"]

SHARED_DIRECTORY = Path(__file__).parents[2] / "shared"
MARKERS_BY_FIXTURE = {"server_url": "server", "spark_settings": "spark", "chromium": "browser"}
# For tests that no fixture identifies: glob patterns of node ids, relative to tests/.
PATTERNS_BY_MARKER = {
    "server": ["elastic/test_security.py::*certificate*"],
    "spark": ["pipeline/spark/test_jobs.py::*"],
    "slow": [
        "service/test_scheduler.py::*training_process*",
        "cli/test_isolation.py::*",
        "evaluation/test_*",
        "demo/test_command.py::*",
        "demo/test_company.py::*",
        "detectors/test_detector*",
        "detectors/test_neural.py::*",
        "docs/test_api.py::*",
        "evaluation/drill/test_drill.py::*",
        "risk/*",
        "alerts/test_context.py::*",
        "identity/test_invariants.py::*",
        "url_categories/test_text_model.py::*",
    ],
}

# Before any test module is imported, since some read settings at import time.
isolate_environment()
programs.configure_programs()

hypothesis.settings.register_profile("molehill", derandomize=True, deadline=None, database=None, max_examples=50)
hypothesis.settings.load_profile("molehill")


def pytest_collection_modifyitems(items):
    for item in items:
        for fixture, marker in MARKERS_BY_FIXTURE.items():
            if fixture in item.fixturenames:
                item.add_marker(marker)
        for marker, patterns in PATTERNS_BY_MARKER.items():
            if any(fnmatch(item.nodeid, f"tests/{pattern}") for pattern in patterns):
                item.add_marker(marker)


def pytest_xdist_auto_num_workers():
    """Return the worker count. Each worker needs its own server, so an external server allows no parallelism."""
    return 0 if os.environ.get("MOLEHILL_TEST_URL") else 2


@pytest.fixture(scope="session", autouse=True)
def empty_working_directory(tmp_path_factory):
    """Commands read ./molehill.yaml and write to ./molehill-data, which in the checkout may be real."""
    with chdir(tmp_path_factory.mktemp("cwd")):
        yield


@pytest.fixture(scope="session", autouse=True)
def skip_fsync():
    """No test cuts the power, and a cycle writes hundreds of files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("molehill.atomic_write.fsync_path", lambda path: None)
        yield


@pytest.fixture(scope="session")
def chromium():
    """The path of the browser."""
    return programs.find_chromium() or pytest.skip("Chromium is not installed")


@pytest.fixture(scope="session")
def spec_violations():
    """The violations of Elastic's API specification by the product's requests in this process."""
    violations = []
    with pytest.MonkeyPatch.context() as patch:
        if (SHARED_DIRECTORY / "elastic/spec").is_dir():
            patch.setattr(
                Cluster, "call_api_raw", wrap_call_raw(ApiSpec(SHARED_DIRECTORY / "elastic/spec"), violations)
            )
        else:
            warnings.warn(
                "../shared does not exist, so requests are not checked against the API specification", stacklevel=1
            )
        yield violations


@pytest.fixture(autouse=True)
def assert_no_spec_violations(spec_violations):
    yield
    violations = sorted(set(spec_violations))
    spec_violations.clear()
    assert not violations


@pytest.fixture(scope="session")
def shared():
    """The directory of public data next to the checkout. Skips the test if it does not exist."""
    if not SHARED_DIRECTORY.is_dir():
        pytest.skip("../shared does not exist")
    return SHARED_DIRECTORY


@pytest.fixture(scope="session")
def server_url():
    if url := os.environ.get("MOLEHILL_TEST_URL"):
        # Tests delete every resource that is created while they run, so they require a dedicated server.
        with Cluster(ElasticsearchSettings(url=url, retries=0)) as cluster:
            user_resources = [
                path
                for path in cluster_resources.list_resource_paths(cluster)
                if cluster_resources.is_user_resource(path)
            ]
        if user_resources:
            pytest.exit(f"MOLEHILL_TEST_URL must name an empty server, but it has {', '.join(user_resources[:5])}", 2)
        yield url
    else:
        with OpenSearch("768m", fast_start=True) as server:
            yield server.url


@pytest.fixture
def cluster(server_url):
    """A client. The indices, data streams, templates and pipelines that the test creates are deleted afterwards."""
    with (
        Cluster(ElasticsearchSettings(url=server_url, backoff_seconds=0.05)) as cluster,
        cluster_resources.cleanup_cluster(cluster),
    ):
        yield cluster


@pytest.fixture
def index_events(cluster):
    """index_events(index, events, mappings=None)"""
    return partial(cluster_resources.index_events, cluster)


@pytest.fixture
def proxy(server_url, cluster):
    with Proxy(server_url) as proxy:
        yield proxy
