"""The worker API, in the SGLang router's shapes, with its older routes too."""

import msgspec
from flask import Blueprint, Response, request

from app.fleet import changes, members, questions
from app.fleet.changes import NewWorker, WorkerChange
from app.gateway.errors import json_response
from app.gateway.inputs import read_form
from app.gateway.state import gateway
from app.intake.bodies import invalid
from tasks.queue.added_engines import plain_url
from tasks.queue.records import Node

blueprint = Blueprint("workers", __name__)


@blueprint.get("/workers")
def index() -> Response:
    entries = members.list_entries(gateway().store)
    types = [entry["worker_type"] for entry in entries]
    stats = {f"{name}_count": types.count(name) for name in members.WORKER_TYPES.values()}
    return json_response({"workers": entries, "total": len(entries), "stats": stats})


@blueprint.post("/workers")
def add() -> Response:
    entry = changes.add_worker(gateway().store, read_form(NewWorker))
    location = f"/workers/{entry.id}"
    response = _accepted(entry.id, url=plain_url(entry.url), location=location)
    response.headers["Location"] = location
    return response


@blueprint.get("/workers/<path:worker_id>", merge_slashes=False)
def show(worker_id: str) -> Response:
    member = members.find_member(gateway().store, worker_id)
    if member.entry and not member.nodes:
        return json_response(members.pending_entry(member.entry))
    return json_response(members.node_entry(member.nodes[0]))


@blueprint.route("/workers/<path:worker_id>", methods=["PATCH", "PUT"], merge_slashes=False)
def change(worker_id: str) -> Response:
    store = gateway().store
    changes.change_worker(store, members.find_member(store, worker_id), read_form(WorkerChange))
    return _accepted(worker_id)


@blueprint.delete("/workers/<path:worker_id>", merge_slashes=False)
def remove(worker_id: str) -> Response:
    store = gateway().store
    changes.remove_worker(store, members.find_member(store, worker_id))
    return _accepted(worker_id)


@blueprint.get("/get_loads")
def get_loads() -> Response:
    return json_response(questions.get_loads(gateway().subscription, _chosen_nodes()))


@blueprint.post("/flush_cache")
def flush_cache() -> Response:
    outcome = questions.flush_caches(gateway().subscription, _chosen_nodes())
    return json_response(outcome, 206 if outcome["failed"] else 200)


@blueprint.post("/add_worker")
def add_by_url() -> Response:
    try:
        asked = msgspec.convert(request.args.to_dict(), NewWorker, strict=False)
    except msgspec.ValidationError as error:
        raise invalid("url", f"The query is wrong: {error}.") from None
    entry = changes.add_worker(gateway().store, asked)
    return Response(
        f"Successfully added worker: {plain_url(entry.url)}", content_type="text/plain; charset=utf-8"
    )


@blueprint.post("/remove_worker")
def remove_by_url() -> Response:
    store, url = gateway().store, request.args.get("url")
    if not url:
        raise invalid("url", "`url` is required in the query.")
    changes.remove_worker(store, members.find_member(store, url))
    return Response(
        f"Successfully removed worker: {plain_url(url)}", content_type="text/plain; charset=utf-8"
    )


@blueprint.get("/list_workers")
def list_urls() -> Response:
    return json_response({"urls": [entry["url"] for entry in members.list_entries(gateway().store)]})


def _chosen_nodes() -> list[Node]:
    store, name = gateway().store, request.args.get("worker")
    return members.find_member(store, name).nodes if name else members.current_nodes(store)


def _accepted(worker_id: str, **more: str) -> Response:
    return json_response({"status": "accepted", "worker_id": worker_id, **more}, 202)
