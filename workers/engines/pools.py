"""The connections to one engine. urllib3 dials them, with its TLS and proxies; idle ones are kept here."""

import ipaddress
import socket
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.exceptions import HTTPError

from tasks.runtime.errors import SetupError
from tasks.runtime.sockets import is_quiet

CONNECT_TIMEOUT = 5.0
IDLE_CONNECTIONS = 1024  # kept for reuse; any number may be open at once
MAX_IDLE = 60.0  # seconds; a NAT may forget a quiet connection without a word


class Pool:
    """`dial` raises an OSError or urllib3's HTTPError."""

    def __init__(
        self, dial: Callable[[], socket.socket], proxy_headers: dict[str, str] | None = None
    ) -> None:
        self.dial = dial
        self.proxy_headers = proxy_headers  # None unless requests go to a proxy as they are, not in a tunnel
        self._idle: deque[tuple[socket.socket, float]] = deque()
        self._closed = False

    def take(self) -> socket.socket | None:
        """An idle connection that seems alive."""
        while True:
            try:
                sock, since = self._idle.pop()
            except IndexError:
                return None
            if time.monotonic() - since <= MAX_IDLE and is_quiet(sock):
                return sock
            sock.close()

    def put(self, sock: socket.socket) -> None:
        if self._closed or len(self._idle) >= IDLE_CONNECTIONS:
            sock.close()
        else:
            self._idle.append((sock, time.monotonic()))

    def close(self) -> None:
        self._closed = True
        while sock := self.take():
            sock.close()


def is_local(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".local", ".localhost", ".internal", ".svc"))


def tcp_pool(scheme: str, host: str, port: int | None) -> Pool:
    options: dict[str, Any] = {
        "timeout": CONNECT_TIMEOUT,
        "socket_options": [
            (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
            (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
        ],
    }
    manager = urllib3.PoolManager(**options)
    if proxy := None if is_local(host) or proxy_bypass(host) else getproxies().get(scheme):
        try:
            address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
            login = urllib3.make_headers(proxy_basic_auth=unquote(address.auth)) if address.auth else None
            manager = urllib3.ProxyManager(address.url, proxy_headers=login, **options)
        except HTTPError:
            raise SetupError(f"{scheme.upper()}_PROXY is not an http:// or https:// address.") from None
    source = manager.connection_from_host(host, port, scheme)
    dial = partial(_dial_tcp, source, tunnel=bool(proxy) and scheme == "https")
    return Pool(dial, dict(source.proxy_headers) if proxy and scheme == "http" else None)


def _dial_tcp(source: Any, *, tunnel: bool) -> socket.socket:
    connection = source._new_conn()
    try:
        source._prepare_proxy(connection) if tunnel else connection.connect()
    except BaseException:
        connection.close()
        raise
    sock: socket.socket = connection.sock
    return sock


def unix_pool(path: str) -> Pool:
    def dial() -> socket.socket:
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.connect(path)
        except BaseException:
            sock.close()
            raise
        return sock

    return Pool(dial)
