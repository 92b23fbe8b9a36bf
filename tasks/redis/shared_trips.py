"""Lets callers that arrive together share one round trip."""

import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class _Call(Generic[T, R]):
    __slots__ = ("error", "item", "result")
    result: R

    def __init__(self, item: T) -> None:
        self.item = item
        self.error: Exception | None = None


class SharedTrips(Generic[T, R]):
    """One batch is under way at a time, sent by one of its callers, so none of them may be killed."""

    def __init__(self, send: Callable[[Sequence[T]], Sequence[R]]) -> None:
        self._send = send
        self._waiting: list[_Call[T, R]] = []
        self._sending = threading.Lock()

    def __call__(self, item: T) -> R:
        call: _Call[T, R] = _Call(item)
        self._waiting.append(call)
        with self._sending:
            if not (call.error or hasattr(call, "result")):
                batch = self._waiting[:]
                del self._waiting[: len(batch)]
                try:
                    for each, result in zip(batch, self._send([each.item for each in batch]), strict=True):
                        each.result = result
                except Exception as error:
                    for each in batch:
                        each.error = error
        if call.error:
            raise call.error
        return call.result
