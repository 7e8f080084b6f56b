"""The outbound HTTP proxy that HTTPS_PROXY, HTTP_PROXY and NO_PROXY select for a URL."""

import re
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network
from typing import Any
from urllib.parse import unquote
from urllib.request import getproxies_environment

import urllib3
from urllib3.exceptions import LocationParseError
from urllib3.util import Url, parse_url

from molehill.errors import InputError


@dataclass(frozen=True)
class OutboundProxy:
    """`url` has no credentials, so it is safe to print. `variable` is the environment variable that sets it."""

    variable: str
    url: str
    headers: dict[str, str] = field(repr=False)

    def create_pool_manager(self, **pool_options: Any) -> urllib3.ProxyManager:
        """TLS settings in `pool_options` apply to the destination. An https:// proxy is verified by the system CAs."""
        context = ssl.create_default_context() if self.url.startswith("https:") else None
        return urllib3.ProxyManager(self.url, proxy_headers=self.headers, proxy_ssl_context=context, **pool_options)


def find_proxy(url: str) -> OutboundProxy | None:
    """Return the proxy for requests to `url`, or None for a direct connection."""
    destination, proxies = parse_url(url), getproxies_environment()
    value = proxies.get(str(destination.scheme), "").strip()
    if not value or any(_matches_entry(destination, entry) for entry in re.findall(r"[^\s,]+", proxies.get("no", ""))):
        return None
    scheme, remainder = re.split(r"://", value if re.match(r"\w+://", value) else f"http://{value}", maxsplit=1)
    credentials, _, authority = remainder.rpartition("@")
    address = Url()
    with suppress(LocationParseError):
        address = parse_url(f"{scheme}://{authority}")
    # A proxy on another machine would send the request, with its credentials, to its own loopback interface.
    if is_loopback(destination.host) and not is_loopback(address.host):
        return None
    variable = f"{str(destination.scheme).upper()}_PROXY"
    if address.scheme not in ("http", "https") or not address.host:
        raise InputError(
            f"{variable} must look like http://HOST:3128 or https://USER:PASSWORD@HOST:3128. "
            f"To connect directly, add {destination.host} to NO_PROXY."
        )
    headers = urllib3.make_headers(proxy_basic_auth=unquote(credentials) or None, proxy_basic_auth_encoding="utf-8")
    return OutboundProxy(variable, f"{address.scheme}://{address.netloc}", headers)


def is_loopback(host: str | None) -> bool:
    try:
        return ip_address(str(host).strip("[]")).is_loopback
    except ValueError:
        return str(host).rpartition(".")[2] == "localhost"


def _matches_entry(destination: Url, entry: str) -> bool:
    """Whether a NO_PROXY entry covers `destination`: `*`, an IP network, or a domain with an optional port."""
    host = str(destination.host)
    with suppress(ValueError):
        return ip_address(host.strip("[]")) in ip_network(entry.strip("[]"), strict=False)
    port = destination.port or (443 if destination.scheme == "https" else 80)
    suffix = f".{entry.lower().lstrip('*.')}"
    return entry == "*" or f".{host}".endswith(suffix) or f".{host}:{port}".endswith(suffix)
