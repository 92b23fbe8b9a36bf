"""Runs a call to an engine in a greenlet of its own, and kills it when it stalls or is no longer wanted."""

import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

import gevent

T = TypeVar("T")


class Stalled(Exception):
    pass


class Stopped(Exception):
    pass


class Watchdog:
    def __init__(self, shortest_wait: float) -> None:
        """Deadlines move with every token, so they are looked at this often instead of being timers."""
        self._shortest_wait = shortest_wait
        self._child: gevent.Greenlet[..., Any] | None = None
        self._interruption: Exception | None = None

    def run(self, work: Callable[[], T], deadline: Callable[[], float]) -> T:
        """Returns or raises as `work` does, unless it raises Stalled or Stopped."""
        if self._interruption:
            raise self._interruption
        child = self._child = gevent.spawn(_outcome_of, work)
        while not child.ready():
            left = deadline() - time.monotonic()
            if left <= 0 and not child.ready():
                self._interrupt(Stalled())
            child.join(None if self._interruption else min(max(left, 0), self._shortest_wait))
        if self._interruption and isinstance(child.value, BaseException):
            raise self._interruption
        if isinstance(child.value, BaseException):
            raise child.value
        return cast(T, child.value)

    def stop(self) -> None:
        self._interrupt(Stopped())

    def _interrupt(self, reason: Exception) -> None:
        # Only once: a second kill would break into the adapter's clean-up.
        if not self._interruption:
            self._interruption = reason
            if self._child is not None:
                self._child.kill(block=False)


def _outcome_of(work: Callable[[], T]) -> T | Exception:
    """gevent prints whatever a greenlet raises."""
    try:
        return work()
    except Exception as error:
        return error
