"""The admin routes for API keys and their usage."""

from collections.abc import Iterator

from flask import Blueprint, Response, request

from app.gateway.errors import json_response
from app.gateway.inputs import read_form
from app.gateway.state import gateway
from app.keys import storage
from app.keys.usage import UsageRow, parse_day, usage_csv, usage_rows

blueprint = Blueprint("keys", __name__, url_prefix="/admin/api")


@blueprint.get("/keys")
def index() -> Response:
    keys = storage.list_keys(gateway().store)
    return json_response({"object": "list", "data": [storage.key_view(each) for each in keys]})


@blueprint.post("/keys")
def create() -> Response:
    key, secret = storage.create_key(gateway().store, read_form(storage.KeyRequest))
    response = json_response(storage.key_view(key) | {"key": secret}, 201)
    response.cache_control.no_store = True
    return response


@blueprint.delete("/keys/<key_id>")
def revoke(key_id: str) -> Response:
    return json_response(storage.key_view(storage.revoke_key(gateway().store, key_id)))


@blueprint.get("/usage")
def usage() -> Response:
    return json_response({"object": "list", "data": list(_rows())})


@blueprint.get("/usage.csv")
def usage_file() -> Response:
    headers = {"Content-Disposition": "attachment; filename=usage.csv"}
    return Response("".join(usage_csv(_rows())), headers=headers, content_type="text/csv; charset=utf-8")


def _rows() -> Iterator[UsageRow]:
    start, end = (parse_day(name, request.args.get(name)) for name in ("start", "end"))
    return usage_rows(gateway().store, start, end, request.args.get("key") or None)
