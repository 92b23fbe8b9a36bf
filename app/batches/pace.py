"""A key's limits, as they apply to its batches.

Batch lines have a second allowance of the same size as the key's own. So a batch cannot exceed the limits,
never uses up what the key's chat needs, and is slowed by them but never failed.
"""

import time
from collections.abc import Callable

from tasks.records import Job, Limits


class Pace:
    def __init__(self, limits: Limits | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._limits, self._clock = limits or Limits(), clock
        self._requests = self._tokens = 0.0  # spent of a minute's allowance, which refills evenly
        self._at = clock()
        self._charged: dict[str, int] = {}  # by unfinished job

    def obstacle(self) -> str | None:
        """Why no line may start now."""
        limits = self._refill()
        if limits.concurrency and len(self._charged) >= limits.concurrency:
            return f"The key is limited to {limits.concurrency} jobs at once."
        if limits.requests and self._requests + 1 > limits.requests:
            return f"The key is limited to {limits.requests} requests a minute."
        if limits.tokens and self._tokens + 1 > limits.tokens:
            return f"The key is limited to {limits.tokens} tokens a minute."
        return None

    @property
    def idle(self) -> bool:
        self._refill()
        return not (self._charged or self._requests or self._tokens)

    def start(self, job: Job) -> None:
        """A whole window starts before any answer is known, so the longest that each may be is set aside."""
        limit = self._refill().tokens or 0
        self._charged[job.id] = job.prompt_tokens + min(job.max_tokens or 0, limit)
        self._requests += 1
        self._tokens += self._charged[job.id]

    def finish(self, job_id: str, tokens: int) -> None:
        self._refill()
        if job_id in self._charged:
            self._tokens = max(0, self._tokens + tokens - self._charged.pop(job_id))

    def withdraw(self, job_id: str) -> None:
        """It did not start, or it will be counted again."""
        if job_id in self._charged:
            self.finish(job_id, 0)
            self._requests = max(0, self._requests - 1)

    def _refill(self) -> Limits:
        limits, now = self._limits, self._clock()
        minutes, self._at = (now - self._at) / 60, now
        self._requests = max(0, self._requests - minutes * limits.requests) if limits.requests else 0
        self._tokens = max(0, self._tokens - minutes * limits.tokens) if limits.tokens else 0
        return limits
