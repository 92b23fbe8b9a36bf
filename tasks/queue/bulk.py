"""The large fields of a large body. Parsing them would hold up every stream of a worker.

So the gateway, which has parsed them, notes where they are, and the worker passes them on as they came.
"""

from typing import NamedTuple

import msgspec

from tasks.engine import Json

_LARGE_FIELD, _LARGE_BODY = 64 << 10, 256 << 10
_READ_BY_WORKERS = ("stream_options", "response_format", "chat_template_kwargs")


class BulkField(NamedTuple):
    field: int  # its place among the body's fields
    start: int
    end: int


def find_bulk(raw: bytes) -> list[BulkField]:
    if len(raw) < _LARGE_BODY:
        return []
    fields = msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
    spans, end = [], 0
    for place, (name, value) in enumerate(fields.items()):
        start = raw.find(memoryview(value)[:256], end) if _is_only_passed_on(name, value) else -1
        if start > 0 and raw.startswith(value, start):
            spans.append(BulkField(place, start, end := start + len(value)))
    # The same text may also stand elsewhere in the body.
    try:
        rest = msgspec.json.decode(_without(raw, spans), type=dict[str, msgspec.Raw])
    except msgspec.DecodeError:
        return []
    names = list(fields)
    return spans if rest == fields | {names[span.field]: msgspec.Raw(b"0") for span in spans} else []


def _is_only_passed_on(name: str, value: msgspec.Raw) -> bool:
    several_prompts = name == "prompt" and memoryview(value)[0] == ord("[")
    return len(value) > _LARGE_FIELD and not several_prompts and name not in _READ_BY_WORKERS


def _without(raw: bytes, spans: list[BulkField]) -> bytes:
    edges = [0, *(edge for span in spans for edge in (span.start, span.end)), len(raw)]
    return b"0".join(raw[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


def parse_body(raw: bytes, spans: list[BulkField]) -> Json:
    body = msgspec.json.decode(_without(raw, spans), type=Json)
    names = list(body) if spans else []
    return body | {names[span.field]: msgspec.Raw(memoryview(raw)[span.start : span.end]) for span in spans}


def encode_body(body: Json) -> list[bytes | memoryview]:
    """As JSON, in parts, so that its bulk is not copied."""
    bulk = {name: value for name, value in body.items() if isinstance(value, msgspec.Raw)}
    if not bulk:
        return [msgspec.json.encode(body)]
    rest = msgspec.json.encode({name: value for name, value in body.items() if name not in bulk})
    parts: list[bytes | memoryview] = [rest[:-1]]  # it has at least the model
    for name, value in bulk.items():
        parts += [b",%b:" % msgspec.json.encode(name), memoryview(value)]
    return [*parts, b"}"]
