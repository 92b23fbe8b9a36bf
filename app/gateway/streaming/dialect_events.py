"""A stream of Messages or Responses, drawn from a log of chat chunks."""

import time
from collections.abc import Iterable, Iterator

import msgspec
import redis

from app.dialects.replies import drawing_of
from app.gateway.errors import error_event, redis_unavailable
from app.gateway.streaming.log_reader import LogReader
from app.gateway.streaming.results import patiently, text_expired
from tasks.engine import Json
from tasks.queue.dialect_body import read_echo
from tasks.queue.eventlog import LARGE, Entry
from tasks.queue.failures import JobFailed
from tasks.queue.log_pages import TextGone, whole_entries


def named_event(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))


class DialectEvents:
    """The reader must start at the log's beginning, also for a client that has `after` events already."""

    def __init__(self, reader: LogReader, *, numbered: bool, after: int) -> None:
        self.count = 0
        self._reader, self._numbered, self._after = reader, numbered, after

    def stream(self, entries: list[Entry], keepalive: float) -> Iterator[bytes]:
        try:
            yield from self._stream(entries, keepalive)
        except TextGone:
            raise text_expired() from None
        except redis.RedisError:
            raise redis_unavailable() from None

    def _stream(self, entries: list[Entry], keepalive: float) -> Iterator[bytes]:
        reader = self._reader
        drawing = drawing_of(reader.job, patiently(lambda: read_echo(reader.store, reader.job)))
        data, due = self._encode(drawing.begin()), 0.0
        while True:
            drawing.job = reader.job
            data += self._encode(drawing.draw(self._whole(entries)))
            if reader.done:
                break
            # Entries may come and show nothing, so this goes by the time.
            if data or time.monotonic() >= due:
                yield data or named_event(drawing.keep_alive())
                data, due = b"", time.monotonic() + keepalive
            entries = reader.wait(due - time.monotonic())
        data += self._encode(drawing.end())
        job = reader.job
        yield data + (error_event(job.asked_at, JobFailed(job.error), self.count) if job.error else b"")

    def _whole(self, entries: list[Entry]) -> list[Entry]:
        if not any(entry.kind == LARGE for entry in entries):
            return entries
        return patiently(lambda: list(whole_entries(self._reader.store, self._reader.job.id, entries)))

    def _encode(self, events: Iterable[Json]) -> bytes:
        parts = []
        for event in events:
            self.count += 1
            if self.count > self._after:
                parts += [b"id: %d\n" % self.count if self._numbered else b"", named_event(event)]
        return b"".join(parts)
