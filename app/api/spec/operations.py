"""Every route that is not a page, by method and path. Without a summary, its view's docstring is used."""

from dataclasses import dataclass, field
from datetime import date
from typing import Annotated, Any, Literal

from msgspec import Meta

from app.api.routes.jobs import LONGEST_POLL
from app.api.routes.scaling import AliasRequest, CountsRequest, PolicyRequest
from app.api.spec import shapes as s
from app.batches.quota import MOST_FILES
from app.batches.storage import BatchRequest
from app.fleet.changes import NewWorker, WorkerChange
from app.intake.envelope import JobRequest
from app.keys.storage import KeyRequest
from app.keys.usage import UsageRow
from app.monitoring.rollups import SPANS, Series
from app.monitoring.search import LISTS
from app.monitoring.slowness import Slowness
from app.monitoring.status import StatusReport
from app.monitoring.timeline import Step
from app.scaling.declaration import ModelSpec
from app.scaling.status import Overview
from app.scaling.storage import KEPT_DECISIONS, DecisionEntry
from tasks.engine import Json
from tasks.queue.records import FleetEvent, Status

EVENTS = "text/event-stream"


@dataclass(frozen=True)
class Operation:
    reply: Any  # the type of its JSON, or None
    summary: str | None = None
    body: Any = None
    query: dict[str, Any] = field(default_factory=dict)
    required: tuple[str, ...] = ()  # of the query
    statuses: tuple[int, ...] = (200,)
    media: str | None = None  # what it answers with, if not always JSON
    upload: Json | None = None  # the schema of its multipart form
    idempotent: bool = False  # it takes an Idempotency-Key


def _whole(least: int, most: int) -> Any:
    return Annotated[int, Meta(ge=least, le=most)]


def _inference(summary: str, body: type, *, streams: bool = True) -> Operation:
    return Operation(Json, summary, body, media=EVENTS if streams else None, idempotent=True)


def _form(*required: str, **fields: Json) -> Json:
    file = {"type": "string", "format": "binary"}
    return {"type": "object", "required": ["file", *required], "properties": {"file": file, **fields}}


_POSITIVE = {"type": "integer", "minimum": 1}
_FILE = _form("purpose", purpose={"enum": ["batch"]}, **{"expires_after[seconds]": _POSITIVE})
_IMPORT = _form(
    max_tokens=_POSITIVE, **{name: {"type": "string"} for name in ("model", "column", "template", "system")}
)
_LITERAL: Any = Literal
_PAGING = {"limit": _whole(1, 100), "after": str}
_SCOPE = {"span": _LITERAL[tuple(SPANS)], "model": str}
_DAYS = {"start": date, "end": date, "key": str}
_CHANGE = Operation(s.WorkerAccepted, "Pause, resume or relabel an engine.", WorkerChange, statuses=(202,))

GROUPS: dict[str, dict[str, Operation]] = {
    "Inference": {
        "POST /v1/chat/completions": _inference("OpenAI's chat completion.", s.ChatRequest),
        "POST /v1/completions": _inference("OpenAI's text completion.", s.CompletionRequest),
        "POST /v1/embeddings": _inference("OpenAI's embeddings.", s.InputRequest, streams=False),
        "POST /v1/responses": _inference("OpenAI's response, without stored state.", s.InputRequest),
        "POST /v1/messages": _inference("Anthropic's message.", s.ChatRequest),
        "POST /v1/messages/count_tokens": _inference(
            "Anthropic's token count.", s.ChatRequest, streams=False
        ),
        "GET /v1/models": Operation(s.Listing[s.Model], "List the models and aliases that the key may use."),
        "GET /v1/models/{name}": Operation(s.Model, "Show a model."),
    },
    "Jobs": {
        "POST /v1/jobs": Operation(
            s.Job, "Submit a job that outlives its client.", JobRequest, statuses=(202,), idempotent=True
        ),
        "GET /v1/jobs": Operation(
            s.Page[s.Job], "List jobs, newest first.", query=_PAGING | {"status": Status, "model": str}
        ),
        "GET /v1/jobs/{job_id}": Operation(
            s.Job,
            "Show a job, waiting up to `wait` seconds for its end.",
            query={"wait": Annotated[float, Meta(ge=0, le=LONGEST_POLL)]},
        ),
        "GET /v1/jobs/{job_id}/events": Operation(
            None,
            "Stream a job's chunks, from the start or after `after` or Last-Event-ID.",
            query={"after": _whole(0, 10**9)},
            media=EVENTS,
        ),
        "POST /v1/jobs/{job_id}/cancel": Operation(s.Job, "Cancel a job."),
        "POST /v1/jobs/{job_id}/retry": Operation(
            s.Job, "Run an ended job again, as a new one of the caller's.", statuses=(202,), idempotent=True
        ),
        "GET /v1/webhooks/secret": Operation(
            s.WebhookSecret, "Show the secret that signs the key's webhooks."
        ),
        "POST /v1/webhooks/secret": Operation(s.WebhookSecret, "Replace that secret."),
    },
    "Batches": {
        "POST /v1/files": Operation(s.File, "Upload a batch's input.", upload=_FILE),
        "GET /v1/files": Operation(
            s.Page[s.File],
            "List files.",
            query={
                "limit": _whole(1, MOST_FILES),
                "after": str,
                "order": Literal["asc", "desc"],
                "purpose": str,
            },
        ),
        "GET /v1/files/room": Operation(s.Room, "Show the compressed bytes that the key may still store."),
        "GET /v1/files/{file_id}": Operation(s.File, "Show a file."),
        "GET /v1/files/{file_id}/content": Operation(
            None, "Download a file.", media="application/octet-stream"
        ),
        "DELETE /v1/files/{file_id}": Operation(s.Deleted, "Delete a file."),
        "POST /v1/batches": Operation(s.Batch, "Start a batch.", BatchRequest, idempotent=True),
        "POST /v1/batches/import": Operation(
            s.Batch, "Start a batch from a CSV, TSV, text or JSONL file.", upload=_IMPORT
        ),
        "GET /v1/batches": Operation(s.Page[s.Batch], "List batches, newest first.", query=_PAGING),
        "GET /v1/batches/{batch_id}": Operation(s.Batch, "Show a batch."),
        "POST /v1/batches/{batch_id}/cancel": Operation(
            s.Batch, "Cancel a batch, and keep its results so far."
        ),
    },
    "Workers": {
        "GET /workers": Operation(s.Workers, "List the nodes."),
        "POST /workers": Operation(
            s.WorkerAccepted, "Add an engine for a bridge.", NewWorker, statuses=(202,)
        ),
        "GET /workers/{worker_id}": Operation(s.Worker, "Show a node, by its id, name or URL."),
        "PATCH /workers/{worker_id}": _CHANGE,
        "PUT /workers/{worker_id}": _CHANGE,
        "DELETE /workers/{worker_id}": Operation(
            s.WorkerAccepted, "Drain and remove an engine.", statuses=(202,)
        ),
        "GET /get_loads": Operation(s.Loads, "Ask the engines for their load.", query={"worker": str}),
        "POST /flush_cache": Operation(
            s.Flushed, "Empty the engines' prefix caches.", query={"worker": str}, statuses=(200, 206)
        ),
        "POST /add_worker": Operation(
            None,
            "The older form of POST /workers.",
            query={"url": str},
            required=("url",),
            media="text/plain",
        ),
        "POST /remove_worker": Operation(
            None,
            "The older way to remove an engine.",
            query={"url": str},
            required=("url",),
            media="text/plain",
        ),
        "GET /list_workers": Operation(s.WorkerUrls, "The older form of GET /workers."),
    },
    "Keys": {
        "GET /admin/api/keys": Operation(s.Listing[s.Key], "List the API keys."),
        "POST /admin/api/keys": Operation(s.Key, "Make a key.", KeyRequest, statuses=(201,)),
        "DELETE /admin/api/keys/{key_id}": Operation(s.Key, "Revoke a key, and cancel its batches."),
        "GET /admin/api/usage": Operation(
            s.Listing[UsageRow], "Show usage by day, key and model.", query=_DAYS
        ),
        "GET /admin/api/usage.csv": Operation(None, "Download the same.", query=_DAYS, media="text/csv"),
    },
    "Models and scaling": {
        "GET /admin/api/models": Operation(s.Listing[s.KnownModel]),
        "PUT /admin/api/models/{model}": Operation(s.Declared, body=ModelSpec),
        "DELETE /admin/api/models/{model}": Operation(s.Removed),
        "GET /admin/api/aliases": Operation(s.Listing[s.NamedAlias]),
        "PUT /admin/api/aliases/{name}": Operation(s.NamedAlias, body=AliasRequest),
        "DELETE /admin/api/aliases/{name}": Operation(s.Deleted),
        "PUT /admin/api/policies/{model}": Operation(s.Policies, body=PolicyRequest),
        "GET /admin/api/scaling": Operation(Overview),
        "PUT /admin/api/scaling/{model}": Operation(s.Counts, body=CountsRequest, statuses=(202,)),
        "DELETE /admin/api/scaling/{model}": Operation(s.Counts, statuses=(202,)),
        "GET /admin/api/decisions": Operation(
            s.Listing[DecisionEntry], query={"model": str, "limit": _whole(1, KEPT_DECISIONS)}
        ),
    },
    "Monitoring": {
        "GET /health": Operation(s.Health, "Answer if the process is up."),
        "GET /ready": Operation(s.Health, "Answer 200 if Redis answers and a node is healthy."),
        "GET /metrics": Operation(None, media="text/plain"),
        "GET /openapi.json": Operation(Json),
        "GET /admin/api/status": Operation(StatusReport),
        "GET /admin/api/series": Operation(Series, query=_SCOPE),
        "GET /admin/api/slow": Operation(Slowness, query=_SCOPE),
        "GET /admin/api/events": Operation(s.Listing[FleetEvent], query={"limit": _whole(1, 1000)}),
        "GET /admin/api/jobs": Operation(
            s.FoundJobs,
            query={"show": _LITERAL[LISTS], "model": str, "key": str, "node": str}
            | {"limit": _whole(1, 200), "after": _whole(0, 10**15)},
        ),
        "GET /admin/api/jobs/{job_id}/timeline": Operation(s.Listing[Step]),
    },
}
