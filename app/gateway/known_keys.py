"""API keys that this web process has just looked up, which spares a request one round trip to Redis."""

import time

from app.intake.callers import Caller

_KEPT_FOR = 2.0
_MOST = 10_000


class KnownKeys:
    """Only for routes that do nothing but submit a job: that script checks the key again."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[Caller, float]] = {}

    def get(self, digest: str) -> Caller | None:
        caller, until = self._known.get(digest, (None, 0.0))
        return caller if time.monotonic() < until else None

    def add(self, digest: str, caller: Caller) -> None:
        if len(self._known) >= _MOST:
            self._known.clear()
        self._known[digest] = caller, time.monotonic() + _KEPT_FOR
