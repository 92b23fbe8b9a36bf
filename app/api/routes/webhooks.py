"""The caller's webhook secret, and the check of a `webhook_url` that is sent."""

from flask import Blueprint, Response, request

from app.gateway.access import caller
from app.gateway.errors import json_response
from app.gateway.state import gateway
from app.webhooks.destinations import check_url
from app.webhooks.settings import DestinationSettings
from app.webhooks.storage import secret_of

blueprint = Blueprint("webhooks", __name__, url_prefix="/v1/webhooks")


@blueprint.route("/secret", methods=["GET", "POST"])
def secret() -> Response:
    """A POST replaces it."""
    caller().check_known()
    found = secret_of(gateway().store, caller().owner, replace=request.method == "POST")
    response = json_response({"object": "webhook_secret", "secret": found})
    response.cache_control.no_store = True
    return response


def check_webhook(url: str | None) -> None:
    if url is not None:
        check_url(url, gateway().settings_of(DestinationSettings).networks())
