"""Child processes: starting one, restarting it with back-off, stopping it, and leaving no orphan."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field

from tasks.runtime.logs import get_logger

log = get_logger(__name__)

TICK = 0.1  # seconds between two looks at a child
FIRST_DELAY, LONGEST_DELAY = 0.25, 30.0
STEADY_AFTER = 30.0  # a run this long resets the delay
CANNOT_START = 127  # the status that a shell gives
_OUTPUT_WAIT = 10.0  # seconds for which a child's own children may keep its output open

# A parent that is killed outright can stop nothing, so each child has a guard: a shell that reads a pipe
# which only the parent holds open. When the pipe closes, it sends SIGTERM, and $1 tenths of a second later
# SIGKILL. It is no Python process, so it starts at once and outlives a `pkill python`. It ignores
# the signals that a terminal or a service manager sends to every process: the parent then does the stopping.
_GUARD = """
trap '' HUP INT TERM
read -r target || exit
read -r never
left=$1
kill -s TERM -- "$target" || exit
while [ "$left" -gt 0 ]; do
    kill -s 0 -- "$target" || exit
    sleep 0.1
    left=$((left - 1))
done
kill -s KILL -- "$target"
"""


def python_command(module: str, *args: str) -> list[str]:
    """`-P` keeps the working folder off the path, where a user's `app.py` or `tasks/` would shadow ours."""
    return [sys.executable, "-P", "-m", module, *args]


def inferq_command(*args: str) -> list[str]:
    return python_command("app.cli", *args)


@dataclass(eq=False)
class Child:
    """Its owner calls `tend` every so often, or has `keep_running` do that in a thread.

    A subclass reads the output in `follow`, and decides on a restart in `after_exit`.
    """

    name: str
    command: list[str]
    env: dict[str, str] = field(repr=False)
    grace: float  # seconds from SIGTERM to SIGKILL
    _: KW_ONLY
    orphan_grace: float | None = None  # the same when the parent is killed, if it is not `grace`
    own_group: bool = False  # Ctrl-C then does not reach it, and whatever it starts ends with it
    lock: int | None = None  # a descriptor that stays open for as long as the child could be an orphan
    stdin: int = subprocess.DEVNULL
    stdout: int | None = None
    stderr: int | None = None

    def __post_init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None  # while it runs
        self.pid = 0  # of the latest run
        self.status: int | None = None  # with which the latest run ended
        self.exits = 0
        self.due: float | None = None  # when it starts again
        self.kill_at: float | None = None  # set once it has been told to stop
        self._delay = FIRST_DELAY
        self._stopping = threading.Event()
        self._keeper: threading.Thread | None = None

    @property
    def overdue(self) -> bool:
        return self.kill_at is not None and time.monotonic() >= self.kill_at

    def follow(self, process: "subprocess.Popen[bytes]") -> None:
        """Runs in a thread of its own for each run, if `stdout` is a pipe."""

    def after_exit(self, delay: float) -> bool:
        """Whether it should start again in `delay` seconds."""
        # On Heroku every process gets the SIGTERM, and that is no failure.
        say = log.warning if self.status else log.debug
        say("child.exited", child=self.name, status=self.status, restart_in=delay)
        return True

    def start(self) -> None:
        """Raises OSError if the command cannot be run."""
        self.due, self.status, self._started = None, None, time.monotonic()
        self._guard = guard = self._start_guard()
        try:
            self.process = subprocess.Popen(
                self.command,
                env=self.env,
                stdin=self.stdin,
                stdout=self.stdout,
                stderr=self.stderr,
                start_new_session=self.own_group,
            )
        except OSError:
            guard.communicate()
            raise
        self.pid = self.process.pid
        assert guard.stdin
        with suppress(BrokenPipeError):
            guard.stdin.write(b"%d\n" % (-self.pid if self.own_group else self.pid))
        if self.process.stdout:
            self._reader = threading.Thread(target=self.follow, args=(self.process,), daemon=True)
            self._reader.start()

    def keep_running(self) -> None:
        """Start it, and tend it until `stop`."""

        def keep() -> None:
            while not self._stopping.wait(TICK):
                self.tend()

        self.start()
        self._keeper = threading.Thread(target=keep, name=self.name, daemon=True)
        self._keeper.start()

    def tend(self, may_start: bool = True) -> None:
        """Deal with an exit, and start it again when its delay is over."""
        if self.reap():
            self._back_off()
        if may_start and self.due is not None and self.due <= time.monotonic():
            try:
                self.start()
            except OSError as error:
                log.warning("child.not_started", child=self.name, reason=error.strerror)
                self.status = CANNOT_START
                self._back_off()

    def reap(self) -> bool:
        """True, once, when the process has ended. One that has outstayed its grace is killed."""
        if (process := self.process) is None:
            return False
        if process.poll() is None:
            if self.overdue:
                self.send_signal(signal.SIGKILL)
            return False
        self.send_signal(signal.SIGKILL)  # what it left in its group may hold a port or a GPU
        self.process, self.status = None, process.returncode
        with self._guard:
            self._guard.kill()
        if process.stdout:
            self._reader.join(_OUTPUT_WAIT)
        if process.stdin:
            with suppress(BrokenPipeError):
                process.stdin.close()
        return True

    def terminate(self) -> None:
        """Ask it to stop for good. Returns at once; `reap` does the rest."""
        if self.kill_at is None:
            self.due, self.kill_at = None, time.monotonic() + self.grace
            self.send_signal(signal.SIGTERM)

    def stop(self) -> None:
        """Returns when it has gone."""
        self._stopping.set()
        if self._keeper:
            self._keeper.join()
        self.terminate()
        while self.process and not self.reap():
            time.sleep(0.02)

    def send_signal(self, number: int) -> None:
        if self.process and self.own_group:
            # macOS answers with EPERM when only zombies are left.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)
        elif self.process:
            self.process.send_signal(number)

    def _back_off(self) -> None:
        now = time.monotonic()
        if now - self._started > STEADY_AFTER:
            self._delay = FIRST_DELAY
        self.exits += 1
        if self.kill_at is None and self.after_exit(self._delay):
            self.due, self._delay = now + self._delay, min(self._delay * 2, LONGEST_DELAY)

    def _start_guard(self) -> "subprocess.Popen[bytes]":
        grace = self.grace if self.orphan_grace is None else self.orphan_grace
        return subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "guard", str(round(min(grace, 86400) * 10))],
            bufsize=0,
            env={"PATH": os.pathsep.join([*os.get_exec_path(), os.defpath])},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=() if self.lock is None else (self.lock,),
            start_new_session=self.own_group,  # or else it is killed with the group, as the child is
        )
