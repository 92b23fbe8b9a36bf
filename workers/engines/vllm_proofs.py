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

from tasks.engine import COMPLETIONS, Call, Continuation, Died, Fault, Json, Rejected
from workers.engines import continuation
from workers.engines.facts import nested, objects
from workers.engines.openai import OpenAIEngine
from workers.engines.vllm_ids import Written, find_written

TRANSFER = "kv_transfer_params"
PROMPT_IDS = "prompt_token_ids"

_WORD = " the"
_EMPTY_CHAT = [{"role": "user", "content": ""}]
_TRIAL = {"stream": True, "max_tokens": 1, "temperature": 0, "return_token_ids": True}
# These could hide a trial's word, or keep the model from it.
_NOT_IN_A_TRIAL = (
    *("max_completion_tokens", "min_tokens", "n", "stop", "stop_token_ids", "bad_words", "allowed_token_ids"),
    *("include_reasoning", "thinking_token_budget", "logprobs", "top_logprobs", "stream_options"),
)
_LIMIT_IN_FORCE = re.compile(r"max_tokens=(\d+), got")


class Trial(NamedTuple):
    prompt: list[int] | None = None
    part: str | None = None  # "reasoning" or "content"; None if the word did not come


class Proofs:
    """The questions to an engine about one call."""

    def __init__(self, engine: OpenAIEngine, call: Call) -> None:
        # None of them is a leg of a split job, or the attempt's own request.
        self._engine, self._call = engine, replace(call, id=f"{call.id}-trial", leg=None, resume=None)
        self._resume = call.resume

    def by_ids(self) -> Continuation | None:
        body, written = self._call.body, self._written
        if not (written and self._resume and (self._call.endpoint == COMPLETIONS or self._takes_ids())):
            return None
        made = self._resume.token_ids or []
        if self.spell(made) != written.text:
            made = self._tokenize({"prompt": written.text, "add_special_tokens": False})
        prompt = self._try(body).prompt
        if not prompt or self.spell(made) != written.text:
            return None
        ids, body = prompt + made, _without(body, "truncate_prompt_tokens")
        if self._call.endpoint == COMPLETIONS:
            return Continuation("ids", body | {"prompt": ids}, unsent=written.unsent)
        body[TRANSFER] = {PROMPT_IDS: ids}
        proved = self._try(body) == Trial(ids, self._part)
        return Continuation("ids", body, unsent=written.unsent) if proved else None

    def by_text(self) -> Continuation | None:
        if self._call.body.get("truncate_prompt_tokens"):
            return None  # it may be the answer that is cut off
        if self._call.endpoint == COMPLETIONS:
            return continuation.longer_prompt(replace(self._call, resume=self._resume))
        return next((each for each in self._open_chats() if self._try(each.body).part == self._part), None)

    def _open_chats(self) -> Iterator[Continuation]:
        """Those whose prompt ends with the answer so far. The first may hold all of it, with its markup."""
        assert self._resume
        seen, written = self._resume, self._written
        resumes = [(seen, "")]
        if written and written.unsent:
            grown = {"text" if seen.text else "reasoning": seen.last_part + written.unsent}
            resumes.insert(0, (replace(seen, **grown), written.unsent))  # type: ignore[arg-type]
        if written and written.text != resumes[0][0].text:
            call = replace(self._call, resume=replace(seen, text=written.text, reasoning=""))
            if (body := continuation.open_message(call)) and self._adds(body, written.text):
                yield Continuation("text", body, unsent=written.unsent)
        for resume, unsent in resumes:
            call = replace(self._call, resume=resume)
            body = continuation.open_message(call)
            if body and continuation.is_left_open(call, body, self._render):
                yield Continuation("text", body, unsent=unsent)

    def _adds(self, body: Json, text: str) -> bool:
        """Whether the prompt of `body` is the client's own, followed by `text`."""
        with suppress(Rejected):
            return self._render(body) == f"{self._render(self._call.body)}{text}"
        return False

    def default_limit(self) -> int | None:
        """From the model's generation config. vLLM names it only when it refuses a `min_tokens` above it."""
        limit = self._limit_for(self._call.body)
        # Without one it names what is left of the context, which another prompt changes.
        other = {"model": self._call.body["model"], "messages": _EMPTY_CHAT}
        return limit if limit and limit == self._limit_for(other) else None

    def _limit_for(self, body: Json) -> int | None:
        asked = _without(body, *_NOT_IN_A_TRIAL, TRANSFER) | {"stream": True, "min_tokens": 2**31 - 1}
        try:
            with self._engine.post(self._call.endpoint, asked, self._engine.request_headers(self._call)):
                return None
        except Rejected as refusal:
            named = _LIMIT_IN_FORCE.search(str(refusal))
            return int(named[1]) if named else None

    @property
    def _part(self) -> str:
        assert self._resume
        return "content" if self._resume.text else "reasoning"

    @cached_property
    def _written(self) -> Written | None:
        assert self._resume
        spelled = self._resume.token_ids and self.spell(self._resume.token_ids)
        return find_written(spelled, self._resume, self._call.body.get("stop")) if spelled else None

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
        body = _without(body, *_NOT_IN_A_TRIAL, TRANSFER) | _TRIAL | {"logit_bias": {str(self.word): 100}}
        call = replace(self._call, body=body | ({TRANSFER: {PROMPT_IDS: ids}} if ids else {}))
        chunks = [output.data for output in self._engine.send(call, self._engine.request_body(call))]
        choices = [choice for chunk in chunks for choice in objects(chunk.get("choices"))]
        prompt = next(filter(None, (each.get(PROMPT_IDS) for each in (*chunks, *choices))), None)
        for part, field in ("reasoning", "reasoning"), ("reasoning", "reasoning_content"), ("content",) * 2:
            said = "".join(nested(choice, "delta").get(field) or "" for choice in choices).strip()
            if said and said == self._spelled_word.strip():
                return Trial(prompt, part)
        return Trial(prompt)

    def _render(self, body: Json) -> str | None:
        ids = self._engine.answer("/tokenize", _without(body, "prompt"), {}).get("tokens")
        return self._detokenize(ids) if ids else None

    def _tokenize(self, body: Json) -> list[int]:
        return list(self._ask("/tokenize", body).get("tokens") or ())

    def _detokenize(self, ids: list[int]) -> str:
        return str(self._ask("/detokenize", {"tokens": ids}).get("prompt") or "")

    def _ask(self, route: str, body: Json) -> Json:
        reply = self._engine.http.ask("POST", route, body | {"model": self._call.body["model"]})
        return {} if 400 <= reply.status < 500 else self._engine.require(reply, route).object()


def _without(body: Json, *names: str) -> Json:
    return {name: value for name, value in body.items() if name not in names}
