"""Pooled HTTP to one engine, at an `http://`, `https://` or `unix:///path` address."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
import urllib3
from urllib3.exceptions import HTTPError, ProtocolError, ReadTimeoutError

from tasks.engine import Died, Fault, Unreachable
from tasks.errors import SetupError
from workers.engines import pools

CONNECT_TIMEOUT = 5.0
CONTROL_TIMEOUT = 10.0
MAX_BODY = 256 << 20
READ_SIZE = 1 << 16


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
            port = parts.port
        except ValueError:
            raise SetupError("The engine's URL has a malformed host or port.") from None
        if api_key and not re.fullmatch(r"[\x20-\x7e]+", api_key):
            raise SetupError("The engine's API key holds a line break or a character outside ASCII.")

        self.host = parts.hostname or "localhost"
        self.headers = {"content-type": "application/json", "user-agent": "inferq"}
        if parts.username:
            login = unquote(f"{parts.username}:{parts.password or ''}")
            self.headers |= urllib3.make_headers(basic_auth=login)
        if api_key:
            self.headers["authorization"] = f"Bearer {api_key}"
        self.api_key = api_key
        self._secrets = [secret for secret in (api_key, unquote(parts.password or "")) if secret]
        self._query = parts.query
        self._origin = ""  # set where a plain proxy needs absolute URLs

        if parts.scheme == "unix":
            self.name, path = url, ""
            self._pool = pools.unix_pool(parts.path)
        elif parts.scheme in ("http", "https") and parts.hostname:
            self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
            path = parts.path.rstrip("/")
            self._pool = pools.tcp_pool(parts.scheme, self.host, port)
            if self._pool.proxy and parts.scheme == "http":
                self._origin = self.name
        else:
            raise SetupError("An engine's URL must start with http://, https:// or grpc:// and name a host.")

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
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        """The response, unread. Leaving before its end closes the socket, which cancels the request."""
        payload = None if body is None else msgspec.json.encode(body)
        response = self._send(method, route, payload, {**(headers or {}), **self.headers}, timeout)
        try:
            yield response
        except ReadTimeoutError:
            raise Fault(f"The engine at {self.name} stopped in the middle of its answer.") from None
        except (HTTPError, OSError):
            raise Died(f"The connection to the engine at {self.name} broke in mid-answer.") from None
        finally:
            # A response that was read to its end has already given its connection back.
            response.close()
            response.release_conn()

    def _send(
        self, method: str, route: str, payload: bytes | None, headers: dict[str, str], timeout: float | None
    ) -> urllib3.BaseHTTPResponse:
        broken = Died(f"The engine at {self.name} closed the connection without an answer.")
        resent = False
        while True:
            pools.must_dial.set(resent)
            try:
                return self._pool.urlopen(
                    method,
                    self._target(route),
                    body=payload,
                    headers=headers,
                    timeout=urllib3.Timeout(connect=CONNECT_TIMEOUT, read=timeout),
                    retries=False,
                    redirect=False,
                    assert_same_host=False,
                    preload_content=False,
                    decode_content=False,
                )
            except ReadTimeoutError:
                raise Fault(f"The engine at {self.name} did not answer {route} in time.") from None
            except (HTTPError, OSError) as error:
                hung_up = isinstance(error, ProtocolError | urllib3.exceptions.SSLError)
                if hung_up and pools.reused.get():
                    # The engine closed an idle connection just as it was reused.
                    resent = True
                    continue
                # If the engine has gone since the first try, this very request may have killed it.
                if resent or isinstance(error, ProtocolError):
                    raise broken from None
                raise Unreachable(f"Cannot reach the engine at {self.name}: {_cause(error)}.") from None

    def ask(self, method: str, route: str, body: Any = None, timeout: float = CONTROL_TIMEOUT) -> Reply:
        """A short exchange, whatever its status."""
        with self.open(method, route, body, timeout=timeout) as response:
            return Reply(response.status, read_all(response))

    def get(self, route: str, timeout: float = CONTROL_TIMEOUT) -> Reply:
        return self.ask("GET", route, timeout=timeout)

    def close(self) -> None:
        self._pool.close()


def read_all(response: urllib3.BaseHTTPResponse, limit: int = MAX_BODY) -> bytes:
    parts, size = [], 0
    while part := response.read(1 << 20):
        size += len(part)
        if size > limit:
            raise Fault(f"The engine's answer is larger than {limit >> 20} MiB.")
        parts.append(part)
    return b"".join(parts)


def release(response: urllib3.BaseHTTPResponse) -> None:
    """Read the few bytes that follow a stream's last event, so that its connection can be used again."""
    sock = getattr(response.connection, "sock", None)
    if sock is not None:
        with suppress(HTTPError, OSError):
            sock.settimeout(0.05)
            response.read(READ_SIZE)


def _cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(getattr(error, "strerror", None) or error).lower()
