"""What kind of error an engine has sent. Who caused a Fault is found out later, by checking the node."""

import math
import re
from collections.abc import Mapping
from typing import Any

from tasks.engine import (
    CHAT,
    Busy,
    EngineError,
    Fault,
    Forbidden,
    Json,
    OutOfQuota,
    PaymentRequired,
    Rejected,
)
from workers.engines.transport import parse_json

MAX_MESSAGE = 2000
NO_QUOTA = "insufficient_quota"

# For errors inside a stream, which have no status of their own. OpenAI's and Anthropic's names.
STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "BadRequestError": 400,
    "context_length_exceeded": 400,
    "invalid_prompt": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    NO_QUOTA: 429,
    "overloaded_error": 503,
}
QUEUE_FULL = re.compile(r"queue is full|queue full", re.IGNORECASE)
NO_ROUTE = re.compile(
    r"^$|^<|^(404:? )?(page |file |route )?not found\.?$"
    r"|(invalid|unknown) (request )?(url|route|path)|^cannot post",
    re.IGNORECASE,
)


def bad_request(message: str, **fields: str) -> Rejected:
    """A client's mistake that the adapter found itself. `fields` are `param` and `code`."""
    return Rejected(400, message, error={"message": message, "type": "invalid_request_error", **fields})


def error_object(raw: str) -> Json:
    """The error in a body or an event, whatever its wrapping. It always has a `message`."""
    found: Any = parse_json(raw.encode())
    if isinstance(found, dict) and isinstance(found.get("response"), dict):
        found = found["response"]
    if isinstance(found, dict):
        found = found.get("error") or found.get("detail") or found
    if not isinstance(found, dict):
        return {"message": str(found or raw).strip()[:MAX_MESSAGE]}
    error = {key: value for key, value in found.items() if key != "object"}
    return error | {"message": str(error.get("message") or "")[:MAX_MESSAGE]}


def lacks_route(status: int, error: Json) -> bool:
    return status in (405, 501) or (status == 404 and bool(NO_ROUTE.search(error["message"])))


def from_status(status: int, raw: str, route: str, headers: Mapping[str, str] | None = None) -> EngineError:
    """`raw` must be free of secrets."""
    error = error_object(raw)
    message = error["message"] or f"HTTP {status}"
    # By its code alone: some services use the same words in the message of a limit that passes.
    if NO_QUOTA in (error.get("code"), error.get("type")):
        return OutOfQuota(f"The service's quota has run out: {message}")
    if status == 402:
        return PaymentRequired(f"The service's quota has run out: {message}", message)
    if status in (401, 403):
        # Without its text: services quote part of the key there.
        text = f"The engine refused the worker's key (HTTP {status}); check --engine-api-key."
        return Forbidden(text, message) if status == 403 else Fault(text)
    if status in (429, 503, 529) or (status >= 500 and QUEUE_FULL.search(message)):
        return Busy(f"The engine is busy: {message}", _retry_after(headers or {}))
    if lacks_route(status, error):
        # Any client can ask for a route that the engine lacks, so that must not open the breaker.
        if status == 501:
            return Rejected(400, message, error=error | {"code": "unsupported"})
        if route != CHAT:
            return Rejected(404, f"This model's engine does not serve {route}.")
        return Fault(f"The engine has no route {route}; check its URL.")
    if status == 404 and "model" in f"{message} {error.get('code')}".lower():
        return Fault(f"The engine no longer has the model: {message}")
    if 400 <= status < 500 and status not in (407, 408):
        return Rejected(status, message, error=error)
    return Fault(f"The engine failed (HTTP {status}): {message}")


def from_event(raw: str, route: str) -> EngineError:
    """An error that came after a 200."""
    error = error_object(raw)
    for value in (error.get("code"), error.get("status"), error.get("type")):
        status = STATUS_OF_TYPE.get(value) if isinstance(value, str) else value
        if isinstance(status, int) and 400 <= status < 600:
            return from_status(status, raw, route)
    if QUEUE_FULL.search(error["message"]):
        return Busy(f"The engine is busy: {error['message']}")
    return Fault(f"The engine failed in mid-answer: {error['message'] or 'it gave no reason'}")


def _retry_after(headers: Mapping[str, str]) -> float | None:
    try:
        seconds = float(headers.get("retry-after", ""))
    except ValueError:
        return None
    return seconds if math.isfinite(seconds) and seconds >= 0 else None
