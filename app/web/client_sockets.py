"""What the gateway puts around a client's socket."""

import socket
import time
from typing import Any

from tasks.runtime.pacing import let_others_run

_MOST_READ = 128 << 10
_TURN = 0.001


class TurnTaking:
    """gevent switches only when there is nothing to read, so a fast sender would hold up all others."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self.sendall = sock.sendall
        self.turn_began: float | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sock, name)

    def recv(self, size: int, flags: int = 0) -> bytes:
        if self.turn_began is not None and not flags and time.monotonic() - self.turn_began > _TURN:
            let_others_run()
            self.turn_began = None
        data = self._sock.recv(min(size, _MOST_READ), flags)
        self.turn_began = self.turn_began or time.monotonic()
        return data


class Corked:
    """A socket that sends a response's headers with its first bytes, and so wakes the client only once."""

    def __init__(self, sock: Any, request: Any = None) -> None:
        """`request` is gunicorn's."""
        self.unread = False  # the client may still be sending the request's body
        self._sock, self._request = sock, request
        self._head: bytes | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sock, name)

    def close_afterwards(self, *, unread: bool) -> None:
        """WSGI has no way to ask for this: gunicorn drops an application's `Connection: close`."""
        self.unread = unread
        self._request.force_close()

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
