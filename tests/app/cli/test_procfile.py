import os
import sysconfig
from contextlib import suppress

import psutil
import requests

from tasks.redis.lease import CLOCK_LEASE, lease_holder
from tasks.runtime.children import python_command
from tests.app.cli.programs import ROOT
from tests.app.cli.running import alive
from tests.cluster import Web
from tests.sim import answer
from tests.support import free_port, until


class Honcho(Web):
    def start(self):
        _, env, folder = self._launch
        port = env.pop("INFERQ_PORT")
        arguments = ("-f", str(ROOT / "Procfile"), "start", "-p", port, "-c", "worker=2")
        self._launch = (python_command("honcho", *arguments), env, folder)
        super().start()


def test_honcho_runs_every_type_on_redis_url_and_an_engine(cluster):
    env = {
        "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
        "REDIS_URL": cluster.env.pop("INFERQ_REDIS_URL"),
    }
    honcho = cluster.start("honcho", kind=Honcho, env=env, port=free_port(), engine=cluster.sim().url)

    def all_are_up():
        honcho.assert_alive()
        roles = sorted(node.spec.role for node in cluster.nodes() if node.state == "ready")
        started = "scaler.idle" in honcho.log and honcho.log.count("worker.started") == 5
        with suppress(requests.ConnectionError):
            serving = honcho.get("/ready").ok and lease_holder(cluster.store, CLOCK_LEASE)
            return started and serving and roles == ["decode", "mixed", "mixed", "prefill"]

    until(all_are_up, timeout=150)
    assert honcho.chat(max_tokens=3).json()["choices"][0]["message"]["content"] == answer("Hello", 3)
    assert " stopped (rc=" not in honcho.log

    family = psutil.Process(honcho.process.pid).children(recursive=True)
    honcho.stop()
    until(lambda: not alive(family))
