"""HTTP requests to one engine, on connections that are kept between them."""

import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import msgspec
import urllib3
from urllib3.exceptions import HTTPError

from tasks.engine import Died, Fault, Unreachable
from tasks.queue.bulk import encode_body
from tasks.runtime.errors import SetupError
from tasks.runtime.pacing import paced
from workers.engines.connections import Connections
from workers.engines.response import Malformed, Response

CONTROL_TIMEOUT = 10.0
HEALTH_TIMEOUT = 30.0  # a backstop: the worker has its own deadline for probes
MAX_BODY = 256 << 20
_IN_URLS = "/?%:@!$&'()*+,;=[]"
Parts = list[bytes | memoryview]


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes

    def json(self) -> Any:
        """The body of a 200, or None if it is anything but JSON."""
        return parse_json(self.body) if self.status == 200 else None

    def object(self) -> dict[str, Any]:
        found = self.json()
        return found if isinstance(found, dict) else {}


def parse_json(raw: bytes) -> Any:
    try:
        return msgspec.json.decode(raw)
    except (ValueError, RecursionError):
        return None


class Transport:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        except ValueError:
            raise SetupError("The engine's URL has a malformed host or port.") from None
        if parts.scheme not in ("http", "https") or not host:
            raise SetupError("An engine's URL must start with http://, https:// or grpc:// and name a host.")
        if api_key and not re.fullmatch(r"[\x20-\x7e]+", api_key):
            raise SetupError("The engine's API key holds a line break or a character outside ASCII.")

        self.host, self.name = host, f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        authority = (f"[{host.partition('%')[0]}]" if ":" in host else host) + (f":{port}" if port else "")
        self.headers = {
            "host": authority,
            "content-type": "application/json",
            "user-agent": "inferq",
            "accept-encoding": "identity",
        }
        if parts.username:
            login = unquote(f"{parts.username}:{parts.password or ''}")
            self.headers |= urllib3.make_headers(basic_auth=login)
        if api_key:
            self.headers["authorization"] = f"Bearer {api_key}"
        self.api_key = api_key
        self._secrets = [secret for secret in (api_key, unquote(parts.password or "")) if secret]
        self._query = quote(parts.query, _IN_URLS)
        self._connections = Connections(parts.scheme, host, port)
        self._origin = ""
        if self._connections.proxy_headers is not None:
            self._origin = f"http://{authority}"  # a proxy needs absolute URLs
            self.headers |= self._connections.proxy_headers

        path = quote(parts.path.rstrip("/"), _IN_URLS)
        # A path with a version in it (/v1, /v1beta/openai) is the API's base; any other is the server's root.
        self._api = path if re.search(r"/v\d+[a-z\d]*(/|$)", path) else f"{path}/v1"
        self._root = path.removesuffix("/v1")

    def scrub(self, text: str) -> str:
        for secret in self._secrets:
            # A placeholder such as "x" is no secret, and replacing it would mangle every message.
            if len(secret) > 3:
                text = text.replace(secret, "[hidden]")
        return text

    def _target(self, route: str) -> str:
        """Routes under /v1 go to the API's base, and all others to the server's root."""
        path = self._api + route[3:] if route.startswith("/v1/") else self._root + route
        if self._query:
            path += ("&" if "?" in path else "?") + self._query
        return self._origin + path

    @contextmanager
    def open(
        self,
        method: str,
        route: str,
        body: Any = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Iterator[Response]:
        """The response, unread. Leaving before its end closes the socket, which cancels the request."""
        sock, response = self._send(route, self._request(method, route, body, headers or {}), timeout)
        try:
            yield response
        except TimeoutError:
            raise Fault(f"The engine at {self.name} stopped in the middle of its answer.") from None
        except OSError:
            raise Died(f"The connection to the engine at {self.name} broke in mid-answer.") from None
        finally:
            response.close()
            self._connections.put(sock) if response.reusable else sock.close()

    def _request(self, method: str, route: str, body: Any, headers: Mapping[str, str]) -> Parts:
        first, *rest = [b""] if body is None else encode_body(body)
        lines = [f"{method} {self._target(route)} HTTP/1.1"]
        lines += map(": ".join, {**headers, **self.headers}.items())
        if method != "GET":
            lines.append(f"content-length: {len(first) + sum(map(len, rest))}")
        if not "".join(lines).isprintable():
            raise Fault("A header for the engine holds a control character.")
        return ["\r\n".join(lines).encode() + b"\r\n\r\n" + first, *rest]

    def _send(self, route: str, request: Parts, timeout: float | None) -> tuple[socket.socket, Response]:
        broken = Died(f"The engine at {self.name} closed the connection without an answer.")
        idle, resent = self._connections.take(), False
        while True:
            try:
                sock = idle or self._connections.dial()
            except (HTTPError, OSError) as error:
                # If the engine has gone since the first try, this very request may have killed it.
                if resent:
                    raise broken from None
                raise Unreachable(f"Cannot reach the engine at {self.name}: {_cause(error)}.") from None
            try:
                return sock, _exchange(sock, request, timeout)
            except TimeoutError:
                raise Fault(f"The engine at {self.name} did not answer {route} in time.") from None
            except OSError as error:
                if not idle or isinstance(error, Malformed):
                    raise broken from None
                # The engine closed an idle connection just as it was reused.
                idle, resent = None, True

    def ask(self, method: str, route: str, body: Any = None, timeout: float = CONTROL_TIMEOUT) -> Reply:
        """A short exchange, whatever its status."""
        with self.open(method, route, body, timeout=timeout) as response:
            return Reply(response.status, read_all(response))

    def get(self, route: str, timeout: float = CONTROL_TIMEOUT) -> Reply:
        return self.ask("GET", route, timeout=timeout)

    def close(self) -> None:
        self._connections.close()


def _exchange(sock: socket.socket, request: Parts, timeout: float | None) -> Response:
    try:
        sock.settimeout(timeout)
        # An engine may refuse a large body, and hang up, before it has read all of it.
        with suppress(BrokenPipeError, ConnectionResetError):
            for part in request:
                for step in paced(part):
                    sock.sendall(step)
        response = Response(sock)
        response.read_head()
    except BaseException:
        sock.close()
        raise
    return response


def read_all(response: Response, limit: int = MAX_BODY) -> bytes:
    parts, size = [], 0
    while part := response.read():
        size += len(part)
        if size > limit:
            raise Fault(f"The engine's answer is larger than {limit >> 20} MiB.")
        parts.append(part)
    return b"".join(parts)


def _cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(getattr(error, "strerror", None) or error).lower()
