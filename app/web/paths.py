"""From the path that a client sent to a route's: past the URL prefix, and past a slip in its base URL."""

import re
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from flask import Flask, request
from werkzeug.exceptions import NotFound
from werkzeug.routing import PathConverter

from tasks.runtime.errors import Refusal, SetupError

# What a base URL leaves before a route's name: "/v1/", but also "/", "/v1/v1/" or "/v1//".
_BASE = re.compile(r"(?:/+v1(?=/|\Z))*/*")


class AnyPath(PathConverter):
    """Werkzeug's takes no slash at its start, which the name of a model from a folder has."""

    regex = ".+?"
    part_isolating = False


class PathMender:
    """Goes around an app that has all its routes."""

    def __init__(self, app: Flask, prefix: str) -> None:
        self._app, self._prefix = app.wsgi_app, prefix
        self._own_names, self._api_names = _names(app, "/"), _names(app, "/v1/")

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = environ["PATH_INFO"]
        # A proxy may have stripped the prefix, or not.
        if f"{path}/".startswith(f"{self._prefix}/"):
            path = path.removeprefix(self._prefix)
        environ["SCRIPT_NAME"] = self._prefix
        environ["PATH_INFO"] = self._mended(path, environ.get("HTTP_ACCEPT", ""))
        return self._app(environ, start_response)

    def _mended(self, path: str, accept: str) -> str:
        rest = _BASE.sub("", path, count=1)
        name = rest.partition("/")[0]
        # /jobs and /batches are also pages, which no SDK asks for.
        is_own = name in self._own_names and not accept.startswith("application/json")
        if path.lstrip("/") != rest or (name in self._api_names and not is_own):
            return f"/v1/{rest}"
        return path or "/"


def check_prefix(app: Flask, prefix: str) -> None:
    if (name := prefix.split("/")[1]) in _names(app, "/") or prefix.endswith("/v1"):
        taken = "/v1" if prefix.endswith("/v1") else f"/{name}"
        raise SetupError(f"--url-prefix {prefix} would be mistaken for inferq's own {taken}: choose another.")


def explain_unknown_path() -> None:
    if isinstance(request.routing_exception, NotFound):
        root = request.script_root
        raise Refusal(
            404,
            "not_found",
            f"There is no route {request.method} {request.path[:200]}. The base URL is the gateway's address"
            f" followed by {root}/v1, and {root}/openapi.json lists the routes."
            + ("" if root else " A gateway that is served under a path needs --url-prefix."),
        )


def _names(app: Flask, under: str) -> set[str]:
    rules = (rule.rule for rule in app.url_map.iter_rules())
    return {rule.removeprefix(under).partition("/")[0] for rule in rules if rule.startswith(under)}
