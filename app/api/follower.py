"""Follows one job's event log for one response: by frames while they fit, else by reading."""

import math
import socket
import time
from typing import Any

import gevent
import msgspec
import redis

from app.api.hub import Hub
from tasks.errors import Refusal
from tasks.eventlog import ENDED, START, Entry, Frame, checksum, follows, read_entry
from tasks.records import Job, Record
from tasks.store import result_of, script_call

_QUIET = 2.0
_RETRY = 0.2
# Entries in one read. After the first, as many as should fill _PAGE_BYTES.
_FIRST_PAGE, _LONGEST_PAGE, _PAGE_BYTES = 64, 512, 512 << 10
# How long a response outlasts its job's deadline when Redis does not come back to end it.
_OUTAGE_MARGIN = 60.0
_decode_job = msgspec.json.Decoder(Job).decode


class ClientGone(Exception):
    pass


class _Page(Record):
    job: Job
    length: int


class Follower:
    """With `live`, entries go to the client as they come, so the log must keep matching what was sent.

    With `owns_job`, a plain request is cancelled when this client hangs up.
    """

    job: Job

    def __init__(
        self,
        hub: Hub,
        job_id: str,
        client: socket.socket | None,
        *,
        live: bool,
        after: int = 0,
        owns_job: bool = True,
    ) -> None:
        self.offset = after
        self.done = False
        self._hub, self._live, self._client = hub, live, client
        self._owns_job = owns_job
        self._mailbox = hub.open(job_id)
        self._last: bytes | None = None if after else START
        self._fresh: list[Entry] = []
        self._read_at = time.monotonic() + _QUIET
        self._page = _FIRST_PAGE
        self._give_up_at = math.inf
        self._gone = self._closed = False
        self._watcher: Any = None

    def begin(self, job: Job, *, read: bool) -> None:
        """`read` is for a job that may have entries from before this follower was opened."""
        self.job = job
        self._give_up_at = time.monotonic() + job.timeout / 1000 + _OUTAGE_MARGIN
        if job.id != self._mailbox.name:
            self._hub.close(self._mailbox)
            self._mailbox = self._hub.open(job.id)
        self._mailbox.missed |= read
        if self._client:
            self._watcher = gevent.get_hub().loop.io(self._client.fileno(), 1)
            self._watcher.start(self._client_stirred)

    def wait(self, timeout: float) -> list[Entry]:
        """Wait for the job's end or, if live, for entries. Without `live` they come all at once, at the end.

        Raises ClientGone, or a Refusal if the answer is lost or the gateway stops.
        """
        deadline, mailbox = time.monotonic() + timeout, self._mailbox
        while not self.done:
            if self._gone:
                raise ClientGone
            for frame in mailbox.take():
                self._apply(frame)
            now = time.monotonic()
            if not self.done and (mailbox.missed or now >= self._read_at):
                self._read()
            if self.done or (self._live and self._fresh):
                break
            if self._hub.stopping:
                text = f"The gateway is stopping. The job runs on: see /v1/jobs/{self.job.id}/events."
                raise Refusal(503, "gateway_stopping", text, retry_after=1)
            if not mailbox.missed:
                if now >= deadline:
                    return []
                mailbox.ready.wait(max(0.0, min(deadline, self._read_at) - now))
        fresh, self._fresh = self._fresh, []
        return fresh

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._watcher is not None:
            self._watcher.stop()
            self._watcher.close()
        if self._hub.close(self._mailbox) and not self.done and self._give_up_at < math.inf:
            # A client that has been sent away hangs up too, and will be back.
            hung_up = self._owns_job and not self._hub.stopping and (self._gone or self._has_hung_up())
            self._hub.owe(script_call("unwatch", job=self.job.id, gateway=self._hub.id, hung_up=hung_up))

    def _client_stirred(self) -> None:
        # Either it has hung up or it has sent its next request early; neither needs watching further.
        self._watcher.stop()
        self._gone = self._has_hung_up()
        self._mailbox.ready.set()

    def _has_hung_up(self) -> bool:
        if self._client is None:
            return False
        timeout = self._client.gettimeout()
        try:
            self._client.settimeout(0)
            return self._client.recv(1, socket.MSG_PEEK) == b""
        except BlockingIOError:
            return False
        except OSError:
            return True
        finally:
            if self._client.fileno() >= 0:
                self._client.settimeout(timeout)

    def _apply(self, frame: Frame) -> None:
        if self.done:
            return
        if frame.size == ENDED:
            job = _decode_job(frame.lines[0])
            if job.length == self.offset and (job.tail or START.decode()).encode() == self._last:
                self.job, self.done = job, True
                return
        elif frame.size and frame.offset == self.offset and self._accept(frame.lines):
            self._read_at = time.monotonic() + _QUIET
            return
        self._mailbox.missed = True

    def _accept(self, lines: list[bytes]) -> bool:
        for line in lines:
            entry = read_entry(line)
            if self._last is None or not follows(self._last, line, entry):
                return False
            self._fresh.append(entry)
            self.offset, self._last = self.offset + 1, checksum(line)
        return True

    def _read(self) -> None:
        hub, mailbox = self._hub, self._mailbox
        mailbox.missed = False
        # From the last entry that we have, to see that it is still there.
        start = max(0, self.offset - 1)
        call = script_call(
            "read", job=mailbox.name, start=start, count=self._page, gateway=hub.id, seen=self._live
        )
        try:
            if hub.store.away:
                raise redis.ConnectionError
            reply = hub.store.execute(call)[0]
        except redis.RedisError:
            if time.monotonic() > self._give_up_at:
                raise Refusal(
                    503, "redis_unavailable", "Redis has been away past the job's deadline."
                ) from None
            self._read_at = time.monotonic() + _RETRY
            return
        self._read_at = time.monotonic() + _QUIET
        page: _Page | None = result_of(reply, _Page | None)  # type: ignore[arg-type]
        if page is None:
            raise Refusal(
                503, "job_lost", "Redis no longer has the job. It may have been emptied.", retry_after=1
            )
        self.job = page.job
        if lines := reply[1]:
            self._page = max(2, min(_LONGEST_PAGE, _PAGE_BYTES * len(lines) // sum(map(len, lines))))
        self._take_page(page, reply[1])

    def _take_page(self, page: _Page, lines: list[bytes]) -> None:
        job, from_start = page.job, not self.offset
        if page.length < job.length:
            raise Refusal(410, "text_expired", "The job's answer is no longer kept.")
        if page.length < self.offset:
            # A failover has cut the log, and the worker will replay it; or the client starts further on.
            matches = self._last is None or (self._live and not job.ended)
        elif self.offset:
            self._last = self._last or checksum(lines[0])
            matches = self._last == checksum(lines[0]) and self._accept(lines[1:])
        else:
            matches = self._accept(lines)
        if not matches and (self._live or from_start):
            # A job that ended badly has its own story, which matters more than the cut.
            if job.error is None:
                raise Refusal(
                    502,
                    "answer_diverged",
                    "Redis lost part of this answer, and it was generated differently.",
                )
            self.done = True
        elif not matches:
            self._fresh, self.offset, self._last = [], 0, START
            self._mailbox.missed = True
        elif self.offset < page.length:
            self._mailbox.missed = True
        else:
            self.done = job.ended is not None
