"""Writes the output of all of a worker's attempts to Redis, one script call a flush."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import gevent
import redis
from gevent.event import Event

from tasks.engine import Way
from tasks.queue.records import Failure
from tasks.queue.reports import OVER, PIECES_LOST, Ending, Report
from tasks.redis.layout import PIECE
from tasks.redis.store import OUTAGES, Store, ms, result_of, script_call
from tasks.runtime.logs import get_logger
from workers.attempts.choices import Shown
from workers.attempts.large_entries import LargeEntries, is_large
from workers.attempts.leeway import Leeway
from workers.attempts.log_packer import pack_for_ever
from workers.attempts.transcript import Transcript

log = get_logger(__name__)

_GATHER_A_STREAM, _MOST_GATHER = 0.0007, 0.04
# What is due this soon goes with a flush that is made anyway.
_SOON = 0.01
# Nobody reads these answers as they come; they are written only so that a takeover need not start over.
_GATHER_UNWATCHED = 0.25
_RETRY = 0.1
# Bounds on one script's work.
_MOST_ATTEMPTS, _MOST_ENDINGS, _MOST_LINES, _MOST_BYTES = 256, 16, 2000, 256 << 10
_MOST_LOSSES = 3
_LONG_LOG = 1000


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
    way: Way | None = None
    leeway: Leeway | None = None
    resumable: set[Shown] | None = None  # of a job that may be preempted: what it may show meanwhile
    written: int = 0
    first_token: float | None = None
    ending: Ending | None = None
    over: Event = field(default_factory=Event)
    upload: LargeEntries | None = None
    uploading: bool = False  # it stays out of flushes meanwhile
    broken: str | None = None  # why its output cannot be written


class Reporter:
    def __init__(self, store: Store, interval: float) -> None:
        self._store, self._interval = store, interval
        self._due: dict[Outbox, float] = {}
        self._wake, self._pack_soon = Event(), Event()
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
        gevent.spawn(pack_for_ever, self._store, self._pack_soon)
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
            if outbox.over.is_set() or outbox.uploading:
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
        self._send(outboxes)

    def _send(self, outboxes: list[Outbox]) -> None:
        sent: list[Outbox] = []
        reports: list[Report] = []
        lines: list[bytes] = []
        room = _MOST_BYTES
        try:
            for outbox in outboxes:
                if room <= 0 or len(lines) >= _MOST_LINES:
                    self._due[outbox] = 0.0
                elif not self._must_upload(outbox):
                    report, own, size = _report(outbox, _MOST_LINES - len(lines), room)
                    sent.append(outbox)
                    reports.append(report)
                    lines += own
                    room -= size
            lengths = self._write(reports, lines) if reports else []
        except Exception as error:
            self._recover(outboxes, error)
            return
        for outbox, length in zip(sent, lengths, strict=True):
            self._settle(outbox, length)

    def _write(self, reports: list[Report], lines: list[bytes]) -> list[int]:
        return result_of(self._store.execute(script_call("report", lines, reports=reports))[0], list[int])

    def _recover(self, outboxes: list[Outbox], error: Exception) -> None:
        """If Redis takes an empty flush, the error was some attempt's own, and only that one fails."""
        if isinstance(error, OUTAGES) or not self._takes_an_empty_flush():
            if not self._store.away:
                log.error("report.failed", error=str(error))
            gevent.sleep(_RETRY)
            self._due |= dict.fromkeys(outboxes, 0.0)
        elif len(outboxes) == 1:
            self._break(outboxes[0], str(error))
        else:
            half = len(outboxes) // 2
            self._send(outboxes[:half])
            self._send(outboxes[half:])

    def _takes_an_empty_flush(self) -> bool:
        try:
            self._store.execute(script_call("report", reports=[]))
        except redis.RedisError:
            return False
        return True

    def _break(self, outbox: Outbox, cause: str) -> None:
        log.error("report.broken", job=outbox.job, error=cause)
        if outbox.broken:
            outbox.on_over()
        else:
            outbox.broken = cause.encode("ascii", "replace").decode()[:500] or "unknown error"
            self.post(outbox, urgent=True)

    def _settle(self, outbox: Outbox, length: int) -> None:
        if length == OVER:
            outbox.on_over()
            if outbox.transcript and len(outbox.transcript.lines) > _LONG_LOG:
                self._pack_soon.set()
        elif length == PIECES_LOST and (upload := outbox.upload):
            upload.sent, upload.losses = 0, upload.losses + 1
            if upload.losses > _MOST_LOSSES:
                self._break(outbox, "it keeps losing the answer's pieces. Is it set to evict keys?")
            self.post(outbox, urgent=True)
        else:
            outbox.written = length
            have = len(outbox.transcript.lines) if outbox.transcript else 0
            if (ends := bool(outbox.ending or outbox.broken)) or length < have:
                self.post(outbox, urgent=ends)

    def _must_upload(self, outbox: Outbox) -> bool:
        """Starts sending its large entries, if the next one is among them. That holds up no other attempt."""
        lines, start = outbox.transcript.lines if outbox.transcript else [], outbox.written
        if outbox.uploading or outbox.broken or start >= len(lines):
            return outbox.uploading
        if outbox.upload is None and not is_large(lines[start]):
            return False
        upload = outbox.upload = outbox.upload or LargeEntries(self._store, outbox.job, outbox.token)
        if is_large(lines[start]) and start not in upload.stubs:
            upload.add(lines, start)
        if not upload.complete:
            outbox.uploading = True
            gevent.spawn(self._upload, outbox, upload)
        return outbox.uploading

    def _upload(self, outbox: Outbox, upload: LargeEntries) -> None:
        try:
            upload.send(outbox.over.is_set)
        except Exception as error:
            self._break(outbox, str(error))
        outbox.uploading = False
        self.post(outbox, urgent=True)


def gather_time(interval: float, streams: int) -> float:
    """How long tokens wait to share the next flush. First tokens and ends never wait.

    Two tokens of a stream cost Redis and its gateway no more than one, so with many streams it is longer.
    """
    return max(interval, min(_GATHER_A_STREAM * streams, _MOST_GATHER))


def _report(outbox: Outbox, most_lines: int, most_bytes: int) -> tuple[Report, list[bytes], int]:
    """The report, its lines and their size."""
    transcript, start = outbox.transcript, outbox.written
    report = Report(job=outbox.job, token=outbox.token, node=outbox.node, offset=start, count=0)
    report.restarted, report.way = outbox.restarted, outbox.way
    if outbox.broken:
        text = f"Redis could not record the answer: {outbox.broken}"
        report.ending = Ending(
            outcome="failed", error=Failure(status=500, code="report_failed", message=text)
        )
        return report, [], 0
    lines = transcript.lines[start : start + most_lines] if transcript else []
    if (size := sum(map(len, lines))) > PIECE:
        lines, size = _fitting(outbox, report, lines, most_bytes)
    report.count = len(lines)
    if transcript:
        report.left_out = outbox.leeway.left_out if outbox.leeway else []
        report.prompt_tokens = transcript.prompt_tokens
        report.not_resumable = outbox.resumable is not None and not transcript.shown <= outbox.resumable
    if outbox.first_token is not None:
        report.first_ago = ms(time.monotonic() - outbox.first_token)
    if not transcript or start + len(lines) >= len(transcript.lines):
        report.ending = outbox.ending
    return report, lines, size


def _fitting(outbox: Outbox, report: Report, lines: list[bytes], most_bytes: int) -> tuple[list[bytes], int]:
    """The first lines, with stubs for the large ones, up to one that is still to be uploaded."""
    upload, fitting, size = outbox.upload, list[bytes](), 0
    for place, line in enumerate(lines, outbox.written):
        if size >= most_bytes:
            break
        if is_large(line):
            if upload is None or place not in upload.stubs:
                break
            line, report.pieces, upload.reported = upload.stubs[place], upload.sent, True
        fitting.append(line)
        size += len(line)
    return fitting, size
