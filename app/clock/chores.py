"""Keeps the clock's chores process running, and queues again what such a process lost or has to retry.

Chores have a process of their own, so that reading a large file never delays the expiry of a node.
"""

import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from app.clock.duty import Duty
from app.clock.settings import CHORE_SETTINGS
from app.webhooks.settings import ChoreSettings
from tasks.redis.store import Store, ms
from tasks.runtime.children import python_command
from tasks.runtime.logs import get_logger
from tasks.runtime.settings import to_env

log = get_logger(__name__)

_INTERVAL = 0.5
_RESTART_INTERVAL = 1.0
_EXIT_SECONDS = 3.0


def duty(store: Store, settings: ChoreSettings) -> Duty:
    def run() -> None:
        if rescued := store.run("resend_chores", patience=ms(settings.chore_timeout)):
            log.warning("chores.rescued", count=rescued)

    return Duty("resend", _INTERVAL, run)


@contextmanager
def child(settings: Mapping[str, Any]) -> Iterator[Duty]:
    """Gives the duty that restarts the process, which every clock must run, leading or not."""
    env = os.environ | to_env(*(settings[name] for name in CHORE_SETTINGS))

    def start() -> "subprocess.Popen[bytes]":
        return subprocess.Popen(python_command("app.background"), env=env, stdin=subprocess.PIPE)

    process = start()

    def revive() -> None:
        nonlocal process
        if process.poll() is not None:
            # On Heroku every process gets the SIGTERM, and that is no failure.
            (log.warning if process.returncode else log.debug)("chores.exited", code=process.returncode)
            _end(process)
            process = start()

    try:
        yield Duty("chores", _RESTART_INTERVAL, revive)
    finally:
        _end(process)


def _end(process: "subprocess.Popen[bytes]") -> None:
    assert process.stdin
    process.stdin.close()
    try:
        process.wait(_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
