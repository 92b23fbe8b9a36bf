"""Signed-in browsers. The cookie is a random token, which any gateway can look up.

session:HASH      string  by the token's SHA-256: an API key's digest, or a proof of the admin key; expires
sessions:OWNER    list    a key's newest sessions; expires
sign_ins:CLIENT   set     an address's failed tries; expires
"""

import hmac
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from app.intake.callers import ADMIN, Caller
from tasks.apikeys import find_key, key_digest
from tasks.errors import Refusal
from tasks.store import Store, ms

COOKIE = "inferq_session"
LIFETIME = 7 * 86400
MOST_SESSIONS = 100
MOST_TRIES, TRIES_WINDOW = 10, 300


def open_session(store: Store, who: Caller, secret: str) -> str:
    """The cookie's value for someone who has just shown `secret`."""
    token = secrets.token_urlsafe(32)
    proof = _admin_proof(token, secret) if who.admin else key_digest(secret)
    store.run(
        "open_session",
        id=key_digest(token),
        owner=who.owner,
        proof=proof,
        ttl=ms(LIFETIME),
        most=MOST_SESSIONS,
    )
    return token


def find_session(store: Store, token: str, admin_key: str | None) -> Caller | None:
    """None once the session has ended, or its key has been revoked or changed."""
    stored = store.execute(("GET", store.key("session", key_digest(token))))[0]
    if stored is None:
        return None
    if admin_key and hmac.compare_digest(stored, _admin_proof(token, admin_key).encode()):
        return ADMIN
    key, _ = find_key(store, stored.decode())
    return Caller(key) if key else None


def close_session(store: Store, token: str) -> None:
    store.execute(("DEL", store.key("session", key_digest(token))))


def csrf_token(token: str) -> str:
    return _derive(token, "csrf")


@contextmanager
def throttled(store: Store, client: str) -> Iterator[None]:
    """Counts against the client unless the block succeeds. Counting first keeps parallel tries in bounds."""
    attempt = {
        "client": key_digest(client)[:16],
        "attempt": secrets.token_hex(6),
        "window": ms(TRIES_WINDOW),
        "most": MOST_TRIES,
    }
    if wait := store.run("try_sign_in", int, **attempt):
        text = f"Too many wrong keys from this address. Try again in {wait // 1000 + 1} seconds."
        raise Refusal(429, "too_many_tries", text, retry_after=wait / 1000)
    yield
    store.run("try_sign_in", good=True, **attempt)


def _admin_proof(token: str, admin_key: str) -> str:
    """Keyed by the token, which Redis never sees, so a copy of Redis is no help in guessing the admin key."""
    return _derive(token, "admin:" + admin_key)


def _derive(token: str, purpose: str) -> str:
    return hmac.new(token.encode(), purpose.encode(), "sha256").hexdigest()
