"""One leg of one attempt on a node: claim it, run it under deadlines, and report how it ended."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar

import gevent
import msgspec
import redis
from gevent.event import AsyncResult

from tasks.engine import (
    COUNT_TOKENS,
    EMBEDDINGS,
    Busy,
    Call,
    EngineError,
    Fault,
    Json,
    Leg,
    Unreachable,
)
from tasks.logs import get_logger
from tasks.records import Job
from tasks.reports import Ending
from tasks.store import Store
from workers.calls import engine_body, plan
from workers.claims import Claim, Claims
from workers.endings import ending_for, failed
from workers.node import LocalNode
from workers.reporter import Outbox, Reporter
from workers.settings import WorkerSettings
from workers.transcript import TooLong, Transcript
from workers.watchdog import Stalled, Stopped, Watchdog

T = TypeVar("T")
log = get_logger(__name__)

_RETRY = 0.1
# After its finish, an engine only owes the usage.
_USAGE_WAIT = 2.0
_ASK_FOR_HANDOFF = 1.0


@dataclass(frozen=True)
class Services:
    """What all of a worker's attempts share."""

    settings: WorkerSettings
    store: Store
    claims: Claims
    reporter: Reporter


class Attempt:
    """Talks to Redis in its own greenlet, and to the engine in the watchdog's, which may be killed."""

    def __init__(self, services: Services, node: LocalNode, job_id: str, token: str) -> None:
        self.job_id, self.token = job_id, token
        self._services, self._node, self._settings = services, node, services.settings
        self._outbox = Outbox(job_id, token, node.id, self.abort)
        self._watchdog = Watchdog(min(self._settings.stall_timeout, _USAGE_WAIT))
        self._handoff: AsyncResult[str] = AsyncResult()

    def abort(self) -> None:
        """Redis says that the attempt is over."""
        self._outbox.over.set()
        self._watchdog.stop()

    def hand_back(self) -> None:
        self._watchdog.stop()

    def take_handoff(self, handoff: str) -> None:
        self._handoff.set(handoff)

    def run(self) -> None:
        outbox = self._outbox
        claim = self._persist(lambda: self._services.claims.claim(self.job_id, self.token, self._node.id))
        if claim is None:
            return
        try:
            ending = self._serve(claim)
        except Exception as error:
            ending = self._ending_for(error)
        if ending is None or outbox.over.is_set():
            ending = Ending(outcome="released" if ending else "handed_off")
        else:
            outbox.ending = ending
            self._services.reporter.post(outbox, urgent=True)
            outbox.over.wait()
        log.info(
            "attempt.ended",
            job=self.job_id,
            node=self._node.name,
            outcome=ending.outcome,
            detail=ending.detail,
        )

    def _serve(self, claim: Claim) -> Ending | None:
        job, lines, node, outbox = claim.job, claim.lines, self._node, self._outbox
        outbox.written = len(lines)
        if claim.body is None:
            return failed(500, "body_lost", "Redis lost the request's body. Is it set to evict keys?")
        body = msgspec.json.decode(claim.body, type=Json)
        sent = engine_body(job, body, node.engine_model(job.model))
        call = Call(
            self.token, job.endpoint, sent, job.headers or {}, node.rank, leg=self._leg(job), salt=job.salt
        )
        chosen = plan(node.engine, node.spec.weights_of(job.model), job, call, lines)
        if node.spec.role == "prefill":
            self._prefill(chosen.call)
            return None
        if chosen.obstacle:
            if not self._script("restart", bool):
                text = f"The answer was interrupted, and part of it has been sent: {chosen.obstacle}."
                return failed(502, "answer_interrupted", text)
            lines, outbox.written, outbox.restarted = [], 0, True

        transcript = outbox.transcript = Transcript(
            job, body, lines, hold_tools=self._settings.hold_tool_calls, most_bytes=self._settings.max_answer
        )
        outbox.watched = job.seen or job.kind == "job"
        if resume := chosen.call.resume:
            transcript.carry_on(resume, body.get("stop"), from_text=chosen.mode == "text")
        if chosen.spent:
            transcript.end_with("length")
        else:
            self._generate(chosen.call, transcript)
        return Ending(outcome="completed", usage=transcript.close())

    def _generate(self, call: Call, transcript: Transcript) -> None:
        """Returns only with a finished answer."""
        # A whole answer shows no progress, so only the job's own deadline bounds it.
        timed = call.body.get("stream") or call.endpoint in (EMBEDDINGS, COUNT_TOKENS)
        timeout = self._settings.first_token_timeout if timed else math.inf
        try:
            self._watchdog.run(lambda: self._stream(call, transcript), timeout)
        except (EngineError, Stalled, Stopped):
            if not transcript.finished(clean_end=False):
                raise
        if not transcript.finished(clean_end=True):
            raise Fault("the engine hung up without finishing")

    def _stream(self, call: Call, transcript: Transcript) -> None:
        outbox, node, stall = self._outbox, self._node, self._settings.stall_timeout
        with closing(node.engine.run(call)) as outputs:
            for output in outputs:
                transcript.take(output)
                if not transcript.started:
                    continue
                now = node.progress_at = time.monotonic()
                first = outbox.first_token is None
                if first:
                    outbox.first_token = now
                if transcript.stopped:
                    return
                self._watchdog.allow(
                    min(stall, _USAGE_WAIT) if transcript.finished(clean_end=False) else stall
                )
                if len(transcript.lines) > outbox.written:
                    self._services.reporter.post(outbox, urgent=first and outbox.watched)

    def _prefill(self, call: Call) -> None:
        result = self._watchdog.run(
            lambda: self._node.engine.prefill(call), self._settings.first_token_timeout
        )
        self._node.progress_at = time.monotonic()
        tokens = result.get("prompt_tokens")
        exact = tokens if type(tokens) is int and tokens > 0 and not call.resume else None
        self._script("hand_off", bool, handoff=msgspec.json.encode(result).decode(), prompt_tokens=exact)

    def _leg(self, job: Job) -> Leg | None:
        attempt = job.attempt
        if not (attempt and attempt.protocol and (prefill := attempt.prefill)):
            return None
        self._note_handoff(job)
        own = prefill == self._node.id
        info = self._node.info if own else self._persist(lambda: self._services.claims.node_info(prefill))
        if info is None:
            raise Busy("its prefill node has gone")
        room = int(self.token[:16], 16) >> 1
        return Leg(attempt.protocol, room, info.contact, info.rank, self._await_handoff)

    def _note_handoff(self, job: Job | None) -> None:
        if job and job.attempt and job.attempt.handoff:
            self.take_handoff(job.attempt.handoff)

    def _await_handoff(self) -> Json:
        # The prefill leg has a deadline of its own, and is the one to blame until it is done.
        with self._watchdog.suspended():
            while (handoff := self._handoff.wait(_ASK_FOR_HANDOFF)) is None:
                # The message may be lost. This greenlet may be killed, so another does the asking.
                self._note_handoff(gevent.spawn(self._script, "claim", Job | None).get())
        return msgspec.json.decode(handoff, type=Json)

    def _ending_for(self, error: Exception) -> Ending:
        if isinstance(error, Stopped):
            return Ending(outcome="drained", detail="the node was drained")
        if isinstance(error, Stalled):
            phase = "between tokens" if self._outbox.first_token else "before its first token"
            return Ending(outcome="stalled", detail=f"the engine stalled {phase}")
        if isinstance(error, Unreachable):
            self._node.suspect_engine()
        elif not isinstance(error, EngineError | TooLong):
            log.error("attempt.crashed", job=self.job_id, node=self._node.name, exc_info=error)
        return ending_for(error, draining=self._node.draining)

    def _script(self, name: str, kind: Any, **args: Any) -> Any:
        args |= {"job": self.job_id, "token": self.token, "node": self._node.id}
        return self._persist(lambda: self._services.claims.run(name, kind, **args))

    def _persist(self, action: Callable[[], T]) -> T | None:
        """Keep trying through an outage, until the attempt is known to be over."""
        while not self._outbox.over.is_set():
            try:
                return action()
            except redis.RedisError:
                gevent.sleep(_RETRY)
        return None
