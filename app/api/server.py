"""Runs the gateway on gunicorn's gevent worker."""

import importlib
import resource
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gevent
from gunicorn.app.base import BaseApplication
from gunicorn.workers.ggevent import GeventWorker

from app.api.settings import GatewaySettings
from tasks.memory import tune_memory

# Connections beyond the open responses, so that /health and refusals get through.
_SPARE_CONNECTIONS = 1000
_SPARE_FILES = 64
# Longer than the 60 s of common load balancers, so that they are the ones to close.
_IDLE_SECONDS = 75
_LAST_CHANCE = 0.5
# After the drain timeout: the time for open responses to send their error, before gunicorn cuts them.
_FAREWELL = 3
# A client that neither sends nor reads for this long, when it should, has gone.
_STUCK_CLIENT = 120


class Corked:
    """A socket that sends a response's headers with its first bytes, and so wakes the client only once."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._head: bytes | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sock, name)

    def sendall(self, data: bytes) -> None:
        if self._head is None and not data.startswith(b"HTTP/1.1 1"):
            self._head = data
        elif self._head:
            head, self._head = self._head, b""
            self._sock.sendall(head + data)
        else:
            self._sock.sendall(data)

    def flush(self) -> None:
        if self._head:
            self.sendall(b"")


class Worker(GeventWorker):  # type: ignore[misc]
    """Stops better than gunicorn's own, which waits out its graceful time for idle connections and then cuts
    open responses. Behind some proxies a cut stream looks finished, so they end with an error event here.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._idle: dict[Any, gevent.Timeout] = {}

    @contextmanager
    def timeout_ctx(self) -> Iterator[None]:
        me = gevent.getcurrent()
        seconds = self.cfg.keepalive if self.alive else _LAST_CHANCE
        with gevent.Timeout(seconds, False) as self._idle[me]:  # type: ignore[arg-type]
            try:
                yield
            finally:
                del self._idle[me]

    def handle_request(self, listener_name: Any, req: Any, sock: socket.socket, addr: Any) -> None:
        sock.settimeout(_STUCK_CLIENT)
        corked = Corked(sock)
        try:
            super().handle_request(listener_name, req, corked, addr)
        finally:
            corked.flush()

    def handle_exit(self, sig: int, frame: Any) -> None:
        super().handle_exit(sig, frame)
        gevent.spawn_later(_LAST_CHANCE, self._close_idle)
        gevent.spawn_later(self.cfg.graceful_timeout - _FAREWELL, self._end_responses)

    def _end_responses(self) -> None:
        self.wsgi.extensions["inferq"].hub.stop()

    def _close_idle(self) -> None:
        def expire(waiter: Any) -> None:
            if waiter in self._idle:
                waiter.throw(self._idle[waiter])

        for waiter in list(self._idle):
            gevent.get_hub().loop.run_callback(expire, waiter)


class _Server(BaseApplication):  # type: ignore[misc]
    def __init__(self, options: dict[str, Any], make_app: Callable[[], Any]) -> None:
        self._options, self._make_app = options, make_app
        super().__init__()

    def load_config(self) -> None:
        for name, value in self._options.items():
            if name in self.cfg.settings:
                self.cfg.set(name, value)

    def load(self) -> Any:
        app = self._make_app()
        tune_memory()
        return app


def stream_capacity(settings: GatewaySettings) -> int:
    """Raise the limit on open files as far as needed, and say how many open responses fit under it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = settings.max_streams + _SPARE_CONNECTIONS + _SPARE_FILES
    for limit in (wanted, hard, 10240):  # the last is macOS's own ceiling
        if soft != resource.RLIM_INFINITY and soft < limit <= wanted:
            try:
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
                soft = limit
            except (ValueError, OSError):
                continue
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return settings.max_streams
    return min(settings.max_streams, (soft - _SPARE_FILES) * 9 // 10)


def serve(settings: GatewaySettings, make_app: Callable[[], Any]) -> None:
    """`make_app` runs in each web process, after gevent has patched it."""
    host = settings.check_address()
    options = {
        "bind": f"[{host}]:{settings.port}" if ":" in host else f"{host}:{settings.port}",
        "workers": settings.processes,
        "worker_class": f"{__name__}.Worker",
        "worker_connections": stream_capacity(settings) + _SPARE_CONNECTIONS,
        "backlog": 4096,
        "sendfile": False,  # it would overtake the corked headers
        "keepalive": _IDLE_SECONDS,
        "graceful_timeout": settings.web_drain_timeout + _FAREWELL,
        "control_socket_disable": True,
        "loglevel": "warning",
        "proc_name": "inferq web",
    }
    # Before the port opens, so that no client waits in its backlog for the imports of a web process.
    importlib.import_module("app.api.factory")
    _Server(options, make_app).run()
