"""The body of a translated job: a chat request, after one field that only gateways read.

{"inferq_dialect": {"echo": what its answer repeats, "input": the items of a stored response}, "model": ...}
"""

import msgspec
import redis

from tasks.engine import Json
from tasks.queue.jobs import get_body
from tasks.queue.log_pages import TextGone
from tasks.queue.records import Job
from tasks.redis.store import Store

HEAD = "inferq_dialect"
_BEFORE_ECHO = len(f'{{"{HEAD}":{{"echo":')


class Head(msgspec.Struct):
    echo: Json
    input: list[Json] | None = None


class _Body(msgspec.Struct, rename={"head": HEAD}):
    head: Head


def with_head(chat: Json, head: Head) -> Json:
    return {HEAD: head} | without_head(chat)


def without_head(body: Json) -> Json:
    return {name: value for name, value in body.items() if name != HEAD}


def head_of(raw: bytes) -> Head:
    return msgspec.json.decode(raw, type=_Body).head


def read_echo(store: Store, job: Job) -> Json:
    """Without reading the prompt. Raises TextGone."""
    if not (job.dialect and job.dialect.echo_size):
        return {}
    end = _BEFORE_ECHO + job.dialect.echo_size
    try:
        (start,) = store.execute_bulk(("GETRANGE", store.key("body", job.id), 0, end - 1))
    except redis.ResponseError as error:
        if "WRONGTYPE" not in str(error):
            raise
        start = get_body(store, job.id)  # a large one is kept in pieces
    if not start:
        raise TextGone
    return msgspec.json.decode(start[_BEFORE_ECHO:end], type=Json)
