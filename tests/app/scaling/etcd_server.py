"""A real etcd on loopback, which a test may kill and start again."""

import shutil
import subprocess

import requests

from tests.support import free_port, until


class EtcdServer:
    def __init__(self, folder, *options):
        self.folder, self.options = folder, options
        self.url = f"http://127.0.0.1:{free_port()}"
        self.more_urls = []
        self.process = None

    def start(self):
        assert shutil.which("etcd"), "etcd is not on PATH; bin/test installs it"
        urls = [
            "--listen-client-urls",
            ",".join([self.url, *self.more_urls]),
            "--advertise-client-urls",
            self.url,
        ]
        urls += ["--listen-peer-urls", f"http://127.0.0.1:{free_port()}"]
        quick = ["--heartbeat-interval", "10", "--election-timeout", "50"]
        self.process = subprocess.Popen(
            ["etcd", "--data-dir", str(self.folder / "etcd"), *urls, *quick, *self.options],
            stderr=subprocess.DEVNULL,
        )
        until(self._answers)
        return self

    def call(self, path, **body):
        response = requests.post(f"{self.url}/v3/{path}", json=body, timeout=30)
        response.raise_for_status()
        return response.json()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None, "etcd exited"
        try:
            return requests.get(f"{self.url}/health", timeout=5).ok
        except requests.RequestException:
            return False

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc):
        self.kill()
