"""What a client asks for, and all that inferq needs to know of its body."""

import hashlib
import secrets
from dataclasses import dataclass, field

import msgspec

from app.intake.bodies import check_body, output_limit, parse_object, without_bom, without_fractions
from app.intake.callers import Caller
from app.intake.steering import cache_salt, without_steering
from tasks.engine import Json
from tasks.queue.answer_size import expected_bytes
from tasks.queue.bulk import BulkField, find_bulk
from tasks.queue.prompt_profile import Profile, profile
from tasks.queue.records import Kind, Priority
from tasks.runtime.errors import Refusal


def new_job_id() -> str:
    return "job_" + secrets.token_hex(12)


@dataclass(frozen=True, kw_only=True)
class Order:
    kind: Kind
    endpoint: str
    raw: bytes  # the body as JSON
    caller: Caller
    body: Json | None = None  # the same, if it has been parsed already
    # Letters, digits, "_" and "-". Sent again, it is the same job.
    id: str = field(default_factory=new_job_id)
    priority: Priority | None = None
    timeout: float | None = None
    headers: dict[str, str] | None = None
    idempotency_key: str | None = None
    webhook_url: str | None = None
    metadata: Json | None = None
    group: str | None = None
    retry_of: str | None = None


@dataclass(frozen=True, kw_only=True)
class Facts:
    """Small, whatever the body's size."""

    model: str
    stream: bool
    include_usage: bool
    max_tokens: int | None
    answer_bytes: int
    salt: str | None
    bulk: list[BulkField]
    size: Profile
    digest: str | None  # of all that a repeat with the same Idempotency-Key must share


def examine(raw: bytes, order: Order) -> tuple[Facts, bytes]:
    """Checks the order's body. Returns it too, as it is to be stored. Raises a Refusal."""
    raw, caller = without_bom(raw), order.caller
    sent = parse_object(raw) if order.body is None else order.body
    check_body(order.endpoint, sent)
    if not caller.may_use(sent["model"]):
        raise Refusal(403, "model_not_allowed", f"This key may not use {sent['model']!r}.", param="model")
    body, salt = without_steering(without_fractions(sent), caller), cache_salt(sent, caller)
    repeated = [order.kind, order.endpoint, sent, order.priority, order.webhook_url, order.metadata]
    stored = raw if body is sent else msgspec.json.encode(body)
    facts = Facts(
        model=body["model"],
        stream=bool(body.get("stream")),
        include_usage=bool((body.get("stream_options") or {}).get("include_usage")),
        max_tokens=output_limit(body),
        answer_bytes=expected_bytes(order.endpoint, body, output_limit(body)),
        salt=salt,
        bulk=find_bulk(stored),
        size=profile(order.endpoint, body, salt),
        digest=digest(repeated) if order.idempotency_key else None,
    )
    return facts, stored


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:32]
