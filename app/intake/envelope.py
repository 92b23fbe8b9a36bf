"""The request of POST /v1/jobs, which holds the body of another route."""

from typing import Annotated, Any

import msgspec

from app.intake.bodies import as_struct, invalid, parse_object, without_bom
from tasks.engine import ENDPOINTS
from tasks.queue.records import Priority

_MOST_METADATA = 4096


class JobRequest(msgspec.Struct, forbid_unknown_fields=True):
    endpoint: str
    body: dict[str, Any]
    priority: Priority | None = None
    timeout: Annotated[float, msgspec.Meta(ge=0.01, le=7 * 86400)] | None = None
    webhook_url: Annotated[str, msgspec.Meta(max_length=8192)] | None = None
    metadata: dict[str, Any] | None = None


def open_envelope(raw: bytes) -> tuple[dict[str, Any], bytes]:
    """The other fields by name, and the body as JSON. Raises a Refusal."""
    asked = as_struct(JobRequest, parse_object(without_bom(raw)))
    if asked.endpoint not in ENDPOINTS:
        raise invalid("endpoint", f"`endpoint` must be one of {', '.join(ENDPOINTS)}.")
    if len(msgspec.json.encode(asked.metadata)) > _MOST_METADATA:
        raise invalid("metadata", f"`metadata` takes {_MOST_METADATA} bytes of JSON at most.")
    fields = msgspec.structs.asdict(asked)
    return fields, msgspec.json.encode(fields.pop("body"))
