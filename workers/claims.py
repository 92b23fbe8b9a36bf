"""What attempts ask of Redis, apart from writing their output.

Calls that come together share a round trip. Far from Redis, they would otherwise queue for the
process's three connections, and hold up its heartbeat.
"""

from collections.abc import Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import msgspec

from tasks.batcher import Batcher
from tasks.exchange import Commands
from tasks.records import Job, NodeInfo
from tasks.store import Store, result_of, script_call


class Claim(NamedTuple):
    job: Job
    body: bytes | None
    lines: list[bytes]


class Claims:
    """A caller may be sending for others too, so its greenlet must never be killed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._execute: Batcher[Commands, list[Any]] = Batcher(self._send)

    def claim(self, job: str, token: str, node: str) -> Claim | None:
        """None if the attempt is over."""
        reply, body, lines = self._execute(
            [
                script_call("claim", job=job, token=token, node=node),
                ("GET", self._store.key("body", job)),
                ("LRANGE", self._store.key("log", job), 0, -1),
            ]
        )
        record: Job | None = result_of(reply, Job | None)  # type: ignore[arg-type]
        return Claim(record, body, lines) if record else None

    def run(self, name: str, kind: Any, /, **args: Any) -> Any:
        return result_of(self._execute([script_call(name, **args)])[0], kind)

    def node_info(self, node: str) -> NodeInfo | None:
        (text,) = self._execute([("HGET", self._store.key("node_info"), node)])
        return msgspec.json.decode(text, type=NodeInfo) if text else None

    def _send(self, wanted: Sequence[Commands]) -> list[list[Any]]:
        replies = iter(self._store.execute(*chain.from_iterable(wanted)))
        return [list(islice(replies, len(commands))) for commands in wanted]
