"""A minimal OpenAI-compatible server on the loopback interface."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from molehill.url_categories.classifier import VALIDATION_SITES

LABELS_BY_KEYWORD = {"job": "job_search", "files": "file_sharing", "keylogger": "hacking_tools"}


def classify_by_keyword(request):
    system_prompt, page = (message["content"] for message in request["messages"])
    matching_labels = (
        label for keyword, label in LABELS_BY_KEYWORD.items() if keyword in page and label in system_prompt
    )
    return json.dumps({"label": next(matching_labels, "other")})


class ChatServer(ThreadingHTTPServer):
    """`answer(request)` returns the completion text, a complete choice object, or an HTTP error status."""

    def __init__(self, answer=classify_by_keyword):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.requests, self.keys = answer, [], set()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def settings(self, **overrides):
        return {"url": self.url, "model": "small", **overrides}

    @property
    def requested_addresses(self):
        """The addresses in the recorded requests, excluding those of the model's self-test."""
        addresses = (json.loads(request["messages"][-1]["content"])["address"] for request in self.requests)
        return [address for address in addresses if address not in VALIDATION_SITES]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.keys.add(self.headers["Authorization"])
        answer = self.server.answer(request) if self.path == "/v1/chat/completions" else 404
        is_error = isinstance(answer, int)
        choice = answer if isinstance(answer, dict) else {"message": {"content": answer}}
        reply = {"error": str(self.headers)} if is_error else {"choices": [choice]}
        with suppress(ConnectionError):
            self.send_response(answer if is_error else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass
