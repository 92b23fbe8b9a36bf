"""The rest of a JSON answer. It is made without the grammar, which no outside engine resumes, and checked."""

import json
import subprocess
from dataclasses import dataclass
from typing import Any

import jiter
import msgspec

from tasks.engine import Json
from tasks.runtime.children import python_command
from workers.engines.continuation import GRAMMAR_FIELDS
from workers.engines.facts import nested, without

_CHECK_TAKES = 10.0
_HINT = "\n\nAnswer with JSON alone, of this schema: "


@dataclass(frozen=True)
class JsonFormat:
    schema: Any


def format_of(body: Json) -> JsonFormat | None:
    """The JSON that a request asks for, in the words of OpenAI or of an engine."""
    shape, outputs = nested(body, "response_format"), nested(body, "structured_outputs")
    schemas = [body.get("guided_json"), body.get("json_schema"), outputs.get("json")]
    if shape.get("type") in ("json_schema", "json_object"):
        schemas += [nested(shape, "json_schema").get("schema"), shape.get("schema")]
        schemas.append({} if shape["type"] == "json_schema" else {"type": "object"})
    if outputs.get("json_object"):
        schemas.append({"type": "object"})
    return next((JsonFormat(schema) for schema in schemas if schema is not None), None)


def without_grammar(body: Json, hint: JsonFormat | None) -> Json:
    """A `hint` tells the model of the schema, which until now only the grammar may have known."""
    loose = without(body, *GRAMMAR_FIELDS, "response_format")
    *earlier, last = body.get("messages") or [{}]
    if hint and last.get("role") != "assistant" and isinstance(content := last.get("content"), str | list):
        words = _HINT + (hint.schema if isinstance(hint.schema, str) else json.dumps(hint.schema))
        longer = content + words if isinstance(content, str) else [*content, {"type": "text", "text": words}]
        loose["messages"] = [*earlier, last | {"content": longer}]
    return loose


class GrowingJson:
    """Finds the end of the value, where a grammar would have stopped the model."""

    def __init__(self, before: str) -> None:
        self._pieces: list[str] = []
        self._depth = 0
        self._in_string = self._escaped = self._closed = False
        self.add(before)

    def add(self, piece: str) -> str:
        """The part of `piece` that belongs to the answer. Less than all of it ends the answer."""
        if self._closed:
            return "" if piece.strip() else piece
        for end, character in enumerate(piece, 1):
            if self._escaped or character == "\\":
                self._escaped = not self._escaped
            elif character == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += (character in "{[") - (character in "}]")
            if character in '}]"' and not (self._depth or self._in_string):
                self._closed, piece = True, piece[:end] if piece[end:].strip() else piece
                break
        self._pieces.append(piece)
        return piece

    def fits(self, wanted: JsonFormat, *, cut_short: bool) -> bool:
        """An answer that the token limit cut short only has to be the beginning of some JSON."""
        text, partial = "".join(self._pieces).encode(), cut_short and not self._closed
        try:
            jiter.from_json(text, allow_inf_nan=False, partial_mode=partial)
        except ValueError:
            return False
        return partial or _is_valid(text, wanted.schema)


def _is_valid(text: bytes, schema: Any) -> bool:
    """In a process of its own, because a client can write a schema whose check never ends."""
    both = b"[%b,%b]" % (schema.encode() if isinstance(schema, str) else msgspec.json.encode(schema), text)
    command = python_command("workers.attempts.schema_check")
    try:
        return subprocess.run(command, input=both, capture_output=True, timeout=_CHECK_TAKES).returncode == 0
    except subprocess.TimeoutExpired:
        return False
