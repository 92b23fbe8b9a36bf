"""Ends the processes of an `inferq up` that was killed outright.

The keeper is a small process in a session of its own. It reads `+GROUP SIGNAL` and `-GROUP` lines from a
pipe that only `up` holds open. When the pipe closes, it ends the process groups that are still listed.
"""

import os
import signal
import subprocess
import sys
import time

from tasks.runtime.children import python_command

GRACE = 10.0  # seconds between a group's own signal and SIGKILL


def signal_group(group: int, number: int) -> bool:
    """False if the group has gone. macOS says so with EPERM when only zombies are left."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


class Keeper:
    """The side of `up`. The keeper inherits `lock`, so that the next `up` waits until it has done."""

    def __init__(self, lock: int) -> None:
        self._lock = lock
        self._groups: dict[int, int] = {}
        # The reading end stays open here too, so that a write never fails.
        self._reader, self._writer = os.pipe()
        self._process = self._start()

    def popen(self, command: list[str], env: dict[str, str], last_signal: int) -> "subprocess.Popen[bytes]":
        """Start a process in its own session, where Ctrl-C does not reach it."""
        process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            # The child lists itself, so there is no moment at which it runs unlisted.
            preexec_fn=lambda: self._list(os.getpid(), last_signal),
        )
        self._groups[process.pid] = last_signal
        return process

    def end(self, group: int) -> None:
        """Kill whatever a process that has exited left in its group, which may hold a port or a GPU."""
        signal_group(group, signal.SIGKILL)
        del self._groups[group]
        os.write(self._writer, b"-%d\n" % group)

    def revive(self) -> None:
        if self._process.poll() is not None:
            self._process = self._start()
            for group, last_signal in self._groups.items():
                self._list(group, last_signal)

    def close(self) -> None:
        os.close(self._writer)
        os.close(self._reader)
        self._process.wait()

    def _list(self, group: int, last_signal: int) -> None:
        os.write(self._writer, b"+%d %d\n" % (group, last_signal))

    def _start(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            python_command(__name__),
            stdin=self._reader,
            stdout=subprocess.DEVNULL,
            pass_fds=[self._lock],
            start_new_session=True,
        )


def main() -> None:
    # A service manager signals every process at once; `up` then does the stopping.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    groups: dict[int, int] = {}
    for line in sys.stdin:
        group, _, number = line[1:].partition(" ")
        if line[0] == "+":
            groups[int(group)] = int(number)
        else:
            groups.pop(int(group), None)

    left = [
        group for group, number in groups.items() if signal_group(group, number) and number != signal.SIGKILL
    ]
    deadline = time.monotonic() + GRACE
    while (left := [group for group in left if signal_group(group, 0)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    for gone in left:
        signal_group(gone, signal.SIGKILL)


if __name__ == "__main__":
    main()
