"""An attempt's large entries. Their data goes to Redis in pieces, and the log gets a stub for each."""

from collections.abc import Callable
from contextlib import suppress

import gevent
import redis

from tasks.queue.eventlog import START, checksum, split_large
from tasks.redis.layout import PIECE
from tasks.redis.pieces import Piece, cut, write_pieces
from tasks.redis.store import OUTAGES, Store

_RETRY = 0.1


def is_large(line: bytes) -> bool:
    return len(line) > PIECE


class LargeEntries:
    """Only this attempt writes to its key, and nobody reads it until a fenced report makes it the job's."""

    def __init__(self, store: Store, job: str, token: str) -> None:
        self.stubs: dict[int, bytes] = {}  # by their place in the log
        self.sent = 0
        self.reported = False  # the key may be the job's
        self.losses = 0
        self._store, self._token, self._key = store, token, store.key("pieces", job, token)
        self._pieces: list[Piece] = []

    @property
    def complete(self) -> bool:
        return self.sent == len(self._pieces)

    def add(self, lines: list[bytes], start: int) -> None:
        """The large ones among the lines from `start` on."""
        for place in range(start, len(lines)):
            if is_large(lines[place]) and place not in self.stubs:
                previous, first = checksum(lines[place - 1]) if place else START, len(self._pieces)
                self.stubs[place], data = split_large(previous, lines[place], self._token, first)
                self._pieces += (Piece(self._key, at, piece) for at, piece in enumerate(cut(data), first))

    def send(self, is_over: Callable[[], bool]) -> None:
        """Goes on through outages, until all is sent or the attempt is over."""
        while not (self.complete or is_over()):
            try:
                for count in write_pieces(self._store, "HSET", self._pieces[self.sent :], overdraw=True):
                    self.sent += count
                    if is_over():
                        break
            except OUTAGES:
                gevent.sleep(_RETRY)
        if is_over() and not self.reported:
            # It would expire anyway, as it does when a worker dies.
            with suppress(redis.RedisError):
                self._store.execute(("UNLINK", self._key))
