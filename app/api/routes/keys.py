"""The admin routes for API keys and their usage."""

from datetime import date

from flask import Response

from app.api.routing import Routes
from app.api.views import Listing
from app.gateway.state import gateway
from app.keys import storage
from app.keys.storage import KeyRequest, KeyView, key_view
from app.keys.usage import UsageRow, usage_csv, usage_rows

routes = Routes("keys", "Keys", "/admin/api")


@routes.get("/keys")
def index() -> Listing[KeyView]:
    """List the API keys."""
    return Listing([key_view(each) for each in storage.list_keys(gateway().store)])


@routes.post("/keys", statuses=(201,), secret=True)
def create(body: KeyRequest) -> KeyView:
    """Make a key."""
    return key_view(*storage.create_key(gateway().store, body))


@routes.delete("/keys/<key_id>")
def revoke(key_id: str) -> KeyView:
    """Revoke a key, and cancel its batches."""
    return key_view(storage.revoke_key(gateway().store, key_id))


@routes.get("/usage")
def usage(start: date | None = None, end: date | None = None, key: str | None = None) -> Listing[UsageRow]:
    """Show usage by day, key and model."""
    return Listing(list(usage_rows(gateway().store, start, end, key)))


@routes.get("/usage.csv", media="text/csv")
def usage_file(start: date | None = None, end: date | None = None, key: str | None = None) -> Response:
    """Download the usage as a table."""
    text = "".join(usage_csv(usage_rows(gateway().store, start, end, key)))
    headers = {"Content-Disposition": "attachment; filename=usage.csv"}
    return Response(text, headers=headers, content_type="text/csv; charset=utf-8")
