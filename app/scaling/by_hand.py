"""`inferq scale`: pins counts, and sees them through the handshake."""

import contextlib
import time
from collections.abc import Mapping

from app.scaling import models, storage
from app.scaling.handshake import Coordinator, DecisionStoreDown
from app.scaling.settings import EtcdSettings
from app.scaling.storage import DecisionEntry, ModelPlan, PlannerReport
from tasks.engine import Role
from tasks.redis.store import Store
from tasks.runtime.errors import Refusal, SetupError

POLL = 0.1
PUBLISH_WAIT = 3.0


def set_counts(
    store: Store, settings: EtcdSettings, model: str, counts: Mapping[Role, int], wait: float | None
) -> str:
    """Returns a sentence on how far it has come. With `wait`, that is all the way, or it raises."""
    planner = storage.get(store, "planner", PlannerReport)
    if wait and planner and planner.board != storage.decision_store_kind(settings):
        raise SetupError(
            f"The clock keeps decisions in {planner.board}: --wait needs the same ETCD_URL as it has."
        )
    namespace = models.pin(store, model, counts).namespace
    deadline = time.monotonic() + (wait or PUBLISH_WAIT)
    try:
        with contextlib.closing(storage.open_decision_store(store, settings)) as decisions:
            if planner:
                decision_id = _published_by_clock(store, model, counts, deadline)
            else:
                decision_id = _publish(store, Coordinator(decisions, namespace), model, counts)
            if decision_id is None:
                held = "The counts are set, but not published yet; `inferq scale` without counts shows why."
                if wait:
                    raise Refusal(504, "not_published", held)
                return held
            if not wait:
                return f"Decision {decision_id} is published."
            tries = 1 + max(0, int((deadline - time.monotonic()) / POLL))
            if not Coordinator(decisions, namespace).wait_for_completion(POLL, tries):
                raise Refusal(
                    504, "unacknowledged", f"Decision {decision_id} was not carried out within {wait:g} s."
                )
            return f"Decision {decision_id} is carried out."
    except DecisionStoreDown as error:
        raise Refusal(503, "board_down", f"The counts are set, but {error}.") from None


def _published_by_clock(store: Store, model: str, counts: Mapping[Role, int], deadline: float) -> int | None:
    while time.monotonic() < deadline:
        plan = storage.get_all(store, "plans", ModelPlan).get(model)
        if plan and counts.items() <= plan.counts.items():
            return plan.decision_id
        time.sleep(POLL)
    return None


def _publish(store: Store, coordinator: Coordinator, model: str, counts: Mapping[Role, int]) -> int | None:
    """With no clock to do it."""
    before = {role: max(0, coordinator.state.counts[role]) for role in counts}
    outcome = coordinator.update(counts)
    if outcome == "published":
        storage.record(
            store,
            DecisionEntry(
                store.now() / 1000, model, coordinator.state.id, "hand", before, dict(counts), storage.BY_HAND
            ),
        )
    return None if outcome == "skipped" else coordinator.state.id
