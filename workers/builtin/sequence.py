"""One choice of one request, as the scheduler sees it."""

import time
from dataclasses import dataclass, field
from queue import SimpleQueue

import torch

from workers.builtin.parts import AnswerParser, Parts
from workers.builtin.sampling import Logprobs, Sampler


@dataclass(frozen=True)
class TokenEvent:
    """One more step of an answer. It shows nothing while a character, stop string or call is incomplete."""

    index: int
    token: int | None
    parts: Parts
    finish: str | None
    logprobs: Logprobs | None = None
    offset: int = 0  # of the token, in the answer's text


@dataclass(frozen=True)
class Prefilled:
    """All that a decode engine needs to go on from a prompt without computing any of it."""

    index: int
    kv: torch.Tensor
    logits: torch.Tensor
    cached: int


Event = TokenEvent | Prefilled | Exception


@dataclass(eq=False)
class Sequence:
    index: int
    tokens: list[int]  # the prompt, then the answer so far
    prompt_length: int
    max_tokens: int
    end_tokens: frozenset[int]
    sampler: Sampler
    parser: AnswerParser
    events: SimpleQueue[Event]
    salt: str = ""  # only sequences with the same share blocks
    prefill_only: bool = False
    prefilled: Prefilled | None = None
    cancelled: bool = False
    finish: str | None = None
    created: float = field(default_factory=time.monotonic)

    blocks: list[int] = field(default_factory=list)
    block_names: list[bytes] = field(default_factory=list)
    computed: int = 0  # tokens whose keys and values are in `blocks`
    cached: int | None = None  # prompt tokens that the prefix cache had at first; None until it starts

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def append(self, token: int) -> Parts:
        """Add a token, and return what may now be sent.

        All state follows from the tokens, so appending an interrupted answer's restores it exactly.
        """
        self.tokens.append(token)
        self.sampler.accept(token)
        ended = token in self.end_tokens
        last = ended or self.generated >= self.max_tokens
        parts = self.parser.add(None if ended else token, last)
        if ended or self.parser.stopped:
            self.finish = "tool_calls" if parts.calls else "stop"
        elif last:
            self.finish = "length"
        return parts
