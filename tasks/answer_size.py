"""How much of Redis a job's answer is expected to take, once it has ended."""

import msgspec

from tasks.engine import COUNT_TOKENS, EMBEDDINGS
from tasks.records import Job

# Of a packed log. Clients set limits far above what they get, so a high one is not taken at its word.
_TOKEN_BYTES, _USUAL_TOKENS, _MOST_TOKENS = 6, 1024, 16_384
_LOGPROB_BYTES = 24
_USUAL_DIMENSIONS, _FLOAT_BYTES, _BASE64_BYTES = 1536, 21, 6


class _Generation(msgspec.Struct):
    n: int | None = None
    logprobs: bool | int | None = None
    top_logprobs: int | None = None


class _Embedding(msgspec.Struct):
    input: msgspec.Raw = msgspec.Raw(b"")
    dimensions: int | None = None
    encoding_format: str | None = None


def expected_bytes(job: Job, body: bytes) -> int:
    if job.endpoint == COUNT_TOKENS:
        return 0
    usual = min(job.max_tokens or _USUAL_TOKENS, _MOST_TOKENS) * _TOKEN_BYTES
    try:
        if job.endpoint == EMBEDDINGS:
            return _of_vectors(msgspec.json.decode(body, type=_Embedding))
        # Few bodies name these, and looking is much cheaper than parsing.
        if b'"n"' in body or b'logprobs"' in body:
            return usual * _times_usual(msgspec.json.decode(body, type=_Generation))
    except (msgspec.DecodeError, ValueError):
        pass  # the engine will say what is wrong with it
    return usual


def _times_usual(asked: _Generation) -> int:
    logprobs = max(0, (asked.logprobs or 0) + (asked.top_logprobs or 0))
    return max(1, asked.n or 1) * (1 + logprobs * _LOGPROB_BYTES // _TOKEN_BYTES)


def _of_vectors(asked: _Embedding) -> int:
    # One text and one list of token ids are each one input.
    start = bytes(memoryview(asked.input)[:64])
    several = start.startswith(b"[") and not start[1:].lstrip()[:1].isdigit()
    inputs = len(msgspec.json.decode(asked.input, type=list[msgspec.Raw])) if several else 1
    number = _BASE64_BYTES if asked.encoding_format == "base64" else _FLOAT_BYTES
    return inputs * max(1, asked.dimensions or _USUAL_DIMENSIONS) * number
