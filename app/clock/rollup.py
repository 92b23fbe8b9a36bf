"""Samples the cluster for the dashboard's charts."""

from app.clock.periodic import PeriodicTask
from app.monitoring import rollups
from tasks.redis.store import Store

# Less than half of the shortest bucket, so that a late pass leaves none empty.
_INTERVAL = 2.0


def task(store: Store) -> PeriodicTask:
    return PeriodicTask("rollup", _INTERVAL, lambda: rollups.sample(store))
