"""urllib3's connection pools, made to tell a reused connection from a new one."""

import ipaddress
import socket
import time
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.connection import HTTPConnection
from urllib3.exceptions import HTTPError, NewConnectionError

from tasks.errors import SetupError

IDLE_CONNECTIONS = 1024  # kept for reuse; any number may be open at once
MAX_IDLE = 60.0  # seconds; a NAT may forget a quiet connection without a word

# Both are about the current greenlet's request.
must_dial: ContextVar[bool] = ContextVar("must_dial", default=False)
reused: ContextVar[bool] = ContextVar("reused", default=False)


class _Pool(urllib3.HTTPConnectionPool):
    def _get_conn(self, timeout: float | None = None) -> Any:
        connection: Any = super()._get_conn(timeout)
        if must_dial.get() or time.monotonic() - getattr(connection, "idle_since", 0) > MAX_IDLE:
            connection.close()
        reused.set(not connection.is_closed)
        return connection

    def _put_conn(self, conn: Any) -> None:
        if conn is not None:
            conn.idle_since = time.monotonic()
        super()._put_conn(conn)


class _TlsPool(_Pool, urllib3.HTTPSConnectionPool):
    pass


def is_local(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".local", ".localhost", ".internal", ".svc"))


def tcp_pool(scheme: str, host: str, port: int | None) -> urllib3.HTTPConnectionPool:
    options: dict[str, Any] = {
        "maxsize": IDLE_CONNECTIONS,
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
    manager.pool_classes_by_scheme = {"http": _Pool, "https": _TlsPool}
    return manager.connection_from_host(host, port, scheme)


def unix_pool(path: str) -> urllib3.HTTPConnectionPool:
    class Connection(HTTPConnection):
        def _new_conn(self) -> socket.socket:
            sock = socket.socket(socket.AF_UNIX)
            try:
                sock.connect(path)
            except OSError as error:
                sock.close()
                raise NewConnectionError(self, "no such socket") from error
            return sock

    pool = _Pool("localhost", maxsize=IDLE_CONNECTIONS)
    pool.ConnectionCls = Connection
    return pool
