"""Creating, listing and revoking API keys."""

import secrets
from typing import Annotated

import msgspec

from app.batches.storage import cancel_batches_of
from app.intake.bodies import invalid
from app.intake.steering import ALLOWABLE
from tasks.queue.apikeys import ApiKey, key_digest
from tasks.queue.models import check_name
from tasks.queue.records import Limits, Priority
from tasks.redis.store import Store
from tasks.runtime.errors import Refusal

MOST_KEYS = 10_000
MOST_MODELS = 100
LARGEST_LIMIT = 10**12


class KeyRequest(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    models: Annotated[list[str], msgspec.Meta(max_length=MOST_MODELS)] = []  # none: all
    highest_class: Priority = "interactive"
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    concurrency: int | None = None
    team: str | None = None
    allowed_fields: list[str] = []


class KeyView(KeyRequest, kw_only=True, tag_field="object", tag="key", forbid_unknown_fields=False):
    """`key` is the secret, which is shown only when the key is made."""

    id: str
    created_at: int
    revoked_at: int | None
    key: str | msgspec.UnsetType = msgspec.UNSET


def create_key(store: Store, asked: KeyRequest) -> tuple[ApiKey, str]:
    """The key and its secret, which is not stored and cannot be had again."""
    for name in ("requests_per_minute", "tokens_per_minute", "concurrency"):
        if (limit := getattr(asked, name)) is not None and not 1 <= limit <= LARGEST_LIMIT:
            raise invalid(name, f"`{name}` must be from 1 to {LARGEST_LIMIT}; leave it out for no limit.")
    if unknown := [name for name in asked.allowed_fields if name not in ALLOWABLE]:
        text = f"{unknown[0][:100]!r} needs no allowing. The fields that do: {', '.join(ALLOWABLE)}."
        raise invalid("allowed_fields", text)
    team = None if asked.team is None else check_name(asked.team.strip(), "team")
    if store.redis.hlen(store.key("keys")) >= MOST_KEYS:
        raise Refusal(400, "too_many_keys", f"There may be {MOST_KEYS} keys at most, revoked ones included.")
    limits = Limits(
        requests=asked.requests_per_minute, tokens=asked.tokens_per_minute, concurrency=asked.concurrency
    )
    key = ApiKey(
        id="key" + secrets.token_hex(6),
        name=check_name(asked.name.strip(), "name"),
        created=store.now(),
        models=[check_name(each, "models") for each in dict.fromkeys(asked.models)],
        highest=asked.highest_class,
        limits=None if limits == Limits() else limits,
        team=team,
        allowed_fields=sorted(set(asked.allowed_fields)),
        cache_secret=_cache_secret(store, team),
    )
    secret = "sk-inferq-" + secrets.token_hex(24)
    store.execute(("HSET", store.key("keys"), key_digest(secret), msgspec.json.encode(key)))
    return key, secret


def list_keys(store: Store) -> list[ApiKey]:
    """Oldest first, revoked ones too."""
    return sorted(_by_digest(store).values(), key=lambda key: (key.created, key.id))


def named_key(store: Store, name: str) -> ApiKey:
    """By its id, or by a name that only one has."""
    return _find(store, name)[1]


def revoke_key(store: Store, name: str) -> ApiKey:
    """Its batches are cancelled. Its record stays, for the usage and so that the gateway stays closed."""
    digest, key = _find(store, name)
    if not key.revoked:
        key.revoked = store.now()
        store.execute(("HSET", store.key("keys"), digest, msgspec.json.encode(key)))
    cancel_batches_of(store, key.id)
    return key


def key_view(key: ApiKey, secret: str | None = None) -> KeyView:
    limits = key.limits or Limits()
    return KeyView(
        id=key.id,
        name=key.name,
        created_at=key.created // 1000,
        revoked_at=key.revoked and key.revoked // 1000,
        models=key.models,
        highest_class=key.highest,
        requests_per_minute=limits.requests,
        tokens_per_minute=limits.tokens,
        concurrency=limits.concurrency,
        team=key.team,
        allowed_fields=key.allowed_fields,
        key=secret or msgspec.UNSET,
    )


def _cache_secret(store: Store, team: str | None) -> str:
    fresh, teams = secrets.token_hex(16), store.key("teams")
    if team is None:
        return fresh
    kept: bytes = store.execute(("HSETNX", teams, team, fresh), ("HGET", teams, team))[1]
    return kept.decode()


def _by_digest(store: Store) -> dict[bytes, ApiKey]:
    stored = store.redis.hscan_iter(store.key("keys"), count=500)
    return {digest: msgspec.json.decode(text, type=ApiKey) for digest, text in stored}


def _find(store: Store, name: str) -> tuple[bytes, ApiKey]:
    keys = _by_digest(store).items()
    named = [(digest, key) for digest, key in keys if key.name == name]
    found = (
        [(digest, key) for digest, key in keys if key.id == name]
        or [(digest, key) for digest, key in named if not key.revoked]
        or named[:1]
    )
    if len(found) > 1:
        ids = ", ".join(sorted(key.id for _, key in found)[:10])
        raise Refusal(400, "ambiguous_key", f"Several keys have that name. Give one's id: {ids}.")
    if not found:
        # The name is not repeated, in case it is a secret.
        raise Refusal(404, "key_not_found", "No key has that id or name.")
    return found[0]
