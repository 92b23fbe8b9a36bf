"""Has the planner look at the queue. It ticks far more often than it plans, so that a model wakes at once."""

from app.clock.periodic import PeriodicTask
from app.scaling.planner import Planner
from app.scaling.settings import PlannerSettings
from tasks.redis.store import Store

TICK = 0.25


def task(store: Store, settings: PlannerSettings) -> PeriodicTask:
    return PeriodicTask("plan", min(TICK, settings.plan_interval), Planner(store, settings).tick)
