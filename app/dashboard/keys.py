"""/admin/keys: API keys and what each has used."""

from collections import Counter, defaultdict

from flask import Blueprint, Response, g, request

from app.dashboard.page import action, form_struct, one_page, render_admin
from app.dashboard.signin import with_cookie
from app.gateway.access import signed_in
from app.gateway.inputs import form_int
from app.gateway.state import gateway
from app.intake.callers import ADMIN
from app.intake.steering import ALLOWABLE
from app.keys import sign_ins, storage
from app.keys.usage import USUAL_DAYS, usage_rows
from tasks.queue.models import model_names
from tasks.queue.records import DEFAULT_OWNER, PRIORITIES
from tasks.runtime.errors import Refusal

blueprint = Blueprint("keys", __name__, url_prefix="/admin/keys")

PAGE = 100
_LIMITS = {
    "requests_per_minute": "Requests a minute",
    "tokens_per_minute": "Tokens a minute",
    "concurrency": "Jobs at once",
}


@blueprint.get("")
def index() -> Response:
    return _page()


@blueprint.post("")
def create() -> Response:
    """Answers with the page itself, so that the secret is in no URL or cookie."""
    state = gateway()
    try:
        fields = {
            "name": request.form.get("name", ""),
            "models": request.form.getlist("models"),
            "highest_class": request.form.get("highest_class", PRIORITIES[0]),
            "team": request.form.get("team", "").strip() or None,
            "allowed_fields": request.form.getlist("allowed_fields"),
            **{name: form_int(name, label) for name, label in _LIMITS.items()},
        }
        key, secret = storage.create_key(state.store, form_struct(storage.KeyRequest, fields))
    except Refusal as error:
        return _page(error.status, problem=error.message)
    if signed_in() or not state.admin_key or "Authorization" in request.headers:
        return _page(201, made=key, secret=secret)
    # The first key closes the dashboard, and whoever made it must not be locked out.
    g.signed_in, g.new_session = ADMIN, sign_ins.open_session(state.store, ADMIN, state.admin_key)
    return with_cookie(_page(201, made=key, secret=secret), g.new_session)


@blueprint.post("/<key_id>/revoke")
@action("/admin/keys")
def revoke(key_id: str) -> str:
    return f"Revoked {storage.revoke_key(gateway().store, key_id).name}."


def _page(code: int = 200, **context: object) -> Response:
    store = gateway().store
    used: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for row in usage_rows(store):
        used[row.key].update(
            requests=row.requests, prompt=row.prompt_tokens, completion=row.completion_tokens
        )
    keys = sorted(storage.list_keys(store), key=lambda key: (bool(key.revoked), -key.created))
    shown, page, pages = one_page(keys, PAGE)
    response = render_admin(
        "keys.html",
        keys=shown,
        page=page,
        pages=pages,
        used=used,
        keyless=used.get(DEFAULT_OWNER),
        days=USUAL_DAYS,
        model_names=model_names(store),
        limits=_LIMITS,
        classes=PRIORITIES,
        allowable=ALLOWABLE,
        closes=not keys and not gateway().settings.admin_key,
        **context,
    )
    response.status_code = code
    return response
