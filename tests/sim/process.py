"""The simulated engine as a child process of a test or a benchmark."""

import dataclasses
import json
import shlex
import signal
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from tests.sim.options import Options
from tests.support import free_port

ROOT = Path(__file__).parents[2]
FAULTS = ("status", "error", "abort", "truncate", "garbage", "hangup", "reset", "stall", "silence", "exit")


def _flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def engine_cmd(**options):
    """A value for `--engine-cmd`, which works from any folder."""
    words = [sys.executable, "-P", "-m", "tests.sim", *_flags(options), "--port={port}"]
    return f"PYTHONPATH={shlex.quote(str(ROOT))} {shlex.join(words)}"


class Sim:
    """Takes the fields of `Options`. `with` starts and kills it; it also dies with its parent."""

    def __init__(self, **options):
        self.options = Options(**options)
        self.options.port = self.options.port or free_port()
        self.process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        self.kill()

    @property
    def port(self):
        return self.options.port

    @property
    def url(self):
        if self.options.grpc_port:
            return f"grpc://{self.options.host}:{self.options.grpc_port}"
        return f"http://{self.options.host}:{self.port}"

    @property
    def alive(self):
        return self.process is not None and self.process.poll() is None

    def start(self):
        """Returns once it listens; on the same port as before, if it has run before."""
        if self.alive:
            return self
        self.kill()
        command = [sys.executable, "-m", "tests.sim", "--tethered", *_flags(dataclasses.asdict(self.options))]
        self.process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        ports = [int(url.rpartition(b":")[2]) for url in self.process.stdout.readline().split()]
        assert ports, "the simulated engine did not start"
        self.options.port, self.options.grpc_port, *_ = *ports, 0
        return self

    def kill(self):
        if self.process:
            with self.process:
                self.process.kill()
            self.process = None

    def restart(self, **options):
        self.kill()
        self.options = dataclasses.replace(self.options, **options)
        return self.start()

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def fault(self, kind, *, after=0, times=1, **details):
        """Break the next `times` requests (None: all), each after `after` tokens."""
        assert kind in FAULTS, kind
        self._control(fault=kind, after=after, times=times, **details)

    def clear_faults(self):
        self._control(clear_faults=True)

    def die_in(self, *kinds):
        """Each is reasoning, call or content: answers with tools break off in them, in that order."""
        self._control(dies_in=kinds)

    def hold(self, after=0):
        """Requests that arrive from now on wait after `after` tokens, until `release()`."""
        self._control(hold=after)

    def release(self):
        self._control(release=True)

    def configure(self, **options):
        """Change options while it runs. `reset()` and `restart()` undo this."""
        self._control(options=options)

    def reset(self):
        """Make a shared engine as new: running, with no faults, gate, history, load or cache."""
        self.start().resume()
        options = dataclasses.asdict(self.options)
        del options["bootstrap_port"]
        self._control(reset=True, options=options)

    def stats(self):
        return self._ask("GET", "/sim/stats")

    def requests(self):
        return self._ask("GET", "/sim/requests")

    def _control(self, **order):
        self._ask("POST", "/sim/control", json.dumps(order))

    def _ask(self, method, path, body=None):
        with closing(HTTPConnection(self.options.host, self.port, timeout=60)) as connection:
            connection.request(method, path, body)
            reply = connection.getresponse()
            raw = reply.read()
        assert reply.status == 200, raw
        return json.loads(raw)
