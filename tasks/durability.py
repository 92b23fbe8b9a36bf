"""Waiting until what was written is on Redis's disk, or on a replica."""

from collections.abc import Sequence
from typing import Literal

import redis

from tasks.batcher import Batcher
from tasks.errors import Refusal
from tasks.store import Command, Store, ms

Level = Literal["memory", "disk", "replica"]


class Durability:
    def __init__(self, store: Store, level: Level) -> None:
        self._store, self._level = store, level
        # Each wait blocks a connection, so jobs that arrive together share one.
        self._confirm = Batcher(self._wait)

    def wait(self) -> None:
        if self._level != "memory" and (problem := self._confirm(None)):
            raise Refusal(503, "not_durable", f"The job was not accepted: {problem}.", retry_after=1)

    def _wait(self, callers: Sequence[None]) -> list[str | None]:
        return [self._problem()] * len(callers)

    def _problem(self) -> str | None:
        store = self._store
        timeout = ms(store.settings.redis_timeout * 0.8)
        # The wait is for this connection's last write, which comes after those of every caller.
        marker: Command = ("INCR", store.key("seq"))
        if self._level == "replica":
            return (
                None if store.execute(marker, ("WAIT", 1, timeout))[1] else "no replica confirmed it in time"
            )
        try:
            return (
                None
                if store.execute(marker, ("WAITAOF", 1, 0, timeout))[1][0]
                else "Redis's disk is too slow"
            )
        except redis.ResponseError:
            config = store.redis.config_get("append*")
            if (config.get("appendonly"), config.get("appendfsync")) == ("yes", "always"):
                return None
            return "waiting for the disk needs `appendonly yes`, and before Redis 7.2 `appendfsync always`"
