"""Packs the logs of ended jobs, which as lists take about twenty times their text.

Any worker packs any job's log, so it does not matter how the job ended or whether its own worker lives.
"""

import secrets

import gevent
from gevent.event import Event

from tasks.queue.eventlog import pack_blocks
from tasks.queue.log_pages import read_logs
from tasks.queue.records import Job
from tasks.redis.pieces import Piece, write_pieces
from tasks.redis.store import Store, script_call
from tasks.runtime.errors import SetupError
from tasks.runtime.logs import get_logger

log = get_logger(__name__)

_LOOK_EVERY = 0.5
_AT_A_TIME = 16
# gevent switches only when something waits, so packing gives way after so many blocks.
_BLOCKS_A_TURN, _GIVE_WAY = 4, 0.0001


def pack_for_ever(store: Store, soon: Event) -> None:
    """`soon` is set when a long log is known to be waiting."""
    while True:
        soon.clear()
        try:
            while jobs := store.run("take_unpacked", list[Job] | None, most=_AT_A_TIME):
                pack(store, jobs)
                if len(jobs) < _AT_A_TIME:
                    break
        except SetupError:
            return  # the heartbeat meets it too, and ends the worker
        except Exception as error:
            if not store.away:
                log.error("packing.failed", error=str(error))
        soon.wait(_LOOK_EVERY)


def pack(store: Store, jobs: list[Job]) -> None:
    pieces: list[Piece] = []
    swaps = []
    for job, lines in read_logs(store, jobs):
        draft = store.key("draft", secrets.token_hex(12))
        blocks = _blocks(draft, lines or [])
        pieces += blocks
        size = sum(len(each.data) for each in blocks)
        swaps.append(
            script_call(
                "pack",
                job=job.id,
                tail=job.tail,
                draft=draft if blocks else None,
                blocks=len(blocks),
                size=size,
            )
        )
    sum(write_pieces(store, "ZADD", pieces, overdraw=True))
    store.execute(*swaps)


def _blocks(draft: str, lines: list[bytes]) -> list[Piece]:
    """None for a damaged log, which stays as it is so that its readers notice."""
    blocks = []
    try:
        for end, block in pack_blocks(lines):
            blocks.append(Piece(draft, end, block))
            if len(blocks) % _BLOCKS_A_TURN == 0:
                gevent.sleep(_GIVE_WAY)
    except ValueError:
        return []
    return blocks
