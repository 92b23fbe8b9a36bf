"""Admits new work only while Redis has room left for the work that it has already taken."""

import time
from collections.abc import Sequence

from tasks.errors import Refusal
from tasks.jobs import Submission
from tasks.store import Store

_FRESH_FOR = 0.5
# Gateways do not see what the others admit between readings, so each reads again after this much.
_UNSEEN_BYTES = 256 << 10
# A job's record, its index entries and the start of its log.
JOB_OVERHEAD = 4096


class Budget:
    def __init__(self, store: Store, limit: int | None = None) -> None:
        self._store, self._limit = store, limit
        self._room = self._admitted = 0
        self._read_at = -_FRESH_FOR

    def room(self) -> int:
        """Bytes left of the limit: by default 80% of `maxmemory`, or half of the machine's memory."""
        memory = dict(
            line.split(b":", 1)
            for line in self._store.execute(("INFO", "memory"))[0].splitlines()
            if b":" in line
        )
        most = int(memory.get(b"maxmemory", 0)) * 4 // 5
        limit = self._limit or most or int(memory.get(b"total_system_memory", 2 << 30)) // 2
        # As Redis itself counts: without what waits for the disk or a replica.
        used = int(memory[b"used_memory"]) - int(memory.get(b"mem_not_counted_for_evict", 0))
        self._room = min(limit, most or limit) - used
        self._admitted, self._read_at = 0, time.monotonic()
        return self._room

    def admit_jobs(self, submissions: Sequence[Submission]) -> None:
        self.admit(sum(len(each.body) + JOB_OVERHEAD for each in submissions))

    def admit(self, size: int) -> None:
        # What was admitted is an estimate, and may have left again, so it is no ground for a refusal.
        most = min(_UNSEEN_BYTES, self._room) if self._admitted else _UNSEEN_BYTES
        if time.monotonic() - self._read_at > _FRESH_FOR or self._admitted + size > most:
            self.room()
        if self._admitted + size > self._room:
            raise redis_full()
        self._admitted += size


def redis_full() -> Refusal:
    return Refusal(
        503, "redis_full", "Redis has no room for new work until earlier jobs leave it.", retry_after=5
    )
