"""One leg of one attempt on a node: claim it, run it under deadlines, and report how it ended."""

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
    COMPLETIONS,
    EMBEDDINGS,
    Busy,
    Call,
    EngineError,
    Fault,
    Json,
    Leg,
    PaymentRequired,
    Unreachable,
)
from tasks.queue.bulk import parse_body
from tasks.queue.prompt_profile import BYTES_A_TOKEN
from tasks.queue.records import Job
from tasks.queue.reports import Ending
from tasks.redis.store import Store
from tasks.runtime.logs import get_logger
from workers.attempts.calls import CannotContinue, continued, engine_body
from workers.attempts.claims import Claims
from workers.attempts.endings import ending_for, failed
from workers.attempts.liveness import USAGE_WAIT, Liveness
from workers.attempts.model_check import ModelGone, ending_without_model, outputs_of
from workers.attempts.progress import is_spent
from workers.attempts.reporter import Outbox, Reporter
from workers.attempts.transcript import TooLong, Transcript
from workers.attempts.watchdog import Stalled, Stopped, Watchdog
from workers.nodes.checks import answers_a_cheap_request
from workers.nodes.node import LocalNode
from workers.settings import MAX_ANSWER, MAX_EMBEDDINGS, WorkerSettings

T = TypeVar("T")
log = get_logger(__name__)

_RETRY = 0.1
_ASK_FOR_HANDOFF = 1.0


@dataclass(frozen=True)
class Services:
    """What all of a worker's attempts share."""

    settings: WorkerSettings
    store: Store
    claims: Claims
    reporter: Reporter


class AttemptRunner:
    """Talks to Redis in its own greenlet, and to the engine in the watchdog's, which may be killed."""

    def __init__(self, services: Services, node: LocalNode, job_id: str, token: str) -> None:
        self.job_id, self.token = job_id, token
        self._services, self._node, self._settings = services, node, services.settings
        self._outbox = Outbox(job_id, token, node.id, self.abort)
        self._watchdog = Watchdog(min(self._settings.stall_timeout or USAGE_WAIT, USAGE_WAIT))
        self._liveness: Liveness | None = None
        self._handoff: AsyncResult[str] = AsyncResult()

    def abort(self) -> None:
        """Redis says that the attempt is over."""
        self._outbox.over.set()
        self._watchdog.stop()

    def hand_back(self) -> None:
        self._watchdog.stop()

    def take_handoff(self, handoff: str) -> None:
        if self._liveness and not self._handoff.ready():
            self._liveness.restart()
        self._handoff.set(handoff)

    def run(self) -> None:
        outbox = self._outbox
        claim = self._persist(lambda: self._services.claims.claim(self.job_id, self.token, self._node.id))
        if claim is None:
            return
        job, raw_body, lines = claim
        try:
            ending = self._serve(job, raw_body, lines)
        except ModelGone:
            ending = ending_without_model(self._services.store, self._node, job.model)
        except PaymentRequired as error:
            own = answers_a_cheap_request(self._node, job.model, job.endpoint)
            ending = failed(402, "engine_rejected", error.words, "{}") if own else self._ending_for(error)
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

    def _serve(self, job: Job, raw_body: bytes | None, lines: list[bytes]) -> Ending | None:
        """None after a prefill leg, which does not end the attempt."""
        node, outbox = self._node, self._outbox
        outbox.written = len(lines)
        if raw_body is None:
            return failed(500, "body_lost", "Redis lost the request's body. Is it set to evict keys?")
        body = parse_body(raw_body, [] if lines or node.reads_prompts else job.bulk)
        sent = engine_body(job, body, node.engine_model(job.model), node.info.labels)
        leg, headers = self._leg(job), job.headers or {}
        call = Call(self.token, job.endpoint, sent, headers, node.rank, leg=leg, salt=job.salt, asked=body)
        same_weights, obstacle = job.weights == node.spec.weights_of(job.model), None
        try:
            call = continued(call, node.engine, lines, same_weights=same_weights) if lines else call
        except CannotContinue as error:
            obstacle = str(error)
        # A job knows only the longest of several prompts.
        several = job.endpoint in (COMPLETIONS, EMBEDDINGS)
        prompt = max(job.prompt_tokens, len(raw_body) // BYTES_A_TOKEN if several else 0)
        prompt += call.resume.tokens if call.resume else 0
        if node.spec.role == "prefill":
            self._prefill(call, prompt)
            return None
        if obstacle:
            if not self._script("restart", bool):
                text = f"The answer was interrupted, and part of it has been sent: {obstacle}."
                return failed(502, "answer_interrupted", text)
            lines, outbox.written, outbox.restarted = [], 0, True

        most_bytes = self._settings.max_answer or (
            MAX_EMBEDDINGS if job.endpoint == EMBEDDINGS else MAX_ANSWER
        )
        transcript = outbox.transcript = Transcript(
            job, body, lines, hold_tools=self._settings.hold_tool_calls, most_bytes=most_bytes
        )
        outbox.watched = job.client_has_output or job.kind == "job"
        if call.resume:
            transcript.carry_on(call.resume)
        if call.resume and is_spent(body, call.resume):
            transcript.end_with("length")
        else:
            self._generate(job, call, prompt, transcript)
            node.activity.reasons |= transcript.hid_reasoning
        return Ending(outcome="completed", usage=transcript.close())

    def _generate(self, job: Job, call: Call, prompt_tokens: int, transcript: Transcript) -> None:
        """Returns only with a finished answer."""
        was_silent = any(each.outcome == "stalled" and not each.first_token for each in job.attempts)
        liveness = Liveness(self._settings, self._node.activity, call, prompt_tokens, was_silent=was_silent)
        try:
            self._watch(
                lambda: self._stream(job.model, call, transcript, liveness), liveness, decodes=bool(call.leg)
            )
        except (EngineError, Stalled, Stopped):
            if not transcript.finished(clean_end=False):
                raise
        if not transcript.finished(clean_end=True):
            raise Fault("the engine hung up without finishing")

    def _watch(self, work: Callable[[], T], liveness: Liveness, *, decodes: bool = False) -> T:
        def deadline() -> float:
            # The prefill leg has a deadline of its own, and is the one to blame until it is done.
            waits = decodes and not self._handoff.ready() and self._outbox.first_token is None
            if waits and liveness.deadline() <= time.monotonic():
                self._note_handoff(self._script("claim", Job | None))
                liveness.restart()
            return liveness.deadline()

        self._liveness = liveness
        self._node.activity.calls.add(liveness)
        try:
            return self._watchdog.run(work, deadline)
        finally:
            self._node.activity.calls.remove(liveness)

    def _stream(self, model: str, call: Call, transcript: Transcript, liveness: Liveness) -> None:
        outbox, node = self._outbox, self._node
        with closing(outputs_of(node, model, call)) as outputs:
            for output in outputs:
                if output.sign:
                    liveness.sign(output.sign)
                    if output.sign != "whole":
                        node.progress_at = time.monotonic()
                    if not output.data:
                        continue
                transcript.take(output)
                if not transcript.started:
                    continue
                now = time.monotonic()
                first = outbox.first_token is None
                if first:
                    outbox.first_token = now
                if not transcript.idled:
                    node.progress_at = now
                    liveness.token(finished=transcript.finished(clean_end=False))
                if transcript.stopped:
                    return
                if len(transcript.lines) > outbox.written:
                    self._services.reporter.post(outbox, urgent=first and outbox.watched)

    def _prefill(self, call: Call, prompt_tokens: int) -> None:
        liveness = Liveness(self._settings, self._node.activity, call, prompt_tokens, generates=False)
        result = self._watch(lambda: self._node.engine.prefill(call), liveness)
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
        while (handoff := self._handoff.wait(_ASK_FOR_HANDOFF)) is None:
            # The message may be lost. This greenlet may be killed, so another does the asking.
            self._note_handoff(gevent.spawn(self._script, "claim", Job | None).get())
        return msgspec.json.decode(handoff, type=Json)

    def _ending_for(self, error: Exception) -> Ending:
        if isinstance(error, Stopped):
            return Ending(outcome="drained", detail="the node was drained")
        if isinstance(error, Stalled):
            self._node.activity.stalled_at = time.monotonic()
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
