"""The connections to one engine. urllib3 dials them, with its TLS and proxies; idle ones are kept here."""

import ipaddress
import socket
import time
from collections import deque
from typing import Any
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import HTTPError

from tasks.runtime.errors import SetupError
from tasks.runtime.sockets import is_quiet

CONNECT_TIMEOUT = 5.0
IDLE_CONNECTIONS = 1024  # kept for reuse; any number may be open at once
MAX_IDLE = 60.0  # seconds; a NAT may forget a quiet connection without a word
_SOCKET_OPTIONS = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1), (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]


class Connections:
    def __init__(self, scheme: str, host: str, port: int | None) -> None:
        self._tls = scheme == "https"
        self._address = host, port or (443 if self._tls else 80)
        self._proxy = _proxy_for(scheme, host)
        # None unless requests go to a proxy as they are. With TLS they go through it in a tunnel.
        self.proxy_headers = dict(self._proxy.proxy_headers) if self._proxy and not self._tls else None
        self._idle: deque[tuple[socket.socket, float]] = deque()
        self._closed = False

    def dial(self) -> socket.socket:
        """A new connection. Raises an OSError or urllib3's HTTPError."""
        options: dict[str, Any] = {"timeout": CONNECT_TIMEOUT, "socket_options": _SOCKET_OPTIONS}
        (host, port), tls = self._address, self._tls
        if self._proxy and (proxy := self._proxy.proxy):
            host, port, tls = str(proxy.host).strip("[]"), proxy.port or 80, tls or proxy.scheme == "https"
            options |= {"proxy": proxy, "proxy_config": self._proxy.proxy_config}
        connection = (HTTPSConnection if tls else HTTPConnection)(host, port, **options)
        if self._proxy and proxy and self._tls:
            connection.set_tunnel(*self._address, self._proxy.proxy_headers, str(proxy.scheme))
        try:
            connection.connect()
        except BaseException:
            connection.close()
            raise
        sock: socket.socket = connection.sock
        return sock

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


def _proxy_for(scheme: str, host: str) -> urllib3.ProxyManager | None:
    if is_local(host) or proxy_bypass(host) or not (url := getproxies().get(scheme)):
        return None
    try:
        address = urllib3.util.parse_url(url if "://" in url else f"http://{url}")
        login = urllib3.make_headers(proxy_basic_auth=unquote(address.auth)) if address.auth else None
        return urllib3.ProxyManager(address.url, proxy_headers=login)
    except HTTPError:
        raise SetupError(f"{scheme.upper()}_PROXY is not an http:// or https:// address.") from None
