"""Samples the cluster for the dashboard's charts."""

from app.clock.duty import Duty
from app.monitoring import rollups
from tasks.redis.store import Store

# Less than half of the shortest bucket, so that a late pass leaves none empty.
_INTERVAL = 2.0


def duty(store: Store) -> Duty:
    return Duty("rollup", _INTERVAL, lambda: rollups.sample(store))
