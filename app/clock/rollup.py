"""Samples the cluster for the dashboard's charts."""

from contextlib import suppress

import redis

from app.clock.duty import Duty
from app.insight import rollups
from tasks.store import Store

# Less than half of the shortest bucket, so that a late pass leaves none empty.
_INTERVAL = 2.0


def duty(store: Store) -> Duty:
    def run() -> None:
        # On a full Redis, the charts are the first thing to do without.
        with suppress(redis.OutOfMemoryError):
            rollups.sample(store)

    return Duty("rollup", _INTERVAL, run)
