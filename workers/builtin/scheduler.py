"""Continuous batching: choose, compute, record. One thread runs it, and others send it orders."""

import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import NoReturn

import torch

from tasks.runtime.errors import Refusal
from workers.builtin.blocks import BlockPool
from workers.builtin.loaded_model import LoadedModel
from workers.builtin.parts import Parts
from workers.builtin.sequence import Prefilled, Sequence, TokenEvent
from workers.builtin.settings import BuiltinSettings

_MOST_RUNNING = 256
# In one step. Each token of a prompt that is scored takes a row as wide as the vocabulary.
_MOST_SCORED = 256


class Scheduler:
    def __init__(self, runner: LoadedModel, batch_tokens: int, settings: BuiltinSettings) -> None:
        self._runner = runner
        self._batch_tokens = batch_tokens
        self._start_wait = settings.start_wait
        self._orders: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.pool = BlockPool(runner.blocks, runner.block_size, settings.prefix_cache)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.prompt_tokens_computed = 0
        self.preemptions = 0
        self.steps = 0

    def submit(self, sequences: list[Sequence]) -> None:
        self._orders.put(lambda: self.waiting.extend(sequences))

    def flush(self) -> None:
        done = threading.Event()
        self._orders.put(self.pool.flush)
        self._orders.put(done.set)
        done.wait()

    def run(self) -> NoReturn:
        while True:
            if not (self.running or self.waiting):
                self._orders.get()()
            self.step()

    def step(self) -> None:
        while not self._orders.empty():
            self._orders.get()()
        with torch.inference_mode():
            self._drop_cancelled()
            self._make_room()
            batch = self._choose()
            self._hand_back_overdue()
            if not batch:
                return
            self.steps += 1
            logits = iter(self._runner.forward(batch))
            for sequence, count in batch:
                self.prompt_tokens_computed += max(0, min(count, sequence.prompt_length - sequence.computed))
                needed = sequence.needed(count)
                self.pool.advance(sequence, count)
                for place in needed:
                    if sequence.scores and sequence.scoring:
                        sequence.scores.append(
                            sequence.sampler.score(next(logits), sequence.tokens[place + 1])
                        )
                    else:
                        self._produce(sequence, next(logits))

    def _drop_cancelled(self) -> None:
        self.waiting = deque(sequence for sequence in self.waiting if not sequence.cancelled)
        for sequence in [sequence for sequence in self.running if sequence.cancelled]:
            self._retire(sequence)

    def _hand_back_overdue(self) -> None:
        """A long wait here would look like a stall, and another node may have room by now.

        Unstarted requests all go together, to keep their order. A request starts with its first choice.
        """
        unstarted = [sequence for sequence in self.waiting if sequence.index == 0 and sequence.cached is None]
        if unstarted and time.monotonic() - unstarted[0].created > self._start_wait:
            requests = {sequence.events for sequence in unstarted}
            self.waiting = deque(sequence for sequence in self.waiting if sequence.events not in requests)
            for events in requests:
                events.put(Refusal(503, "engine_busy", "Earlier jobs take all its time or memory."))

    def _make_room(self) -> None:
        """When answers outgrow the cache, the newest gives way, and is computed again once there is room."""
        while not all(self.pool.grow(sequence) for sequence in self.running):
            newest = self.running[-1]
            self._retire(newest)
            self.waiting.appendleft(newest)
            self.preemptions += 1

    def _choose(self) -> list[tuple[Sequence, int]]:
        """A token for every answer under way, and up to `batch_tokens` of prompts, oldest first."""
        batch, budget = [], self._batch_tokens
        candidates = iter(self.running.copy())
        while sequence := next(candidates, None) or (self._admit() if budget else None):
            count = len(sequence.tokens) - sequence.computed
            if count > 1 or not sequence.generated:
                budget = min(budget, _MOST_SCORED) if sequence.scoring else budget
                count = min(count, budget)
                budget -= count
            if count:
                batch.append((sequence, count))
        return batch

    def _admit(self) -> Sequence | None:
        """The next waiting sequence that has tokens to compute, if there is room for it."""
        while self.waiting and len(self.running) < _MOST_RUNNING:
            sequence = self.waiting[0]
            # A spare block for each neighbour, or it would have to give way again at once.
            if not self.pool.admit(sequence, spare=len(self.running)):
                break
            self.running.append(self.waiting.popleft())
            prefilled, sequence.prefilled = sequence.prefilled, None
            if sequence.cached is None:
                sequence.cached = min(
                    prefilled.cached if prefilled else sequence.computed, sequence.prompt_length
                )
            if prefilled is None:
                return sequence
            self._runner.write(sequence, prefilled.kv)
            self.pool.advance(sequence, len(sequence.tokens) - sequence.computed)
            self._produce(sequence, prefilled.logits.to(self._runner.device))
            if sequence.blocks and self.pool.grow(sequence):
                return sequence
            if sequence.blocks:
                break  # the next step makes room
        return None

    def _produce(self, sequence: Sequence, logits: torch.Tensor) -> None:
        """Act on the logits that follow a sequence's last token."""
        if sequence.prefill_only:
            kv = self._runner.read(sequence)
            self._retire(sequence)
            sequence.events.put(Prefilled(sequence.index, kv, logits.cpu().clone(), sequence.cached or 0))
            return
        if sequence.scores and not sequence.generated:
            sequence.finish = None if sequence.max_tokens else "length"
            sequence.events.put(
                TokenEvent(sequence.index, None, Parts(sequence.echo), sequence.finish, echo=True)
            )
            if sequence.finish:
                self._retire(sequence)
                return
        try:
            token, logprobs = sequence.sampler.pick(logits)
            offset = len(sequence.echo) + sequence.parser.length
            parts = sequence.append(token)
        except Refusal as refusal:
            self._retire(sequence)
            sequence.events.put(refusal)
            return
        if sequence.finish:
            self._retire(sequence)
        sequence.events.put(TokenEvent(sequence.index, token, parts, sequence.finish, logprobs, offset))

    def _retire(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence)
