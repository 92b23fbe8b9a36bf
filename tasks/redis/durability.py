"""Waiting until what was written is on Redis's disk, or on a replica."""

from collections.abc import Sequence
from typing import Literal

import redis

from tasks.redis.shared_trips import SharedTrips
from tasks.redis.store import Command, Store, ms
from tasks.runtime.errors import Refusal

Level = Literal["memory", "disk", "replica"]

_NO_DISK = "waiting for the disk needs `appendonly yes`, and before Redis 7.2 `appendfsync always`"


class Durability:
    def __init__(self, store: Store, level: Level) -> None:
        self._store, self._level = store, level
        # Each wait blocks a connection, so jobs that arrive together share one.
        self._confirm = SharedTrips(self._wait)

    def wait(self, job_id: str | None = None) -> None:
        """With an id, it also checks that Redis has not been replaced by one that lacks the job."""
        if self._level != "memory" and (problem := self._confirm(job_id)):
            raise Refusal(503, "not_durable", f"The job was not accepted: {problem}.", retry_after=1)

    def _wait(self, job_ids: Sequence[str | None]) -> list[str | None]:
        store = self._store
        timeout = ms(store.settings.redis_timeout * 0.8)
        # Redis waits for this connection's last write, which comes after those of every caller.
        marker: Command = ("INCR", store.key("seq"))
        checks = [("EXISTS", store.key("job", each) if each else store.key("seq")) for each in job_ids]
        if self._level == "replica":
            *found, _, replicas = store.execute(*checks, marker, ("WAIT", 1, timeout))
            problem = None if replicas else "no replica confirmed it in time"
        else:
            try:
                *found, _, (synced, _) = store.execute(*checks, marker, ("WAITAOF", 1, 0, timeout))
                problem = None if synced else "Redis's disk is too slow"
            except redis.ResponseError:
                found, problem = store.execute(*checks), None if self._always_syncs() else _NO_DISK
        lost = "Redis lost it in a restart or a failover"
        return [
            problem or (lost if each and not kept else None)
            for each, kept in zip(job_ids, found, strict=True)
        ]

    def _always_syncs(self) -> bool:
        try:
            config = self._store.redis.config_get("append*")
        except redis.ResponseError:  # hosted ones hide CONFIG
            return False
        return (config.get("appendonly"), config.get("appendfsync")) == ("yes", "always")
