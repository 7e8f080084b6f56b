"""nginx on loopback, which adds TLS and authentication to the test server."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager

from support import programs

CONFIG_TEMPLATE = """
daemon off;
master_process off;
{user}
pid {directory}/nginx.pid;
error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path {directory}/temp;
    proxy_temp_path {directory}/temp;
    fastcgi_temp_path {directory}/temp;
    uwsgi_temp_path {directory}/temp;
    scgi_temp_path {directory}/temp;
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate {directory}/server.pem;
        ssl_certificate_key {directory}/server.pem;
        {directives}
    }}
}}
"""


@contextmanager
def run_server(directory, certificate, directives):
    """Run nginx with the trustme `certificate` and the server-block `directives`, and yield its port."""
    port = programs.find_free_port()
    certificate.private_key_and_cert_chain_pem.write_to_path(directory / "server.pem")
    # Started as root, nginx looks up a group `nobody`, which Debian lacks, although it starts no worker.
    user = "user root;" if os.getuid() == 0 else ""
    (directory / "nginx.conf").write_text(
        CONFIG_TEMPLATE.format(user=user, directory=directory, port=port, directives=directives)
    )
    with subprocess.Popen([programs.get_nginx_path(), "-e", "stderr", "-c", directory / "nginx.conf"]) as process:
        try:
            while not _is_listening(port):
                assert process.poll() is None, "nginx did not start"
                time.sleep(0.02)
            yield port
        finally:
            process.terminate()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
