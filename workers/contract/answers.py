"""Checks of each kind of answer: whether the engine makes it, and how it is continued after a fault."""

from functools import cached_property

import msgspec

from tasks.engine import Json, Rejected
from tasks.runtime.finding import Finding
from workers.attempts.choices import Shown
from workers.attempts.json_rest import GrowingJson, JsonFormat
from workers.attempts.ways import CannotContinue
from workers.contract.rehearsal import Answer, Rehearsal
from workers.contract.serving import chat

_POEM = "Write four short lines about a lighthouse."
_TOKENS, _TOKENS_TO_REASON = 100, 4000
_WAYS = {"ids": "from its token ids", "text": "from its text", "rethink": "by reasoning anew"}
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_WEATHER = {"name": "get_weather", "description": "The weather in a city.", "parameters": _CITY}
_WORDS = {"type": "array", "items": {"type": "string"}}
_SCHEMA = {"type": "object", "properties": {"words": _WORDS}, "required": ["words"]}


class Answers:
    def __init__(self, stage: Rehearsal) -> None:
        self._stage = stage

    @cached_property
    def _short_poem(self) -> Answer:
        return self._stage.answer(chat(_POEM, max_tokens=_TOKENS))

    @cached_property
    def _limit(self) -> int:
        """Room for some content, after whatever reasoning."""
        poem = self._short_poem
        if poem.places_of("content") and not poem.places_of("reasoning"):
            return _TOKENS
        return min(_TOKENS_TO_REASON, (self._stage.context or 2 * _TOKENS_TO_REASON) // 2)

    def text(self) -> Finding:
        body = chat(_POEM, max_tokens=self._limit)
        whole = self._short_poem if self._limit == _TOKENS else self._stage.answer(body)
        return self._continued("text", body, whole, "content")

    def reasoning(self) -> Finding:
        poem = self._short_poem
        if poem.places_of("reasoning"):
            return self._continued("reasoning", chat(_POEM, max_tokens=_TOKENS), poem, "reasoning")
        if "<think>" in (poem.messages[0]["content"] or ""):
            text = "The reasoning comes as part of the content."
            return Finding("reasoning", "warn", text, "Start the engine with a reasoning parser.")
        return Finding("reasoning", "ok", "The model showed none.")

    def tool_calls(self) -> Finding:
        check, fix = "tool calls", "Start the engine with a tool parser and a template that has tools."
        tools = [{"type": "function", "function": _WEATHER}]
        body = chat("What is the weather in Paris?", tools=tools, max_tokens=self._limit)
        for forced in ({}, {"tool_choice": "required"}):
            try:
                calls = self._stage.answer(body | forced).messages[0].get("tool_calls")
            except Rejected as refusal:
                return Finding(check, "warn", f"It refuses: {refusal}", fix)
            if not calls:
                continue
            try:
                msgspec.json.decode(calls[0]["function"]["arguments"], type=dict)
            except msgspec.DecodeError:
                return Finding(check, "warn", "The arguments of the model's call were not a JSON object.")
            made = "The model calls a tool only when it must" if forced else "They are parsed"
            return Finding(check, "ok", f"{made}. A call is held until whole, and made again after a fault.")
        return Finding(check, "warn", "The model called no tool, even when it had to.", fix)

    def json(self) -> Finding:
        shape = {"type": "json_schema", "json_schema": {"name": "words", "schema": _SCHEMA}}
        question = 'Give three words for a cat, as JSON with a list of "words".'
        body = chat(question, response_format=shape, max_tokens=self._limit)
        try:
            whole = self._stage.answer(body)
        except Rejected as refusal:
            return Finding("json", "warn", f"It refuses a schema: {refusal}")
        cut_short = bool(whole.usage and whole.usage.completion_tokens >= self._limit)
        if not GrowingJson(whole.messages[0]["content"] or "").fits(JsonFormat(_SCHEMA), cut_short=cut_short):
            return Finding("json", "warn", "The answer did not follow its schema.")
        return self._continued("json", body, whole, "content", may_differ=True)

    def choices(self) -> Finding:
        body = chat(_POEM, n=2, temperature=1, max_tokens=16)
        try:
            whole = self._stage.answer(body)
        except Rejected as refusal:
            return Finding("choices", "warn", f"It refuses several: {refusal}")
        if len(whole.messages) < 2:
            return Finding("choices", "warn", "Asked for two, it made one.")
        part: Shown = "reasoning" if whole.places_of("reasoning") else "content"
        return self._continued("choices", body, whole, part, may_differ=True)

    def _continued(
        self, check: str, body: Json, whole: Answer, part: Shown, *, may_differ: bool = False
    ) -> Finding:
        """Cuts the answer in the middle of that part, and has the engine go on from there."""
        places = whole.places_of(part)
        if len(places) < 2:
            return Finding(check, "warn", f"The answer had too little {part} to be cut in two.")
        try:
            again = self._stage.answer(body, whole.lines[: places[len(places) // 2]])
        except CannotContinue as obstacle:
            label = "If the service does carry on a last assistant message, set the label continuation."
            fix = label if check == "text" and self._stage.found.kind == "openai" else None
            return Finding(check, "warn", f"A stream that is cut there ends with an error: {obstacle}.", fix)
        ways = " and ".join(words for way, words in _WAYS.items() if way in again.ways)
        text = f"A stream that is cut there goes on {ways}"
        if may_differ or "rethink" in again.ways:
            return Finding(check, "ok", f"{text}.")
        if again.messages == whole.messages:
            return Finding(check, "ok", f"{text}, and comes out the same as an undisturbed one.")
        why = "That is harmless if the engine's sums vary, as they do on GPUs and with quantised weights."
        return Finding(check, "warn", f"{text}, but came out otherwise than an undisturbed one.", why)
