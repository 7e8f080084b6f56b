"""Build the address, credentials and TLS context of a connection from the config."""

import base64
import re
import ssl
from pathlib import Path

import structlog
from elastic_transport import NodeConfig
from elastic_transport.client_utils import basic_auth_to_header, parse_cloud_id, url_to_node_config
from pydantic import SecretStr

from molehill.config.models import ElasticsearchSettings
from molehill.config.secrets import read_secret_file
from molehill.errors import InputError

log = structlog.get_logger()


def build_node_config(settings: ElasticsearchSettings, section: str = "elasticsearch") -> NodeConfig:
    """Return the transport's node config. Errors about the API key or CA refer to the config's `section`."""
    node = _parse_address(settings)
    credentials = _build_auth_headers(settings, section)
    if node.scheme == "https":
        node = node.replace(
            ssl_context=_build_tls_context(settings, section), verify_certs=settings.verify_certs, ssl_show_warn=False
        )
    elif settings.ca_certs or settings.client_cert or settings.client_key:
        raise InputError(f"{section}.url is {settings.url}, but certificates are configured; they need https://")
    elif credentials and node.host not in ("localhost", "127.0.0.1", "::1"):
        log.warning("credentials are sent unencrypted; use https", url=settings.url)
    headers = {"accept": "application/json", "user-agent": "molehill", **credentials}
    return node.replace(headers=headers, request_timeout=settings.timeout_seconds)


def _parse_address(settings: ElasticsearchSettings) -> NodeConfig:
    if settings.url and settings.cloud_id:
        raise InputError("elasticsearch.url and elasticsearch.cloud_id are both set; keep one")
    if settings.cloud_id:
        return _parse_cloud_address(settings.cloud_id)
    if not settings.url:
        raise InputError(
            "No cluster is configured. Add this line to molehill.yaml, with your address:\n"
            '    elasticsearch: {url: "https://HOST:9200"}\n'
            "or set MOLEHILL_ELASTICSEARCH__URL."
        )
    try:
        node = url_to_node_config(settings.url.strip(), use_default_ports_for_scheme=True)
    except ValueError:
        node = None
    if node is None or node.scheme not in ("http", "https"):
        raise InputError(f"elasticsearch.url is {settings.url!r}; it must look like https://HOST:9200")
    return node


def _parse_cloud_address(cloud_id: str) -> NodeConfig:
    try:
        address = parse_cloud_id(cloud_id).es_address
    except ValueError:
        address = None
    if address is None:
        raise InputError("elasticsearch.cloud_id is not a Cloud ID; copy it whole from the deployment's page")
    return NodeConfig("https", *address, http_compress=True)


def _build_auth_headers(settings: ElasticsearchSettings, section: str) -> dict[str, str]:
    api_key = _read_secret(f"{section}.api_key", settings.api_key, settings.api_key_file).strip()
    password = _read_secret("elasticsearch.password", settings.password, settings.password_file)
    if api_key and (settings.username or password):
        raise InputError("elasticsearch has both an API key and a username or password; keep one")
    if bool(settings.username) != bool(password):
        raise InputError("elasticsearch.username and elasticsearch.password (or password_file) must both be set")
    if settings.username:
        return {"authorization": basic_auth_to_header((settings.username, password))}
    if not api_key:
        return {}
    if not re.fullmatch(r"[\w+/=-]+(:[\w-]+)?", api_key, re.ASCII):
        raise InputError(f"{section}.api_key must be the key's `encoded` value, or id:api_key, and nothing else")
    return {"authorization": f"ApiKey {base64.b64encode(api_key.encode()).decode() if ':' in api_key else api_key}"}


def _read_secret(key: str, value: SecretStr | None, file: Path | None) -> str:
    """Return the config option `key` from `value` or `file`, or an empty string if neither is set."""
    if file is None:
        return value.get_secret_value() if value else ""
    if value:
        raise InputError(f"{key} and {key}_file are both set; keep one")
    try:
        secret = read_secret_file(f"{key}_file", file).decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise InputError(f"{key}_file is not UTF-8 text") from None
    if not secret.strip():
        raise InputError(f"{key}_file is empty")
    return secret


def _build_tls_context(settings: ElasticsearchSettings, section: str) -> ssl.SSLContext:
    # Not create_default_context: from Python 3.13 it rejects a CA without key usage, which Elasticsearch generated.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()
    if not settings.verify_certs:
        log.warning("the server's certificate is not verified, because elasticsearch.verify_certs is false")
        context.check_hostname = False
    if settings.ca_certs:
        try:
            context.load_verify_locations(settings.ca_certs.expanduser())
        except OSError as error:
            raise InputError(f"{section}.ca_certs: no PEM certificate in {settings.ca_certs} ({error})") from None
    if settings.client_cert:
        key = settings.client_key or settings.client_cert
        try:
            context.load_cert_chain(settings.client_cert.expanduser(), key.expanduser(), password="")
        except OSError as error:
            raise InputError(
                "elasticsearch.client_cert and client_key must be files with "
                f"a PEM certificate and its unencrypted key ({error})"
            ) from None
    elif settings.client_key:
        raise InputError("elasticsearch.client_key is set without elasticsearch.client_cert")
    return context
