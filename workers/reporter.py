"""Writes the output of all of a worker's attempts to Redis, one script call a flush."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import gevent
import redis
from gevent.event import Event

from tasks.logs import get_logger
from tasks.reports import OVER, Ending, Report
from tasks.store import Store, ms, result_of, script_call
from workers.transcript import Transcript

log = get_logger(__name__)

_GATHER_A_STREAM, _MOST_GATHER = 0.0007, 0.04
# What is due this soon goes with a flush that is made anyway.
_SOON = 0.01
# Nobody reads these answers as they come; they are written only so that a takeover need not start over.
_GATHER_UNWATCHED = 0.25
_RETRY = 0.1
# Bounds on one script's work.
_MOST_ATTEMPTS, _MOST_ENDINGS, _MOST_LINES = 256, 16, 2000


@dataclass(eq=False)
class Outbox:
    """One attempt's side of the log. It keeps every line, so a log that was rolled back can be replayed."""

    job: str
    token: str
    node: str
    on_over: Callable[[], None]
    transcript: Transcript | None = None
    watched: bool = True
    restarted: bool = False  # it emptied the log, to start the answer over
    written: int = 0
    first_token: float | None = None
    ending: Ending | None = None
    over: Event = field(default_factory=Event)


class Reporter:
    def __init__(self, store: Store, interval: float) -> None:
        self._store, self._interval = store, interval
        self._due: dict[Outbox, float] = {}
        self._wake = Event()
        self._next = float("inf")
        self._gathered_at = 0.0

    def post(self, outbox: Outbox, *, urgent: bool = False) -> None:
        """Have what is new in the outbox written."""
        if urgent:
            due = 0.0
        elif outbox in self._due:
            return
        else:
            due = self._gathered_at if outbox.watched else time.monotonic() + _GATHER_UNWATCHED
        self._due[outbox] = due
        if due < self._next:
            self._next = due
            self._wake.set()

    def run(self) -> None:
        while True:
            self._wake.clear()
            self._next = min(self._due.values(), default=float("inf"))
            if (delay := self._next - time.monotonic()) > 0:
                self._wake.wait(delay if self._due else None)
            else:
                self._flush(self._take())

    def _take(self) -> list[Outbox]:
        soon, endings = time.monotonic() + _SOON, 0
        taken: list[Outbox] = []
        for outbox, due in list(self._due.items()):
            if outbox.over.is_set():
                del self._due[outbox]
            elif due <= soon and endings < _MOST_ENDINGS and len(taken) < _MOST_ATTEMPTS:
                del self._due[outbox]
                taken.append(outbox)
                endings += outbox.ending is not None
        return taken

    def _flush(self, outboxes: list[Outbox]) -> None:
        if not outboxes:
            return
        # A flush for first tokens or ends does not put off the next one.
        if (now := time.monotonic()) + _SOON >= self._gathered_at:
            self._gathered_at = now + gather_time(self._interval, len(outboxes))
        reports: list[Report] = []
        lines: list[bytes] = []
        for outbox in outboxes:
            report, own = _report(outbox, max(1, _MOST_LINES - len(lines)))
            reports.append(report)
            lines += own
        try:
            lengths = result_of(
                self._store.execute(script_call("report", lines, reports=reports))[0], list[int]
            )
        except redis.RedisError as error:
            if not self._store.away:
                log.error("report.failed", error=str(error))
            gevent.sleep(_RETRY)
            self._due |= dict.fromkeys(outboxes, 0.0)
            return
        for outbox, length in zip(outboxes, lengths, strict=True):
            self._settle(outbox, length)

    def _settle(self, outbox: Outbox, length: int) -> None:
        if length == OVER:
            outbox.on_over()
            return
        outbox.written = length
        have = len(outbox.transcript.lines) if outbox.transcript else 0
        if outbox.ending or length < have:
            self.post(outbox, urgent=outbox.ending is not None)


def gather_time(interval: float, streams: int) -> float:
    """How long tokens wait to share the next flush. First tokens and ends never wait.

    Two tokens of a stream cost Redis and its gateway no more than one, so with many streams it is longer.
    """
    return max(interval, min(_GATHER_A_STREAM * streams, _MOST_GATHER))


def _report(outbox: Outbox, room: int) -> tuple[Report, list[bytes]]:
    transcript, start = outbox.transcript, outbox.written
    lines = transcript.lines[start : start + room] if transcript else []
    report = Report(job=outbox.job, token=outbox.token, node=outbox.node, offset=start, count=len(lines))
    report.restarted = outbox.restarted
    if transcript:
        report.prompt_tokens, report.fragile = transcript.prompt_tokens, transcript.fragile
    if outbox.first_token is not None:
        report.first_ago = ms(time.monotonic() - outbox.first_token)
    if not transcript or start + len(lines) >= len(transcript.lines):
        report.ending = outbox.ending
    return report, lines
