"""Reads the chunks of a chat answer as blocks that open, grow and close, as both dialects show them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tasks.engine import Json
from tasks.queue.deltas import call_of, is_plain_text, is_whole, joined, merge

Kind = Literal["reasoning", "text", "call"]


@dataclass(eq=False)
class Block:
    kind: Kind
    index: int
    name: str = ""
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Step(NamedTuple):
    block: Block
    what: Literal["open", "grow", "close"]
    text: str = ""


class BlockReader:
    """Only the blocks of calls can be open side by side, where an engine interleaves their arguments."""

    def __init__(self, job_id: str, *, hides_reasoning: bool = False) -> None:
        self.blocks: list[Block] = []
        self.choice: Json = {}  # with its finish
        self.usage: Json = {}
        self._job_id, self._hides_reasoning = job_id, hides_reasoning
        self._open: list[Block] = []
        self._reasoned = False  # since the last text
        self._space: list[str] = []  # which alone opens no block
        self._calls: Json = {"tool_calls": []}
        self._call_blocks: dict[int, Block] = {}  # by the identity of the merged call
        self._call_ids: set[str] = set()

    def read(self, chunk: Json) -> Iterator[Step]:
        self.usage = chunk.get("usage") or self.usage
        for choice in (chunk.get("choices") or ())[:1]:
            delta = choice.get("delta") or {}
            reasoning = delta.get("reasoning_content") or delta.get("reasoning")
            if reasoning and isinstance(reasoning, str):
                self._reasoned = True
                yield from () if self._hides_reasoning else self._write("reasoning", reasoning)
            if text := _text(delta.get("content")) + _text(delta.get("refusal")):
                yield from self._write("text", text)
            for fragment in delta.get("tool_calls") or ():
                yield from self._call(fragment)
            if choice.get("finish_reason"):
                self.choice = choice

    def end(self) -> Iterator[Step]:
        yield from self._open_waiting_calls()
        if self._space and not self.blocks:
            yield from self._begin(Block("text", 0))
            yield self._grow(self._open[-1], "".join(self._space))
        yield from self._close(self._open)

    def _write(self, kind: Kind, text: str) -> Iterator[Step]:
        if not (self._open and self._open[-1].kind == kind):
            if kind == "text":
                self._space.append(text)
                if text.isspace():
                    return
                text, self._space = "".join(self._space), []
                # Line breaks after reasoning are the template's, and not the answer's.
                text, self._reasoned = text.lstrip("\n") if self._reasoned else text, False
            yield from self._begin(Block(kind, len(self.blocks)))
        yield self._grow(self._open[-1], text)

    def _call(self, fragment: Json) -> Iterator[Step]:
        """A call opens with its first arguments, since its name may come in pieces before them."""
        function = fragment.get("function") or {}
        arguments = function.get("arguments") or ""
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        fragment = fragment | {"function": {"name": function.get("name"), "arguments": arguments}}
        calls = self._calls["tool_calls"]
        known = call_of(calls, fragment)
        merge(self._calls, "tool_calls", [fragment], grows=True)
        call = known or calls[-1]
        if arguments and id(call) not in self._call_blocks:
            yield from self._open_waiting_calls(until=call)
        # What comes after whole arguments is no part of them.
        if arguments and (block := self._call_blocks[id(call)]) in self._open:
            yield self._grow(block, arguments)

    def _open_waiting_calls(self, until: Json | None = None) -> Iterator[Step]:
        for call in self._calls["tool_calls"][len(self._call_blocks) :]:
            call_id, name = str(call.get("id") or ""), joined(call["function"].get("name")) or ""
            if not call_id or call_id in self._call_ids:
                call_id = f"call_{self._job_id}_{len(self.blocks)}"
            self._call_ids.add(call_id)
            block = self._call_blocks[id(call)] = Block("call", len(self.blocks), name, call_id)
            yield from self._begin(block)
            if call is until:
                return

    def _begin(self, block: Block) -> Iterator[Step]:
        yield from self._close([each for each in self._open if each.kind != "call" or is_whole(each.pieces)])
        self.blocks.append(block)
        self._open.append(block)
        yield Step(block, "open")

    def _grow(self, block: Block, text: str) -> Step:
        block.pieces.append(text)
        return Step(block, "grow", text)

    def _close(self, blocks: list[Block]) -> Iterator[Step]:
        for block in list(blocks):
            self._open.remove(block)
            yield Step(block, "close")


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part["text"] for part in content if is_plain_text(part))
    return content if isinstance(content, str) else ""
