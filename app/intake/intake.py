"""Makes a job of a request and queues it."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec
import redis

from app.intake.callers import Caller
from app.intake.offload import Offload
from app.intake.orders import Order as Order
from app.intake.orders import digest, examine
from app.intake.rules import rules_of
from app.intake.settings import QueueSettings
from tasks.queue import jobs
from tasks.queue.jobs import Accepted, Submission
from tasks.queue.memory_limit import MemoryLimit, redis_full
from tasks.queue.records import Job, Kind, Priority
from tasks.redis.durability import Durability
from tasks.redis.store import Store, ms
from tasks.runtime.errors import Refusal

_USUAL_CLASS: dict[Kind, Priority] = {"request": "interactive", "job": "normal", "batch": "batch"}
_JOB_WAIT = 86400


class Intake:
    def __init__(self, store: Store, settings: QueueSettings) -> None:
        self.store, self.settings = store, settings
        self.memory_limit = MemoryLimit(store, settings.memory_budget)
        self.durability = Durability(store, settings.durability)
        self._rules = rules_of(settings)
        self.offload = Offload()

    def submit(self, order: Order, gateway: str | None = None) -> Accepted:
        return self.submit_prepared(self.prepare(order), gateway)

    def submit_prepared(self, submission: Submission, gateway: str | None = None) -> Accepted:
        """`gateway` is the web process that is to be sent the job's frames."""
        (outcome,) = self.submit_all([submission], gateway)
        if isinstance(outcome, Refusal):
            raise outcome
        return outcome

    def submit_all(
        self, submissions: Sequence[Submission], gateway: str | None = None
    ) -> list[Accepted | Refusal]:
        """One round trip. Raises a Refusal if Redis has no room for them; sending them again is harmless."""
        self.memory_limit.admit_jobs(submissions)
        try:
            return jobs.submit(self.store, submissions, self._rules, self.settings.max_waiting, gateway)
        except redis.OutOfMemoryError:
            raise redis_full() from None

    def prepare(self, order: Order) -> Submission:
        """Check the order and describe its job, without Redis. Raises a Refusal."""
        settings, caller = self.settings, order.caller
        if order.body is None:
            facts, raw = self.offload.run(caller.owner, examine, order.raw, replace(order, raw=b""))
        else:
            facts, raw = examine(order.raw, order)
        plain = order.kind == "request"
        limit = order.timeout or (settings.request_timeout if plain else settings.job_timeout)
        timeout = limit or (settings.wait_timeout if plain else _JOB_WAIT)
        job = Job(
            id=order.id,
            kind=order.kind,
            endpoint=order.endpoint,
            model=facts.model,
            owner=caller.owner,
            priority=caller.priority(order.priority, _USUAL_CLASS[order.kind]),
            prompt_tokens=facts.size.tokens,
            exact_tokens=facts.size.exact,
            prefix=facts.size.prefix,
            salt=facts.salt,
            bulk=facts.bulk,
            max_tokens=facts.max_tokens,
            wait=ms(settings.wait_timeout if plain else timeout),
            timeout=ms(timeout),
            no_deadline=limit is None,
            keep=ms(settings.request_retention if plain else settings.job_retention),
            grace=ms(settings.gateway_grace),
            max_attempts=settings.max_attempts,
            stream=facts.stream,
            client_has_output=plain and facts.stream,
            include_usage=facts.include_usage,
            headers=order.headers or None,
            limits=caller.key.limits if caller.key else None,
            group=order.group,
            webhook_url=order.webhook_url,
            metadata=None if order.metadata is None else msgspec.json.encode(order.metadata).decode(),
            retry_of=order.retry_of,
        )
        if order.idempotency_key:
            job.idempotency, job.digest = f"{job.owner}:{digest(order.idempotency_key)}", facts.digest
        return Submission(
            job, raw, order.timeout is not None, caller.unconfirmed, caller.may_use, facts.answer_bytes
        )

    def order_again(self, job: Job, caller: Caller) -> Order:
        """An ended job's request as a new /v1/jobs job, which belongs to whoever asks for it."""
        if not job.ended:
            raise Refusal(409, "job_not_ended", "Only a job that has ended can be retried.")
        raw = jobs.get_body(self.store, job.id)
        if raw is None:
            raise Refusal(
                410, "text_expired", "The job's request is no longer kept, so it cannot be retried."
            )
        return Order(
            kind="job",
            endpoint=job.endpoint,
            raw=raw,
            caller=caller,
            priority=job.priority,
            # Another key's receiver must not be sent this caller's result.
            webhook_url=job.webhook_url if job.owner == caller.owner else None,
            metadata=msgspec.json.decode(job.metadata or "null"),
            retry_of=job.id,
        )
