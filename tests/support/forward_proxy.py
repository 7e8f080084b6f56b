"""An outbound HTTP proxy on loopback. It resolves no name: every request goes to one loopback port."""

import socket
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import urlsplit


class ForwardProxy(ThreadingHTTPServer):
    """`requests` holds (method, target, headers). With `authorization`, any other Proxy-Authorization gets a 407."""

    def __init__(self, upstream_url, authorization=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port, self.authorization, self.requests = urlsplit(upstream_url).port, authorization, []
        self.address = f"127.0.0.1:{self.server_port}"

    def __enter__(self):
        Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    rbufsize = 0  # the bytes after the headers are relayed from the socket

    def relay(self):
        self.server.requests.append((self.command, self.path, self.headers))
        if self.server.authorization not in (None, authorization_header := self.headers["proxy-authorization"]):
            self.send_error(407, f"refused {authorization_header}")
            return
        with socket.create_connection(("127.0.0.1", self.server.upstream_port)) as upstream:
            if self.command == "CONNECT":
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                target = urlsplit(self.path)._replace(scheme="", netloc="").geturl()
                headers = [item for item in self.headers.items() if item[0].lower() != "connection"]
                lines = [f"{self.command} {target} HTTP/1.1", *map(": ".join, headers), "connection: close", "", ""]
                upstream.sendall("\r\n".join(lines).encode())
            Thread(target=_copy_stream, args=[self.connection, upstream], daemon=True).start()
            _copy_stream(upstream, self.connection)

    do_CONNECT = do_GET = do_POST = do_PUT = do_PATCH = relay

    def log_message(self, *_):
        pass


def _copy_stream(source, destination):
    with suppress(OSError):
        while chunk := source.recv(65_536):
            destination.sendall(chunk)
        destination.shutdown(socket.SHUT_WR)
