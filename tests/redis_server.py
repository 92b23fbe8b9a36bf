"""A real Redis on loopback, which a test may kill, pause and start again."""

import shutil
import subprocess

import redis

from tests.support import free_port, until


class RedisServer:
    def __init__(self, folder, *options):
        self.folder = folder
        self.options = options
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, socket_timeout=5)
        self.process = None

    def start(self):
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        assert program, "redis-server is not on PATH; bin/test installs it"
        address = ["--port", str(self.port), "--bind", "127.0.0.1"]
        self.process = subprocess.Popen(
            [program, *address, "--dir", str(self.folder), "--save", "", *self.options],
            stdout=subprocess.DEVNULL,
        )
        until(self._answers)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None, "redis-server exited"
        try:
            return self.client.ping()
        except redis.RedisError:
            return False

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc):
        self.kill()
