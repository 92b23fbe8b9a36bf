"""Reads a request's body and checks the few fields that inferq needs. All others are the engine's affair."""

import codecs
from typing import Any

import msgspec

from tasks.engine import CHAT, COMPLETIONS, COUNT_TOKENS, EMBEDDINGS, MESSAGES, RESPONSES, Json
from tasks.errors import Refusal
from tasks.models import check_name

MOST_DEPTH = 100
MOST_CHOICES = 1024

_PROMPT_FIELD = {
    CHAT: "messages",
    COMPLETIONS: "prompt",
    EMBEDDINGS: "input",
    RESPONSES: "input",
    MESSAGES: "messages",
    COUNT_TOKENS: "messages",
}
_OPTIONAL: dict[str, tuple[type, str]] = {
    "stream": (bool, "true or false"),
    "stream_options": (dict, "an object"),
    "n": (int, "a whole number"),
    "max_tokens": (int, "a whole number"),
    "max_completion_tokens": (int, "a whole number"),
    "max_output_tokens": (int, "a whole number"),
}


def invalid(param: str | None, message: str) -> Refusal:
    return Refusal(400, "invalid_value", message, param=param)


def without_bom(raw: bytes) -> bytes:
    """JSON as UTF-8, also from a file that Windows saved."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        try:
            return raw.decode("utf-16").encode()
        except UnicodeError:
            raise Refusal(400, "invalid_json", "The body starts like UTF-16 but is not.") from None
    return raw.removeprefix(codecs.BOM_UTF8)


def parse_object(raw: bytes) -> Json:
    too_deep = Refusal(400, "invalid_json", f"The body is nested more than {MOST_DEPTH} levels deep.")
    try:
        value = msgspec.json.decode(raw)
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, ValueError) as error:
        cause = str(error) if raw.strip() else "it is empty"
        raise Refusal(400, "invalid_json", f"The body is not valid JSON: {cause}.") from None
    if not isinstance(value, dict):
        raise Refusal(400, "invalid_json", "The body must be a JSON object.")
    if _count(raw, b"[") + _count(raw, b"{") > MOST_DEPTH and _deeper_than(value, MOST_DEPTH):
        raise too_deep
    return value


def _count(raw: bytes, byte: bytes) -> int:
    """Up to one more than MOST_DEPTH. On a long text, `find` is many times faster than `count`."""
    found = at = 0
    while found <= MOST_DEPTH and (at := raw.find(byte, at) + 1):
        found += 1
    return found


def _deeper_than(value: Any, most: int) -> bool:
    level = [value]
    for _ in range(most):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list) and child
        ]
        if not level:
            return False
    return True


def check_body(endpoint: str, body: Json) -> None:
    if body.get("model") is None:
        raise invalid("model", "`model` is required. GET /v1/models lists them.")
    check_name(body["model"])
    _check_prompt(endpoint, body)
    for name, (kind, noun) in _OPTIONAL.items():
        if body.get(name) is not None and type(body[name]) is not kind:
            raise invalid(name, f"`{name}` must be {noun}.")
    if body.get("n") is not None and not 1 <= body["n"] <= MOST_CHOICES:
        raise invalid("n", f"`n` must be from 1 to {MOST_CHOICES}.")
    if body.get("stream") and endpoint in (EMBEDDINGS, COUNT_TOKENS):
        raise invalid("stream", f"{endpoint} does not stream.")
    for name in ("previous_response_id", "conversation", "background") if endpoint == RESPONSES else ():
        if body.get(name):
            raise invalid(
                name, f"`{name}` is not supported: /v1/responses is stateless. Send the whole input."
            )


def _check_prompt(endpoint: str, body: Json) -> None:
    name = _PROMPT_FIELD[endpoint]
    prompt = body.get(name)
    if name == "messages":
        if not (isinstance(prompt, list) and prompt and all(isinstance(each, dict) for each in prompt)):
            raise invalid(name, "`messages` must be a list of one or more objects.")
    elif not isinstance(prompt, str | list) and not (prompt is None and "prompt_embeds" in body):
        raise invalid(name, f"`{name}` must be a string or a list.")


def output_limit(body: Json) -> int | None:
    limit = body.get("max_completion_tokens") or body.get("max_tokens") or body.get("max_output_tokens")
    return min(limit, 10**9) if limit and limit > 0 else None
