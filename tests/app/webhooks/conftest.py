import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Receiver(ThreadingHTTPServer):
    """On loopback. It gives the answers in `script`, then 200. "drip" ends its headers on `closing`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hook"
        self.script, self.seen, self.connections = [], [], 0
        self.closing = threading.Event()

    def process_request(self, request, address):
        self.connections += 1
        super().process_request(request, address)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        answer = server.script.pop(0) if server.script else 200
        server.seen.append((dict(self.headers), self.rfile.read(int(self.headers["Content-Length"]))))
        if answer == "drip":
            with suppress(OSError):
                self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
                while not server.closing.wait(0.02):
                    self.wfile.write(b"a")
                self.wfile.write(b"\r\n\r\n")
            return
        self.send_response(answer)
        self.send_header("Location", server.url + "/elsewhere")
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def receiver():
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()
