"""Keeps work on a large value from taking a whole core, which the other requests would have to wait for."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Ordinary prompts, images included, move at full speed.
_FREE_BYTES = 4 << 20
_STEP = 512 << 10
# Past that, a transfer rests so many times as long as it has worked.
_TIMES_THE_WORK, _LONGEST_REST = 3, 0.02
_NICE = 10


def let_others_run() -> None:
    """Unlike a sleep of 0, this has gevent look at its sockets."""
    time.sleep(1e-6)


def lower_priority() -> None:
    """Has this process give way to the others on its machine."""
    os.nice(_NICE)
    # Linux may first share the CPU equally between sessions, and then only a session's own niceness counts.
    with suppress(OSError):
        os.setsid()
        Path("/proc/self/autogroup").write_text(str(_NICE))


class Pacer:
    """For one transfer. It goes by CPU time, so one that waits for a slow link is hardly slowed."""

    def __init__(self) -> None:
        self._moved, self._worked = 0, time.process_time()

    def moved(self, size: int) -> None:
        before, self._moved = self._moved, self._moved + size
        if self._moved // _STEP == before // _STEP:
            return
        if self._moved > _FREE_BYTES:
            time.sleep(min(_TIMES_THE_WORK * (time.process_time() - self._worked), _LONGEST_REST))
        else:
            let_others_run()
        self._worked = time.process_time()


def paced(data: bytes | memoryview) -> Iterator[memoryview]:
    view, pacer = memoryview(data), Pacer()
    for at in range(0, len(view), _STEP):
        yield (step := view[at : at + _STEP])
        pacer.moved(len(step))
