"""A request's body in Redis: a string, or a hash of pieces if one value of its size would stall Redis."""

import io
import secrets
from contextlib import suppress

import redis

from tasks.redis.layout import PIECE
from tasks.redis.pieces import DRAFT_MS, Piece, cut, read_pieces, write_pieces
from tasks.redis.store import Command, ScriptCall, Store, script_call

_LARGEST_STRING = 8 * PIECE


def write_body(store: Store, job_id: str, body: bytes, *, overdraw: bool) -> Command | ScriptCall:
    """Returns the last step, which goes with the job's script. Without that script the body expires."""
    if len(body) <= _LARGEST_STRING and not overdraw:
        return ("SET", store.key("body", job_id), body, "NX", "PX", DRAFT_MS)
    draft = store.key("draft", secrets.token_hex(12))
    pieces = [Piece(draft, number, data) for number, data in enumerate(cut(body))]
    try:
        sum(write_pieces(store, "HSET", pieces, overdraw=overdraw))
    except redis.OutOfMemoryError:
        with suppress(redis.RedisError):
            store.execute(("UNLINK", draft))
        raise
    return script_call("place_body", job=job_id, draft=draft, pieces=len(pieces))


def body_start(store: Store, job_id: str) -> Command:
    """A command that can share a round trip with others. `whole_body` takes its reply."""
    return ("MGET", store.key("body", job_id))  # unlike GET, it takes a hash for no value


def whole_body(store: Store, job_id: str, reply: list[bytes | None]) -> bytes | None:
    """None once the job's text has left Redis."""
    if reply[0]:
        return reply[0]
    key = store.key("body", job_id)
    (count,) = store.execute(("HLEN", key))
    # Filled as the pieces come: joining them at the end would be one long pause.
    body = io.BytesIO(bytes(count * PIECE))
    for piece in read_pieces(store, [("HGET", key, number) for number in range(count)]):
        if piece is None:
            return None
        body.write(piece)
    body.truncate()
    return body.getvalue() or None
