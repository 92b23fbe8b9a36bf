"""The shapes of the bodies that views build as plain dicts. They only describe; the tests hold them to it."""

from typing import Annotated, Any, Generic, Literal, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType

from app.batches.records import BatchStatus, Problem
from tasks.engine import Json, Role
from tasks.queue.records import Priority, Status

T = TypeVar("T")

Name = Annotated[str, Meta(min_length=1, max_length=256)]
Messages = Annotated[list[dict[str, Any]], Meta(min_length=1)]


class Generation(Struct, kw_only=True):
    model: Name
    stream: bool | None = None
    max_tokens: int | None = None


class ChatRequest(Generation):
    """Other fields go to the engine as they are."""

    messages: Messages


class CompletionRequest(Generation):
    """Other fields go to the engine as they are."""

    prompt: str | list[Any]


class InputRequest(Struct):
    """Other fields go to the engine as they are."""

    model: Name
    input: str | list[Any]


class Listing(Struct, Generic[T]):
    data: list[T]


class Page(Struct, Generic[T]):
    object: Literal["list"]
    data: list[T]
    first_id: str | None
    last_id: str | None
    has_more: bool


class ErrorDetail(Struct):
    message: str
    type: Any
    param: Any = None
    code: str | None = None


class Error(Struct):
    """OpenAI's shape, or under /v1/messages Anthropic's. The worker routes give a text, as SGLang's do."""

    error: ErrorDetail | str


class Health(Struct):
    status: str


class Model(Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class JobUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    total_tokens: int
    estimated: bool


class JobAttempt(Struct):
    number: int
    node: str
    node_id: str
    reason: str
    started_at: float
    first_token_at: float | None
    ended_at: float | None
    outcome: str | None
    cause: str | None
    restarted: bool
    prefill: Json | UnsetType = UNSET


class Waiting(Struct):
    place: int
    reason: str
    message: str


class Webhook(Struct):
    id: str | None
    status: Literal["pending", "delivered", "failed"]
    next_attempt_at: float | None
    deliveries: list[Json]


class Job(Struct):
    """Times are Unix seconds. A list leaves out `waiting` and `webhook`, and its `result` is null."""

    id: str
    object: Literal["job"]
    status: Status
    endpoint: str
    model: str
    priority: Priority
    created_at: float
    started_at: float | None
    first_token_at: float | None
    ended_at: float | None
    expires_at: float | None
    waited: float
    result: Json | None
    error: ErrorDetail | None
    usage: JobUsage | None
    attempts: list[JobAttempt]
    metadata: Json | None
    retry_of: str | None
    webhook_url: str | None
    waiting: Waiting | UnsetType | None = UNSET
    webhook: Webhook | UnsetType | None = UNSET
    key: str | UnsetType = UNSET


class FoundJobs(Struct):
    data: list[Job]
    after: int | None


class File(Struct):
    id: str
    object: Literal["file"]
    bytes: int
    created_at: int
    expires_at: int | None
    filename: str
    purpose: Literal["batch", "batch_output"]
    status: str


class Room(Struct):
    quota: int
    redis: int


class Deleted(Struct):
    deleted: bool


class RequestCounts(Struct):
    total: int
    completed: int
    failed: int


class Batch(Struct):
    """As OpenAI's, with a `STATUS_at` time for each status."""

    id: str
    object: Literal["batch"]
    endpoint: str
    model: str | None
    status: BatchStatus
    input_file_id: str
    output_file_id: str | None
    error_file_id: str | None
    completion_window: str
    created_at: int
    expires_at: int
    request_counts: RequestCounts
    errors: Listing[Problem] | None
    usage: Json
    metadata: Json | None
    waiting: str | None
    webhook_url: str | None
    webhook: Webhook | UnsetType | None = UNSET


class WebhookSecret(Struct):
    secret: str


class Key(Struct):
    """`key` is the secret, which only the answer to the POST has."""

    id: str
    name: str
    created_at: int
    revoked_at: int | None
    models: list[str]
    highest_class: Priority
    requests_per_minute: int | None
    tokens_per_minute: int | None
    concurrency: int | None
    team: str | None
    allowed_fields: list[str]
    key: str | UnsetType = UNSET


class Worker(Struct):
    id: str
    url: str
    worker_type: Literal["regular", "prefill", "decode"]
    runtime_type: str
    model_id: str | None
    models: list[Json]
    bootstrap_port: int | None
    labels: dict[str, str]
    priority: int
    cost: float
    is_healthy: bool
    load: int
    node_id: str | None
    name: str
    worker: str | None
    state: str
    note: str | None
    paused: bool
    breaker: Literal["closed", "open", "half_open"]
    slots: int
    limit: int
    heartbeat_age: float | None
    gpus: list[Json]


class Workers(Struct):
    workers: list[Worker]
    total: int
    stats: dict[str, int]


class WorkerAccepted(Struct):
    status: Literal["accepted"]
    worker_id: str


class WorkerUrls(Struct):
    urls: list[str]


class Load(Struct):
    worker: str
    id: str
    load: int
    in_flight: int
    details: Json | None


class Loads(Struct):
    workers: list[Load]
    total_workers: int
    successful: int
    failed: int


class Flushed(Struct):
    status: Literal["success", "partial_success"]
    message: str
    workers_flushed: int
    total_workers: int
    successful: list[str]
    failed: list[Json]


class KnownModel(Struct):
    id: str
    slots: dict[Role, int]
    policies: dict[Role, str]
    declaration: Json | None


class Declared(Struct):
    id: str
    declaration: Json


class Removed(Struct):
    id: str
    message: str


class NamedAlias(Struct):
    name: str
    model: str
    percent: float
    previous: str | None


class Policies(Struct):
    id: str
    policies: dict[Role, str]


class Counts(Struct):
    id: str
    counts: dict[Role, int]
