"""API keys, which are stored only as hashes."""

import hashlib

import msgspec

from tasks.queue.records import Limits, Priority, Record
from tasks.redis.store import Store
from tasks.runtime.errors import Refusal


class ApiKey(Record):
    id: str  # letters and digits; the owner of its jobs
    name: str
    created: int
    models: list[str] = []  # none: all
    highest: Priority = "interactive"
    limits: Limits | None = None
    revoked: int | None = None
    team: str | None = None  # its keys share a prefix cache
    cache_secret: str = ""  # from which its cache salts are made; a team's keys have the same
    allowed_fields: list[str] = []  # of those that steer an engine


def key_digest(secret: str) -> str:
    """Keys are long and random, so a plain hash is enough."""
    return hashlib.sha256(secret.encode()).hexdigest()


def bad_key(digest: str) -> Refusal:
    if digest != key_digest(""):
        return Refusal(401, "invalid_api_key", "The API key is unknown or has been revoked.")
    return Refusal(401, "missing_api_key", "Send an API key, as `Authorization: Bearer KEY` or `x-api-key`.")


def find_key(store: Store, digest: str) -> tuple[ApiKey | None, bool]:
    """The key, unless it is unknown or revoked; and whether any key was ever made."""
    text, any_exists = store.execute(("HGET", store.key("keys"), digest), ("EXISTS", store.key("keys")))
    key = msgspec.json.decode(text, type=ApiKey) if text else None
    return (key if key and not key.revoked else None), bool(any_exists)
