"""The client of an Elasticsearch or OpenSearch cluster: requests, retries and errors."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from http import HTTPStatus
from typing import Any, ClassVar, Self
from urllib.parse import quote, urlencode

import elastic_transport
import orjson
import structlog
import tenacity
from elastic_transport import HttpHeaders, TransportError, Urllib3HttpNode
from urllib3.exceptions import ProxyError

from molehill.config.models import ElasticsearchSettings
from molehill.elastic.connection import build_node_config
from molehill.elastic.proxy import find_proxy
from molehill.elastic.proxy_node import ProxiedNode
from molehill.errors import MolehillError

TRANSIENT_STATUSES = (429, 502, 503, 504)
WRONG_URL_HINT = (
    "Check that elasticsearch.url (http or https? any path?) names Elasticsearch, not Kibana or a sign-in page."
)
MAX_LISTED_INDICES = 10
MAX_BACKOFF_SECONDS = 30

_BACKING_INDEX = re.compile(r"(?:[\w-]+-)?\.ds-(.+?)(?:-\d{4}\.\d\d\.\d\d)?-\d{6}")

_HINTS_BY_STATUS = {
    401: "Check elasticsearch.api_key, or username and password; an API key may have expired.",
    403: "`molehill check` names any privilege that is missing.",
    413: "Let the cluster, and any proxy before it, accept requests of 10 MB.",
    **dict.fromkeys(
        (301, 302, 303, 307, 308), "Redirects are not followed: put the final address in elasticsearch.url."
    ),
    **dict.fromkeys(
        TRANSIENT_STATUSES, "The cluster is busy or unavailable; if this lasts, check its health and disks."
    ),
}

Json = dict[str, Any]
Body = Mapping[str, Any] | bytes | tuple[bytes, str] | None  # bytes are NDJSON, unless paired with a content type
Params = Mapping[str, str | int | bool] | None

log = structlog.get_logger()


class ClusterError(MolehillError):
    """A failed request.

    `status` is None if there was no response, `error_type` is the server's, and `is_transient` means that a retry
    may succeed.
    """

    def __init__(
        self, message: str, *, status: int | None = None, error_type: str = "", is_transient: bool = False
    ) -> None:
        super().__init__(message)
        self.status = status
        self.error_type = error_type
        self.is_transient = is_transient


def build_status_error(request: str, status: int, response: bytes) -> ClusterError:
    """Return the error for a `response` with an error `status`."""
    error_type, reason = _parse_error_body(response)
    hint = WRONG_URL_HINT if status in (400, 404) and not error_type else _HINTS_BY_STATUS.get(status, "")
    hint = _build_unavailable_index_hint(error_type, response) or hint
    # A 401 response may quote the credentials.
    cause = error_type if status == 401 else f"{error_type}: {reason[:600]}" if error_type else reason[:600]
    message = f"{request} failed with status {status}{f' ({cause})' if cause else ''}. {hint}"
    return ClusterError(
        message.strip(), status=status, error_type=error_type, is_transient=status in TRANSIENT_STATUSES
    )


def build_transport_error(
    request: str, error: elastic_transport.TransportError, section: str, server: str
) -> ClusterError:
    """Return the error for a `request` that got no response, with a hint about the config's `section`."""
    detail = str(error.errors[0] if error.errors else error)
    if error.errors and isinstance(error.errors[0], ProxyError):
        # The reason phrase of a refused CONNECT is omitted, since a proxy may echo its credentials there.
        if tunnel := re.search(r"Tunnel connection failed: (\d+)", detail):
            return build_proxy_error(request, f"status {tunnel[1]}", is_transient=int(tunnel[1]) in TRANSIENT_STATUSES)
        return build_proxy_error(request, str(error.errors[0].original_error), is_transient=True)
    if isinstance(error, elastic_transport.ConnectionTimeout):
        message = f"timed out. If {server} is up but slow, raise elasticsearch.timeout_seconds."
    elif "CERTIFICATE_VERIFY_FAILED" in detail:
        hint = f"Name {server}'s CA in {section}.ca_certs, and use a host name that its certificate lists."
        return ClusterError(f"{request}: the server's certificate is not trusted ({detail}). {hint}")
    elif isinstance(error, elastic_transport.TlsError):
        message = f"failed in TLS ({detail}). Check that the port speaks https, and elasticsearch.client_cert."
    else:
        message = f"got no answer ({detail}). Check that {server} is up, and {section}.url (http or https?)."
    return ClusterError(f"{request} {message}", is_transient=True)


def build_proxy_error(request: str, cause: str, *, is_transient: bool) -> ClusterError:
    hint = "Check the proxy's address, credentials and access rules, or add the host to NO_PROXY."
    return ClusterError(f"{request} failed at the proxy ({cause}). {hint}", is_transient=is_transient)


def is_replica_setting_refused(error: ClusterError) -> bool:
    """Return whether `error` shows a serverless cluster. Querying that directly needs the `monitor` privilege."""
    return error.status == 400 and "auto_expand_replicas" in str(error)


def format_index_names(names: Iterable[str]) -> str:
    unique = sorted(set(names))
    omitted_count = len(unique[MAX_LISTED_INDICES:])
    return ", ".join(unique[:MAX_LISTED_INDICES]) + (f" and {omitted_count} more" if omitted_count else "")


def encode_index_path(names: str | Iterable[str]) -> str:
    """Encode index names or patterns as one URL path segment, as in f"/{encode_index_path(names)}/_search"."""
    segment = quote(names if isinstance(names, str) else ",".join(names), safe=",*")
    if not segment:
        raise ValueError("names is empty, which the server would interpret as all indices")
    return segment


def retry_transient_errors[T](settings: ElasticsearchSettings, function: Callable[[], T]) -> T:
    """Return the result of `function`, calling it again with backoff after a transient ClusterError."""
    return _build_retrying(
        settings,
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, ClusterError) and error.is_transient),
        before_sleep=lambda state: log.warning(
            "request failed and will be retried", cause=str(state.outcome.exception())
        ),
        reraise=True,
    )(function)


class HttpClient(ABC):
    """A thread-safe connection pool for a JSON API, with retries."""

    section: ClassVar[str]  # the config section that error messages refer to
    name: ClassVar[str]
    wrong_url_hint: ClassVar[str]  # the hint when another service responds
    headers: ClassVar[dict[str, str]] = {}

    def __init__(self, settings: ElasticsearchSettings) -> None:
        self._settings = settings
        self._node = Urllib3HttpNode(config := build_node_config(settings, self.section))
        self.url = self._node.base_url
        self._proxy = find_proxy(self.url)
        if self._proxy:
            self._node = ProxiedNode(config, self._proxy)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._node.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url})"

    def call_api(
        self,
        method: str,
        path: str,
        body: Body = None,
        params: Params = None,
        *,
        ignore: Collection[int] = (),
        retry: bool = True,
    ) -> Json:
        """Return the decoded response. Statuses in `ignore` do not raise. Pass `retry=False` if not idempotent."""
        response = self.call_api_raw(method, path, body, params, ignore=ignore, retry=retry)
        try:
            decoded: Json = orjson.loads(response or b"{}")
        except orjson.JSONDecodeError:
            raise ClusterError(f"{method} {self.url}{path} returned a body that is not valid JSON") from None
        return decoded

    def call_api_raw(
        self,
        method: str,
        path: str,
        body: Body = None,
        params: Params = None,
        *,
        ignore: Collection[int] = (),
        retry: bool = True,
    ) -> bytes:
        """Like `call_api`, but return the response body undecoded."""
        send_request = partial(self._send_request, method, path, body, params, ignore)
        return retry_transient_errors(self._settings, send_request) if retry else send_request()

    def retry_until[T](self, function: Callable[[], T], is_done: Callable[[T], bool]) -> T:
        """Call `function` with backoff until its result `is_done` or no retry remains. Return the last result."""
        return _build_retrying(
            self._settings,
            retry=tenacity.retry_if_not_result(is_done),
            retry_error_callback=lambda state: state.outcome.result(),
        )(function)

    def _send_request(self, method: str, path: str, body: Body, params: Params, ignore: Collection[int]) -> bytes:
        request = f"{method} {self.url}{path}" + (
            f" via {self._proxy.variable} {self._proxy.url}" if self._proxy else ""
        )
        query = {key: str(value).lower() if isinstance(value, bool) else value for key, value in (params or {}).items()}
        target = f"{path}?{urlencode(query, safe=',*')}" if query else path
        headers = HttpHeaders(self.headers)
        if isinstance(body, tuple):
            body, headers["content-type"] = body
        elif isinstance(body, bytes):
            headers["content-type"] = "application/x-ndjson"
        elif body is not None:
            body, headers["content-type"] = orjson.dumps(body), "application/json"
        try:
            meta, response = self._node.perform_request(method, target, body, headers)
        except TransportError as error:
            raise build_transport_error(request, error, self.section, self.name) from None
        if meta.status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
            raise build_proxy_error(request, f"status {meta.status}", is_transient=False)
        if meta.status >= 300 and meta.status not in ignore:
            raise self._build_status_error(request, meta.status, response)
        if response and "json" not in (meta.mimetype or ""):
            raise ClusterError(f"{request} gave {meta.mimetype}, not JSON. {self.wrong_url_hint}", status=meta.status)
        return response

    @abstractmethod
    def _build_status_error(self, request: str, status: int, response: bytes) -> ClusterError: ...


class Cluster(HttpClient):
    section, name, wrong_url_hint = "elasticsearch", "the cluster", WRONG_URL_HINT

    def _build_status_error(self, request: str, status: int, response: bytes) -> ClusterError:
        return build_status_error(request, status, response)


def _build_retrying(settings: ElasticsearchSettings, **options: Any) -> tenacity.Retrying:
    """Return the retry policy of `settings`: exponential backoff, of which half is fixed and half is random."""
    half_backoff = settings.backoff_seconds / 2, MAX_BACKOFF_SECONDS / 2
    return tenacity.Retrying(
        stop=tenacity.stop_after_attempt(settings.retries + 1),
        wait=tenacity.wait_exponential(*half_backoff) + tenacity.wait_random_exponential(*half_backoff),
        **options,
    )


def _build_unavailable_index_hint(error_type: str, response: bytes) -> str | None:
    """Return a hint if `response` reports a closed index or missing shards. Its top-level reason names neither."""
    text = response.decode(errors="replace")
    if error_type == "index_closed_exception" and (names := re.findall(r'"index"\s*:\s*"([^"]+)"', text)):
        problem, repair = "Closed", "Open or delete it"
    elif shards := re.search(r"Search rejected due to missing shards \[(.*?\])\]", text):
        names = re.findall(r"\[([^\[\]]+)\]\[\d+\]", shards[1])
        problem, repair = "Unassigned shards in", "Restore or delete it (GET _cluster/allocation/explain has the cause)"
    else:
        return None
    # Security resolves a pattern to data stream names, so a single backing index cannot be excluded.
    exclusions = (f'"-{stream[1]}*"' if (stream := _BACKING_INDEX.fullmatch(name)) else f'"-{name}"' for name in names)
    return (
        f"{problem}: {format_index_names(names)}. {repair}; "
        f"or, to stop reading a source, add {format_index_names(exclusions)} to the end of `indices`."
    )


def _parse_error_body(response: bytes) -> tuple[str, str]:
    """Return the server's error type and reason. Other bodies are omitted: a proxy's page may echo the request."""
    try:
        error = orjson.loads(response)["error"]
        if isinstance(error, str):
            return "", error
        # A search's top-level reason is only "all shards failed".
        roots = [
            f"{root['type']}: {root['reason']}"
            for root in error.get("root_cause", [])[:1]
            if root["type"] != error["type"]
        ]
        return error["type"], "; ".join([error.get("reason") or "", *roots])
    except ValueError, LookupError, TypeError, AttributeError:
        return "", ""
