"""Lets the web pages of `--cors-origin` call the API. A browser's cookie never counts for them."""

from flask import Flask, Response, request
from werkzeug.datastructures import HeaderSet

from app.gateway.access import from_invited_page, is_api
from tasks.runtime.errors import Refusal

_PREFLIGHT_LIFETIME = 3600


def allow_cors(app: Flask) -> None:
    """Call it before the guard is added: a preflight carries no key."""
    app.before_request(_answer_preflight)
    app.after_request(_let_page_read)


def _answer_preflight() -> Response | None:
    if request.method != "OPTIONS" or not request.access_control_request_method or not is_api():
        return None
    if not from_invited_page():
        text = f"Pages of {str(request.origin)[:100]!r} may not call this gateway."
        raise Refusal(403, "foreign_origin", f"{text} Allow them with --cors-origin.")
    response = Response(status=204)
    response.access_control_allow_methods = HeaderSet(["GET", "POST", "PUT", "DELETE"])
    # Each release of an SDK adds headers of its own, and "*" would not cover Authorization.
    response.access_control_allow_headers = request.access_control_request_headers or HeaderSet()
    response.access_control_max_age = _PREFLIGHT_LIFETIME
    return response


def _let_page_read(response: Response) -> Response:
    response.vary.add("Origin")
    if from_invited_page():
        response.access_control_allow_origin = request.origin
        response.headers["Access-Control-Expose-Headers"] = "*"
    return response
