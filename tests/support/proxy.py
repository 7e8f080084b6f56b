"""A proxy on loopback that records requests and injects faults.

proxy.on("POST", "/_bulk", status=429, times=2)
proxy.on("POST", "/_search/scroll", nth=3, drop_reply=True)
with Cluster(proxy.settings()) as cluster: ...
"""

import json
import re
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import urllib3

from molehill.config.models import ElasticsearchSettings


@dataclass
class Request:
    method: str
    path: str
    params: dict
    headers: dict
    body: bytes

    def json(self):
        return json.loads(self.body)


@dataclass
class FaultRule:
    method: str | None = None
    path: str = ""  # a regular expression, searched for anywhere in the path
    nth: int = 1  # the first matching request that is affected
    times: int | None = 1  # number of affected requests; None for all later ones
    callback: Callable[[Request], object] | None = None  # runs before anything else, and may change the request's body
    delay: float = 0
    status: int | None = None  # respond with this status and `reply`, without forwarding
    reply: dict | bytes | None = None  # bytes are served as HTML
    reset: bool = False  # reset the connection without forwarding
    drop_reply: bool = False  # forward, then reset the connection
    rewrite: Callable[[dict], dict | None] | None = None  # changes the JSON reply in place, or returns another
    seen: int = 0
    fired: int = 0

    def should_fire(self, request):
        if self.method not in (None, request.method) or not re.search(self.path, request.path):
            return False
        self.seen += 1
        return self.seen >= self.nth and (self.times is None or self.fired < self.times)


class Proxy(ThreadingHTTPServer):
    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upstream = upstream
        self.pool = urllib3.PoolManager(maxsize=10, retries=False)
        self.requests = []
        self.rules = []
        self.failures = []
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        self.pool.clear()
        if self.failures:
            raise self.failures[0]

    def on(self, method=None, path="", **rule_fields):
        """Add a FaultRule and return it. If several rules match a request, the first one added applies."""
        self.rules.append(rule := FaultRule(method, path, **rule_fields))
        return rule

    def settings(self, **overrides):
        """Return connection settings that use this proxy and retry without backoff."""
        return ElasticsearchSettings(**{"url": self.url, "backoff_seconds": 0, **overrides})

    def select_rule(self, request):
        with self._lock:
            self.requests.append(request)
            rule, *_ = [*(rule for rule in self.rules if rule.should_fire(request)), FaultRule()]
            rule.fired += 1
            return rule

    def handle_error(self, *_):
        """Record an exception from `callback` or `rewrite`, so that it fails the test instead of acting as a reset."""
        if not isinstance(sys.exception(), ConnectionError):
            self.failures.append(sys.exception())


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        target = urlsplit(self.path)
        headers = {name.lower(): value for name, value in self.headers.items()}
        length = int(headers.pop("content-length", 0))
        request = Request(self.command, target.path, dict(parse_qsl(target.query)), headers, self.rfile.read(length))
        if len(request.body) < length:
            return self._reset()
        rule = self.server.select_rule(request)
        if rule.callback:
            rule.callback(request)
        time.sleep(rule.delay)
        if rule.reset:
            return self._reset()
        if rule.status:
            error_body = {
                "error": {"type": "injected_exception", "reason": "injected by a test"},
                "status": rule.status,
            }
            reply = error_body if rule.reply is None else rule.reply
            if isinstance(reply, bytes):
                return self._send_reply(rule.status, reply, "text/html")
            return self._send_reply(rule.status, json.dumps(reply).encode())
        return self._forward(request, rule)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = relay

    def _forward(self, request, rule):
        url = self.server.upstream + self.path
        try:
            reply = self.server.pool.request(request.method, url, body=request.body or None, headers=request.headers)
        except urllib3.exceptions.HTTPError:
            return self._reset()
        if rule.drop_reply:
            return self._reset()
        if rule.rewrite:
            decoded = reply.json()
            rewritten = rule.rewrite(decoded)
            return self._send_reply(reply.status, json.dumps(decoded if rewritten is None else rewritten).encode())
        return self._send_reply(reply.status, reply.data, reply.headers.get("content-type", "application/json"))

    def _send_reply(self, status, body, content_type="application/json"):
        self.send_response_only(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
