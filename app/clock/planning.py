"""Has the planner look at the queue. It ticks far more often than it plans, so that a model wakes at once."""

from app.clock.duty import Duty
from app.scaling.planner import Planner
from app.scaling.settings import PlannerSettings
from tasks.redis.store import Store

TICK = 0.25


def duty(store: Store, settings: PlannerSettings) -> Duty:
    return Duty("plan", min(TICK, settings.plan_interval), Planner(store, settings).tick)
