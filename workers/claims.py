"""Claiming attempts. Claims that come together share a round trip, which matters far from Redis."""

from collections.abc import Sequence
from typing import NamedTuple

from tasks.batcher import Batcher
from tasks.records import Job
from tasks.store import Command, ScriptCall, Store, result_of, script_call


class Claim(NamedTuple):
    job: Job
    body: bytes | None
    lines: list[bytes]


class Claims:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._batcher = Batcher(self._send)

    def claim(self, job: str, token: str, node: str) -> Claim | None:
        """None if the attempt is over."""
        return self._batcher((job, token, node))

    def _send(self, wanted: Sequence[tuple[str, str, str]]) -> list[Claim | None]:
        store = self._store
        commands: list[Command | ScriptCall] = []
        for job, token, node in wanted:
            commands += [
                script_call("claim", job=job, token=token, node=node),
                ("GET", store.key("body", job)),
                ("LRANGE", store.key("log", job), 0, -1),
            ]
        replies = store.execute(*commands)
        jobs: list[Job | None] = [result_of(reply, Job | None) for reply in replies[::3]]  # type: ignore[arg-type]
        return [
            Claim(job, body, lines) if job else None
            for job, body, lines in zip(jobs, replies[1::3], replies[2::3], strict=True)
        ]
