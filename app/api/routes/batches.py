"""OpenAI's Batches API."""

from flask import Blueprint, Response, request

from app.api.routes.files import MOST_UPLOAD_BYTES
from app.api.routes.webhooks import check_webhook
from app.batches import storage
from app.batches.imports import batch_from_upload
from app.batches.readers.recipe import Recipe
from app.batches.records import Batch
from app.batches.settings import FileSettings
from app.batches.views import batch_view, list_view
from app.gateway.access import caller
from app.gateway.errors import json_response
from app.gateway.inputs import form_int, form_text, idempotency_key, query_int, read_form, refuse_others
from app.gateway.state import gateway
from app.intake.bodies import invalid
from app.webhooks.storage import webhook_view
from tasks.redis.lease import CLOCK_LEASE, lease_holder
from tasks.runtime.errors import Refusal

blueprint = Blueprint("batches", __name__, url_prefix="/v1/batches")

_IMPORT_FIELDS = ("file", "model", "column", "template", "system", "max_tokens")
NO_CLOCK = "No clock is running, and batches need one: start `inferq clock`."


@blueprint.post("")
def create() -> Response:
    state, asked = gateway(), read_form(storage.BatchRequest)
    check_webhook(asked.webhook_url)
    once = idempotency_key()
    batch = storage.create_batch(state.store, state.settings_of(FileSettings), caller(), asked, once)
    return _shown(_made_durable(batch, repeatable=bool(once)))


@blueprint.post("/import")
def import_file() -> Response:
    request.max_content_length = MOST_UPLOAD_BYTES
    given = [name for part in (request.form, request.files) for name, _ in part.items(multi=True)]
    refuse_others("field", given, _IMPORT_FIELDS)
    return _shown(batch_from_form())


def batch_from_form() -> Batch:
    """From the current request's file, of any kind that `inferq batch` reads."""
    state, file = gateway(), request.files.get("file")
    if not file or not file.filename:
        raise invalid("file", "Choose a file first.")
    recipe = Recipe(
        model=request.form.get("model") or None,
        column=request.form.get("column") or None,
        template=form_text("template") or None,
        system=form_text("system") or None,
        max_tokens=form_int("max_tokens", "Most tokens"),
    )
    if recipe.max_tokens is not None and recipe.max_tokens < 1:
        raise invalid("max_tokens", "Most tokens must be at least 1.")
    settings = state.settings_of(FileSettings)
    batch = batch_from_upload(state.intake, settings, caller(), file.filename, file.stream, recipe)
    return _made_durable(batch, repeatable=False)


def _made_durable(batch: Batch, *, repeatable: bool) -> Batch:
    state = gateway()
    try:
        state.intake.durability.wait()
    except Refusal:
        # With an Idempotency-Key, the client's next try takes this batch up.
        if not repeatable:
            storage.cancel_batch(state.store, caller(), batch.id)
        raise
    return batch


@blueprint.get("")
def index() -> Response:
    limit = query_int("limit", 20, 100, least=1)
    page = storage.list_batches(gateway().store, caller(), limit, request.args.get("after"))
    return json_response(list_view([batch_view(each) for each in page.items], page.has_more))


@blueprint.get("/<batch_id>")
def show(batch_id: str) -> Response:
    return _shown(storage.get_batch(gateway().store, caller(), batch_id))


@blueprint.post("/<batch_id>/cancel")
def cancel(batch_id: str) -> Response:
    return _shown(storage.cancel_batch(gateway().store, caller(), batch_id))


def _shown(batch: Batch) -> Response:
    store, view = gateway().store, batch_view(batch)
    view["webhook"] = webhook_view(store, batch.id) if batch.webhook_url else None
    if not batch.ended and not lease_holder(store, CLOCK_LEASE):
        view["waiting"] = NO_CLOCK
    return json_response(view)
