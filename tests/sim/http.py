"""A small HTTP/1.1 server, bare enough to break a connection at any byte and to cost little a token."""

import asyncio
import socket
import struct
import traceback
from dataclasses import dataclass
from urllib.parse import parse_qsl

import msgspec

encode = msgspec.json.encode


class Refuse(Exception):
    """Answer with an error, in the dialect's shape."""

    def __init__(self, status, message, headers=None):
        self.status, self.message, self.headers = status, message, headers or {}


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    raw: bytes

    def json(self):
        try:
            body = msgspec.json.decode(self.raw or b"{}")
        except ValueError:
            body = None
        if not isinstance(body, dict):
            raise Refuse(400, "The body is not a JSON object.")
        return body


class Connection(asyncio.Protocol):
    """Runs `handle(request, connection)` for each request, and cancels it when the client leaves."""

    def __init__(self, handle):
        self.handle = handle
        self.buffer = bytearray()
        self.task = None
        self.writable = asyncio.Event()
        self.writable.set()
        self.pause_writing, self.resume_writing = self.writable.clear, self.writable.set
        self.requests = 0

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, error):
        if self.task:
            self.task.cancel()

    def data_received(self, data):
        self.buffer += data
        if not self.task and (request := self._parse()):
            self.requests += 1
            self.task = asyncio.ensure_future(self._serve(request))

    def _parse(self):
        end = self.buffer.find(b"\r\n\r\n")
        if end < 0:
            return None
        first, *lines = self.buffer[:end].decode("latin-1").split("\r\n")
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        size = end + 4 + int(headers.get("content-length", 0))
        if len(self.buffer) < size or first.count(" ") != 2:
            return None
        raw = bytes(self.buffer[end + 4 : size])
        del self.buffer[:size]
        method, target, _ = first.split(" ")
        path, _, query = target.partition("?")
        return Request(method, path, dict(parse_qsl(query)), headers, raw)

    async def _serve(self, request):
        try:
            await self.handle(request, self)
        except Exception:
            traceback.print_exc()
            self.transport.abort()
        self.task = None
        if request.headers.get("connection", "").lower() == "close":
            self.transport.close()
        else:
            self.data_received(b"")

    def send(self, body, status=200, headers=None):
        text = isinstance(body, str)
        raw = body.encode() if text else encode(body)
        kind = "text/plain" if text else "application/json"
        self.transport.write(_head(status, kind, {"content-length": len(raw), **(headers or {})}) + raw)

    def start_stream(self):
        self.transport.write(_head(200, "text/event-stream", {"transfer-encoding": "chunked"}))

    def write(self, raw):
        if not self.transport.is_closing():
            self.transport.write(b"%x\r\n%b\r\n" % (len(raw), raw))

    def event(self, data, name=None):
        self.write((b"event: %b\n" % name.encode() if name else b"") + b"data: %b\n\n" % encode(data))

    def end_stream(self):
        self.write(b"")

    def reset(self):
        sock = self.transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.transport.abort()


def _head(status, kind, headers):
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} Sim\r\ncontent-type: {kind}\r\n{lines}\r\n".encode()
