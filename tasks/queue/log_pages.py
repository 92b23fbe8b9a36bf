"""Reads event logs from Redis a page at a time, as lists or packed, and their large entries."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import Any

from tasks.queue.eventlog import LARGE, Entry, Large, checksum, read_entry, unpack_block
from tasks.queue.records import Job
from tasks.redis.layout import PIECE
from tasks.redis.pieces import read_pieces
from tasks.redis.store import Command, Store

PAGE_BYTES = 256 << 10
_USUAL_PAGE, _LONGEST_PAGE, _USUAL_ENTRY = 256, 2048, 128
_LOGS_A_TRIP, _BYTES_A_TRIP = 64, 1 << 20


class TextGone(Exception):
    """The job's text has left Redis."""


class Pages:
    """A list is read by entries, so each page asks for as many as would have filled the one before."""

    def __init__(self, store: Store, job_id: str, count: int = _USUAL_PAGE) -> None:
        self._store, self._job_id, self._count = store, job_id, count

    def commands(self, start: int) -> list[Command]:
        """The list comes first: it goes only once the packed log is there, so one of the two is found."""
        listed, packed = self._store.key("log", self._job_id), self._store.key("packed", self._job_id)
        return [
            ("LRANGE", listed, start, start + self._count - 1),
            ("ZRANGE", packed, f"({start}", "+inf", "BYSCORE", "LIMIT", 0, 2, "WITHSCORES"),
        ]

    def lines(self, start: int, replies: Sequence[Any]) -> list[bytes]:
        """From the replies to `commands`: about PAGE_BYTES at most, but two lines if the log has them."""
        lines: list[bytes] = replies[0]
        if not lines:
            return _unpacked(start, replies[1])
        size = sum(map(len, lines))
        self._count = max(2, min(_LONGEST_PAGE, PAGE_BYTES * len(lines) // size))
        if size > PAGE_BYTES:
            fitting = sum(total <= PAGE_BYTES for total in accumulate(map(len, lines)))
            del lines[max(2, fitting) :]
        return lines

    def read(self, start: int = 0, end: int | None = None) -> Iterator[list[bytes]]:
        """Pages until `end`, or as far as the log goes."""
        while end is None or start < end:
            lines = self.lines(start, self._store.execute_bulk(*self.commands(start)))
            if not lines:
                return
            start += len(lines)
            yield lines


def _unpacked(start: int, blocks: list[bytes]) -> list[bytes]:
    lines: list[bytes] = []
    for block, end in zip(blocks[::2], blocks[1::2], strict=True):
        if len(lines) < 2:
            lines += unpack_block(block)[start + len(lines) - int(end) :]
    return lines


def piece_commands(store: Store, job_id: str, large: Large) -> list[Command]:
    """Each reads the next piece of the entry's data."""
    key = store.key("pieces", job_id, large.token)
    return [("HGET", key, large.first + number) for number in range(-(-large.size // PIECE))]


def _pieces(store: Store, job_id: str, large: Large) -> Iterator[bytes]:
    for piece in read_pieces(store, piece_commands(store, job_id, large)):
        if piece is None:
            raise TextGone
        yield piece


def whole_line(store: Store, job_id: str, line: bytes) -> bytes:
    """The line as its worker made it."""
    if not line.startswith(LARGE):
        return line
    large = Large.of(read_entry(line))
    return b"".join([large.kind, checksum(line), large.note, b" ", *_pieces(store, job_id, large)])


def whole_entries(store: Store, job_id: str, entries: Iterable[Entry]) -> Iterator[Entry]:
    for entry in entries:
        if entry.kind == LARGE:
            large = Large.of(entry)
            entry = Entry(large.kind, large.note, b"".join(_pieces(store, job_id, large)))
        yield entry


def read_logs(store: Store, ended: Iterable[Job]) -> Iterator[tuple[Job, list[bytes] | None]]:
    """Each job with its lines, or None if they have left Redis. Short logs share a round trip."""
    for group in _groups(ended):
        readers = [Pages(store, job.id, _first_page(job)) for job in group]
        replies = store.execute_bulk(*chain.from_iterable(each.commands(0) for each in readers))
        for number, (job, pages) in enumerate(zip(group, readers, strict=True)):
            listed, blocks = replies[2 * number : 2 * number + 2]
            lines: list[bytes] = listed or _unpacked(0, blocks)
            lines += chain.from_iterable(pages.read(len(lines), job.length))
            yield job, lines if len(lines) == job.length else None


def _first_page(job: Job) -> int:
    return max(2, min(_LONGEST_PAGE, _BYTES_A_TRIP * job.length // (job.log_bytes or 1)))


def _groups(ended: Iterable[Job]) -> Iterator[list[Job]]:
    group: list[Job] = []
    size = 0
    for job in ended:
        group.append(job)
        size += job.log_bytes or _USUAL_ENTRY * job.length
        if size > _BYTES_A_TRIP or len(group) == _LOGS_A_TRIP:
            yield group
            group, size = [], 0
    if group:
        yield group
