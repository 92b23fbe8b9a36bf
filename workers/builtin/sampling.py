"""Choosing the next token of one sequence."""

import hashlib
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from tasks.runtime.errors import Refusal
from workers.builtin.params import Generation, invalid

_GREEDY_BELOW = 1e-5
_LIKELY_NUCLEUS = 512


@dataclass(frozen=True)
class Logprobs:
    """The model's own, before temperature, penalties and grammar."""

    chosen: float
    top: list[tuple[int, float]]


class Sampler:
    def __init__(self, params: Generation, seed: int, prompt: list[int], grammar: Any | None) -> None:
        self._params = params
        self._seed = seed
        self._grammar = grammar
        self._counts: Counter[int] = Counter()
        self._position = 0
        self._seen = set(prompt) if params.repetition_penalty != 1 else set()

    def accept(self, token: int) -> None:
        self._position += 1
        self._counts[token] += 1
        self._seen.add(token)
        if self._grammar is not None and not self._grammar.consume_token(token):
            raise self._grammar_failure()

    def pick(self, logits: torch.Tensor) -> tuple[int, Logprobs | None]:
        scores = self._adjust(logits)
        if self._params.temperature >= _GREEDY_BELOW:
            scores = self._truncate(scores / self._params.temperature) + self._noise(scores)
        best, index = scores.max(0)
        if not math.isfinite(best):
            raise Refusal(500, "model_error", "The model's output is not a number; try another --dtype.")
        return int(index), self.score(logits, int(index))

    def score(self, logits: torch.Tensor, token: int) -> Logprobs | None:
        """None unless the request wants logprobs."""
        if (wanted := self._params.logprob_count) is None:
            return None
        logprobs = logits.log_softmax(0).clamp(min=-9999)
        values, tokens = logprobs.topk(min(wanted, len(logprobs)))
        return Logprobs(float(logprobs[token]), list(zip(tokens.tolist(), values.tolist(), strict=True)))

    def _adjust(self, scores: torch.Tensor) -> torch.Tensor:
        """Never in place: a prompt's logits may be shared by its `n` choices."""
        params = self._params
        if (penalty := params.repetition_penalty) != 1:
            seen = torch.tensor(list(self._seen), device=scores.device)
            before = scores[seen]
            scores = scores.index_copy(0, seen, torch.where(before < 0, before * penalty, before / penalty))
        shifts = dict(params.logit_bias)
        if params.frequency_penalty or params.presence_penalty:
            for token, count in self._counts.items():
                shifts[token] = (
                    shifts.get(token, 0) - count * params.frequency_penalty - params.presence_penalty
                )
        if shifts:
            tokens = torch.tensor(list(shifts), device=scores.device)
            scores = scores.index_add(0, tokens, scores.new_tensor(list(shifts.values())))
        if self._grammar is not None:
            allowed = torch.frombuffer(bytearray(self._grammar.compute_logit_bias()), dtype=torch.uint8)
            if self._grammar.is_error():
                raise self._grammar_failure()
            scores = scores.masked_fill((allowed[: len(scores)] == 0).to(scores.device), -torch.inf)
        return scores

    def _truncate(self, scores: torch.Tensor) -> torch.Tensor:
        params = self._params
        if 0 < params.top_k < len(scores):
            scores = _at_least(scores, scores.topk(params.top_k).values[-1])
        if params.top_p < 1:
            total = scores.logsumexp(0)
            # Sorting the whole vocabulary is slow, and seldom needed.
            for count in (min(_LIKELY_NUCLEUS, len(scores)), len(scores)):
                best = scores.topk(count).values
                short = int(((best - total).exp().cumsum(0) < params.top_p).sum())
                if short < count:
                    scores = _at_least(scores, best[short])
                    break
        if params.min_p:
            scores = _at_least(scores, scores.max() + math.log(params.min_p))
        return scores

    def _noise(self, scores: torch.Tensor) -> torch.Tensor:
        """Gumbel noise, with which the highest score is a sample of the softmax.

        It depends on the seed and the position alone, so another engine draws the same. And rounding changes
        the outcome only in a near tie of two tokens, not at each of a cumulative sum's many edges.
        """
        digest = hashlib.sha256(f"{self._seed}:{self._position}".encode()).digest()
        generator = torch.Generator(scores.device).manual_seed(int.from_bytes(digest[:7]))
        uniform = torch.rand(len(scores), generator=generator, device=scores.device)
        return uniform.clamp_(1e-20, 1 - 1e-7).log_().neg_().log_().neg_()

    def _grammar_failure(self) -> Refusal:
        assert self._grammar is not None
        param = "tools" if self._params.schema is None else "response_format"
        return invalid(param, f"could not be followed: {self._grammar.get_error()[:300]}")


def _at_least(scores: torch.Tensor, least: torch.Tensor) -> torch.Tensor:
    return scores.masked_fill(scores < least, -torch.inf)
