"""Restarting and stopping a child, and what becomes of it when its parent is killed."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tasks.runtime.children import CANNOT_START, Child
from tests.app.cli.running import alive
from tests.support import until

IDLE = "echo ready; while :; do sleep 0.05; done"
PARENT = """
import os, sys
from tasks.runtime.children import Child
script, grace, own_group = sys.argv[1:]
Child("sh", ["sh", "-c", script], dict(os.environ), float(grace), own_group=own_group == "True").start()
os.write(1, b"started\\n")
input()
"""


def orphan(script, grace, own_group):
    """What the script prints after its parent was killed. Returns when the whole family has gone."""
    command = [sys.executable, "-c", PARENT, script, str(grace), str(own_group)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        assert {parent.stdout.readline(), parent.stdout.readline()} == {"ready\n", "started\n"}
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
        until(lambda: not alive(family))
        return parent.stdout.read()


@pytest.mark.parametrize("own_group", [False, True])
def test_an_orphan_is_asked_to_stop(own_group):
    assert orphan(f"trap 'echo saved; exit' TERM; {IDLE}", 10, own_group) == "saved\n"


@pytest.mark.parametrize("own_group", [False, True])
def test_an_orphan_that_ignores_sigterm_is_killed(own_group):
    assert orphan(f"trap '' TERM; {IDLE}", 0.2, own_group) == ""


def test_what_a_child_leaves_in_its_group_ends_with_it(tmp_path):
    note = tmp_path / "pid"
    script = f"sleep 600 & echo $! >'{note}'; wait"
    child = Child("sh", ["sh", "-c", script], dict(os.environ), 60, own_group=True)
    child.start()
    left = psutil.Process(int(until(lambda: note.exists() and note.read_text())))
    os.kill(child.pid, signal.SIGKILL)
    until(child.reap)
    until(lambda: not alive([left]))
    assert child.status == -signal.SIGKILL


def test_a_program_that_is_missing_for_a_while_is_tried_again(tmp_path):
    before = set(psutil.Process().children())
    program = tmp_path / "program"
    program.symlink_to("/bin/sh")
    child = Child("program", [str(program), "-c", "exec sleep 600"], dict(os.environ), 60)
    child.keep_running()
    try:
        program.unlink()
        child.send_signal(signal.SIGKILL)
        until(lambda: child.status == CANNOT_START)
        program.symlink_to("/bin/sh")
        until(lambda: child.process)
    finally:
        child.stop()
    assert child.status == -signal.SIGTERM
    assert set(psutil.Process().children()) <= before
