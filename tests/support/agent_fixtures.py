"""Indexing events and the first cycle are slow, so tests share the events and copy the resulting data directory."""

import shutil

import pytest

from molehill.config.models import ElasticsearchSettings
from molehill.demo.output import DEMO_INDEX, index_demo_events
from molehill.elastic.client import Cluster
from molehill.storage.metadata import MetadataKey
from support.agent import LIVE_FROM, Agent, generate_benign_organization
from support.cluster_resources import cleanup_cluster


@pytest.fixture(scope="session")
def source_index(server_url):
    """The name of a hidden, read-only index of a benign organization's events. Cloning is faster than indexing."""
    name = "source-events"
    with Cluster(ElasticsearchSettings(url=server_url)) as cluster:
        index_demo_events(cluster, generate_benign_organization().events, name)
        cluster.call_api("PUT", f"/{name}/_settings", {"index.hidden": True, "index.blocks.write": True})
        yield name
        cluster.call_api("DELETE", f"/{name}")


@pytest.fixture(scope="module")
def loaded_cluster(server_url, source_index):
    """A cluster with a benign organization's events: 30 days before LIVE_FROM and 10 days after."""
    with Cluster(ElasticsearchSettings(url=server_url)) as cluster, cleanup_cluster(cluster):
        settings = {"index.hidden": False, "index.blocks.write": None}
        cluster.call_api("POST", f"/{source_index}/_clone/{DEMO_INDEX}", {"settings": settings})
        cluster.call_api("GET", f"/_cluster/health/{DEMO_INDEX}", params={"wait_for_status": "yellow"})
        yield cluster


@pytest.fixture(scope="module")
def initial_data_directory(loaded_cluster, tmp_path_factory):
    """The path of a data directory after the first cycle at LIVE_FROM."""
    agent = Agent.create(loaded_cluster, tmp_path_factory.getbasetemp() / "started")
    if not agent.data_directory.state_database.checkpoint.scored_until:
        with cleanup_cluster(loaded_cluster):
            agent.run(LIVE_FROM)
        for sent_directory in agent.data_directory.derived_store.directory.glob("sent-*"):
            shutil.rmtree(sent_directory)
        agent.data_directory.state_database.set_metadata(MetadataKey.RISK_DAYS, [])
    return agent.settings.data_dir


@pytest.fixture
def new_agent(loaded_cluster, cluster, tmp_path):
    return Agent.create(cluster, tmp_path)


@pytest.fixture
def agent(initial_data_directory, new_agent):
    """An agent whose first cycle ran at LIVE_FROM."""
    shutil.copytree(initial_data_directory, new_agent.settings.data_dir)
    return new_agent


@pytest.fixture
def people():
    return generate_benign_organization().directory["account"].unique(maintain_order=True).to_list()


@pytest.fixture
def sample_account(people):
    return people[3]
