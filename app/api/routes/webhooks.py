"""The caller's webhook secret, and the check of a `webhook_url` that is sent."""

from msgspec import Struct

from app.api.routing import Routes
from app.gateway.access import caller
from app.gateway.state import gateway
from app.webhooks.destinations import check_url
from app.webhooks.settings import DestinationSettings
from app.webhooks.storage import secret_of

routes = Routes("webhooks", "Jobs", "/v1/webhooks")


class WebhookSecret(Struct, tag_field="object", tag="webhook_secret"):
    secret: str


@routes.get("/secret", secret=True)
def show_secret() -> WebhookSecret:
    """Show the secret that signs the key's webhooks."""
    caller().check_known()
    return WebhookSecret(secret_of(gateway().store, caller().owner))


@routes.post("/secret", secret=True)
def replace_secret() -> WebhookSecret:
    """Replace the secret that signs the key's webhooks."""
    caller().check_known()
    return WebhookSecret(secret_of(gateway().store, caller().owner, replace=True))


def check_webhook(url: str | None) -> None:
    if url is not None:
        check_url(url, gateway().settings_of(DestinationSettings).networks())
