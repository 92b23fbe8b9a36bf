"""An answer's pieces in OpenAI's shapes."""

import secrets
import time
from collections.abc import Iterable, Iterator

from tasks.engine import Json
from workers.builtin.params import Chat, Generation
from workers.builtin.parts import Parts, ToolCall
from workers.builtin.sampling import Logprobs
from workers.builtin.sequence import Sequence, TokenEvent
from workers.builtin.text import TextStream, Vocabulary
from workers.engines.chunks import usage_of


class AnswerWriter:
    """A choice carries its `token_ids`, and a chunk its choice's `prompt_tokens`. Both are for the worker."""

    def __init__(
        self, model: str, params: Generation, sequences: list[Sequence], vocabulary: Vocabulary
    ) -> None:
        self._params = params
        self._chat = isinstance(params, Chat)
        self._sequences = sequences
        self._vocabulary = vocabulary
        kind = "chat.completion.chunk" if params.stream else "chat.completion"
        self._head = {
            "id": ("chatcmpl-" if self._chat else "cmpl-") + secrets.token_hex(12),
            "object": kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def chunks(self, pieces: Iterable[TokenEvent]) -> Iterator[Json]:
        counted = self._params.stream_options and self._params.stream_options.include_usage
        head = self._head | ({"usage": None} if counted else {})
        opened = set()
        for piece in pieces:
            own_head = head | {"prompt_tokens": self._sequences[piece.index].prompt_length}
            if self._chat and piece.index not in opened:
                opened.add(piece.index)
                empty = self._choice([TokenEvent(piece.index, None, Parts(), None)])
                yield own_head | {"choices": [empty | {"delta": {"role": "assistant", "content": ""}}]}
            yield own_head | {"choices": [self._choice([piece])]}
        if counted:
            yield head | {"choices": [], "usage": self._usage()}

    def whole(self, pieces: Iterable[TokenEvent]) -> Json:
        choices: list[list[TokenEvent]] = [[] for _ in self._sequences]
        for piece in pieces:
            choices[piece.index].append(piece)
        return self._head | {"choices": [self._choice(each) for each in choices], "usage": self._usage()}

    def _choice(self, pieces: list[TokenEvent]) -> Json:
        parts = Parts.of([piece.parts for piece in pieces])
        choice: Json = {"index": pieces[0].index}
        if not self._chat:
            choice["text"] = parts.text
        elif self._params.stream:
            choice["delta"] = _delta(parts)
        else:
            choice["message"] = _message(parts)
        choice |= {"logprobs": self._logprobs(pieces), "finish_reason": pieces[-1].finish}
        choice["token_ids"] = [piece.token for piece in pieces if piece.token is not None]
        return choice

    def _logprobs(self, pieces: list[TokenEvent]) -> Json | None:
        rows = [row for piece in pieces for row in self._scored_tokens(piece)]
        if not rows:
            return None
        chosen = [self._entry(token, scores.chosen if scores else None) for token, scores, _ in rows]
        tops = [[self._entry(*top) for top in scores.top] if scores else None for _, scores, _ in rows]
        if self._chat:
            return {"content": [own | {"top_logprobs": top} for own, top in zip(chosen, tops, strict=True)]}
        return {
            "tokens": [own["token"] for own in chosen],
            "token_logprobs": [own["logprob"] for own in chosen],
            "top_logprobs": [
                None if top is None else {each["token"]: each["logprob"] for each in [*top, own]}
                for own, top in zip(chosen, tops, strict=True)
            ],
            "text_offset": [offset for _, _, offset in rows],
        }

    def _scored_tokens(self, piece: TokenEvent) -> Iterator[tuple[int, Logprobs | None, int]]:
        """Each with its offset in the choice's text."""
        if piece.echo:
            sequence, text = self._sequences[piece.index], TextStream(self._vocabulary, (), False)
            for token, scores in zip(sequence.tokens, sequence.scores or (), strict=False):
                yield token, scores, text.length
                text.decode(token, last=False)
        elif piece.logprobs and piece.token is not None:
            yield piece.token, piece.logprobs, piece.offset

    def _entry(self, token: int, logprob: float | None) -> Json:
        spelling = self._vocabulary.spelling(token)
        return {
            "token": spelling.decode(errors="backslashreplace"),
            "logprob": logprob,
            "bytes": list(spelling),
        }

    def _usage(self) -> Json:
        prompts = self._sequences[:: self._params.n]
        usage = usage_of(
            prompt=sum(sequence.prompt_length for sequence in prompts),
            completion=sum(sequence.generated for sequence in self._sequences),
            cached=sum(sequence.cached or 0 for sequence in prompts),
        )
        if reasoning := sum(sequence.parser.reasoning_tokens for sequence in self._sequences):
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return usage


def _delta(parts: Parts) -> Json:
    calls = [{"index": index} | _call(call) for index, call in enumerate(parts.calls)]
    return _given(reasoning_content=parts.reasoning, content=parts.text, tool_calls=calls) or {"content": ""}


def _message(parts: Parts) -> Json:
    message = {"role": "assistant", "content": parts.text or (None if parts.calls else "")}
    return message | _given(reasoning_content=parts.reasoning, tool_calls=list(map(_call, parts.calls)))


def _call(call: ToolCall) -> Json:
    return {
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }


def _given(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}
