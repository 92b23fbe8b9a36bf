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
from gevent.event import Event

from tasks.engine import (
    COUNT_TOKENS,
    EMBEDDINGS,
    Busy,
    Call,
    Died,
    EngineError,
    Fault,
    Json,
    Leg,
    Rejected,
    Unreachable,
)
from tasks.fleet import get_nodes
from tasks.logs import get_logger
from tasks.records import Failure, Job
from tasks.reports import Ending
from tasks.store import Store, ms
from workers.calls import Plan, engine_body, plan
from workers.claims import Claim, Claims
from workers.node import LocalNode
from workers.reporter import Outbox, Reporter
from workers.settings import WorkerSettings
from workers.transcript import TooLong, Transcript

T = TypeVar("T")
log = get_logger(__name__)

_RETRY = 0.1
_BUSY_PAUSE, _LONGEST_BUSY_PAUSE = 0.25, 10.0
# After its finish, an engine only owes the usage.
_USAGE_WAIT = 2.0
_LONGEST_DETAIL, _LONGEST_ERROR = 300, 8192


@dataclass(frozen=True)
class Services:
    """What all of a worker's attempts share."""

    settings: WorkerSettings
    store: Store
    claims: Claims
    reporter: Reporter


class Attempt:
    """Talks to Redis in its own greenlet, and to the engine in a child, which is the one that gets killed."""

    def __init__(self, services: Services, node: LocalNode, job_id: str, token: str) -> None:
        self.job_id, self.token = job_id, token
        self._services, self._node, self._settings = services, node, services.settings
        self._outbox = Outbox(job_id, token, node.id, self.abort)
        self._child: gevent.Greenlet[..., Any] | None = None
        self._verdict: Ending | None = None
        self._deadline = math.inf
        self._handoff: str | None = None
        self._handed_off = Event()

    def abort(self) -> None:
        """Redis says that the attempt is over."""
        self._outbox.over.set()
        self._stop()

    def hand_back(self) -> None:
        self._verdict = Ending(outcome="drained", detail="the node was drained")
        self._stop()

    def take_handoff(self, handoff: str) -> None:
        self._handoff = handoff
        self._handed_off.set()

    def run(self) -> None:
        outbox = self._outbox
        claim = self._persist(self._claim)
        if claim is None:
            return
        try:
            outbox.ending = self._serve(claim)
        except Exception as error:
            outbox.ending = self._ending_for(error)
        if outbox.ending and not outbox.over.is_set():
            self._services.reporter.post(outbox, urgent=True)
            outbox.over.wait()
        outcome, detail = (
            (outbox.ending.outcome, outbox.ending.detail) if outbox.ending else ("released", None)
        )
        log.info("attempt.ended", job=self.job_id, node=self._node.name, outcome=outcome, detail=detail)

    def _claim(self) -> Claim | None:
        return self._services.claims.claim(self.job_id, self.token, self._node.id)

    def _serve(self, claim: Claim) -> Ending | None:
        job, lines, node = claim.job, claim.lines, self._node
        prefilling = node.spec.role == "prefill"
        self._outbox.written = len(lines)
        if claim.body is None:
            return _failed(500, "body_lost", "Redis lost the request's body. Is it set to evict keys?")
        body = msgspec.json.decode(claim.body, type=Json)
        sent = engine_body(job, body, node.engine_model(job.model))
        call = Call(self.token, job.endpoint, sent, job.headers or {}, node.rank, leg=self._leg(job))
        chosen = plan(node.engine, node.spec.weights, job, call, lines)
        if prefilling:
            return self._prefill(chosen)
        if chosen.obstacle:
            if not self._persist(lambda: self._script("restart")):
                text = f"The answer was interrupted, and part of it has been sent: {chosen.obstacle}."
                return _failed(502, "answer_interrupted", text)
            lines, self._outbox.written = [], 0

        transcript = self._outbox.transcript = Transcript(
            job, body, lines, hold_tools=self._settings.hold_tool_calls, most_bytes=self._settings.max_answer
        )
        self._outbox.watched = job.seen or job.kind == "job"
        if chosen.mode == "text" and chosen.call.resume:
            transcript.continue_text(chosen.call.resume.text, chosen.call.resume.tokens, body.get("stop"))
        if chosen.spent:
            transcript.end_with("length")
            return Ending(outcome="completed", usage=transcript.close())
        return self._generate(chosen.call, transcript)

    def _generate(self, call: Call, transcript: Transcript) -> Ending | None:
        # A whole answer shows no progress, so only the job's own deadline bounds it.
        timed = call.body.get("stream") or call.endpoint in (EMBEDDINGS, COUNT_TOKENS)
        result = self._supervise(lambda: self._stream(call, transcript), timed=bool(timed))
        clean = result is None and self._verdict is None
        if self._outbox.over.is_set():
            return None
        if transcript.finished(clean_end=clean):
            return Ending(outcome="completed", usage=transcript.close())
        return self._verdict or self._ending_for(result or Fault("the engine hung up without finishing"))

    def _stream(self, call: Call, transcript: Transcript) -> None:
        outbox, reporter, node = self._outbox, self._services.reporter, self._node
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
                wait = self._settings.stall_timeout
                self._deadline = now + (
                    min(wait, _USAGE_WAIT) if transcript.finished(clean_end=False) else wait
                )
                if len(transcript.lines) > outbox.written:
                    reporter.post(outbox, urgent=first and outbox.watched)

    def _prefill(self, chosen: Plan) -> Ending | None:
        result = self._supervise(lambda: self._node.engine.prefill(chosen.call), timed=True)
        if not isinstance(result, dict):
            return self._verdict or (None if self._outbox.over.is_set() else self._ending_for(result))
        self._node.progress_at = time.monotonic()
        tokens = result.get("prompt_tokens")
        exact = tokens if type(tokens) is int and tokens > 0 and not chosen.call.resume else None
        handoff = msgspec.json.encode(result).decode()
        self._persist(lambda: self._script("hand_off", handoff=handoff, prompt_tokens=exact))
        return None

    def _leg(self, job: Job) -> Leg | None:
        attempt = job.attempt
        if not (attempt and attempt.prefill and attempt.protocol):
            return None
        if attempt.handoff:
            self.take_handoff(attempt.handoff)
        ids = [attempt.prefill]
        found = self._persist(lambda: get_nodes(self._services.store, ids))
        if not found:
            raise Busy("its prefill node has gone")
        room = int(self.token[:16], 16) >> 1
        return Leg(attempt.protocol, room, found[0].info.contact, found[0].info.rank, self._await_handoff)

    def _await_handoff(self) -> Json:
        # The prefill leg has a deadline of its own, and is the one to blame until it is done.
        deadline, self._deadline = self._deadline, math.inf
        while not self._handed_off.wait(1.0):
            # The message may be lost. Claims are shared, so this greenlet, which may be killed, makes none.
            claim = gevent.spawn(self._persist, self._claim).get()
            if claim and claim.job.attempt and claim.job.attempt.handoff:
                self.take_handoff(claim.job.attempt.handoff)
        if deadline < math.inf:
            self._deadline = time.monotonic() + self._settings.first_token_timeout
        return msgspec.json.decode(self._handoff or "{}", type=Json)

    def _supervise(self, work: Callable[[], Any], *, timed: bool) -> Any:
        """Run `work` until it ends, stalls or is stopped. Returns its result or the exception that ended it."""
        if self._verdict or self._outbox.over.is_set():
            return None
        settings = self._settings
        self._deadline = time.monotonic() + settings.first_token_timeout if timed else math.inf
        child = self._child = gevent.spawn(_outcome_of, work)
        while not child.ready():
            left = self._deadline - time.monotonic()
            if left <= 0:
                phase = "between tokens" if self._outbox.first_token else "before its first token"
                self._verdict = Ending(outcome="stalled", detail=f"the engine stalled {phase}")
                child.kill()
            else:
                # The child may move the deadline closer.
                child.join(min(left, settings.stall_timeout, _USAGE_WAIT))
        return child.value

    def _stop(self) -> None:
        child, self._child = self._child, None
        # Only once: a second kill would break into the adapter's clean-up.
        if child is not None:
            child.kill(block=False)

    def _ending_for(self, error: BaseException) -> Ending:
        detail = str(error)[:_LONGEST_DETAIL]
        if isinstance(error, Rejected):
            return _rejected(error)
        if isinstance(error, TooLong):
            return _failed(400, "answer_too_long", f"The answer outgrew {self._settings.max_answer} bytes.")
        if isinstance(error, Busy):
            pause = min(error.retry_after or _BUSY_PAUSE, _LONGEST_BUSY_PAUSE)
            return Ending(outcome="busy", detail=detail, pause=ms(pause))
        if not isinstance(error, EngineError):
            log.error("attempt.crashed", job=self.job_id, node=self._node.name, exc_info=error)
            detail = f"its output could not be read ({type(error).__name__})"
        if isinstance(error, Unreachable | Died):
            self._node.suspect_engine()
        # Heroku signals the engine along with its worker, which is no fault of the job's.
        if self._node.draining:
            return Ending(outcome="drained", detail=detail)
        if isinstance(error, Unreachable):
            return Ending(outcome="unreachable", detail=detail)
        return Ending(outcome="engine_died" if isinstance(error, Died) else "engine_error", detail=detail)

    def _script(self, name: str, **args: Any) -> Any:
        return self._services.store.run(name, job=self.job_id, token=self.token, node=self._node.id, **args)

    def _persist(self, action: Callable[[], T]) -> T | None:
        """Keep trying through an outage, until the attempt is known to be over."""
        while not self._outbox.over.is_set():
            try:
                return action()
            except redis.RedisError:
                gevent.sleep(_RETRY)
        return None


def _outcome_of(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except Exception as error:
        return error


def _failed(status: int, code: str, message: str, detail: str | None = None) -> Ending:
    return Ending(
        outcome="failed", detail=code, error=Failure(status=status, code=code, message=message, detail=detail)
    )


def _rejected(error: Rejected) -> Ending:
    own = msgspec.json.encode(error.error)
    detail = own.decode() if len(own) <= _LONGEST_ERROR else "{}"
    return _failed(error.status, "engine_rejected", str(error)[:_LONGEST_ERROR], detail)
