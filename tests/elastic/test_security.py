import base64
import traceback
from hashlib import sha1
from urllib.parse import quote

import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st
from structlog.testing import capture_logs

from molehill.config.models import ElasticsearchSettings
from molehill.elastic.client import Cluster, ClusterError
from molehill.elastic.connection import build_node_config
from molehill.errors import InputError
from support import nginx

PASSWORD = "s3cr@t:/#ü"
KEY = "keyid:s3cret-key_"
ENCODED = base64.b64encode(KEY.encode()).decode()
BASIC = base64.b64encode(f"mole:{PASSWORD}".encode()).decode()
CA = trustme.CA()


def get_node_count(**overrides):
    with Cluster(ElasticsearchSettings(**{"retries": 0, **overrides})) as cluster:
        return cluster.call_api("GET", "/_cluster/health")["number_of_nodes"]


@pytest.fixture(scope="module")
def secrets_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("secrets")
    client = CA.issue_cert("molehill.test")
    CA.cert_pem.write_to_path(directory / "ca.pem")
    client.cert_chain_pems[0].write_to_path(directory / "client.pem")
    client.private_key_pem.write_to_path(directory / "client.key")
    (directory / "users").write_text(f"mole:{{SHA}}{base64.b64encode(sha1(PASSWORD.encode()).digest()).decode()}\n")
    (directory / "password").write_bytes(f"\ufeff{PASSWORD}\r\n".encode())
    (directory / "key").write_text(f"{ENCODED}\n")
    return directory


@pytest.fixture(scope="module")
def url(server_url, secrets_directory, tmp_path_factory):
    forward = f"proxy_pass {server_url}/;"
    directives = f"""
        ssl_client_certificate {secrets_directory}/ca.pem;
        ssl_verify_client optional;
        location / {{ {forward} }}
        location /basic/ {{ auth_basic closed; auth_basic_user_file {secrets_directory}/users; {forward} }}
        location /key/ {{
            if ($http_authorization != "ApiKey {ENCODED}") {{ return 401 $http_authorization; }}
            {forward}
        }}
        location /mutual/ {{ if ($ssl_client_verify != SUCCESS) {{ return 401; }} {forward} }}
    """
    with nginx.run_server(tmp_path_factory.mktemp("nginx"), CA.issue_cert("127.0.0.1"), directives) as port:
        yield f"https://127.0.0.1:{port}"


def test_a_private_ca_is_trusted_only_when_configured(url, secrets_directory):
    assert get_node_count(url=url, ca_certs=secrets_directory / "ca.pem")
    with pytest.raises(ClusterError, match=r"not trusted.*elasticsearch\.ca_certs") as caught:
        get_node_count(url=url)
    assert not caught.value.is_transient


def test_a_certificate_for_another_host_is_rejected(secrets_directory, tmp_path):
    with (
        nginx.run_server(tmp_path, CA.issue_cert("other.test"), "") as port,
        pytest.raises(ClusterError, match="trusted"),
    ):
        get_node_count(url=f"https://127.0.0.1:{port}", ca_certs=secrets_directory / "ca.pem")


def test_disabling_verification_logs_a_warning(url):
    with capture_logs() as logs:
        assert get_node_count(url=url, verify_certs=False)
    assert "not verified" in logs[0]["event"]


def test_an_api_key_is_accepted_encoded_or_as_a_pair_or_from_a_file(url, secrets_directory):
    for keys in ({"api_key": ENCODED}, {"api_key": KEY}, {"api_key_file": secrets_directory / "key"}):
        assert get_node_count(url=f"{url}/key", ca_certs=secrets_directory / "ca.pem", **keys)


def test_a_password_is_read_from_the_config_or_a_file_or_the_url(url, secrets_directory):
    for keys in ({"password": PASSWORD}, {"password_file": secrets_directory / "password"}):
        assert get_node_count(url=f"{url}/basic", ca_certs=secrets_directory / "ca.pem", username="mole", **keys)
    for password in (PASSWORD, quote(PASSWORD, safe="")):
        assert get_node_count(
            url=url.replace("://", f"://mole:{password}@") + "/basic", ca_certs=secrets_directory / "ca.pem"
        )


def test_a_client_certificate_authenticates_with_mutual_tls(url, secrets_directory):
    keys = {"url": f"{url}/mutual", "ca_certs": secrets_directory / "ca.pem"}
    assert get_node_count(
        **keys, client_cert=secrets_directory / "client.pem", client_key=secrets_directory / "client.key"
    )
    with pytest.raises(ClusterError, match="401"):
        get_node_count(**keys)


def test_a_cloud_id_resolves_to_its_host_over_verified_tls(url, secrets_directory):
    # A Cloud ID encodes "DOMAIN:PORT$ID$KIBANA_ID", and the host is "ID.DOMAIN".
    cloud_id = "test:" + base64.b64encode(f"0.0.1:{url.rpartition(':')[2]}$127$kibana".encode()).decode()
    assert get_node_count(cloud_id=cloud_id, ca_certs=secrets_directory / "ca.pem")
    with pytest.raises(ClusterError, match="not trusted"):
        get_node_count(cloud_id=cloud_id)


def test_rejected_credentials_are_not_printed_even_if_the_server_echoes_them(url, secrets_directory):
    settings = ElasticsearchSettings(
        url=url.replace("://", f"://mole:{PASSWORD}@") + "/key", ca_certs=secrets_directory / "ca.pem"
    )
    with Cluster(settings) as cluster, pytest.raises(ClusterError, match=r"401.*password") as caught:
        cluster.call_api("GET", "/_cluster/health")
    output = f"{settings!r} {settings.model_dump_json()} {cluster!r} {traceback.format_exception(caught.value)}"
    assert "s3cr" not in output
    assert BASIC not in output


def test_a_retry_logs_no_secret(proxy):
    proxy.on(reset=True)
    with capture_logs() as logs:
        get_node_count(url=proxy.url.replace("://", f"://mole:{PASSWORD}@"), retries=1, backoff_seconds=0)
    assert len(logs) == 1
    assert "s3cr" not in str(logs)
    assert BASIC not in str(logs)


def test_redirects_are_not_followed(proxy, secrets_directory, tmp_path):
    with (
        nginx.run_server(tmp_path, CA.issue_cert("127.0.0.1"), f"return 302 {proxy.url};") as port,
        pytest.raises(ClusterError, match="Redirects are not followed"),
    ):
        get_node_count(url=f"https://127.0.0.1:{port}", ca_certs=secrets_directory / "ca.pem", api_key=KEY)
    assert not proxy.requests


@given(st.text(min_size=1))
def test_any_password_is_stripped_from_the_url(password):
    assert ElasticsearchSettings(url=f"https://mole:{password}@es.test:9200").url == "https://es.test:9200"


@pytest.mark.parametrize("credentials", ["", "mole:s3cret@", "mole:s3@c/ret@", "ann@corp.test:s3cret@"])
@pytest.mark.parametrize("address", ["es.test:9200/a@b", "es.test/a@b", "es:9200/@b/c", "[::1]:9200/ann@corp.test"])
def test_an_at_sign_in_the_path_is_not_parsed_as_credentials(credentials, address):
    settings = ElasticsearchSettings(url=f"https://{credentials}{address}")
    assert (settings.url, settings.username) == (f"https://{address}", credentials.partition(":")[0] or None)


def test_an_ambiguous_at_sign_is_rejected_without_the_password():
    with pytest.raises(ValueError, match="%40") as caught:
        ElasticsearchSettings(url="https://mole:12/s3cret@es.test")
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"url": None}, 'elasticsearch: {url: "https://HOST:9200"}'),
        ({"url": "mole:s3cret@es.test:9200"}, "is 'es.test:9200'; it must look like"),
        ({"url": "ftp://es.test:21"}, "must look like"),
        ({"cloud_id": "a:b"}, "both set"),
        ({"url": None, "cloud_id": "s3cret"}, "not a Cloud ID"),
        ({"api_key": "s3cret", "username": "mole"}, "both an API key and"),
        ({"api_key": "s3cret\nsecond: line"}, "`encoded` value"),
        ({"api_key": "s3cret", "api_key_file": "key"}, "both set"),
        ({"api_key_file": "s3cret"}, "api_key_file cannot be read: No such file"),
        ({"api_key_file": "/dev/null"}, "api_key_file is empty"),
        ({"password": "s3cret"}, "must both be set"),
        ({"ca_certs": __file__}, "no PEM certificate"),
        ({"client_cert": __file__}, "PEM certificate and its unencrypted key"),
        ({"client_key": __file__}, "without elasticsearch.client_cert"),
        ({"url": "http://es.test", "ca_certs": __file__}, "need https"),
    ],
)
def test_an_invalid_config_is_rejected_before_connecting_and_without_its_secret(keys, message):
    with pytest.raises(InputError) as caught:
        build_node_config(ElasticsearchSettings(**{"url": "https://es.test", **keys}))
    assert message in str(caught.value)
    assert "s3cret" not in str(caught.value)
