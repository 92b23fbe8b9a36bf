"""A file on disk, whose lines can be read as often as needed."""

import re
from collections.abc import Iterator
from typing import IO

from app.batches.settings import MOST_FILE_BYTES
from app.batches.text import BadInput, numbered_lines
from app.batches.time_slice import give_way

LONGEST_LINE = 32 << 20  # the gateway's default limit on a body
_PIECE = 64 << 10
_DOS_END = "\x1a"
_FENCE = re.compile(r"\s*```\w*\s*")


class TextFile:
    def __init__(
        self, stream: IO[bytes], encoding: str | None = None, most: int | None = MOST_FILE_BYTES
    ) -> None:
        """`stream` must be seekable."""
        if most and stream.seek(0, 2) > most:
            raise BadInput(
                None, "file_too_large", f"A batch may have {most >> 20} MB at most. Split the file."
            )
        try:
            b"a".decode(encoding or "utf-8", "ignore")
        except (LookupError, ValueError):
            raise BadInput(None, "invalid_option", f"--encoding: {encoding!r} is no text encoding.") from None
        self._stream, self._encoding = stream, encoding
        self._fences = self._find_fences()

    def lines(self) -> Iterator[tuple[int, str]]:
        return ((number, "" if number in self._fences else text) for number, text in self._decoded())

    def _find_fences(self) -> tuple[int, ...]:
        """The first and last lines, if the file was pasted from a chat with Markdown's fence around it."""
        filled = (line for line in self._decoded() if line[1].strip())
        first = next(filled, None)
        if first and _FENCE.fullmatch(first[1]):
            last = max(filled, default=first)
            if last[1].strip() == "```":
                return first[0], last[0]
        return ()

    def _decoded(self) -> Iterator[tuple[int, str]]:
        for number, raw in numbered_lines(self._pieces(), LONGEST_LINE, self._encoding):
            try:
                text = raw.decode()
            except UnicodeDecodeError as error:
                cause = (
                    f"It is not UTF-8 (byte 0x{raw[error.start]:02X}). Save the file as UTF-8, "
                    "or name its encoding, such as --encoding cp1252."
                )
                raise BadInput(number, "invalid_encoding", cause) from None
            if "\0" in text:
                raise BadInput(
                    number,
                    "not_text",
                    "It holds a NUL: the file is not text, or needs --encoding utf-16-le.",
                )
            yield number, "" if text == _DOS_END else text

    def _pieces(self) -> Iterator[bytes]:
        at = 0
        while True:
            self._stream.seek(at)  # two readers may take turns
            if not (piece := self._stream.read(_PIECE)):
                return
            at += len(piece)
            yield piece
            give_way()
