from flask import Blueprint, Response

from app.gateway.access import access
from app.gateway.errors import json_response, redis_unavailable
from app.gateway.state import gateway
from tasks.queue.fleet import any_ready
from tasks.queue.memory_limit import redis_full
from tasks.runtime.errors import Refusal

blueprint = Blueprint("health", __name__)


@blueprint.get("/health")
@access("public")
def health() -> Response:
    return json_response({"status": "ok"})


@blueprint.get("/ready")
@access("public")
def ready() -> Response:
    state = gateway()
    if state.subscription.redis_away:
        raise redis_unavailable()
    if not any_ready(state.store):
        raise Refusal(503, "no_healthy_node", "No node is healthy.", retry_after=1)
    if not state.intake.memory_limit.has_room():
        raise redis_full()
    return json_response({"status": "ready"})
