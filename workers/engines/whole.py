"""Reading an answer that comes whole. Embeddings can be 200 MB of numbers, which stay text."""

import time

import msgspec

from tasks.engine import Json
from workers.engines.failures import bad_request
from workers.engines.response import Response
from workers.engines.transport import MAX_BODY

LARGE = 1 << 20
# The fields that make an answer large. Nothing in the worker looks into them.
_BULK = ("data", "embeddings", "prompt_logprobs")

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def read_body(response: Response) -> bytearray:
    """Without the line breaks and indentation of a large JSON answer, since a log's entry is one line."""
    body, is_json, compacted = bytearray(), False, 0
    while block := response.read():
        body += block
        if len(body) > LARGE and (is_json := is_json or body[:64].lstrip().startswith(b"{")):
            if body.find(b"\n", compacted) >= 0 or body.find(b"\r", compacted) >= 0:
                # JSON has no line break inside a string.
                first, *lines = bytes(body[compacted:]).replace(b"\r", b"\n").split(b"\n")
                body[compacted:] = first + b"".join(map(bytes.lstrip, lines))
            compacted = len(body)
            time.sleep(0)  # a socket that always has more would keep every other greenlet waiting
        if len(body) > MAX_BODY:
            message = f"The answer is larger than {MAX_BODY >> 20} MiB; ask for less at once."
            raise bad_request(message, code="answer_too_long")
    return body


def decode_large(body: bytes | bytearray) -> Json:
    """An object whose bulky fields are `msgspec.Raw`. Raises ValueError if it is not JSON."""
    fields = _decode_fields(body)
    time.sleep(0.001)  # the heartbeat's turn, between this pass over the text and the next
    return {name: raw if name in _BULK else msgspec.json.decode(raw) for name, raw in fields.items()}
