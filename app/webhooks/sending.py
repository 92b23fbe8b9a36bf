"""One POST to a receiver: only to an allowed address, with no redirect, and within a time limit."""

import os
import queue
import socket
import ssl
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cache
from http.client import HTTPConnection, HTTPException
from typing import Any

from requests.utils import DEFAULT_CA_BUNDLE_PATH
from urllib3.util import parse_url

from app.webhooks.destinations import is_allowed
from app.webhooks.settings import Network


class Undelivered(Exception):
    """Its text is shown to the client, so it says nothing of the operator's network."""


class ForbiddenDestination(Undelivered):
    """Trying again would not help."""


def _resolve(host: str, port: int, timeout: float) -> Sequence[Any]:
    """A look-up has no timeout and cannot be interrupted, so a slow one is left behind in its own thread."""
    answer: queue.SimpleQueue[Sequence[Any]] = queue.SimpleQueue()

    def look_up() -> None:
        try:
            answer.put(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        except (OSError, UnicodeError):
            answer.put([])

    threading.Thread(target=look_up, daemon=True).start()
    try:
        found = answer.get(timeout=timeout)
    except queue.Empty:
        raise Undelivered(f"The host name did not resolve within {timeout:g} s.") from None
    if not found:
        raise Undelivered("The host name does not resolve.")
    return found


class _Dialer:
    """Connects to the very address that it checked, so a name cannot resolve otherwise in between."""

    def __init__(self, allowed: Sequence[Network], timeout: float) -> None:
        self._allowed, self._timeout = allowed, timeout
        self._deadline = time.monotonic() + timeout
        self._handles: list[socket.socket] = []
        self.timed_out = False

    def dial(self, host: str, port: int) -> socket.socket:
        found = _resolve(host, port, self._timeout)
        usable = [each for each in found if is_allowed(str(each[4][0]), self._allowed)]
        if not usable:
            raise ForbiddenDestination(
                "The host has no public address. The operator can allow it with --webhook-allow."
            )
        for family, kind, protocol, _, address in usable:
            if (left := self._deadline - time.monotonic()) <= 0:
                break
            with suppress(OSError), socket.socket(family, kind, protocol) as attempt:
                attempt.settimeout(min(left, self._timeout / min(len(usable), 3)))
                attempt.connect(address)
                attempt.settimeout(self._timeout)
                # TLS takes the socket over, so `hang_up` needs a handle of its own.
                self._handles.append(attempt.dup())
                if not self.timed_out:
                    return attempt.dup()
        if time.monotonic() >= self._deadline:
            raise Undelivered(f"No connection was made within {self._timeout:g} s.")
        raise Undelivered("The connection failed.")

    def hang_up(self) -> None:
        """A socket's timeout is for each read, which a receiver that drips its answer never meets."""
        self.timed_out = True
        for handle in self._handles:
            with suppress(OSError):
                handle.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for handle in self._handles:
            handle.close()


@cache
def _tls(trusted: str) -> ssl.SSLContext:
    if os.path.isdir(trusted):
        return ssl.create_default_context(capath=trusted)
    return ssl.create_default_context(cafile=trusted)


def post(url: str, body: bytes, headers: dict[str, str], allowed: Sequence[Network], timeout: float) -> int:
    """The answer's status; its body is never read. Raises Undelivered if there is none."""
    dialer = _Dialer(allowed, timeout)
    timer = threading.Timer(timeout, dialer.hang_up)
    late = Undelivered(f"No answer came within {timeout:g} s.")
    timer.start()
    try:
        parts = parse_url(url)
        host, secure = str(parts.host).strip("[]"), parts.scheme == "https"
        with closing(HTTPConnection(host, parts.port or (443 if secure else 80))) as connection:
            connection.sock = dialer.dial(host, connection.port)
            if secure:
                tls = _tls(os.environ.get("REQUESTS_CA_BUNDLE") or DEFAULT_CA_BUNDLE_PATH)
                connection.sock = tls.wrap_socket(connection.sock, server_hostname=host.rstrip("."))
            connection.request("POST", parts.request_uri, body, {"Host": str(parts.netloc), **headers})
            with connection.getresponse() as response:
                if dialer.timed_out:
                    raise late
                return response.status
    except (OSError, HTTPException, ValueError) as error:
        if dialer.timed_out or isinstance(error, TimeoutError):
            raise late from None
        insecure = isinstance(error, ssl.SSLError)
        raise Undelivered("TLS failed." if insecure else "The receiver gave no HTTP answer.") from None
    finally:
        timer.cancel()
        dialer.close()
