"""/admin/nodes: the fleet, and what the worker API does to it."""

from collections import Counter
from typing import get_args

from flask import Blueprint, Response, request

from app.dashboard.page import action, form_struct, one_page, render_admin
from app.fleet import changes, members
from app.gateway import questions
from app.gateway.inputs import form_int
from app.gateway.state import gateway
from app.intake.bodies import invalid
from app.monitoring.formats import plural
from app.monitoring.search import JobSearch, find_jobs
from app.monitoring.slowness import key_names
from app.monitoring.status import read_status
from tasks.engine import EngineKind
from tasks.queue.added_engines import plain_url
from tasks.queue.fleet import fleet_events
from tasks.queue.records import ROLES, Node
from tasks.runtime.errors import Refusal

blueprint = Blueprint("nodes", __name__, url_prefix="/admin/nodes")

PAGE = 50
_DONE = {"pause": "Paused", "resume": "Resumed", "drain": "Draining", "remove": "Removing"}
_ADD_FIELDS = ("url", "worker_type", "runtime_type", "model_id", "api_key")


@blueprint.get("")
def index() -> Response:
    store = gateway().store
    status = read_status(store)
    # Those that need a look come first.
    found = sorted(
        filter(_wanted, status.nodes), key=lambda node: (node.state, node.breaker) == ("ready", "closed")
    )
    shown, page, pages = one_page(found, PAGE)
    return render_admin(
        "nodes.html",
        status,
        nodes=shown,
        matching=len(found),
        engine_kinds=get_args(EngineKind),
        page=page,
        pages=pages,
        pending=members.pending_views(store, status.nodes)[:PAGE],
        states=Counter(node.state for node in status.nodes),
        roles=ROLES,
    )


@blueprint.get("/<node_id>")
def show(node_id: str) -> Response:
    store = gateway().store
    status = read_status(store)
    node = next((each for each in status.nodes if each.id == node_id), None)
    if node is None:
        raise Refusal(
            404, "worker_not_found", "That node has left. A worker's nodes get new ids at each start."
        )
    return render_admin(
        "node.html",
        status,
        node=node,
        jobs=find_jobs(store, JobSearch("running", node=node.spec.name), PAGE)[0],
        names=key_names(store),
        events=[each for each in fleet_events(store, 1000) if each.subject == node.spec.name][:20],
    )


@blueprint.post("/add")
@action("/admin/nodes")
def add() -> str:
    fields = {name: request.form.get(name, "").strip() or None for name in _ADD_FIELDS}
    entry = changes.add_worker(
        gateway().store, form_struct(changes.NewWorker, fields | {"slots": form_int("slots", "Slots")})
    )
    return f"Added {plain_url(entry.url)}. It serves once a bridge has reached it."


@blueprint.post("")
@action("/admin/nodes")
def steer() -> str:
    """`do` is a verb for the selected nodes, or a verb and one node's id."""
    state = gateway()
    verb, _, own = request.form.get("do", "").partition(":")
    ids = [own] if own else request.form.getlist("id")[: 2 * PAGE]
    if verb not in (*_DONE, "flush"):
        raise invalid("do", "That is not something that can be done to a node.")
    if not ids:
        raise invalid("id", "Select some nodes first.")
    chosen = [members.find_member(state.store, each) for each in ids]
    if verb == "flush":
        return _flush(list({node.id: node for member in chosen for node in member.nodes}.values()))
    for member in chosen:
        if verb in ("drain", "remove"):
            changes.remove_worker(state.store, member)
        else:
            changes.change_worker(state.store, member, changes.WorkerChange(paused=verb == "pause"))
    named = chosen[0].nodes[0].spec.name if len(chosen) == 1 and chosen[0].nodes else None
    return f"{_DONE[verb]} {named or plural(len(chosen), 'node')}."


def _flush(nodes: list[Node]) -> str:
    report = questions.flush_caches(nodes)
    if failed := report.failed:
        raise Refusal(502, "not_flushed", f"{report.message} {failed[0].worker}: {failed[0].error}")
    return report.message


def _wanted(node: Node) -> bool:
    state, role, model, text = (request.args.get(name, "") for name in ("state", "role", "model", "q"))
    labels = (f"{name}={value}" for name, value in node.info.labels.items())
    return (
        state in ("", node.state)
        and role in ("", node.spec.role)
        and model in ("", *node.spec.models)
        and (not text or text.casefold() in " ".join((node.spec.name, node.info.url, *labels)).casefold())
    )
