"""/admin/scaling and /admin/models."""

from flask import Blueprint, Response, request

from app.dashboard.page import action, form_struct, render_admin
from app.fleet.changes import POLICIES, PolicyRequest
from app.gateway.inputs import form_int
from app.gateway.state import gateway
from app.scaling import models, storage
from app.scaling.status import overview
from tasks.queue.models import list_aliases
from tasks.queue.records import ROLES

blueprint = Blueprint("scaling", __name__, url_prefix="/admin")


@blueprint.get("/scaling")
def scaling() -> Response:
    store = gateway().store
    return render_admin(
        "scaling.html", scaling=overview(store), decisions=storage.decisions(store), roles=ROLES
    )


@blueprint.post("/scaling")
@action("/admin/scaling")
def override() -> str:
    store, model = gateway().store, request.form.get("model", "")
    if request.form.get("do") == "release":
        models.unpin(store, model)
        return f"The planner sizes {model} again."
    counts = {role: count for role in ROLES if (count := form_int(role, f"The {role} count")) is not None}
    models.pin(store, model, counts)
    return f"{model} is set to {', '.join(f'{count} {role}' for role, count in counts.items())}."


@blueprint.get("/models")
def list_models() -> Response:
    aliases = list_aliases(gateway().store)
    return render_admin("models.html", policies=POLICIES, aliases=aliases, roles=ROLES)


@blueprint.post("/models")
@action("/admin/models")
def choose_policy() -> str:
    model = request.form.get("model", "")
    asked = form_struct(
        PolicyRequest,
        {"policy": request.form.get("policy") or None, "role": request.form.get("role", "mixed")},
    )
    in_force = models.choose_policy(gateway().store, model, asked.policy, asked.role)
    return f"The {asked.role} nodes of {model} are now chosen by {in_force[asked.role]}."
