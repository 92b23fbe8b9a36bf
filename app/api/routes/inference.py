"""OpenAI's and Anthropic's inference routes. Each request is a job that lives as long as its client."""

from flask import Blueprint, Response, request

from app.gateway.accepting import accept_prepared
from app.gateway.access import caller, only_submits
from app.gateway.errors import error_response, json_response
from app.gateway.incoming import body
from app.gateway.inputs import client_socket, engine_headers, idempotency_key, read_body
from app.gateway.state import Gateway, gateway
from app.gateway.streaming.log_reader import ClientGone, LogReader
from app.gateway.streaming.responses import stream_reply, whole_reply
from app.intake.orders import Order
from tasks.engine import ENDPOINTS, Json
from tasks.queue.jobs import unknown_model
from tasks.queue.models import list_aliases, list_models
from tasks.runtime.errors import Refusal

blueprint = Blueprint("inference", __name__)


@only_submits
def infer() -> Response:
    state = gateway()
    reader = _start(state)
    body().release()
    try:
        if reader.job.stream:
            response = stream_reply(reader, state.settings.keepalive)
        else:
            response = whole_reply(
                reader, state.settings.padding(), state.settings.keepalive, client_socket()
            )
    except BaseException as error:
        reader.close()
        if not isinstance(error, Refusal | ClientGone):
            raise
        response = error_response(error) if isinstance(error, Refusal) else Response(status=499)
    response.headers["x-request-id"] = reader.job.id
    return response


def _start(state: Gateway) -> LogReader:
    """Apart from `infer`, so that the body is not held in memory while the job waits."""
    order = Order(
        kind="request",
        endpoint=request.path,
        raw=read_body(),
        caller=caller(),
        headers=engine_headers(),
        idempotency_key=idempotency_key(),
    )
    submission = state.intake.prepare(order)
    reader = LogReader(state.subscription, order.id, client_socket(), live=submission.job.stream)
    try:
        accepted = accept_prepared(state, submission, watch=True)
        reader.begin(accepted.job, read=accepted.repeated)
    except BaseException:
        reader.close()
        raise
    return reader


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
