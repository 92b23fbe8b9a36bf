"""Runs the gateway on gunicorn's gevent worker."""

import importlib
import itertools
import resource
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import gevent
from gunicorn.app.base import BaseApplication
from gunicorn.workers.ggevent import GeventWorker

from app.gateway.settings import GatewaySettings
from app.web.client_sockets import Corked, TurnTaking
from tasks.runtime.gc_tuning import tune_memory

# Connections beyond the open responses, so that /health and refusals get through.
_SPARE_CONNECTIONS = 1000
_SPARE_FILES = 64
# Longer than the 60 s of common load balancers, so that they are the ones to close.
_IDLE_SECONDS = 75
_LAST_CHANCE = 0.5
# When connections run short, one that has been idle this long is closed for a new client.
_BRIEF_IDLE = 1.0
# After the drain timeout: the time for open responses to send their error, before gunicorn cuts them.
_FAREWELL = 3
# A client that neither sends nor reads for this long, when it should, has gone.
_STUCK_CLIENT = 120


class WebProcess(GeventWorker):  # type: ignore[misc]
    """Keeps room for new clients, and stops better than gunicorn's own.

    That one waits out its graceful time for idle connections and then cuts open responses. Behind some
    proxies a cut stream looks finished, so they end with an error event here.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._idle: dict[Any, tuple[gevent.Timeout, float]] = {}  # by greenlet, longest idle first
        self._connections = 0
        most = self.worker_connections
        self._comfortable = most - min(_SPARE_CONNECTIONS // 2, most // 20)
        self._making_room: Any = None

    def handle(self, listener: Any, client: socket.socket, addr: Any) -> None:
        self._connections += 1
        if self._connections > self._comfortable and not self._making_room:
            self._making_room = gevent.spawn(self._make_room)
        try:
            super().handle(listener, TurnTaking(client), addr)
        finally:
            self._connections -= 1

    @contextmanager
    def timeout_ctx(self) -> Iterator[None]:
        me = gevent.getcurrent()
        seconds = self.cfg.keepalive if self.alive else _LAST_CHANCE
        with gevent.Timeout(seconds, False) as timeout:  # type: ignore[arg-type]
            self._idle[me] = timeout, time.monotonic()
            try:
                yield
            finally:
                del self._idle[me]

    def handle_request(self, listener_name: Any, req: Any, sock: Any, addr: Any) -> None:
        sock.settimeout(_STUCK_CLIENT)
        corked = Corked(sock, req)
        if self._connections > self._comfortable:
            req.force_close()
        try:
            super().handle_request(listener_name, req, corked, addr)
        finally:
            corked.flush()
            sock.turn_began = None
            if corked.unread:
                self._hear_out(sock)

    def _hear_out(self, sock: socket.socket) -> None:
        """Closing a socket with bytes unread resets it, and the client would lose the response."""
        with self.timeout_ctx(), suppress(OSError):
            sock.shutdown(socket.SHUT_WR)
            while sock.recv(1 << 20):
                pass

    def _make_room(self) -> None:
        while (excess := self._connections - self._comfortable) > 0:
            self._close_idle(excess, _BRIEF_IDLE)
            gevent.sleep(0.02)

    def handle_exit(self, sig: int, frame: Any) -> None:
        super().handle_exit(sig, frame)
        gevent.spawn_later(_LAST_CHANCE, self._close_idle)
        gevent.spawn_later(self.cfg.graceful_timeout - _FAREWELL, self._end_responses)

    def _end_responses(self) -> None:
        self.wsgi.extensions["inferq"].subscription.stop()

    def _close_idle(self, most: int | None = None, idle_for: float = 0) -> None:
        def expire(waiter: Any) -> None:
            if waiter in self._idle and time.monotonic() - self._idle[waiter][1] >= idle_for:
                waiter.throw(self._idle[waiter][0])

        for waiter in list(itertools.islice(self._idle, most)):
            gevent.get_hub().loop.run_callback(expire, waiter)


class _Server(BaseApplication):  # type: ignore[misc]
    def __init__(self, options: dict[str, Any], make_app: Callable[[], Any]) -> None:
        self._options, self._make_app = options, make_app
        super().__init__()

    def load_config(self) -> None:
        for name, value in self._options.items():
            self.cfg.set(name, value)

    def load(self) -> Any:
        app = self._make_app()
        tune_memory()
        return app


def stream_capacity(settings: GatewaySettings) -> int:
    """How many requests may be open. Some connections are left for /health and for refusals."""
    most = _connection_capacity(settings)
    return min(settings.max_streams, max(most - _SPARE_CONNECTIONS, most * 9 // 10))


def _connection_capacity(settings: GatewaySettings) -> int:
    """Raises the limit on open files as far as needed, and says how many connections fit under it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = settings.max_streams + _SPARE_CONNECTIONS + _SPARE_FILES
    for limit in (wanted, hard, 10240):  # the last is macOS's own ceiling
        if soft != resource.RLIM_INFINITY and soft < limit <= wanted:
            try:
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
                soft = limit
            except (ValueError, OSError):
                continue
    return (wanted if soft == resource.RLIM_INFINITY else min(soft, wanted)) - _SPARE_FILES


def serve(settings: GatewaySettings, make_app: Callable[[], Any]) -> None:
    """`make_app` runs in each web process, after gevent has patched it."""
    host = settings.check_address()
    options = {
        "bind": f"[{host}]:{settings.port}" if ":" in host else f"{host}:{settings.port}",
        "workers": settings.processes,
        "worker_class": f"{__name__}.WebProcess",
        "worker_connections": _connection_capacity(settings),
        "backlog": 4096,
        "sendfile": False,  # it would overtake the corked headers
        "keepalive": _IDLE_SECONDS,
        "graceful_timeout": settings.web_drain_timeout + _FAREWELL,
        "control_socket_disable": True,
        "loglevel": "warning",
        "proc_name": "inferq web",
    }
    # Before the port opens, so that no client waits in its backlog for the imports of a web process.
    importlib.import_module("app.web.factory")
    _Server(options, make_app).run()
