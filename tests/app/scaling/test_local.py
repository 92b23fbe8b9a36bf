import contextlib
import subprocess
import sys

import psutil
import pytest

from app.scaling.providers.local import LocalProvider
from app.scaling.settings import ScalerSettings
from tests.app.scaling.support import Passes, pool
from tests.support import until

SLEEP = ["sleep", "600"]


@pytest.fixture(autouse=True)
def three_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")


def provider(command=SLEEP, **settings):
    return contextlib.closing(LocalProvider(ScalerSettings(**settings), command))


def sleepers(count, parent=None):
    """The workers, once they are so many."""

    def found():
        children = []
        for child in psutil.Process(parent).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                children += [child] if child.cmdline() == SLEEP else []
        return len(children) == count and [children]

    return until(found)[0]


def test_each_worker_has_its_own_gpus_and_waits_for_them(monkeypatch):
    monkeypatch.setenv("INFERQ_ENGINE", "the scaler's own")
    with provider() as local:
        passes = Passes(local, pool("big", gpus=2, engine_cmd="serve {port}", slots=7), pool("small"))
        passes.run(1, 2)
        envs = {env["INFERQ_MODEL"]: env for env in (each.environ() for each in sleepers(2))}
        assert [envs[model]["CUDA_VISIBLE_DEVICES"] for model in ("big", "small")] == ["4,5", "6"]
        assert [envs["big"][f"INFERQ_{name}"] for name in ("ENGINE_CMD", "SLOTS", "ENGINE")] == [
            "serve {port}",
            "7",
            "",
        ]
        passes.run(1, 2)
        assert passes.reports["small/mixed"].problem == "a worker needs 1 of the 3 GPUs, and 0 are free"

        until(lambda: passes.run(0, 2) and not passes.reports["small/mixed"].problem)
        assert sorted(each.environ()["CUDA_VISIBLE_DEVICES"] for each in sleepers(2)) == ["4", "6"]
    assert sleepers(0) == []


def test_a_worker_that_dies_is_replaced():
    with provider() as local:
        passes = Passes(local)
        passes.run(1)
        (first,) = sleepers(1)
        first.kill()
        assert "killed by signal 9" in until(lambda: passes.run(1).problem)
        assert sleepers(1) != [first]


def test_a_worker_that_ignores_sigterm_is_killed():
    with provider(["sh", "-c", "trap '' TERM; exec sleep 600"], removal_timeout=0.05) as local:
        Passes(local).run(1)
        (worker,) = sleepers(1)
    assert not worker.is_running()


def test_workers_do_not_outlive_a_killed_scaler():
    code = f"""
from tests.app.scaling.support import *
from app.scaling.providers.local import LocalProvider
passes = Passes(LocalProvider(ScalerSettings(), {SLEEP}))
passes.run(2)
input()
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as scaler:
        workers = sleepers(2, scaler.pid)
        scaler.kill()

    def gone(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    until(lambda: all(map(gone, workers)))
