"""HTTPS_PROXY, HTTP_PROXY and NO_PROXY, with a proxy on loopback."""

import base64
import os
import ssl
import traceback
from urllib.parse import quote

import pytest
import trustme

from molehill.config.models import ElasticsearchSettings, KibanaSettings, SiteSettings
from molehill.elastic.client import Cluster, ClusterError
from molehill.elastic.proxy import find_proxy
from molehill.errors import InputError
from molehill.kibana.client import KibanaSpace
from molehill.url_categories.llm_client import LlmClient
from support import programs
from support.chat import ChatServer
from support.forward_proxy import ForwardProxy
from support.kibana import MockKibana

PASSWORD = "s3cr@t:/#ü"
AUTHORIZATION = f"Basic {base64.b64encode(f'mole:{PASSWORD}'.encode()).decode()}"
CA = trustme.CA()


@pytest.fixture(autouse=True)
def clear_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def tunnel(monkeypatch):
    """A proxy with a password, in front of a Kibana at https://kibana.test that requires a client certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    CA.issue_cert("kibana.test").configure_cert(context)
    CA.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    with MockKibana(context) as kibana, ForwardProxy(kibana.url, AUTHORIZATION) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://mole:{quote(PASSWORD, safe='')}@{proxy.address}")
        kibana.spaces["molehill"] = {"id": "molehill"}
        yield proxy, kibana


@pytest.fixture
def query_kibana(tmp_path):
    CA.cert_pem.write_to_path(tmp_path / "ca.pem")
    CA.issue_cert("molehill.test").private_key_and_cert_chain_pem.write_to_path(tmp_path / "client.pem")
    defaults = {
        "api_key": "a2V5",
        "retries": 0,
        "ca_certs": tmp_path / "ca.pem",
        "client_cert": tmp_path / "client.pem",
    }

    def query(host="kibana.test", **overrides):
        with KibanaSpace(
            KibanaSettings(url=f"https://{host}/base"), ElasticsearchSettings(**defaults | overrides)
        ) as space:
            return space.exists()

    return query


def test_cluster_requests_go_through_http_proxy(server_url, monkeypatch):
    with ForwardProxy(server_url, AUTHORIZATION) as proxy:
        monkeypatch.setenv("HTTP_PROXY", f"mole:{PASSWORD}@{proxy.address}")
        with Cluster(ElasticsearchSettings(url="http://es.test:9200", retries=0)) as cluster:
            assert cluster.call_api("POST", "/absent-*/_count", {"query": {"match_all": {}}})["count"] == 0
    assert [target for _, target, _ in proxy.requests] == ["http://es.test:9200/absent-*/_count"]


def test_chat_requests_go_through_http_proxy(monkeypatch):
    with ChatServer() as chat, ForwardProxy(chat.url) as proxy:
        monkeypatch.setenv("http_proxy", f"http://{proxy.address}")
        assert (
            LlmClient(SiteSettings(url="http://llm.test/v1", model="small")).classify("files.example") == "file_sharing"
        )
    assert [target for _, target, _ in proxy.requests] == ["http://llm.test/v1/chat/completions"]


def test_a_tunnel_keeps_mutual_tls_and_separates_the_two_credentials(tunnel, query_kibana):
    proxy, kibana = tunnel
    assert query_kibana()
    [(method, target, proxy_headers)], [(_, _, kibana_headers)] = proxy.requests, kibana.requests
    assert (method, target, proxy_headers["authorization"]) == ("CONNECT", "kibana.test:443", None)
    assert (kibana_headers["authorization"], kibana_headers["proxy-authorization"]) == ("ApiKey a2V5", None)


@pytest.mark.usefixtures("tunnel")
@pytest.mark.parametrize("overrides", [{"ca_certs": None}, {"host": "other.test"}], ids=str)
def test_a_tunnel_verifies_the_certificate_unless_verify_certs_is_false(query_kibana, overrides):
    with pytest.raises(ClusterError, match="certificate is not trusted"):
        query_kibana(**overrides)
    assert query_kibana(**overrides, verify_certs=False)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_rejected_proxy_credentials_are_neither_retried_nor_printed(monkeypatch, scheme):
    with ForwardProxy(f"http://127.0.0.1:{programs.find_free_port()}", "another") as proxy:
        monkeypatch.setenv(f"{scheme.upper()}_PROXY", f"http://mole:{PASSWORD}@{proxy.address}")
        settings = ElasticsearchSettings(url=f"{scheme}://es.test", backoff_seconds=0)
        with Cluster(settings) as cluster, pytest.raises(ClusterError, match=r"_PROXY .*status 407") as caught:
            cluster.call_api("GET", "/_cluster/health")
    printed = f"{traceback.format_exception(caught.value)} {find_proxy(settings.url)!r}"
    assert len(proxy.requests) == 1
    assert "s3cr" not in printed
    assert AUTHORIZATION not in printed


def test_a_stopped_proxy_is_named_in_the_error(monkeypatch):
    with ForwardProxy("http://127.0.0.1") as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.address)
    with (
        Cluster(ElasticsearchSettings(url="https://es.test", retries=0)) as cluster,
        pytest.raises(ClusterError) as caught,
    ):
        cluster.call_api("GET", "/_cluster/health")
    assert f"via HTTPS_PROXY http://{proxy.address} failed at the proxy" in str(caught.value)
    assert caught.value.is_transient


@pytest.mark.parametrize(
    ("url", "no_proxy", "is_proxied"),
    [
        ("https://es.corp.test:9200", "", True),
        ("http://es.corp.test:9200", "", False),
        ("https://es.corp.test:9200", "*", False),
        ("https://es.corp.test:9200", "a.test, CORP.test", False),
        ("https://es.corp.test:9200", ".corp.test", False),
        ("https://es.corp.test:9200", "*.corp.test", False),
        ("https://es.corp.test:9200", "orp.test,,", True),
        ("https://es.corp.test:9200", "es.corp.test:9200", False),
        ("https://es.corp.test", "es.corp.test:9200", True),
        ("https://192.0.2.7:9200", "192.0.2.0/24", False),
        ("https://192.0.2.7:9200", "192.0.2.8", True),
        ("https://[2001:db8::1]:9200", "2001:db8::1", False),
        ("https://localhost:9200", "", False),
        ("https://kibana.localhost", "", False),
        ("https://127.0.0.2", "", False),
        ("https://[::1]:9200", "", False),
    ],
)
def test_proxy_selection_follows_scheme_no_proxy_and_loopback(monkeypatch, url, no_proxy, is_proxied):
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (find_proxy(url) is not None) == is_proxied


def test_a_proxy_on_loopback_also_serves_loopback_urls(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://localhost:3128/")
    assert find_proxy("http://127.0.0.1:9200").url == "http://localhost:3128"


@pytest.mark.parametrize("value", ["socks5://mole:s3cret@proxy.test:1080", "http://mole:s3cret", "http://"])
def test_an_invalid_proxy_url_is_rejected_without_its_password(monkeypatch, value):
    monkeypatch.setenv("HTTPS_PROXY", value)
    with pytest.raises(InputError, match="HTTPS_PROXY must look like") as caught:
        find_proxy("https://es.test")
    assert "s3cret" not in str(caught.value)
