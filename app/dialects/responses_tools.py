"""The tools of OpenAI's Responses as chat's functions, and the way back from a function's name."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

from app.dialects import chat
from app.dialects.fields import Fields
from tasks.engine import Json

# OpenAI's servers run these. A model does without them, unless they are all that it was given.
_SERVER_TOOLS = ("web_search", "tool_search", "image_generation")
_LONGEST_NAME = 64


class Tool(NamedTuple):
    name: str
    namespace: str = ""
    custom: bool = False  # it takes any text, which the model gives as the argument `input`

    @property
    def flat_name(self) -> str:
        if not self.namespace:
            return self.name
        name = f"{self.namespace.removesuffix('__')}__{self.name}"
        digest = hashlib.sha256(name.encode()).hexdigest()[:8]
        return name if len(name) <= _LONGEST_NAME else f"{digest}_{name[9 - _LONGEST_NAME :]}"


def tools_by_flat_name(echo: Json) -> dict[str, Tool]:
    return {tool.flat_name: tool for tool, _ in _own_tools(Fields(echo))}


def tool_fields(asked: Fields) -> Json:
    """`tools`, `tool_choice` and `parallel_tool_calls` of the chat request."""
    functions: dict[str, Json] = {}
    for tool, given in _own_tools(asked):
        if tool.flat_name in functions:
            raise given.invalid("name", "is that of an earlier tool")
        functions[tool.flat_name] = _function(tool, given)
    if not functions:
        for given in asked.each("tools"):
            if given.text("type") != "namespace":
                raise given.unsupported("type")
        return {}
    fields = asked.only("parallel_tool_calls", "tool_choice")
    if not isinstance(fields.get("tool_choice", ""), str):
        choice = asked.inner("tool_choice")
        if choice.text("type") == "allowed_tools":
            allowed = set(map(_name_of, choice.each("tools")))
            functions = {name: each for name, each in functions.items() if name in allowed}
            fields["tool_choice"] = choice.text("mode") or "auto"
        elif choice.text("type") in ("function", "custom"):
            fields["tool_choice"] = chat.forced(_name_of(choice))
        else:
            raise choice.unsupported("type")
    return fields | {"tools": list(functions.values())} if functions else {}


def _name_of(named: Fields) -> str:
    return Tool(named.text("name"), named.text("namespace")).flat_name


def _own_tools(holder: Fields, namespace: str = "") -> Iterator[tuple[Tool, Fields]]:
    for given in holder.each("tools"):
        kind = given.need("type", str)
        if kind in ("function", "custom"):
            yield Tool(given.need("name", str), namespace, kind == "custom"), given
        elif kind == "namespace" and not namespace:
            yield from _own_tools(given, given.need("name", str))
        elif not kind.startswith(_SERVER_TOOLS):
            raise given.unsupported("type")


def _function(tool: Tool, given: Fields) -> Json:
    description = given.text("description")
    if not tool.custom:
        return chat.function(
            tool.flat_name, description, given.get("parameters", dict), given.get("strict", bool)
        )
    text: Json = {"type": "string"}
    if grammar := given.inner("format").text("definition"):
        text["description"] = (
            f"It must follow this {given.inner('format').text('syntax')} grammar:\n{grammar}"
        )
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return chat.function(tool.flat_name, description, schema)
