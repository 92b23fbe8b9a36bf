"""The engine's HTTP face: OpenAI-style, on loopback, and only for whoever has the worker's random key."""

import contextlib
import hmac
import socket
import socketserver
import traceback
from collections.abc import Callable, Generator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from typing import Any, Protocol

import msgspec

from tasks.engine import Json
from tasks.runtime.errors import Refusal
from workers.builtin.settings import ORDERS


@dataclass(frozen=True)
class EngineRequest:
    path: str
    body: Json  # the client's
    orders: Json  # the worker's: `resume`, `salt`, `prefill`, `handoff`
    check_client: Callable[[], None]  # raises ConnectionError once the worker has hung up


class Service(Protocol):
    def describe(self) -> Json:
        """Fields of `Discovery`."""

    def work(self) -> None:
        """Runs in the main thread, and ends only on a fault."""

    def load(self) -> Json: ...

    def flush(self) -> None: ...

    def answer(self, request: EngineRequest) -> Json | Generator[Json, None, None]:
        """A whole answer or its chunks. Raises Refusal."""


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, service: Service, key: str) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.server_port = self.server_address[1]
        self.service = service
        self.authorization = f"Bearer {key}".encode()


class _Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        try:
            result = self._route()
        except ConnectionError:
            raise
        except Exception as error:
            self._send(*_describe(error))
            return
        if isinstance(result, dict):
            self._send(200, result)
        else:
            self._stream(result)

    do_POST = do_GET

    def _route(self) -> Json | Generator[Json, None, None]:
        if not hmac.compare_digest(self.headers.get("Authorization", "").encode(), self.server.authorization):
            self.close_connection = True
            raise Refusal(401, "invalid_api_key", "This engine answers only the worker that started it.")
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        service = self.server.service
        if self.path == "/flush_cache":
            service.flush()
        if self.path in ("/health", "/load", "/flush_cache"):
            return service.load()
        try:
            body = msgspec.json.decode(content, type=Json)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise Refusal(400, "invalid_json", f"The body is not a JSON object: {error}.") from None
        orders = body.pop(ORDERS, {})
        return service.answer(EngineRequest(self.path, body, orders, self._check_client))

    def _check_client(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if not self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                raise ConnectionAbortedError

    def _send(self, status: int, body: Json) -> None:
        content = msgspec.json.encode(body)
        self._start(status, "application/json", "Content-Length", str(len(content)))
        self.wfile.write(content)

    def _stream(self, chunks: Generator[Json, None, None]) -> None:
        self._start(200, "text/event-stream", "Transfer-Encoding", "chunked")
        with contextlib.closing(chunks):
            try:
                for chunk in chunks:
                    self._event(msgspec.json.encode(chunk))
            except ConnectionError:
                raise
            except Exception as error:
                status, body = _describe(error)
                self._event(msgspec.json.encode({"error": body["error"] | {"status": status}}))
        self._event(b"[DONE]", b"0\r\n\r\n")

    def _start(self, status: int, content_type: str, *framing: str) -> None:
        self.send_response_only(status)
        self.send_header("Content-Type", content_type)
        self.send_header(*framing)
        self.end_headers()

    def _event(self, data: bytes, then: bytes = b"") -> None:
        event = b"data: %b\n\n" % data
        self.wfile.write(b"%x\r\n%b\r\n%b" % (len(event), event, then))

    def log_message(self, format: str, *args: Any) -> None:
        """The worker logs each job."""


def _describe(error: Exception) -> tuple[int, Json]:
    if not isinstance(error, Refusal):
        traceback.print_exception(error)
        error = Refusal(500, "engine_error", f"The built-in engine failed with {type(error).__name__}.")
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    fields = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return error.status, {"error": fields}
