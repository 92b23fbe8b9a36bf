"""Reading the choices of a request, and the pieces of them in chunks."""

from typing import Literal

from tasks.engine import CHAT, Json
from tasks.queue.deltas import is_plain_text, joined, merge
from workers.engines.facts import REASONING_FIELDS, each_prompt, objects, without

# What a piece shows. "other" is whatever a prompt cannot be extended with, such as audio or a signature.
Shown = Literal["reasoning", "content", "call", "other"]

_CALL_FIELDS = ("tool_calls", "function_call")


def choices_a_prompt(body: Json) -> int:
    count: int = body.get("n") or 1
    return count


def choice_count(body: Json) -> int:
    return choices_a_prompt(body) * len(each_prompt(body.get("prompt")))


def one_choice(body: Json, index: int) -> Json:
    """The request for that choice alone."""
    if choice_count(body) == 1:
        return body
    number, place = divmod(index, choices_a_prompt(body))
    alone = without(body, "n")
    if "prompt" in body:
        alone["prompt"] = each_prompt(body["prompt"])[number]
    if isinstance(seed := body.get("seed"), int) and seed != -1:  # which asks for a random one
        alone["seed"] = seed + place  # or every choice would be the same
    return alone


def text_of(choice: Json) -> str:
    text = (choice.get("delta") or {}).get("content") or choice.get("text")
    if isinstance(text, list):
        return "".join(part["text"] for part in text if is_plain_text(part))
    return text if isinstance(text, str) else ""


def reasoning_of(choice: Json) -> str:
    """Some engines send the same text under both names."""
    delta = choice.get("delta") or {}
    return next((text for text in map(delta.get, REASONING_FIELDS) if text and isinstance(text, str)), "")


def shown_by(choice: Json) -> Shown | None:
    """The latest part of an answer that a piece holds; None if it shows nothing."""
    shown: Shown | None = "content" if text_of(choice) else None
    for name, value in (choice.get("delta") or {}).items():
        if not value or name == "role" or (name == "content" and _is_text(value)):
            continue
        if name in _CALL_FIELDS:
            return "call"
        if (name in REASONING_FIELDS and isinstance(value, str)) or _repeats_reasoning(name, value):
            shown = shown or "reasoning"
        else:
            shown = "other"
    return shown


def _is_text(content: object) -> bool:
    return not isinstance(content, list) or all(map(is_plain_text, content))


def _repeats_reasoning(name: str, value: object) -> bool:
    """OpenRouter gives the reasoning a second time, as parts."""
    parts = objects(value) if name == "reasoning_details" else []
    return bool(parts) and all(part.get("text") and not part.get("signature") for part in parts)


def finish_chunk(endpoint: str, index: int, reason: str) -> Json:
    part: Json = {"delta": {}} if endpoint == CHAT else {"text": ""}
    return {"choices": [{"index": index, **part, "finish_reason": reason}]}


def as_one_chunk(chunks: list[Json]) -> Json:
    """The chunks of one choice, put together."""
    whole: Json = {}
    choice: Json = {}
    for chunk in chunks:
        whole |= chunk
        for piece in chunk.get("choices") or ():
            for name, value in piece.items():
                merge(choice, name, value, grows=name == "delta")
    choice = joined(choice)
    for index, call in enumerate(objects(choice["delta"].get("tool_calls"))):
        call["index"] = index  # some engines number every call 0
    return whole | {"choices": [choice]}
