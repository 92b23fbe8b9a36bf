"""The engine that `--engine-cmd` starts, restarts and stops."""

import os
import shlex
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress

from tasks.runtime.children import python_command
from tasks.runtime.errors import SetupError
from tasks.runtime.logs import get_logger
from workers.engines.guard import STOP_GRACE

FIRST_DELAY = 0.25
LONGEST_DELAY = 30.0
STEADY_AFTER = 60.0  # a run this long resets the back-off
FAILED_STARTS = 3

log = get_logger(__name__)


class EngineProcess:
    """The command runs under a guard (guard.py), in a process group of its own.

    Ctrl-C therefore reaches only the worker, which drains before it stops the engine.
    """

    def __init__(self, command: str) -> None:
        try:
            words = shlex.split(command)
        except ValueError as error:
            raise SetupError(f"--engine-cmd cannot be read: {str(error).lower()}.") from None
        if "{port}" not in command:
            raise SetupError("--engine-cmd must hold {port}, where the engine's port goes.")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port: int = probe.getsockname()[1]
        words = [word.replace("{port}", str(self.port)) for word in words]

        # The engine has no use for the worker's secrets.
        self._env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("INFERQ_") and name not in ("REDIS_URL", "ETCD_URL")
        }
        while words and "=" in words[0] and words[0].partition("=")[0].isidentifier():
            name, _, self._env[name] = words.pop(0).partition("=")
        if not words or not shutil.which(words[0], path=self._env.get("PATH")):
            program = words[0] if words else ""
            raise SetupError(f"--engine-cmd names {program!r}, which is not a program on PATH.")
        self._words = words
        self._stopping = threading.Event()
        self._served = False
        self._failure: str | None = None
        self._guard = self._start()
        self._keeper = threading.Thread(target=self._keep, name="engine-cmd", daemon=True)
        self._keeper.start()

    def mark_serving(self) -> None:
        """The command has worked once, so from now on it is restarted however often it fails."""
        self._served = True

    def check(self) -> None:
        if self._failure:
            raise SetupError(self._failure)

    def stop(self) -> None:
        self._stopping.set()
        if self._guard.stdin:
            self._guard.stdin.close()
        self._keeper.join(STOP_GRACE + 5)

    def _start(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            python_command("workers.engines.guard", *self._words),
            stdin=subprocess.PIPE,
            env=self._env,
            start_new_session=True,
        )

    def _keep(self) -> None:
        delay, exits = FIRST_DELAY, 0
        while True:
            started = time.monotonic()
            status = self._guard.wait()
            # Whatever the engine left behind still holds its port and its GPU.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)
            if self._guard.stdin:
                self._guard.stdin.close()
            if self._stopping.is_set():
                return
            exits += 1
            if not self._served and exits >= FAILED_STARTS:
                self._failure = (
                    f"--engine-cmd: {self._words[0]} exited {exits} times before it answered, "
                    f"last with status {status}; its output says why."
                )
                return
            if time.monotonic() - started > STEADY_AFTER:
                delay = FIRST_DELAY
            log.warning("engine.exited", program=self._words[0], status=status, restart_in=delay)
            if self._stopping.wait(delay):
                return
            delay = min(delay * 2, LONGEST_DELAY)
            self._guard = self._start()
            if self._stopping.is_set() and self._guard.stdin:
                self._guard.stdin.close()
