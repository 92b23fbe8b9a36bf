"""Moving a computed prompt from a prefill engine to a decode engine.

It waits in a file that has no name, so the kernel frees it however the processes end. A ticket is good once.

ipc   decode → ticket id                                  prefill → status, and the file's descriptor
tcp   prefill → greeting, nonce
      decode → nonce, ticket id, MAC of all so far        prefill → status, the file, MAC of all so far
"""

import contextlib
import hmac
import os
import secrets
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

from tasks.engine import Json
from tasks.runtime.errors import Refusal, SetupError
from workers.builtin.settings import BuiltinSettings

_GREETING = b"inferq-kv-1\n"
_FOUND, _UNKNOWN, _DENIED = b"+", b"?", b"!"
_ID_BYTES = _NONCE_BYTES = 16
_MAC_BYTES = 32
_PIECE = 1 << 20
_TIMEOUT = 10.0  # of silence
_HANDSHAKE_TIMEOUT = 3.0
_MOST_CONNECTIONS = 256


def failure(reason: str) -> Refusal:
    return Refusal(500, "kv_transfer_failed", f"The prompt's KV cache could not be taken over: {reason}.")


@dataclass(frozen=True)
class _Parcel:
    file: IO[bytes]
    size: int
    expires: float


class PendingTransfers:
    """The prefill side. Beyond `most_bytes`, a new parcel pushes out the oldest."""

    def __init__(self, settings: BuiltinSettings, most_bytes: int) -> None:
        self._settings = settings
        self._most_bytes = most_bytes
        self._parcels: dict[bytes, _Parcel] = {}
        self._changed = threading.Condition()
        name = f"inferq-kv-{secrets.token_hex(8)}"
        # Linux has sockets without a file. Whoever connects must still know a ticket's random id.
        path = f"\0{name}" if sys.platform == "linux" else os.path.join(tempfile.gettempdir(), name)
        self._addresses: Json = {"ipc": path}
        _serve(socket.create_server(path, family=socket.AF_UNIX), self._send_ipc)
        if settings.kv_port is not None:
            listener = _listen(settings.kv_host or "", settings.kv_port)
            self._addresses["tcp"] = [settings.kv_host, listener.getsockname()[1]]
            _serve(listener, self._send_tcp)
        threading.Thread(target=self._expire, daemon=True).start()

    def __len__(self) -> int:
        return len(self._parcels)

    def deposit(self, content: bytes) -> Json:
        """Returns the ticket."""
        file = _nameless_file()
        file.write(content)
        file.flush()
        ticket_id = secrets.token_bytes(_ID_BYTES)
        with self._changed:
            while sum(parcel.size for parcel in self._parcels.values()) > self._most_bytes:
                self._parcels.pop(next(iter(self._parcels))).file.close()
            self._parcels[ticket_id] = _Parcel(
                file, len(content), time.monotonic() + self._settings.kv_ticket_ttl
            )
            self._changed.notify()
        return {"id": ticket_id.hex(), "bytes": len(content)} | self._addresses

    def _expire(self) -> None:
        with self._changed:
            while True:
                oldest = next(iter(self._parcels), None)
                if oldest is None:
                    self._changed.wait()
                elif (left := self._parcels[oldest].expires - time.monotonic()) > 0:
                    self._changed.wait(left)
                else:
                    self._parcels.pop(oldest).file.close()

    def _take(self, peer: socket.socket, ticket_id: bytes) -> IO[bytes]:
        with self._changed:
            parcel = self._parcels.pop(ticket_id, None)
        if parcel is None:
            peer.sendall(_UNKNOWN)
            raise ConnectionAbortedError
        return parcel.file

    def _send_ipc(self, peer: socket.socket) -> None:
        with self._take(peer, _receive(peer, _ID_BYTES)) as file:
            socket.send_fds(peer, [_FOUND], [file.fileno()])

    def _send_tcp(self, peer: socket.socket) -> None:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        hello = _GREETING + secrets.token_bytes(_NONCE_BYTES)
        peer.sendall(hello)
        claim = _receive(peer, _NONCE_BYTES + _ID_BYTES)
        mac = _mac(self._settings.kv_secret, hello + claim)
        if not hmac.compare_digest(_receive(peer, _MAC_BYTES), mac.digest()):
            peer.sendall(_DENIED)
            return
        with self._take(peer, claim[_NONCE_BYTES:]) as file:
            peer.settimeout(_TIMEOUT)
            peer.sendall(_FOUND)
            file.seek(0)
            while piece := file.read(_PIECE):
                peer.sendall(piece)
                mac.update(piece)
            peer.sendall(mac.digest())


@contextlib.contextmanager
def collect(protocol: str, ticket: Json, secret: str | None) -> Iterator[IO[bytes]]:
    """The decode side: the file that a ticket stands for."""
    if protocol not in ("ipc", "tcp") or protocol not in ticket:
        raise failure(f"the prefill engine does not offer {protocol}")
    try:
        file = _collect_ipc(ticket) if protocol == "ipc" else _collect_tcp(ticket, secret)
    except OSError as error:
        where = "on this host" if protocol == "ipc" else "at {}:{}".format(*ticket["tcp"])
        raise failure(f"the prefill engine {where} did not answer ({error.strerror or error})") from None
    with file:
        yield file


def _collect_ipc(ticket: Json) -> IO[bytes]:
    with socket.socket(socket.AF_UNIX) as peer:
        peer.settimeout(_TIMEOUT)
        peer.connect(ticket["ipc"])
        peer.sendall(bytes.fromhex(ticket["id"]))
        status, descriptors, _, _ = socket.recv_fds(peer, 1, 1)
    _check(status)
    return open(descriptors[0], "rb")


def _collect_tcp(ticket: Json, secret: str | None) -> IO[bytes]:
    with socket.create_connection(tuple(ticket["tcp"]), _TIMEOUT) as peer, contextlib.ExitStack() as on_error:
        hello = _receive(peer, len(_GREETING) + _NONCE_BYTES)
        if not hello.startswith(_GREETING):
            raise failure("its port speaks another protocol, or a newer version")
        claim = secrets.token_bytes(_NONCE_BYTES) + bytes.fromhex(ticket["id"])
        mac = _mac(secret, hello + claim)
        peer.sendall(claim + mac.digest())
        _check(_receive(peer, 1))
        file = on_error.enter_context(_nameless_file())
        for start in range(0, ticket["bytes"], _PIECE):
            piece = _receive(peer, min(_PIECE, ticket["bytes"] - start))
            mac.update(piece)
            file.write(piece)
        if not hmac.compare_digest(_receive(peer, _MAC_BYTES), mac.digest()):
            raise failure("it was changed on the way, or its sender does not have the --kv-secret")
        file.flush()
        on_error.pop_all()
        return file


def _check(status: bytes) -> None:
    if status == _DENIED:
        raise failure("the two engines have different --kv-secret values")
    if status != _FOUND:
        raise failure("its ticket has expired or was used already")


def _mac(secret: str | None, transcript: bytes) -> hmac.HMAC:
    if not secret:
        raise failure("tcp needs --kv-secret")
    return hmac.new(secret.encode(), transcript, "sha256")


def _receive(peer: socket.socket, size: int) -> bytes:
    pieces = []
    while size:
        if not (piece := peer.recv(size)):
            raise ConnectionError("it hung up")
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


def _nameless_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("inferq-kv"), "w+b")
    return tempfile.TemporaryFile()


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if (error.errno or 0) > 0 else error.strerror  # type: ignore[arg-type]
        raise SetupError(f"--kv-port {port} cannot be opened on {host}: {reason}.") from None


def _serve(listener: socket.socket, send: Callable[[socket.socket], None]) -> None:
    room = threading.Semaphore(_MOST_CONNECTIONS)

    def converse(peer: socket.socket) -> None:
        with contextlib.suppress(OSError), peer:
            peer.settimeout(_HANDSHAKE_TIMEOUT)
            send(peer)
        room.release()

    def accept() -> None:
        while room.acquire():
            try:
                threading.Thread(target=converse, args=(listener.accept()[0],), daemon=True).start()
            except OSError:  # out of descriptors, for now
                room.release()
                time.sleep(0.1)

    threading.Thread(target=accept, daemon=True).start()
