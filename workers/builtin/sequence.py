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
    echo: bool = False  # it is the prompt, with its sequence's `scores`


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
    echo: str = ""  # the prompt's text, if the answer starts with it
    scores: list[Logprobs | None] | None = None  # of the prompt's tokens so far, if they are wanted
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

    @property
    def scoring(self) -> bool:
        return self.scores is not None and len(self.scores) < self.prompt_length

    @property
    def first_needed(self) -> int:
        """The first token whose logits are needed. It and those after it cannot come from the cache."""
        return len(self.scores if self.scores and self.scoring else self.tokens) - 1

    def needed(self, count: int) -> range:
        """Which of the next `count` tokens' logits are needed."""
        return range(max(self.computed, self.first_needed), self.computed + count)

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
