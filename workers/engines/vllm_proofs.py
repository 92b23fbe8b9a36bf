"""Proves how a vLLM can go on with one answer. It ignores what it cannot do, so no reply alone tells.

A *trial* is the request in question, cut to one token, which is made to be a known word. Its reply shows the
prompt that the model got, and whether the parsers take the next word for reasoning or for content.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from tasks.engine import CHAT, COMPLETIONS, Call, Continuation, Died, Fault, Json, Rejected, Resume
from workers.engines import continuation
from workers.engines.facts import REASONING_FIELDS, nested, objects, positive, without
from workers.engines.openai import OpenAIEngine
from workers.engines.vllm_ids import Written, find_written

TRANSFER = "kv_transfer_params"
PROMPT_IDS = "prompt_token_ids"
LIMITS = ("max_tokens", "max_completion_tokens")

_WORD = " the"
_EMPTY_CHAT = [{"role": "user", "content": ""}]
_TRIAL = {"stream": True, "max_tokens": 1, "temperature": 0, "return_token_ids": True}
# These could hide a trial's word, or keep the model from it.
_NOT_IN_A_TRIAL = (
    *("max_completion_tokens", "min_tokens", "n", "stop", "stop_token_ids", "bad_words", "allowed_token_ids"),
    *("include_reasoning", "thinking_token_budget", "logprobs", "top_logprobs", "stream_options"),
)
_LIMIT_IN_FORCE = re.compile(r"max_tokens=(\d+)")


class Trial(NamedTuple):
    prompt: list[int] | None = None
    part: str | None = None  # "reasoning" or "content"; None if the word did not come


class Proofs:
    """The questions to an engine about one call."""

    def __init__(self, engine: OpenAIEngine, call: Call) -> None:
        # None of them is a leg of a split job, or the attempt's own request.
        self._engine, self._call = engine, replace(call, id=f"{call.id}-trial", leg=None, resume=None)
        self._resume = call.resume or Resume("", 0, None)

    def by_ids(self) -> Continuation | None:
        body, written, is_chat = self._call.body, self._written, self._call.endpoint == CHAT
        if not written or (is_chat and not self._takes_ids()):
            return None
        prompt, made = self._try(body).prompt, self._ids_of(written.text)
        if not (prompt and made):
            return None
        ids, body = prompt + made, without(body, "truncate_prompt_tokens")
        body |= {TRANSFER: {PROMPT_IDS: ids}} if is_chat else {"prompt": ids}
        if is_chat and self._try(body) != Trial(ids, self._part):
            return None
        return Continuation("ids", body, unsent=written.unsent, tokens=len(made))

    def by_text(self) -> Continuation | None:
        if self._call.body.get("truncate_prompt_tokens"):
            return None  # it may be the answer that is cut off
        if self._call.endpoint == COMPLETIONS:
            return continuation.longer_prompt(replace(self._call, resume=self._resume))
        for body, unsent in self._open_chats():
            if self._try(body).part == self._part:
                written = self._written
                made = written and self._ids_of(written.text.removesuffix("" if unsent else written.unsent))
                return Continuation("text", body, unsent=unsent, tokens=len(made) if made else None)
        return None

    def _open_chats(self) -> Iterator[tuple[Json, str]]:
        """Each body whose prompt ends with the answer so far, and the unsent text that it holds."""
        seen, written = self._resume, self._written
        unsent = written.unsent if written else ""
        if written and written.text != seen.text + unsent:
            # Reasoning stays open only on a template that takes it as content, markup and all.
            call = replace(self._call, resume=Resume(written.text, 0, None))
            if (body := continuation.open_message(call)) and self._adds(body, written.text):
                yield body, unsent
        # A template that trims may refuse the unsent text, which the model can then write again.
        for more in dict.fromkeys((unsent, "")) if seen.text else ():
            call = replace(self._call, resume=replace(seen, text=seen.text + more))
            if (body := continuation.open_message(call)) and continuation.is_left_open(
                call, body, self._render
            ):
                yield body, more

    def _adds(self, body: Json, text: str) -> bool:
        """Whether the prompt of `body` is the client's own, followed by `text`."""
        call = replace(self._call, resume=Resume(text, 0, None))
        render = self._render
        return continuation.is_left_open(call, body, render) and render(body) == f"{render(call.body)}{text}"

    def default_limit(self) -> int | None:
        """From the model's generation config."""
        limit = self._limit_for(self._call.body)
        # Without one, the limit is what is left of the context, which another prompt changes.
        other = {"model": self._call.body["model"], "messages": _EMPTY_CHAT}
        return limit if limit and limit == self._limit_for(other) else None

    def lower_limits(self) -> Json:
        """Those of the client's limits that the server's own, from `--override-generation-config`, lowers."""
        asked = {name: limit for name in LIMITS if (limit := positive(self._call.body.get(name)))}
        if not asked:
            return {}
        # If none is lower, the request runs until it is dropped. So it has next to no prompt.
        prompt = {"messages": _EMPTY_CHAT} if self._call.endpoint == CHAT else {"prompt": _WORD}
        least = asked.get("max_completion_tokens") or asked["max_tokens"]
        most = self._limit_for({"model": self._call.body["model"], "max_tokens": least} | prompt, least)
        return {name: most for name, limit in asked.items() if most and most < limit}

    def _limit_for(self, body: Json, least: int = 2**31 - 1) -> int | None:
        """vLLM names the limit in force only when it refuses a `min_tokens` above it."""
        asked = without(body, TRANSFER) | {"stream": True, "min_tokens": least}
        try:
            with self._engine.post(self._call.endpoint, asked, self._engine.request_headers(self._call)):
                return None
        except Died:
            raise
        except (Rejected, Fault) as refusal:
            named = _LIMIT_IN_FORCE.search(str(refusal))
            return int(named[1]) if named else None

    @property
    def _part(self) -> str:
        return "content" if self._resume.text else "reasoning"

    @cached_property
    def _spelled(self) -> str | None:
        return self.spell(self._resume.token_ids) if self._resume.token_ids else None

    @cached_property
    def _written(self) -> Written | None:
        return (
            find_written(self._spelled, self._resume, self._call.body.get("stop")) if self._spelled else None
        )

    def _ids_of(self, text: str) -> list[int] | None:
        """The model's own, unless `text` leaves some out."""
        if text == self._spelled:
            return self._resume.token_ids
        ids = self._tokenize({"prompt": text, "add_special_tokens": False})
        return ids if self.spell(ids) == text else None

    @cached_property
    def word(self) -> int | None:
        """The id of the trials' word. None if the engine does not tokenize, as behind some routers."""
        ids = self._tokenize({"prompt": _WORD, "add_special_tokens": False})
        return ids[-1] if ids else None

    @cached_property
    def _spelled_word(self) -> str:
        return self._detokenize([self.word]) if self.word is not None else ""

    def spell(self, ids: list[int]) -> str | None:
        """The text of ids that follow others. Some tokenizers drop the space at the very start."""
        if self.word is None or not self._spelled_word:
            return None
        return self._detokenize([self.word, *ids]).removeprefix(self._spelled_word)

    def _takes_ids(self) -> bool:
        """A trial with next to no prompt, which spares two with all of it."""
        if self.word is None:
            return False
        ids = [self.word]
        body = {"model": self._call.body["model"], "messages": _EMPTY_CHAT, TRANSFER: {PROMPT_IDS: ids}}
        return self._try(body).prompt == ids

    def _try(self, body: Json) -> Trial:
        try:
            return self._trial(body)
        except Died:
            raise
        except (Rejected, Fault):
            # A parser may fail on a begun answer. If the client's own request fails too, it is a fault.
            with suppress(Rejected):
                self._trial(self._call.body)
            return Trial()

    def _trial(self, body: Json) -> Trial:
        ids = nested(body, TRANSFER).get(PROMPT_IDS)
        body = without(body, *_NOT_IN_A_TRIAL, TRANSFER) | _TRIAL | {"logit_bias": {str(self.word): 100}}
        call = replace(self._call, body=body | ({TRANSFER: {PROMPT_IDS: ids}} if ids else {}))
        chunks = [output.data for output in self._engine.send(call, self._engine.request_body(call))]
        choices = [choice for chunk in chunks for choice in objects(chunk.get("choices"))]
        prompt = next(filter(None, (each.get(PROMPT_IDS) for each in (*chunks, *choices))), None)
        for field in (*REASONING_FIELDS, "content"):
            said = "".join(nested(choice, "delta").get(field) or "" for choice in choices).strip()
            if said and said == self._spelled_word.strip():
                return Trial(prompt, "content" if field == "content" else "reasoning")
        return Trial(prompt)

    def _render(self, body: Json) -> str | None:
        ids = self._engine.answer("/tokenize", without(body, "prompt"), {}).get("tokens")
        return self._detokenize(ids) if ids else None

    def _tokenize(self, body: Json) -> list[int]:
        return list(self._ask("/tokenize", body).get("tokens") or ())

    def _detokenize(self, ids: list[int]) -> str:
        return str(self._ask("/detokenize", {"tokens": ids}).get("prompt") or "")

    def _ask(self, route: str, body: Json) -> Json:
        reply = self._engine.http.ask("POST", route, body | {"model": self._call.body["model"]})
        return {} if 400 <= reply.status < 500 else self._engine.require(reply, route).object()
