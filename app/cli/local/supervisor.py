"""Keeps the processes of `inferq up` running, and stops them in order.

| a child that exits    | what follows                                                   |
| with EXIT_SETUP       | everything stops, and `up` ends with the child's sentence      |
| with 0, and a worker  | it was drained on purpose, and stays away                      |
| in any other way      | it starts again after a delay that doubles while it keeps dying |
"""

import signal
import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from types import FrameType
from typing import IO, Self

from app.cli.local.console import Console
from app.cli.local.orphan_reaper import Keeper, signal_group
from tasks.runtime.errors import EXIT_SETUP, SetupError

TICK = 0.1
FIRST_DELAY = 0.25
LONGEST_DELAY = 30.0
STEADY_AFTER = 30.0  # a run this long resets the delay
LONGEST_LINE = 1 << 16
SENTENCE = "inferq: "  # how app/cli/main.py starts an error
NO_REDIS = "Redis at "  # how Store.check starts its own
ENGINE_EXIT = 10.0  # seconds that an engine may outlast its worker


class Stage(IntEnum):
    """The order of stopping: each stage needs the later ones to finish its work."""

    WORKERS = 0
    WEB = 1
    CLOCK = 2
    REDIS = 3


@dataclass(eq=False)
class Child:
    name: str
    command: list[str]
    env: dict[str, str] = field(repr=False)
    stage: Stage
    grace: float  # seconds from SIGTERM to SIGKILL
    drains: bool = False  # whether status 0 means that it was drained
    has_workers: bool = False  # a sentence may then be a worker's, and no exit follow it
    before_stop: Callable[[], None] | None = None  # left out in a hurry

    process: "subprocess.Popen[bytes] | None" = None
    due: float | None = None  # when it starts again
    exits: int = 0
    started: float = 0.0
    delay: float = FIRST_DELAY
    sentence: str | None = None
    reader: threading.Thread | None = None

    @property
    def wanted(self) -> bool:
        return self.process is not None or self.due is not None

    @property
    def last_signal(self) -> int:
        """How to end it in a hurry. Jobs outlive any process but Redis, which must write its file."""
        return signal.SIGTERM if self.stage is Stage.REDIS else signal.SIGKILL


class Supervisor:
    """A context manager: leaving it, for whatever reason, stops every child."""

    def __init__(self, console: Console, lock: int) -> None:
        self.children: list[Child] = []
        self.stopping = False
        self._hurry = False
        self._console = console
        self._keeper = Keeper(lock)

    def __enter__(self) -> Self:
        signal.signal(signal.SIGINT, self._on_signal)
        signal.signal(signal.SIGTERM, self._on_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            signal.signal(signal.SIGHUP, self._on_signal)
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self._console.progress(None)
            if self.stopping:
                self._console.say("Stopping. Running jobs finish first; Ctrl-C again does not wait for them.")
            for stage in Stage:
                self._stop([child for child in self.children if child.stage is stage])
        finally:
            self._keeper.close()

    def start(self, child: Child) -> None:
        child.process = self._keeper.popen(child.command, child.env, child.last_signal)
        child.started, child.due, child.sentence = time.monotonic(), None, None
        child.reader = threading.Thread(target=self._read, args=(child, child.process.stdout), daemon=True)
        child.reader.start()
        if child not in self.children:
            self.children.append(child)

    def tick(self, redis_answers: bool) -> None:
        """Wait a moment, then deal with exits. A process that starts without Redis would only give up."""
        time.sleep(TICK)
        self._keeper.revive()
        for child in self.children:
            if self.stopping:
                return
            if (status := self._reap(child)) is not None:
                self._after_exit(child, status)
            due = child.due is not None and child.due <= time.monotonic()
            if due and (redis_answers or child.stage is Stage.REDIS):
                self.start(child)

    def _after_exit(self, child: Child, status: int) -> None:
        # `up` has used this Redis, so a child that could not met an outage, and those pass.
        if status == EXIT_SETUP and not (child.sentence or "").startswith(NO_REDIS):
            raise SetupError(child.sentence or f"{child.name} could not start: its log above says why.")
        if child.sentence and not child.has_workers:
            self._console.relay(child.name, child.sentence)
        if status == 0 and child.drains:
            self._console.say(f"{child.name} was drained, and is not started again.")
            return
        now = time.monotonic()
        if now - child.started > STEADY_AFTER:
            child.delay = FIRST_DELAY
        how = f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"
        self._console.say(f"{child.name} {how}; it starts again in {child.delay:g} s.", "warning")
        child.exits += 1
        child.due = now + child.delay
        child.delay = min(child.delay * 2, LONGEST_DELAY)

    def _reap(self, child: Child) -> int | None:
        if child.process is None or (status := child.process.poll()) is None:
            return None
        self._keeper.end(child.process.pid)
        child.process = None
        if child.reader:
            # The pipe closes when its engine, which has a group of its own, has noticed and gone too.
            child.reader.join(ENGINE_EXIT)
        return status

    def _stop(self, children: list[Child]) -> None:
        for child in children:
            if child.process and child.before_stop and not self._hurry:
                child.before_stop()
        asked = time.monotonic()
        for child in children:
            if child.process:
                child.process.terminate()
        while running := [(child, child.process) for child in children if child.process]:
            for child, process in running:
                if time.monotonic() - asked > child.grace:
                    self._console.say(
                        f"{child.name} did not stop in {child.grace:g} s, and is killed.", "warning"
                    )
                    process.kill()
                    process.wait()
                elif self._hurry and child.last_signal == signal.SIGKILL:
                    signal_group(process.pid, signal.SIGKILL)
                self._reap(child)
            time.sleep(0.02)

    def _read(self, child: Child, output: IO[bytes]) -> None:
        with output:
            while raw := output.readline(LONGEST_LINE):
                line = raw.decode(errors="replace").rstrip()
                if line.startswith(SENTENCE):
                    child.sentence = line.removeprefix(SENTENCE)
                    if child.has_workers:
                        self._console.relay(child.name, child.sentence)
                elif line:
                    # Of a progress bar, only its last state.
                    self._console.relay(child.name, line.rpartition("\r")[2])

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        # Wrappers such as `timeout` send SIGTERM twice, and mean it once.
        self._hurry |= self.stopping and number == signal.SIGINT
        self.stopping = True
