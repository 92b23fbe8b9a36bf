"""Long work on a file takes turns with the other requests of its web process."""

import time


def give_way() -> None:
    """gevent switches only when a socket must wait, which a fast client and a fast Redis never cause."""
    time.sleep(0.0001)
