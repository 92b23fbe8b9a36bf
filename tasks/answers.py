"""Turns an event log into what a client gets: chunks, or the endpoint's non-streaming answer."""

from collections.abc import Iterable
from typing import Any

import msgspec

from tasks.engine import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Json
from tasks.eventlog import WHOLE, Entry
from tasks.records import Job

ENVELOPE = ("id", "object", "created", "model")
# Strings that name something. All others in a delta are pieces of a longer text.
_NAMES = frozenset(("role", "id", "type", "format"))


def envelope(job: Job, *, chunk: bool) -> Json:
    """The fields that stay the same however many attempts wrote the answer."""
    if job.endpoint == CHAT:
        prefix, kind = "chatcmpl", "chat.completion.chunk" if chunk else "chat.completion"
    else:
        prefix, kind = "cmpl", "text_completion"
    return {"id": f"{prefix}-{job.id}", "object": kind, "created": job.created // 1000, "model": job.model}


def result_json(job: Job, entries: list[Entry]) -> bytes:
    """The non-streaming answer of a completed job."""
    if entries and entries[0].kind == WHOLE:
        return entries[0].data
    if job.endpoint == RESPONSES:
        return msgspec.json.encode(entries[-1].json().get("response"))
    events = (entry.json() for entry in entries)
    return msgspec.json.encode(_message(events) if job.endpoint == MESSAGES else _completion(job, events))


def as_chunks(endpoint: str, answer: Json) -> list[Json]:
    """A whole chat or text completion as the chunks that would have made it."""
    rest = {name: value for name, value in answer.items() if name not in ("choices", "usage")}
    choices = [dict(choice) for choice in answer["choices"]]
    for choice in choices if endpoint == CHAT else ():
        delta = choice["delta"] = dict(choice.pop("message", None) or {})
        if delta.get("tool_calls"):
            delta["tool_calls"] = [{"index": i} | call for i, call in enumerate(delta["tool_calls"])]
    usage = [{"choices": [], "usage": answer["usage"]}] if answer.get("usage") else []
    return [rest | {"choices": choices}, *usage]


class _Text(list[str]):
    """Pieces that are joined once, at the end."""


def _completion(job: Job, chunks: Iterable[Json]) -> Json:
    answer = envelope(job, chunk=False)
    choices: dict[Any, Json] = {}
    for chunk in chunks:
        for piece in chunk.pop("choices", None) or ():
            choice = choices.setdefault(piece.get("index", 0), {})
            for name, value in piece.items():
                _merge(choice, name, value, grows=name in ("delta", "text"))
        for name, value in chunk.items():
            if value is not None and name != "obfuscation":  # padding that only a stream has
                answer[name] = value
    answer["choices"] = [_joined(choices[index]) for index in sorted(choices)]
    for choice in answer["choices"]:
        if job.endpoint == COMPLETIONS:
            choice.setdefault("text", "")
            continue
        message: Json = {"role": "assistant", "content": None} | (choice.pop("delta", None) or {})
        choice["message"] = message
        for call in message.get("tool_calls") or ():
            call.pop("index", None)
        if message.get("tool_calls") and not message["content"]:
            message["content"] = None
    return answer


def _merge(into: Json, name: str, value: Any, *, grows: bool) -> None:
    old = into.get(name)
    if value is None or (value == "" and old):
        into.setdefault(name, None)
    elif isinstance(value, dict):
        target = into[name] = old if isinstance(old, dict) else {}
        for inner, each in value.items():
            _merge(target, inner, each, grows=grows)
    elif isinstance(value, list):
        items = into[name] = old if type(old) is list else []
        for item in value:
            _merge_item(items, item, grows=grows)
    elif isinstance(value, str) and grows and name not in _NAMES:
        pieces = into[name] = old if isinstance(old, _Text) else _Text()
        # Some engines repeat a tool's name in every delta.
        if name != "name" or pieces != [value]:
            pieces.append(value)
    else:
        into[name] = value


def _merge_item(items: list[Any], item: Any, *, grows: bool) -> None:
    """Parts of a delta that carry an index, such as tool calls, are pieces of one object."""
    if not (grows and isinstance(item, dict) and "index" in item):
        items.append(item)
        return
    for target in reversed(items):
        same_index = isinstance(target, dict) and target.get("index") == item["index"]
        # Ollama numbers every call 0; a new id is a new call.
        if same_index and (not item.get("id") or target.get("id") in (None, item["id"])):
            break
    else:
        items.append(target := {})
    for name, value in item.items():
        _merge(target, name, value, grows=True)


def _joined(value: Any) -> Any:
    if isinstance(value, _Text):
        return "".join(value)
    if isinstance(value, list):
        return [_joined(item) for item in value]
    return {name: _joined(each) for name, each in value.items()} if isinstance(value, dict) else value


def _message(events: Iterable[Json]) -> Json:
    message: Json = {}
    blocks: dict[int, Json] = {}
    for event in events:
        match event.get("type"):
            case "message_start":
                message = event["message"]
            case "content_block_start":
                blocks[event["index"]] = {
                    k: _Text([v]) if k == "text" else v for k, v in event["content_block"].items()
                }
            case "content_block_delta":
                for name, value in event["delta"].items():
                    if name != "type":
                        _merge(blocks[event["index"]], name, value, grows=True)
            case "message_delta":
                message |= event["delta"]
                message["usage"] = (message.get("usage") or {}) | (event.get("usage") or {})
    message["content"] = _joined(list(blocks.values()))
    for block in message["content"]:
        if arguments := block.pop("partial_json", None):
            try:
                block["input"] = msgspec.json.decode(arguments)
            except msgspec.DecodeError:  # cut off by max_tokens
                block["partial_json"] = arguments
    return message
