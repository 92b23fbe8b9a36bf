"""/openapi.json: the app's routes, as app/api/spec describes them."""

import inspect
import re
from collections.abc import Callable, Iterator
from functools import cache
from importlib.metadata import version
from typing import Any

import msgspec
from flask import Blueprint, Flask, Response, current_app
from werkzeug.routing import Rule

from app.api.spec.operations import GROUPS, Operation
from app.api.spec.shapes import Error
from app.gateway.access import PAGES, access, level_of
from app.gateway.errors import json_response
from tasks.engine import Json

blueprint = Blueprint("openapi", __name__)

_REFERENCE = "#/components/schemas/{name}"
_TEXT = {"type": "string"}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}

Schema = Callable[[Any], Json]


@blueprint.get("/openapi.json")
@access("key")
def openapi() -> Response:
    """Get this description."""
    return json_response(_document(current_app._get_current_object()))  # type: ignore[attr-defined]


def routes(app: Flask) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Each "METHOD /path/{name}" that is not a page, with its view."""
    for rule in app.url_map.iter_rules():
        if rule.endpoint.partition(".")[0] != PAGES:
            for method in sorted((rule.methods or set()) - {"HEAD", "OPTIONS"}):
                yield route_name(method, rule), app.view_functions[rule.endpoint]


def route_name(method: str, rule: Rule) -> str:
    return method + " " + re.sub(r"<(?:\w+:)?(\w+)>", r"{\1}", rule.rule)


@cache
def _document(app: Flask) -> Json:
    operations = [each for group in GROUPS.values() for each in group.values()]
    used = (kind for each in operations for kind in (each.reply, each.body, *each.query.values()))
    kinds = [Error, *filter(None, used)]
    schemas, components = msgspec.json.schema_components(kinds, ref_template=_REFERENCE)
    views, paths = dict(routes(app)), dict[str, Json]()
    for tag, group in GROUPS.items():
        for route, operation in group.items():
            described = _describe(route, operation, views[route], lambda kind: schemas[kinds.index(kind)])
            method, path = route.split()
            paths.setdefault(path, {})[method.lower()] = {"tags": [tag], **described}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "inferq",
            "version": version("inferq"),
            "description": "A task queue for LLM inference behind an OpenAI-compatible API.",
        },
        "tags": [{"name": tag} for tag in GROUPS],
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": _KEYS},
    }


def _describe(route: str, operation: Operation, view: Callable[..., Any], schema: Schema) -> Json:
    level = level_of(view, route.split()[1])
    content = {"application/json": {"schema": schema(operation.reply)}} if operation.reply else {}
    if operation.media:
        content[operation.media] = {}
    refusal = {
        "description": "Refused or failed.",
        "content": {"application/json": {"schema": schema(Error)}},
    }
    described: Json = {
        "operationId": re.sub(r"\W+", "_", route.lower()).strip("_"),
        "summary": operation.summary or (inspect.getdoc(view) or "").partition("\n")[0],
        "parameters": list(_parameters(route, operation, schema)),
        "responses": {
            str(status): {"description": "Done.", "content": content} for status in operation.statuses
        }
        | {"4XX": refusal, "5XX": refusal},
        "security": [] if level == "public" else [{name: []} for name in _KEYS],
    }
    if level == "admin":
        described["description"] = "Needs the admin key."
    if operation.upload:
        form = {"multipart/form-data": {"schema": operation.upload}}
        described["requestBody"] = {"required": True, "content": form}
    elif operation.body:
        body = {"application/json": {"schema": schema(operation.body)}}
        described["requestBody"] = {"required": True, "content": body}
    return described


def _parameters(route: str, operation: Operation, schema: Schema) -> Iterator[Json]:
    for name in re.findall(r"\{(\w+)\}", route):
        yield {"name": name, "in": "path", "required": True, "schema": _TEXT | {"minLength": 1}}
    for name, kind in operation.query.items():
        yield {"name": name, "in": "query", "required": name in operation.required, "schema": schema(kind)}
    if operation.idempotent:
        yield {"name": "Idempotency-Key", "in": "header", "schema": _TEXT | {"maxLength": 255}}
