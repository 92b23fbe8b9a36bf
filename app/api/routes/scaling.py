"""/admin/api: models, aliases, policies and scaling. A name may hold slashes, so it always comes last."""

import msgspec
from flask import Blueprint, Response, request

from app.gateway.errors import json_response
from app.gateway.inputs import query_int, read_form
from app.gateway.state import gateway
from app.scaling import models, storage
from app.scaling.declaration import ModelSpec, check_spec
from app.scaling.status import describe, describe_models, overview
from tasks.engine import Role
from tasks.queue.models import list_aliases, set_alias
from tasks.redis.layout import Policy
from tasks.runtime.errors import Refusal

blueprint = Blueprint("scaling_api", __name__, url_prefix="/admin/api")


class AliasRequest(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    percent: float = 100


class PolicyRequest(msgspec.Struct, forbid_unknown_fields=True):
    policy: Policy | None
    role: Role = "mixed"


class CountsRequest(msgspec.Struct, forbid_unknown_fields=True):
    counts: dict[Role, int]


@blueprint.get("/models")
def list_models() -> Response:
    """List the known models, with their declarations and policies."""
    return json_response({"data": describe_models(gateway().store)})


@blueprint.put("/models/<path:model>")
def declare_model(model: str) -> Response:
    """Declare a model, or replace its declaration."""
    spec = check_spec(read_form(ModelSpec))
    if spec.engine_cmd and not gateway().settings.admin_key:
        # Every user of this machine can reach a gateway without a key, and the scaler would run the command.
        text = "An engine command is accepted only by a gateway with an admin key. Use `inferq models add`."
        raise Refusal(403, "admin_key_required", text, param="engine_cmd")
    return json_response({"id": model, "declaration": describe(models.declare(gateway().store, model, spec))})


@blueprint.delete("/models/<path:model>")
def remove_model(model: str) -> Response:
    """Withdraw a model, and drain the workers that the scaler started for it."""
    return json_response({"id": model, "message": models.remove(gateway().store, model)})


@blueprint.get("/aliases")
def aliases() -> Response:
    """List the aliases."""
    found = list_aliases(gateway().store)
    return json_response(
        {"data": [{"name": name, **msgspec.structs.asdict(each)} for name, each in found.items()]}
    )


@blueprint.put("/aliases/<path:name>")
def point_alias(name: str) -> Response:
    """Point a public name at a model, wholly or for a percentage of requests."""
    form = read_form(AliasRequest)
    alias = set_alias(gateway().store, name, form.model, form.percent)
    return json_response({"name": name, **msgspec.structs.asdict(alias)})


@blueprint.delete("/aliases/<path:name>")
def remove_alias(name: str) -> Response:
    """Remove an alias."""
    models.drop_alias(gateway().store, name)
    return json_response({"name": name, "deleted": True})


@blueprint.put("/policies/<path:model>")
def choose_policy(model: str) -> Response:
    """Set a model's routing policy; null returns to the default."""
    form = read_form(PolicyRequest)
    return json_response(
        {"id": model, "policies": models.choose_policy(gateway().store, model, form.policy, form.role)}
    )


@blueprint.get("/scaling")
def scaling() -> Response:
    """Show each pool's desired and actual workers."""
    return json_response(overview(gateway().store))


@blueprint.put("/scaling/<path:model>")
def set_counts(model: str) -> Response:
    """Set a model's worker counts by hand. The clock publishes them."""
    store = gateway().store
    models.pin(store, model, read_form(CountsRequest).counts)
    return json_response({"id": model, "counts": storage.pins(store, model)}, 202)


@blueprint.delete("/scaling/<path:model>")
def release_counts(model: str) -> Response:
    """Give a model's counts back to the planner."""
    models.unpin(gateway().store, model)
    return json_response({"id": model, "counts": {}}, 202)


@blueprint.get("/decisions")
def decisions() -> Response:
    """List scaling decisions with their inputs and reasons, newest first."""
    limit = query_int("limit", 50, storage.KEPT_DECISIONS, least=1)
    return json_response({"data": storage.decisions(gateway().store, request.args.get("model"), limit)})
