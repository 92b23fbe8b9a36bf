"""Ollama cuts a prompt to fit its context without a word, and its OpenAI routes cannot be told not to.

The oldest turn is the first to go. So a prompt fits if a marker, put in as the oldest turn, is still there
when Ollama renders it. That takes no more than tokenizing.
"""

import secrets
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from tasks.engine import CHAT, COMPLETIONS, Call, Json, Rejected
from workers.engines.facts import objects
from workers.engines.failures import bad_request

_SYSTEM = ("system", "developer")
# Of a message or a part in another dialect, the fields that reach the prompt.
_TEXT_FIELDS = ("text", "content", "output", "arguments")


def overflows(call: Call, render: Callable[[Json], str | None]) -> bool:
    """`render` gives the prompt of a chat request, or None if Ollama will not."""
    chat, marker = _as_chat(call), secrets.token_hex(3)
    messages = objects(chat.get("messages"))
    first = next((at for at, each in enumerate(messages) if each.get("role") not in _SYSTEM), len(messages))
    # A whole turn, since some templates insist that the roles alternate.
    turn = [{"role": "user", "content": marker}, {"role": "assistant", "content": "."}]
    prompt = render(chat | {"messages": [*messages[:first], *turn, *messages[first:]]})
    if prompt is None or marker in prompt:
        return False
    # Unless its template never shows earlier turns.
    short = render({"model": chat["model"], "messages": [*turn, {"role": "user", "content": "."}]})
    return marker in (short or "")


def too_long(context: int | None) -> Rejected:
    size = f"the context of {context} tokens" if context else "the context"
    message = (
        f"prompt is too long: it does not fit {size} that Ollama runs this model with. "
        "Shorten it, or raise OLLAMA_CONTEXT_LENGTH."
    )
    return bad_request(message, code="context_length_exceeded")


def _as_chat(call: Call) -> Json:
    """Only chat can be rendered, so another route is judged by its texts."""
    body = call.body
    if call.endpoint == CHAT:
        return body
    names = (
        ("prompt", "suffix")
        if call.endpoint == COMPLETIONS
        else ("system", "instructions", "messages", "input")
    )
    texts = [text for name in names for text in _texts(body.get(name))]
    if body.get("tools"):
        texts.append(msgspec.json.encode(body["tools"]).decode())
    return {"model": body["model"], "messages": [{"role": "user", "content": "\n".join(texts)}]}


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict) and value.get("type") == "tool_use":
        yield msgspec.json.encode(value.get("input")).decode()
    elif isinstance(value, dict) and value.get("type") != "reasoning":
        yield from _texts([value.get(name) for name in _TEXT_FIELDS])
