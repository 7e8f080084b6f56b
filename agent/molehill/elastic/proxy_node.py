"""A node of Elastic's transport that connects through an outbound proxy, which its own urllib3 node cannot do."""

from typing import Any, cast

import urllib3
from elastic_transport import NodeConfig, Urllib3HttpNode

from molehill.elastic.proxy import OutboundProxy


class ProxiedNode(Urllib3HttpNode):
    """https:// destinations are tunnelled with CONNECT and keep every TLS setting of `config`."""

    def __init__(self, config: NodeConfig, proxy: OutboundProxy) -> None:
        super().__init__(config)
        direct = self.pool
        options: dict[str, Any] = {}
        if isinstance(direct, urllib3.HTTPSConnectionPool):
            options = {"ssl_context": config.ssl_context, "cert_reqs": direct.cert_reqs, "ca_certs": direct.ca_certs}
        timeout = urllib3.Timeout(total=config.request_timeout)
        manager = proxy.create_pool_manager(timeout=timeout, maxsize=config.connections_per_node, block=True, **options)
        origin = self.base_url.removesuffix(self.path_prefix)
        self.pool = cast("urllib3.HTTPConnectionPool", _ProxyPoolAdapter(manager, origin))


class _ProxyPoolAdapter:
    """The two methods that the node calls on its pool. A proxy needs the absolute URL of a plain HTTP request."""

    def __init__(self, manager: urllib3.ProxyManager, origin: str) -> None:
        self._manager, self._origin = manager, origin

    def urlopen(self, method: str, target: str, **options: Any) -> urllib3.BaseHTTPResponse:
        return self._manager.urlopen(method, self._origin + target, redirect=False, **options)

    def close(self) -> None:
        self._manager.clear()
