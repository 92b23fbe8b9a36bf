"""The worker's hold on the engine's process. This side never imports torch."""

import contextlib
import importlib.util
import json
import os
import secrets
import subprocess
import threading
import time
from dataclasses import asdict, replace

from tasks.engine import EngineSpec, Json, Role, Unreachable
from tasks.runtime.children import python_command
from tasks.runtime.errors import SetupError
from tasks.runtime.logs import get_logger
from workers.builtin.settings import BuiltinSettings
from workers.engines.openai import OpenAIEngine
from workers.engines.process import FAILED_STARTS, FIRST_DELAY, LONGEST_DELAY, STEADY_AFTER

_LOCAL_EXTRA = ("torch", "transformers", "safetensors", "llguidance")

log = get_logger(__name__)


def require_local_extra() -> None:
    for package in _LOCAL_EXTRA:
        if importlib.util.find_spec(package) is None:
            raise SetupError(
                f"--model needs {package}: install inferq with its `local` extra,"
                ' as `pip install ".[local]"` in its folder does, or use --engine.'
            )


class Child:
    """Starts the process, follows its reports (see __main__.py), and starts it again when it dies."""

    def __init__(self, model: str, settings: BuiltinSettings, role: Role, slots: int | None) -> None:
        require_local_extra()
        self._settings = settings
        self._orders = {"model": model, "role": role, "slots": slots}
        self._serving: tuple[OpenAIEngine, Json] | None = None
        self._progress = "starting"
        self._fatal: str | None = None
        self._served = False
        self._stopping = threading.Event()
        self._process = self._spawn()
        self._keeper = threading.Thread(target=self._keep, name="builtin-engine", daemon=True)
        self._keeper.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def serving(self) -> tuple[OpenAIEngine, Json]:
        """A client of the running process, and what that says of itself."""
        if self._serving:
            return self._serving
        if self._fatal:
            raise SetupError(self._fatal)
        raise Unreachable(self._progress)

    def stop(self) -> None:
        self._stopping.set()
        self._process.kill()
        self._keeper.join()

    def _spawn(self) -> "subprocess.Popen[bytes]":
        # The engine has no use for the worker's secrets.
        environ = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("INFERQ_") and name not in ("REDIS_URL", "ETCD_URL")
        }
        if self._settings.threads:
            environ["RAYON_NUM_THREADS"] = environ["OMP_NUM_THREADS"] = str(self._settings.threads)
        return subprocess.Popen(
            python_command("workers.builtin"), stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environ
        )

    def _keep(self) -> None:
        delay, exits = FIRST_DELAY, 0
        while True:
            started = time.monotonic()
            reason = self._follow()
            exits += 1
            if self._stopping.is_set():
                self._progress = "stopped"
                return
            status = self._process.returncode
            # Once it has worked, even a refusal may pass: a GPU's memory is freed late, for one.
            if not self._served and (reason or exits >= FAILED_STARTS):
                cause = (
                    "was killed, perhaps for lack of memory"
                    if status == -9
                    else f"exited with status {status}"
                )
                self._fatal = reason or f"The built-in engine did not start in {exits} tries: it {cause}."
                return
            if time.monotonic() - started > STEADY_AFTER:
                delay = FIRST_DELAY
            self._progress = reason or "restarting"
            log.warning("engine.exited", program="builtin", status=status, reason=reason, restart_in=delay)
            if self._stopping.wait(delay):
                return
            delay = min(delay * 2, LONGEST_DELAY)
            self._process = self._spawn()
            if self._stopping.is_set():
                self._process.kill()

    def _follow(self) -> str | None:
        """Until the process ends. Returns the reason that it gave, if any."""
        key, reason = secrets.token_urlsafe(32), None
        orders = self._orders | {"settings": asdict(self._settings), "key": key}
        with contextlib.suppress(BrokenPipeError), self._process as process:
            assert process.stdin and process.stdout
            process.stdin.write(json.dumps(orders).encode() + b"\n")
            process.stdin.flush()
            for report in map(json.loads, process.stdout):
                self._progress = report.get("progress", self._progress)
                reason = report.get("fatal")
                if ready := report.get("ready"):
                    self._serve(ready["port"], key, ready["discovery"])
            serving, self._serving, self._progress = self._serving, None, "restarting"
            if serving:
                serving[0].close()
        return reason

    def _serve(self, port: int, key: str, discovery: Json) -> None:
        client = OpenAIEngine(EngineSpec(f"http://127.0.0.1:{port}", api_key=key, health_endpoint="/health"))
        self._serving, self._served = (client, discovery), True
        # A restart must load the same weights, even if the branch has moved on.
        commit = discovery["weights"].rpartition("@")[2].partition(":")[0]
        self._settings = replace(self._settings, revision=commit)
