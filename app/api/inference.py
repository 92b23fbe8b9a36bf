"""OpenAI's and Anthropic's inference routes. Each request is a job that lives as long as its client."""

import redis
from flask import Blueprint, Response, request

from app.api.access import caller, only_submits
from app.api.errors import error_response, json_response, redis_unavailable
from app.api.follower import ClientGone, Follower
from app.api.gateway import Gateway, gateway
from app.api.inputs import client_socket, engine_headers, idempotency_key, read_body
from app.api.replies import stream_reply, whole_reply
from app.intake.bodies import parse_object
from app.intake.intake import Order
from tasks.engine import ENDPOINTS, Json
from tasks.errors import Refusal
from tasks.jobs import Accepted, unknown_model
from tasks.models import list_aliases, list_models
from tasks.store import script_call

blueprint = Blueprint("inference", __name__)


def accept(state: Gateway, order: Order, *, watch: bool = False) -> Accepted:
    """Queue an order. A client that is told 503 must not find that its job ran all the same."""
    if state.hub.redis_away:
        raise redis_unavailable()
    try:
        accepted = state.intake.submit(order, state.hub.id if watch else None)
        if order.kind == "job":
            state.intake.durability.wait(accepted.job.id)
    except (redis.RedisError, Refusal) as error:
        in_doubt = not isinstance(error, Refusal) or error.code == "not_durable"
        # With an Idempotency-Key, the client's next try may already have taken the job up.
        if in_doubt and not order.idempotency_key:
            state.hub.owe(
                script_call("cancel", job=order.id, reason="Its client was told that it was not accepted.")
            )
        raise
    return accepted


@only_submits
def infer() -> Response:
    state = gateway()
    follower = _start(state)
    try:
        if follower.job.stream:
            response = stream_reply(follower, state.settings.keepalive)
        else:
            response = whole_reply(
                follower, state.settings.padding(), state.settings.keepalive, client_socket()
            )
    except BaseException as error:
        follower.close()
        if not isinstance(error, Refusal | ClientGone):
            raise
        response = error_response(error) if isinstance(error, Refusal) else Response(status=499)
    response.headers["x-request-id"] = follower.job.id
    return response


def _start(state: Gateway) -> Follower:
    """Apart from `infer`, so that the body is not held in memory while the job waits."""
    raw = read_body()
    order = Order(
        kind="request",
        endpoint=request.path,
        body=parse_object(raw),
        raw=raw,
        caller=caller(),
        headers=engine_headers(),
        idempotency_key=idempotency_key(),
    )
    follower = Follower(state.hub, order.id, client_socket(), live=order.body.get("stream") is True)
    try:
        accepted = accept(state, order, watch=True)
        follower.begin(accepted.job, read=accepted.repeated)
    except BaseException:
        follower.close()
        raise
    return follower


for endpoint in ENDPOINTS:
    blueprint.add_url_rule(endpoint, view_func=infer, methods=["POST"])


@blueprint.get("/v1/models")
def models() -> Response:
    return json_response({"object": "list", "data": list(_cards().values())})


@blueprint.get("/v1/models/<path:name>")
def model(name: str) -> Response:
    if card := _cards().get(name):
        return json_response(card)
    raise unknown_model(gateway().store, name[:300], caller().may_use)


def _cards() -> dict[str, Json]:
    store = gateway().store
    cards = {each.id: (each.created, sum(each.slots.values())) for each in list_models(store)}
    cards |= {name: (cards.get(alias.model, (0,))[0], 0) for name, alias in list_aliases(store).items()}
    return {
        name: {"id": name, "object": "model", "created": at // 1000, "owned_by": "inferq", "slots": slots}
        for name, (at, slots) in sorted(cards.items())
        if caller().may_use(name)
    }
