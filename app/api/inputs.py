"""Reading the current request: its body, its numbers and the headers that matter."""

import math
import re
import socket
from typing import TypeVar

from flask import request
from werkzeug.exceptions import RequestEntityTooLarge

from app.api.gateway import gateway
from app.intake.bodies import as_struct, invalid, parse_object, without_bom
from tasks.errors import Refusal

T = TypeVar("T")

_PASSED_ON = {
    f"HTTP_{name.upper().replace('-', '_')}": name
    for name in ("traceparent", "tracestate", "anthropic-version", "anthropic-beta")
}
_HEADER_VALUE = re.compile(r"[ -~]{1,1024}")
_LONGEST_IDEMPOTENCY_KEY = 255
_FORM_PARTS = 5_000


def read_body(most: int | None = None) -> bytes:
    """Whatever its content type says, since `curl -d` calls JSON a form."""
    most = most or gateway().intake.settings.max_body
    # One more, as a chunked body is silently cut at the limit.
    request.max_content_length = most + 1
    try:
        raw = request.get_data(cache=False)
    except RequestEntityTooLarge:
        raw = None
    except OSError:
        raise Refusal(400, "incomplete_body", "The body did not arrive whole.") from None
    if raw is None or len(raw) > most:
        raise Refusal(413, "body_too_large", f"The body is larger than {most} bytes.")
    return raw


def read_form(kind: type[T], raw: bytes | None = None) -> T:
    """A JSON body as a msgspec Struct; by default the request's, of 1 MiB at most."""
    return as_struct(kind, parse_object(without_bom(read_body(1 << 20)) if raw is None else raw, _FORM_PARTS))


def number(name: str, text: str | None, default: float, most: float, *, least: float = 0) -> float:
    if text is None or text == "":
        return default
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not least <= value <= most:
        raise invalid(name, f"`{name}` must be a number from {least:g} to {most:g}.")
    return value


def query_int(name: str, default: int, most: int, *, least: int = 0) -> int:
    return int(number(name, request.args.get(name), default, most, least=least))


def form_text(name: str) -> str:
    """Browsers send every line break as CRLF."""
    return request.form.get(name, "").replace("\r\n", "\n")


def form_int(name: str, label: str) -> int | None:
    text = request.form.get(name, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise invalid(name, f"{label} must be a whole number.") from None


def engine_headers() -> dict[str, str]:
    environ = request.environ
    return {
        name: environ[key]
        for key, name in _PASSED_ON.items()
        if _HEADER_VALUE.fullmatch(environ.get(key, ""))
    }


def idempotency_key() -> str | None:
    key: str | None = request.environ.get("HTTP_IDEMPOTENCY_KEY")
    if key and len(key) > _LONGEST_IDEMPOTENCY_KEY:
        raise invalid(
            "Idempotency-Key", f"Idempotency-Key takes {_LONGEST_IDEMPOTENCY_KEY} characters at most."
        )
    return key


def client_socket() -> socket.socket | None:
    found: socket.socket | None = request.environ.get("gunicorn.socket")
    return found
