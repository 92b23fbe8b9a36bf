"""A lease in Redis: at most one holder, until it stops renewing."""

import secrets
import time

from tasks.redis.store import ScriptCall, Store, ms, result_of, script_call

CLOCK_LEASE = "clock"


def lease_call(name: str, holder: str, seconds: float) -> ScriptCall:
    """Takes or renews the lease; 0 seconds gives it up. Its result is whether the caller holds it."""
    return script_call("lease", name=name, holder=holder, ttl=ms(seconds))


def lease_holder(store: Store, name: str) -> str | None:
    holder = store.redis.get(store.key("lease", name))
    return holder.decode() if holder else None


def lease_label(store: Store, name: str) -> str | None:
    """What the holder calls itself, which may be empty; None if nobody holds the lease."""
    holder = lease_holder(store, name)
    return holder.rpartition("#")[0] if holder else None


class Lease:
    def __init__(self, store: Store, name: str, seconds: float, label: str = "") -> None:
        self._store, self._name, self._seconds = store, name, seconds
        self.holder = f"{label}#{secrets.token_hex(6)}"
        self._good_until = 0.0

    @property
    def held(self) -> bool:
        """Counted from before the renewal was sent, so it turns false before Redis lets anyone else in."""
        return time.monotonic() < self._good_until

    def renew(self) -> bool:
        asked = time.monotonic()
        won = result_of(self._store.execute(lease_call(self._name, self.holder, self._seconds))[0], bool)
        self._good_until = asked + self._seconds if won else 0.0
        return won

    def release(self) -> None:
        self._good_until = 0.0
        self._store.execute(lease_call(self._name, self.holder, 0))
