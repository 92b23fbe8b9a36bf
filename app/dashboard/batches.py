"""Uploading a batch file, following it, and downloading its results."""

from flask import Blueprint, Response, request

from app.batches import storage
from app.batches.listing import Page
from app.batches.settings import MOST_FILE_BYTES, MOST_REQUESTS
from app.batches.views import batch_view
from app.dashboard.page import action, render, render_admin, see
from app.gateway.access import access, caller
from app.gateway.batches import batch_from_form
from app.gateway.state import gateway
from app.intake.callers import ADMIN
from app.monitoring.status import clock_runs
from tasks.queue.models import model_names
from tasks.runtime.errors import Refusal

blueprint = Blueprint("batches", __name__)

UPLOAD = "pages.batches.upload"
PAGE = 25


@blueprint.get("/batches")
@access("key")
def index() -> Response:
    return _page(200, None)


@blueprint.post("/batches")
@access("key")
def upload() -> Response:
    try:
        batch = batch_from_form()
    except Refusal as error:
        return _page(error.status, error.message)
    return see(f"/batches/{batch.id}")


@blueprint.get("/batches/<batch_id>")
@access("key")
def show(batch_id: str) -> Response:
    store = gateway().store
    batch = storage.get_batch(store, caller(), batch_id)
    return render("batch.html", batch=batch, view=batch_view(batch), clock=clock_runs(store))


@blueprint.post("/batches/<batch_id>/cancel")
@access("key")
@action("/batches")
def cancel(batch_id: str) -> str:
    storage.cancel_batch(gateway().store, caller(), batch_id)
    return "The batch is being cancelled. The results so far are kept."


@blueprint.get("/admin/batches")
def everybodys() -> Response:
    listed = storage.list_batches(gateway().store, ADMIN, PAGE, request.args.get("after"))
    return render_admin("admin_batches.html", listed=listed, view_of=batch_view)


def _page(status: int, problem: str | None) -> Response:
    store, after = gateway().store, request.args.get("after")
    return render(
        "batches.html",
        status,
        problem=problem,
        listed=Page([], False) if caller().guest else storage.list_batches(store, caller(), PAGE, after),
        view_of=batch_view,
        models=[name for name in model_names(store) if caller().may_use(name)],
        most_requests=MOST_REQUESTS,
        most_bytes=MOST_FILE_BYTES,
    )
