"""A request's body in Redis: one string, which is written and read in pieces if it is large."""

import secrets
from contextlib import suppress
from typing import Any

import redis

from tasks.keys import PIECE
from tasks.pieces import DRAFT_MS, Piece, cut, read_pieces, write_pieces
from tasks.store import Command, ScriptCall, Store, script_call

_WRITTEN_WHOLE, _READ_WHOLE = 8 * PIECE, 4 * PIECE


def write_body(store: Store, job_id: str, body: bytes, *, overdraw: bool) -> Command | ScriptCall:
    """Returns the last step, which goes with the job's script. Without that script the body expires."""
    if len(body) <= _WRITTEN_WHOLE and not overdraw:
        return ("SET", store.key("body", job_id), body, "NX", "PX", DRAFT_MS)
    draft = store.key("draft", secrets.token_hex(12))
    pieces = [Piece(draft, number * PIECE, data) for number, data in enumerate(cut(body))]
    try:
        # The last first, so that Redis allocates the string once.
        sum(write_pieces(store, "SETRANGE", pieces[::-1], overdraw=overdraw))
    except redis.OutOfMemoryError:
        with suppress(redis.RedisError):
            store.execute(("UNLINK", draft))
        raise
    return script_call("place_body", job=job_id, draft=draft, size=len(body))


def body_start(store: Store, job_id: str) -> list[Command]:
    """Commands that can share a round trip with others. `whole_body` takes their replies."""
    key = store.key("body", job_id)
    return [("STRLEN", key), ("GETRANGE", key, 0, _READ_WHOLE - 1)]


def whole_body(store: Store, job_id: str, replies: list[Any]) -> bytes | None:
    """None once the job's text has left Redis."""
    size, body = replies
    if size > len(body):
        key = store.key("body", job_id)
        rest = [("GETRANGE", key, at, at + PIECE - 1) for at in range(len(body), size, PIECE)]
        body = b"".join([body, *read_pieces(store, rest)])
    return body if body and len(body) == size else None
