"""An engine's HTTP response, parsed by llhttp as it arrives.

urllib3 only dials. A request through its pool and its reader takes about three times the CPU of this one,
which would add about a fifth to all that a worker spends on a short request.
"""

import socket
from contextlib import suppress

import httptools

READ_SIZE = 1 << 16
_LONGEST_HEAD = 1 << 20


class Malformed(ConnectionError):
    pass


class Response:
    """Raises OSError if the connection breaks, times out or does not speak HTTP."""

    def __init__(self, sock: socket.socket) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}  # by lower-case name
        self.reusable = False  # it has ended, and the connection may carry another
        self._sock = sock
        self._parts: list[bytes] = []
        self._ended = False
        self._failure: OSError | None = None
        self._parser = httptools.HttpResponseParser(self)
        # What Python's own client tolerates.
        self._parser.set_dangerous_leniencies(
            lenient_chunked_length=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )

    def read_head(self) -> None:
        size = 0
        while not self.status:
            if size > _LONGEST_HEAD:
                raise Malformed("its headers do not end")
            size += self._receive()

    def read(self) -> bytes:
        """What has arrived of the body, waiting for some if need be; nothing at its end."""
        while not (self._parts or self._ended):
            self._receive()
        block = b"".join(self._parts)
        self._parts.clear()
        return block

    def finish(self, timeout: float) -> None:
        """Read the few bytes that follow a stream's last event, so that its connection can be used again."""
        if not self._ended:
            self._sock.settimeout(timeout)
            with suppress(OSError):
                self._receive()

    def close(self) -> None:
        del self._parser  # it refers back to this

    def _receive(self) -> int:
        if self._failure:
            raise self._failure
        block = self._sock.recv(READ_SIZE)
        if not block:
            sized = "content-length" in self.headers or "transfer-encoding" in self.headers
            if sized or not self.status:
                raise ConnectionResetError("it hung up")
            self._ended = True
        try:
            self._parser.feed_data(block)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            # What came before the fault is read first.
            self._failure, self.reusable = Malformed(str(error)), False
        return len(block)

    # The parser's callbacks.

    def on_message_begin(self) -> None:
        if self._ended:
            raise Malformed("it answered twice")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status
        else:
            self.headers.clear()

    def on_body(self, part: bytes) -> None:
        self._parts.append(part)

    def on_message_complete(self) -> None:
        if self.status:
            self._ended, self.reusable = True, self._parser.should_keep_alive()
