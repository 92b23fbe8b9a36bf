"""The engine that --engine-cmd starts, and NVML."""

import shlex
import subprocess
import sys
from contextlib import closing, suppress
from types import SimpleNamespace

import psutil
import pytest

from tasks.engine import EngineError, EngineSpec
from tasks.runtime.errors import SetupError
from tests.sim import answer, engine_cmd
from tests.support import until
from tests.workers.engines.calls import PROMPT, call, text_of
from workers.engines import gpu
from workers.engines.factory import launch_engine


def discovered(engine):
    with suppress(EngineError):
        return engine.discover()
    return None


def gone(processes):
    with suppress(psutil.NoSuchProcess):
        return all(not process.is_running() or process.status() == "zombie" for process in processes)
    return False


def test_the_engine_is_started_restarted_and_stopped(monkeypatch):
    monkeypatch.setenv("INFERQ_ADMIN_KEY", "secret")
    before = set(psutil.Process().children(recursive=True))
    with closing(launch_engine(engine_cmd(dialect="vllm"), EngineSpec(""))) as engine:
        assert until(lambda: discovered(engine)).kind == "vllm"
        with pytest.raises(EngineError):
            list(engine.run(call(sim={"fault": "exit"})))
        until(lambda: discovered(engine))
        assert text_of(engine.run(call())) == answer(PROMPT)
        started = set(psutil.Process().children(recursive=True)) - before
        assert started
        assert not any("INFERQ_ADMIN_KEY" in process.environ() for process in started)
    until(lambda: gone(started))


def test_the_engine_does_not_outlive_a_killed_worker():
    command = shlex.join(["sh", "-c", "sleep 600 & echo started {port}; exec sleep 600"])
    script = f"from workers.engines.process import *; start_command({command!r}); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as worker:
        assert b"started" in worker.stdout.readline() + worker.stdout.readline()
        family = psutil.Process(worker.pid).children(recursive=True)
        worker.kill()
    assert len(family) == 3  # with the guard
    until(lambda: gone(family))


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("no-such-engine {port}", "not a program"),
        ("sleep 1", "must hold {port}"),
        ("sleep '{port}", "quotation"),
    ],
)
def test_a_command_that_cannot_start_is_a_setup_error(command, reason):
    with pytest.raises(SetupError, match=reason):
        launch_engine(command, EngineSpec(""))


def test_a_command_that_keeps_failing_before_it_answers_is_a_setup_error():
    engine = launch_engine("sh -c 'exit 3' {port}", EngineSpec(""))
    with closing(engine), pytest.raises(SetupError, match="status 3"):
        until(lambda: discovered(engine))


@pytest.mark.parametrize(
    ("visible", "indexes"),
    [(None, [0, 1, 2]), ("", []), ("2,0", [2, 0]), ("1,-1,0", [1]), ("GPU-b", [1]), ("GPU-", []), ("7", [])],
)
def test_only_visible_gpus_are_reported(monkeypatch, visible, indexes):
    def unsupported(card):
        raise LookupError

    nvml = SimpleNamespace(
        NVMLError=LookupError,
        nvmlDeviceGetCount=lambda: 3,
        nvmlDeviceGetHandleByIndex="abc".__getitem__,
        nvmlDeviceGetUUID="GPU-{}123".format,
        nvmlDeviceGetName=lambda card: "Card",
        nvmlDeviceGetMemoryInfo=lambda card: SimpleNamespace(total=8, used=2),
        nvmlDeviceGetUtilizationRates=unsupported,
    )
    monkeypatch.setattr(gpu, "_nvml", lambda: nvml)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    card = {"name": "Card", "memory_total": 8, "memory_used": 2, "utilization": None}
    assert gpu.read_gpus() == [{"index": index} | card for index in indexes]
