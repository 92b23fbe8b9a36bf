"""Calls as the worker makes them, and reading what comes back."""

import dataclasses
import secrets
from concurrent.futures import ThreadPoolExecutor

from tasks.engine import CHAT, COMPLETIONS, Call, Leg, Resume

PROMPT = "Tell me a story"


def call(endpoint=CHAT, *, rank=None, resume=None, leg=None, salt=None, **fields):
    body = {"model": "sim", "stream": True}
    body |= (
        {"prompt": PROMPT} if endpoint == COMPLETIONS else {"messages": [{"role": "user", "content": PROMPT}]}
    )
    body |= fields
    if body["stream"] and endpoint in (CHAT, COMPLETIONS):
        body.setdefault("stream_options", {"include_usage": True})
    if isinstance(resume, list):
        resume = Resume("".join(resume), len(resume), None)
    return Call(secrets.token_hex(16), endpoint, body, rank=rank, resume=resume, leg=leg, salt=salt)


def continued(engine, resumed):
    """The call by which the engine goes on from `resumed.resume`."""
    return dataclasses.replace(resumed, body=engine.continuation(resumed).body)


def text_of(outputs):
    choices = [choice for output in outputs for choice in output.data.get("choices", ())]
    return "".join(
        choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content") or ""
        for choice in choices
    )


def finish_of(outputs):
    reasons = [choice["finish_reason"] for output in outputs for choice in output.data.get("choices", ())]
    return next(filter(None, reasons), None)


def run_split(prefill, decode, request, prefill_rank=None, decode_rank=None):
    with ThreadPoolExecutor(1) as pool:
        leg = Leg("tcp", secrets.randbits(63), prefill.found.contact, prefill_rank, lambda: handoff.result())
        handoff = pool.submit(prefill.prefill, dataclasses.replace(request, leg=leg, rank=prefill_rank))
        return list(decode.run(dataclasses.replace(request, leg=leg, rank=decode_rank))), handoff.result()
