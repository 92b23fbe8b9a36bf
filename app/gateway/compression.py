"""Reads a body that has a Content-Encoding, a piece at a time, so that no more is made than is asked for."""

import sys
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from tasks.runtime.errors import Refusal
from tasks.runtime.pacing import let_others_run

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_PIECE_IN, _PIECE_OUT = 16 << 10, 64 << 10
_TURN = 0.002
# A body could go on for ever with blocks or frames that hold nothing.
_MOST_OVERHEAD, _MOST_FRAMES = 1 << 20, 10_000
_ZSTD_WINDOW = {zstd.DecompressionParameter.window_log_max: 23}  # 8 MiB, the most that HTTP allows


def _gzip(start: bytes) -> Any:
    return zlib.decompressobj(zlib.MAX_WBITS + 16)


def _deflate(start: bytes) -> Any:
    """HTTP wants zlib's header, and some clients leave it out."""
    has_header = start[0] & 15 == zlib.DEFLATED and int.from_bytes(start[:2]) % 31 == 0
    return zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)


def _zstd(start: bytes) -> Any:
    return zstd.ZstdDecompressor(options=_ZSTD_WINDOW)  # type: ignore[arg-type]


_DECODERS = {"gzip": _gzip, "deflate": _deflate, "zstd": _zstd}
ENCODINGS = ", ".join(_DECODERS)


class Decompressed:
    """Like the `read` that it is given, its own returns less than `size` only at the end."""

    def __init__(self, read: Callable[[int], bytes], encoding: str) -> None:
        self._read, self._encoding = read, encoding.removeprefix("x-")
        self._pieces, self._ready = self._decode(), bytearray()
        self._received = self._made = 0

    def read(self, size: int) -> bytes:
        turn_began = time.monotonic()
        while len(self._ready) < size and (piece := next(self._pieces, None)) is not None:
            self._ready += piece
            self._made += len(piece)
            if time.monotonic() - turn_began > _TURN:
                let_others_run()
                turn_began = time.monotonic()
        data = bytes(self._ready[:size])
        del self._ready[:size]
        return data

    def _decode(self) -> Iterator[bytes]:
        if self._encoding not in _DECODERS:
            text = f"The Content-Encoding {self._encoding[:100]!r} is not read here."
            raise Refusal(415, "unsupported_encoding", f"{text} Use one of {ENCODINGS}, or none.")
        data = self._receive()
        for _ in range(_MOST_FRAMES):
            if not data:
                return
            decoder = _DECODERS[self._encoding](data)
            yield from self._frame(decoder, data)
            data = decoder.unused_data or self._receive()
        raise self._invalid(f"it has {_MOST_FRAMES:,} frames or more")

    def _frame(self, decoder: Any, data: bytes) -> Iterator[bytes]:
        while not decoder.eof:
            try:
                piece = decoder.decompress(data, _PIECE_OUT)
            except (zlib.error, zstd.ZstdError) as error:
                raise self._invalid(str(error).rpartition(": ")[2].lower()) from None
            yield piece
            data = getattr(decoder, "unconsumed_tail", b"")  # zstd keeps its own
            if not (piece or data or decoder.eof or (data := self._receive())):
                raise self._invalid("it ends too early")

    def _receive(self) -> bytes:
        if self._received > 2 * self._made + _MOST_OVERHEAD:
            raise self._invalid("it is far longer than what it holds")
        data = self._read(_PIECE_IN)
        self._received += len(data)
        return data

    def _invalid(self, cause: str) -> Refusal:
        return Refusal(400, "invalid_encoding", f"The body cannot be read as {self._encoding}: {cause}.")
