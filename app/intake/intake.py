"""Makes a job of a request and queues it."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import redis

from app.intake.bodies import check_body, output_limit
from app.intake.callers import Caller
from app.intake.settings import QueueSettings
from tasks import jobs
from tasks.budget import Budget, redis_full
from tasks.durability import Durability
from tasks.engine import Json
from tasks.errors import Refusal
from tasks.jobs import Accepted, Submission
from tasks.records import Job, Kind, Priority, Rules
from tasks.routing import profile
from tasks.store import Store, ms

_USUAL_CLASS: dict[Kind, Priority] = {"request": "interactive", "job": "normal", "batch": "batch"}


def new_job_id() -> str:
    return "job_" + secrets.token_hex(12)


@dataclass(frozen=True, kw_only=True)
class Order:
    """What a client asks for."""

    kind: Kind
    endpoint: str
    body: Json
    raw: bytes  # the body as JSON, which is what is stored
    caller: Caller
    id: str = field(
        default_factory=new_job_id
    )  # letters, digits, "_" and "-"; sent again, it is the same job
    priority: Priority | None = None
    timeout: float | None = None
    headers: dict[str, str] | None = None
    idempotency_key: str | None = None
    webhook_url: str | None = None
    metadata: Json | None = None
    group: str | None = None
    retry_of: str | None = None


class Intake:
    def __init__(self, store: Store, settings: QueueSettings) -> None:
        self.store, self.settings = store, settings
        self.budget = Budget(store, settings.memory_budget)
        self.durability = Durability(store, settings.durability)
        self._rules = _rules(settings)

    def submit(self, order: Order, gateway: str | None = None) -> Accepted:
        """`gateway` is the web process that is to be sent the job's frames."""
        (outcome,) = self.submit_all([self.prepare(order)], gateway)
        if isinstance(outcome, Refusal):
            raise outcome
        return outcome

    def submit_all(
        self, submissions: Sequence[Submission], gateway: str | None = None
    ) -> list[Accepted | Refusal]:
        """One round trip. Raises a Refusal if Redis has no room for them; sending them again is harmless."""
        self.budget.admit_jobs(submissions)
        try:
            return jobs.submit(self.store, submissions, self._rules, self.settings.max_waiting, gateway)
        except redis.OutOfMemoryError:
            raise redis_full() from None

    def prepare(self, order: Order) -> Submission:
        """Check the order and describe its job, without Redis. Raises a Refusal."""
        settings, body, caller = self.settings, order.body, order.caller
        check_body(order.endpoint, body)
        if not caller.may_use(body["model"]):
            raise Refusal(403, "model_not_allowed", f"This key may not use {body['model']!r}.", param="model")
        plain = order.kind == "request"
        timeout = order.timeout or (settings.request_timeout if plain else settings.job_timeout)
        size = profile(order.endpoint, body)
        job = Job(
            id=order.id,
            kind=order.kind,
            endpoint=order.endpoint,
            model=body["model"],
            owner=caller.owner,
            priority=caller.priority(order.priority, _USUAL_CLASS[order.kind]),
            prompt_tokens=size.tokens,
            exact_tokens=size.exact,
            prefix=size.prefix,
            max_tokens=output_limit(body),
            wait=ms(settings.wait_timeout if plain else timeout),
            timeout=ms(timeout),
            keep=ms(settings.request_retention if plain else settings.job_retention),
            grace=ms(settings.gateway_grace),
            max_attempts=settings.max_attempts,
            stream=bool(body.get("stream")),
            seen=plain and bool(body.get("stream")),
            include_usage=bool((body.get("stream_options") or {}).get("include_usage")),
            headers=order.headers or None,
            limits=caller.key.limits if caller.key else None,
            group=order.group,
            webhook_url=order.webhook_url,
            metadata=None if order.metadata is None else msgspec.json.encode(order.metadata).decode(),
            retry_of=order.retry_of,
        )
        if order.idempotency_key:
            job.idempotency = f"{job.owner}:{_digest(order.idempotency_key)}"
            job.digest = _digest(
                [job.kind, job.endpoint, body, order.priority, order.webhook_url, order.metadata]
            )
        return Submission(job, order.raw, order.timeout is not None, caller.unconfirmed, caller.may_use)

    def retry(self, job: Job, caller: Caller) -> Job:
        """Run an ended job's request again, as a new /v1/jobs job of the same key."""
        if not job.ended:
            raise Refusal(409, "job_not_ended", "Only a job that has ended can be retried.")
        raw = jobs.get_body(self.store, job.id)
        if raw is None:
            raise Refusal(
                410, "text_expired", "The job's request is no longer kept, so it cannot be retried."
            )
        order = Order(
            kind="job",
            endpoint=job.endpoint,
            body=msgspec.json.decode(raw),
            raw=raw,
            caller=caller,
            priority=job.priority,
            webhook_url=job.webhook_url,
            metadata=msgspec.json.decode(job.metadata or "null"),
            retry_of=job.id,
        )
        submission = self.prepare(order)
        submission.job.owner, submission.job.limits = job.owner, submission.job.limits or job.limits
        (outcome,) = self.submit_all([submission])
        if isinstance(outcome, Refusal):
            raise outcome
        return outcome.job


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:32]


def _rules(settings: QueueSettings) -> Rules:
    rules = Rules(
        digest="",
        hold=ms(settings.affinity_hold),
        prefill_rate=settings.prefill_rate,
        prefix_index=settings.prefix_index,
        batch_share=settings.batch_share,
        batch_floor=settings.batch_floor,
        slow=ms(settings.slow_after),
        history=settings.history,
        history_age=ms(settings.history_age),
        mixed_policy=settings.policy,
        prefill_policy=settings.prefill_policy,
        decode_policy=settings.decode_policy,
    )
    rules.digest = _digest(rules)[:8]
    return rules
