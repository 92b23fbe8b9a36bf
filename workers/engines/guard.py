"""Runs a command until it exits or standard input closes, then ends its whole process group.

The worker holds the other end of standard input, so the engine and its own children stop even when the
worker is killed outright. The guard must lead its process group.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

STOP_GRACE = 8.0  # seconds between SIGTERM and SIGKILL
PR_SET_PDEATHSIG = 1


def _die_with_parent() -> None:
    """For when the guard is killed together with the worker."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


def main(command: list[str]) -> int:
    # A handler rather than SIG_IGN, which the engine would inherit.
    signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        engine = subprocess.Popen(command, stdin=subprocess.DEVNULL, preexec_fn=_die_with_parent)
    except OSError as error:
        print(f"Cannot start {command[0]}: {error.strerror}.", file=sys.stderr)
        return 127

    orphaned = threading.Event()

    def watch() -> None:
        os.read(0, 1)
        orphaned.set()
        os.killpg(0, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            engine.wait(STOP_GRACE)
        os.killpg(0, signal.SIGKILL)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    status = engine.wait()
    if orphaned.is_set():
        watcher.join()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
