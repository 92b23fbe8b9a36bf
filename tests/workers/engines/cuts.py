"""Takeovers on a real engine, at chosen places. A proxy breaks the stream, so the engine need not restart.

with CuttingProxy(engine_url) as proxy:
    cluster.worker(engine=proxy.url, **STEADY)
    whole, continued = answers_at_cuts(web, proxy, body, range(2, 30))
"""

import json
import threading
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.cluster import sse_events
from tests.streams import summary_of

_OWN_HEADERS = ("transfer-encoding", "connection", "date", "server")


class CuttingProxy(ThreadingHTTPServer):
    def __init__(self, engine_url):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.engine, self.url = urlsplit(engine_url).netloc, f"http://127.0.0.1:{self.server_port}"
        self.cut_after = None  # so many events of the next stream
        self.events = 0  # of the last stream

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *exc):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Both sides hang up when they please."""


class _Relay(BaseHTTPRequestHandler):
    def do_POST(self):
        body, left = self.rfile.read(int(self.headers.get("content-length") or 0)), None
        if body and json.loads(body).get("stream"):
            left, self.server.cut_after, self.server.events = self.server.cut_after, None, 0
        with closing(HTTPConnection(self.server.engine)) as engine:
            engine.request(self.command, self.path, body, dict(self.headers))
            reply = engine.getresponse()
            self.send_response(reply.status)
            for name, value in reply.getheaders():
                if name.lower() not in _OWN_HEADERS:
                    self.send_header(name, value)
            self.send_header("connection", "close")
            self.end_headers()
            for line in reply:
                if left is not None and line.strip():
                    if not left:
                        return
                    left -= 1
                self.server.events += line.startswith(b"data: {")
                self.wfile.write(line)

    do_GET = do_POST

    def log_message(self, *args):
        pass


def streamed(web, body, endpoint="chat/completions"):
    """The summary of a stream, and the ways in which it was continued."""
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    response = web.post(f"/v1/{endpoint}", json=body, stream=True, timeout=600)
    assert response.ok, response.text
    summary = summary_of(sse_events(response))
    attempts = web.result(response.headers["x-request-id"])["attempts"]
    return summary, [each["way"] for each in attempts if each["way"]]


def answers_at_cuts(web, proxy, body, cuts, endpoint="chat/completions"):
    """The undisturbed answer's summary, and for each cut what `streamed` gives."""
    whole, continued = streamed(web, body, endpoint)[0], {}
    for cut in cuts:
        proxy.cut_after = cut
        continued[cut] = streamed(web, body, endpoint)
    return whole, continued
