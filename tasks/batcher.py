"""Lets callers that arrive together share one round trip."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Batcher(Generic[T, R]):
    """One batch is under way at a time, sent by one of its callers, so none of them may be killed."""

    def __init__(self, send: Callable[[Sequence[T]], Sequence[R]]) -> None:
        self._send = send
        self._waiting: list[tuple[T, Future[R]]] = []
        self._sending = threading.Lock()

    def __call__(self, item: T) -> R:
        future: Future[R] = Future()
        self._waiting.append((item, future))
        with self._sending:
            if not future.done():
                batch = self._waiting[:]
                del self._waiting[: len(batch)]
                try:
                    for (_, each), result in zip(batch, self._send([i for i, _ in batch]), strict=True):
                        each.set_result(result)
                except Exception as error:
                    for _, each in batch:
                        each.set_exception(error)
        return future.result()
