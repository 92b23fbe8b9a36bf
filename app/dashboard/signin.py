"""Signing in with a key, and out."""

from flask import Blueprint, Response, request

from app.api import sessions
from app.api.access import access, check_csrf, identify, signed_in
from app.api.gateway import gateway
from app.api.settings import on_heroku
from app.dashboard.page import own_path, render, see
from tasks.errors import Refusal

blueprint = Blueprint("signin", __name__)


@blueprint.get("/signin")
@access("public")
def form() -> Response:
    return _page(200, None)


@blueprint.post("/signin")
@access("public")
def sign_in() -> Response:
    state, secret = gateway(), request.form.get("key", "").strip()
    try:
        with sessions.throttled(state.store, _client()):
            who = identify(secret)
    except Refusal as error:
        if error.status == 401:
            return _page(401, "That key is unknown or has been revoked.")
        response = _page(error.status, error.message)
        response.headers["Retry-After"] = str(int(error.retry_after or 0) + 1)
        return response
    if who.admin and not state.settings.admin_key:
        return see(_next(), "This gateway has no keys, so there is no need to sign in.")
    if _needs_admin() and not who.admin:
        response = see("/", "You are signed in. The dashboard needs the admin key.")
    else:
        response = see(_next())
    if earlier := request.cookies.get(sessions.COOKIE):
        sessions.close_session(state.store, earlier)
    response.set_cookie(
        sessions.COOKIE,
        sessions.open_session(state.store, who, secret),
        max_age=sessions.LIFETIME,
        httponly=True,
        samesite="Lax",
        secure=request.is_secure or request.headers.get("X-Forwarded-Proto") == "https",
    )
    return response


@blueprint.post("/signout")
@access("public")
def sign_out() -> Response:
    if signed_in():
        check_csrf()
        sessions.close_session(gateway().store, request.cookies[sessions.COOKIE])
    response = see("/signin", "You are signed out.")
    response.delete_cookie(sessions.COOKIE)
    return response


def _page(status: int, problem: str | None) -> Response:
    return render(
        "signin.html",
        status,
        problem=problem,
        next=_next(),
        needs_admin=_needs_admin(),
        has_admin_key=bool(gateway().settings.admin_key),
    )


def _next() -> str:
    return own_path(request.values.get("next"), "/")


def _needs_admin() -> bool:
    return bool(gateway().settings.admin_key) and _next().startswith("/admin")


def _client() -> str:
    """Heroku's router appends the address that it saw. Anywhere else the header may be made up."""
    forwarded = request.headers.get("X-Forwarded-For", "").rpartition(",")[2].strip() if on_heroku() else ""
    return forwarded or request.remote_addr or ""
