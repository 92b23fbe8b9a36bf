"""`inferq up` as a real process, on a data folder of its own."""

import json
import signal
from contextlib import suppress

import psutil

from tasks.runtime.settings import RedisSettings
from tests.cluster import PATIENT, Cluster, Web
from tests.support import free_port, until


def private_cluster(folder):
    return Cluster(RedisSettings(data_dir=str(folder / "my data"), redis_timeout=30), folder, **PATIENT)


def start_up(cluster, *args, wait=True, **settings):
    up = cluster.start("up", *args, kind=Up, **{"port": free_port()} | settings)
    return up.wait() if wait else up


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


class Up(Web):
    def wait(self):
        return self.wait_for("inferq is ready")

    def wait_for(self, text):
        until(lambda: text in self.log or self.assert_alive(), timeout=150)
        return self

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def child(self, word):
        """Its own child that has this word in its command line, or this worker name."""
        for process in alive(psutil.Process(self.process.pid).children()):
            with suppress(psutil.Error):
                words = " ".join(process.cmdline()).replace("/", " ").split()
                if word in words or ("worker" in words and process.environ().get("INFERQ_NAME") == word):
                    return process
        return None

    def events(self):
        return [json.loads(line) for line in self.log.splitlines() if line.startswith("{")]

    def interrupt(self):
        """Ctrl-C goes to the terminal's foreground group."""
        self.signal(signal.SIGINT)
