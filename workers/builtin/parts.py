"""Sorts an answer's tokens into reasoning, content and tool calls.

transformers' `ResponseParser` would not do: it raises at a broken call, takes quadratic time, and needs a
response template, which SmolLM3 does not bring.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

from tasks.engine import Json
from workers.builtin.text import TextStream

THINK, END_THINK, CALL, END_CALL = "<think>", "</think>", "<tool_call>", "</tool_call>"

# At the "start", a model may still open its reasoning.
Part = Literal["start", "reasoning", "content", "call"]

# A tag anywhere else is text.
_MOVES: dict[tuple[Part, str], Part] = {
    ("start", THINK): "reasoning",
    ("reasoning", END_THINK): "content",
    ("start", CALL): "call",
    ("content", CALL): "call",
    ("call", CALL): "call",
    ("call", END_CALL): "content",
}


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON, as the model wrote it


class Parts(NamedTuple):
    """What may be sent of each part."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()

    @classmethod
    def of(cls, steps: list["Parts"]) -> "Parts":
        texts, reasonings, calls = zip(*steps, strict=True)
        return cls("".join(texts), "".join(reasonings), calls[-1])


@dataclass(frozen=True)
class Layout:
    """What to look for in the answers to one request. By default nothing: all is content."""

    tags: dict[int, str] = field(default_factory=dict)  # by token; a tag that is spelled out is text
    first: Part = "content"  # where the prompt leaves the model
    continues_text: bool = False
    functions: frozenset[str] = frozenset()
    one_call: bool = False
    bare_call: bool = False  # all that is not reasoning is one call, without tags


class AnswerParser:
    """Calls come only with the answer's end. Until then a takeover has none to fit its own to."""

    def __init__(self, stream: TextStream, layout: Layout) -> None:
        self._stream, self._layout = stream, layout
        self._part = layout.first
        self._begun = layout.continues_text or not layout.tags  # the content, or before it the reasoning
        self._line_breaks = 0  # held back, since those beside a tag belong to the tag
        self._call: list[str] = []
        self.calls: list[ToolCall] = []
        self._thought_tokens = 0
        self._reasoned = False

    @property
    def length(self) -> int:
        return self._stream.length

    @property
    def reasoning_tokens(self) -> int:
        """With its tags. An empty block has none, or the worker would suspect hidden reasoning."""
        return self._thought_tokens if self._reasoned else 0

    @property
    def stopped(self) -> bool:
        return self._stream.stopped or bool(self._layout.one_call and self.calls)

    def add(self, token: int | None, last: bool) -> Parts:
        tag = "" if token is None else self._layout.tags.get(token, "")
        moves_to = _MOVES.get((self._part, tag))
        text = self._stream.decode(None, last=True) if tag else self._stream.decode(token, last)
        self._thought_tokens += "reasoning" in (self._part, moves_to)
        content, reasoning = self._sort(text if moves_to else text + tag)
        if moves_to:
            content += self._move(moves_to, tag)
        if last and self._part == "call":
            content += self._move("content", "")
        content = self._stream.until_stop(content, last or self.stopped)
        return Parts(content, reasoning, tuple(self.calls) if last or self.stopped else ())

    def _sort(self, text: str) -> tuple[str, str]:
        """As content and reasoning."""
        if self._layout.bare_call and text and self._part != "reasoning":
            self._part = "call"
        if self._part == "call":
            self._call.append(text)
            return "", ""
        text = self._trimmed(text)
        if self._part == "reasoning":
            self._reasoned |= bool(text)
            return "", text
        if text:
            self._part = "content"
        return text, ""

    def _move(self, part: Part, tag: str) -> str:
        """Returns the text of a call that turned out to be none."""
        left, written = self._part, "".join(self._call)
        self._part, self._call = part, []
        if left == "reasoning":
            self._begun, self._line_breaks = False, 0
        if left != "call":
            return ""
        call = read_call(written)
        if call and call.name in self._layout.functions:
            self.calls.append(call)
            return ""
        opening = "" if self._layout.bare_call else CALL
        return self._trimmed(opening + written + (tag if tag == END_CALL else ""))

    def _trimmed(self, text: str) -> str:
        text = text if self._begun else text.lstrip("\n")
        kept = text.rstrip("\n") if self._part == "reasoning" or self.calls else text
        before = ""
        if kept:
            before, self._begun, self._line_breaks = "\n" * self._line_breaks, True, 0
        self._line_breaks += len(text) - len(kept)
        return before + kept


class _WrittenCall(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    arguments: msgspec.Raw = msgspec.Raw(b"{}")


def read_call(text: str) -> ToolCall | None:
    """From what stands between a call's tags."""
    try:
        call = msgspec.json.decode(text, type=_WrittenCall)
        msgspec.json.decode(call.arguments, type=Json)
    except (msgspec.DecodeError, RecursionError):
        return None
    return ToolCall(call.name, bytes(call.arguments).decode())


def write_call(name: str, arguments: Json) -> str:
    """What stands between a call's tags."""
    return one_line({"name": name, "arguments": arguments})


def one_line(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
