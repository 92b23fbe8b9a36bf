"""The records that scripts keep in Redis as JSON. Times are Redis's, and all are in milliseconds.

Lua takes null as true and writes an empty list as {}, so a field at its default is left out.
"""

from typing import Literal, get_args

import msgspec

from tasks.engine import Json, Role
from tasks.routing import Policy

Status = Literal["queued", "running", "completed", "failed", "cancelled", "expired"]
Priority = Literal["interactive", "normal", "batch"]
# A plain request lives as long as its client; a job came through /v1/jobs; a batch job is a line of a batch.
Kind = Literal["request", "job", "batch"]

STATUSES: tuple[Status, ...] = ("queued", "running", "completed", "failed", "cancelled", "expired")
PRIORITIES: tuple[Priority, ...] = ("interactive", "normal", "batch")
ROLES: tuple[Role, ...] = ("mixed", "prefill", "decode")
POLICIES = get_args(Policy)
# The owner of jobs sent with the admin key, or with none.
DEFAULT_OWNER = "default"


class Record(msgspec.Struct, omit_defaults=True, kw_only=True):
    pass


class Failure(Record):
    status: int
    code: str
    message: str
    detail: str | None = None  # the engine's own error object, as JSON


class Usage(Record):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    estimated: bool = False


class Limits(Record):
    requests: int | None = None  # a minute
    tokens: int | None = None  # a minute
    concurrency: int | None = None


class Attempt(Record):
    number: int
    node: str  # the node that writes the answer: a mixed one, or the decode node of a pair
    node_name: str
    started: int
    reason: str  # why these nodes were chosen
    token: str | None = None
    claimed: int | None = None
    first_token: int | None = None
    restarted: bool = False  # it started the answer over
    prefill: str | None = None
    prefill_name: str | None = None
    protocol: str | None = None
    handed_off: int | None = None
    handoff: str | None = None
    ended: int | None = None
    # The job's last status, or why it was interrupted: node_lost, engine_died, engine_error, stalled,
    # unreachable, busy, out_of_quota, unclaimed, drained or preempted.
    outcome: str | None = None
    detail: str | None = None
    culprit: str | None = None  # the prefill node's name, if that leg was the cause


class Job(Record, kw_only=True):
    id: str
    kind: Kind
    endpoint: str
    model: str
    owner: str
    priority: Priority
    prompt_tokens: int  # estimated at the gateway, corrected by the node
    wait: int  # how long it may wait for a slot
    timeout: int  # how long it may live
    keep: int  # how long its text stays after its end
    grace: int  # how long a plain request outlives its gateway
    max_attempts: int
    no_deadline: bool = False  # nobody chose `timeout`, so only its waiting is bounded
    stream: bool = False  # what the body asks for
    include_usage: bool = False
    exact_tokens: bool = False  # the prompt came as token ids
    max_tokens: int | None = None
    prefix: str | None = None
    salt: str | None = None  # jobs share a prefix cache only if they have the same
    headers: dict[str, str] | None = None
    limits: Limits | None = None
    idempotency: str | None = None
    digest: str | None = None
    group: str | None = None  # its batch
    webhook_url: str | None = None
    metadata: str | None = None  # JSON
    retry_of: str | None = None
    seen: bool = False  # a client may hold part of the answer
    body_bytes: int = 0  # what it takes of the memory budget, apart from its answer
    reserved: int = 0  # for its answer, until it ends
    grown: int = 0  # what its answer takes while it runs, as last counted

    # Set by scripts.
    status: Status = "queued"
    seq: int = 0
    created: int = 0
    queued: int = 0  # when it last began to wait
    deadline: int = 0
    why: str | None = None  # why it waits beside a free slot
    attempt: Attempt | None = None
    attempts: list[Attempt] = []  # the last 20 that have ended
    weights: str | None = None  # that wrote its log
    waited: int = 0
    first_token: int | None = None
    prefill_time: int = 0
    ended: int | None = None
    text_until: int | None = None
    length: int = 0  # of its log, once ended
    tail: str | None = None  # the checksum of its last entry, once ended
    log_bytes: int = 0  # once ended; a guess until the log is packed
    packed: bool = False
    pieces: dict[str, int] = {}  # an attempt's token -> how many pieces of large entries it wrote
    usage: Usage | None = None
    error: Failure | None = None

    @property
    def all_attempts(self) -> list[Attempt]:
        return [*self.attempts, self.attempt] if self.attempt else self.attempts


class BreakerRules(Record):
    failures: int
    window: int
    open: int
    successes: int


class NodeSpec(Record, kw_only=True):
    """What scripts need to know of a node."""

    name: str
    worker: str
    host: str
    role: Role
    slots: int
    tier: int
    kind: str
    weights: str
    silence: int
    forget: int
    claim_timeout: int
    reserve: int
    breaker: BreakerRules
    models: list[str] = []
    endpoints: list[str] = []
    protocols: list[str] = []
    kv_blocks: int | None = None
    block_size: int | None = None
    cache_tokens: int | None = None
    model_weights: dict[str, str] = {}  # of the models whose weights are not `weights`

    def weights_of(self, model: str) -> str:
        return self.model_weights.get(model, self.weights)


class NodeInfo(Record):
    """What only people and other workers need to know of a node."""

    url: str = ""
    pid: int = 0
    rank: int | None = None
    priority: int = 50
    cost: float = 1.0
    labels: dict[str, str] = {}
    contact: Json = {}
    bootstrap_port: int | None = None
    engine_id: str | None = None  # of the POST /workers entry that it was adopted from


class Readings(Record):
    """The engine's own figures, and the GPUs that its worker sees."""

    running: int | None = None
    waiting: int | None = None
    tokens: int | None = None
    kv_usage: float | None = None
    gpus: list[Json] = []


class Node(Record, kw_only=True):
    id: str
    spec: NodeSpec
    joined: int
    beat: int
    up: bool = False  # its engine is ready
    note: str | None = None  # why it is not, or how far it has loaded
    limit: int | None = None  # below its slots while the engine has a queue of its own
    paused: bool = False
    draining: bool = False
    lost: int | None = None
    unhealthy: str | None = None  # why its probes fail
    open_until: int | None = None
    failing: str | None = None  # how it failed its last check
    resting: str | None = None  # how its service said that the quota has run out

    # Filled in by tasks.fleet.
    info: NodeInfo = msgspec.field(default_factory=NodeInfo)
    readings: Readings = msgspec.field(default_factory=Readings)
    running: int = 0
    free: int = 0
    silent_for: int = 0
    breaker: Literal["closed", "open", "half_open"] = "closed"

    @property
    def state(self) -> Literal["lost", "draining", "paused", "starting", "down", "unhealthy", "ready"]:
        if self.lost or self.silent_for > self.spec.silence:
            return "lost"
        if self.draining:
            return "draining"
        if self.paused:
            return "paused"
        if not self.up:
            return "down" if self.spec.endpoints else "starting"
        return "unhealthy" if self.unhealthy else "ready"

    @property
    def ailing(self) -> bool:
        failed = self.breaker == "open" or self.failing or self.resting
        return self.state in ("down", "unhealthy") or (self.state == "ready" and bool(failed))

    @property
    def trouble(self) -> str | None:
        return self.note or self.unhealthy or self.failing or self.resting


class MissingNode(Record):
    """A node that left without a drain, and has not been replaced."""

    id: str
    name: str
    worker: str
    role: str
    model: str
    since: int


class Rules(Record, kw_only=True):
    """The settings that scripts need, stored once for the cluster."""

    digest: str
    hold: int
    prefill_rate: float
    prefix_index: int
    batch_share: float
    batch_floor: float
    slow: int
    history: int
    history_age: int
    mixed_policy: str | None = None
    prefill_policy: str | None = None
    decode_policy: str | None = None


class Model(Record):
    id: str
    created: int
    slots: dict[Role, int] = {}  # of the nodes that are serving
    endpoints: dict[str, bool] = {}
    policies: dict[Role, str] = {}  # the operator's
    hint: str | None = None
    rules: Rules | None = None
    declared: bool = False
    why: str | None = None  # why jobs without a reason of their own wait beside a free slot

    def policy(self, role: Role = "mixed") -> str:
        """The policy in force, as `policy_of` in lua/lib/pools.lua finds it."""
        choices = (self.policies.get(role), getattr(self.rules, f"{role}_policy", None))
        chosen = next((each for each in choices if each in POLICIES), None)
        if role == "mixed":
            return chosen or (self.hint if self.hint in POLICIES else None) or "cache_aware"
        general = self.policy("mixed")
        return chosen or ("least_loaded" if (role, general) == ("decode", "cache_aware") else general)

    @property
    def missing_role(self) -> Role | None:
        """The role whose absence keeps the other side's nodes idle."""
        mixed, prefill, decode = (self.slots.get(role, 0) for role in ROLES)
        if mixed or bool(prefill) == bool(decode):
            return None
        return "decode" if prefill else "prefill"


class Alias(Record):
    model: str
    percent: float
    previous: str | None = None  # where the other requests go


class FleetEvent(Record):
    at: int
    kind: str
    subject: str
    text: str
