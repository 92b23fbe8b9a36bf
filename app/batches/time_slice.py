"""Long work on a file takes turns: with other requests in a web process, with other batches in a runner."""

import time

_TURN_SECONDS = 0.05


class TimeSlice:
    """Counted in CPU time, so that a distant Redis does not leave a turn with nothing done."""

    def __init__(self) -> None:
        self._end = time.thread_time() + _TURN_SECONDS

    @property
    def over(self) -> bool:
        return time.thread_time() > self._end


def give_way() -> None:
    """gevent switches only when a socket must wait, which a fast client and a fast Redis never cause."""
    time.sleep(0.0001)
