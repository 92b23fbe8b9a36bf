"""Whether an idle connection can still be used."""

import select
import socket

from gevent.monkey import get_original

# gevent's own goes round its loop, and costs as much as a request.
_poll = get_original("select", "poll")


def is_quiet(sock: socket.socket) -> bool:
    """An idle connection has something to read only if its peer has closed it."""
    poll = _poll()
    poll.register(sock, select.POLLIN)
    return not poll.poll(0)
