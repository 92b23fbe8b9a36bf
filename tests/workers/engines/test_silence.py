"""Engines that work without a word, and engines that hang, behind a real worker."""

import json

import pytest

from tests.cluster import chat_body, sse_events, text_of
from tests.sim import answer
from tests.support import until
from tests.workers.engines.calls import PROMPT

TOOLS = [{"type": "function", "function": {"name": "note", "parameters": {"type": "object"}}}]
DIALECTS = ("vllm", "sglang", "llamacpp", "ollama")
TIMEOUT = 2
# Twice the timeout in all.
WHOLE = {"prompt_logprobs": 0}  # which no engine streams
SLOW = {"max_tokens": 40, "sim": {"unseen": True, "token_delay": TIMEOUT / 20}}


@pytest.fixture(scope="module")
def engines(cluster):
    sims = {name: cluster.sim(dialect=name, model=name) for name in DIALECTS}
    limits = {"first_token_timeout": TIMEOUT, "stall_timeout": TIMEOUT, "load_interval": 0.1}
    cluster.worker(*sims.values(), slots=4, breaker_open=0.1, **limits)
    return sims


def outcomes(web, job):
    return [attempt["outcome"] for attempt in web.result(job)["attempts"]]


def test_a_tool_call_that_is_written_in_silence_is_not_cut_off(web, engines):
    streams = [web.chat(PROMPT, model=name, tools=TOOLS, stream=True, **SLOW) for name in DIALECTS]
    for stream in streams:
        *chunks, _ = sse_events(stream)
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        calls = [call for choice in choices for call in choice["delta"].get("tool_calls", ())]
        assert json.loads("".join(call["function"]["arguments"] for call in calls)) == {
            "text": answer(PROMPT, 40)
        }
        assert outcomes(web, stream.headers["x-request-id"]) == ["completed"]
        # Nothing is left of the signs of life.
        assert len(chunks) <= 6
        assert not any(choice.get("logprobs") or "token_ids" in choice for choice in choices)
        assert not any({"prompt_token_ids", "prompt_progress"} & chunk.keys() for chunk in chunks)


def test_counters_vouch_for_hidden_reasoning_and_for_whole_answers(web, engines):
    hidden = web.chat(PROMPT, model="vllm", include_reasoning=False, stream=True, **SLOW)
    whole = web.submit(chat_body(PROMPT, model="sglang", **SLOW, **WHOLE))
    assert text_of(sse_events(hidden)) == answer(PROMPT, 40)
    assert outcomes(web, hidden.headers["x-request-id"]) == outcomes(web, whole) == ["completed"]


def test_an_engine_that_hangs_in_a_tool_call_or_a_whole_answer_is_caught(web, engines):
    for sim in engines.values():
        sim.reset()
        sim.fault("stall", after=3)
    jobs = [
        web.submit(chat_body(model=name, tools=TOOLS, sim={"unseen": True}))
        for name in ("vllm", "llamacpp", "ollama")
    ]
    jobs.append(web.submit(chat_body(model="sglang", max_tokens=9, **WHOLE)))
    assert [outcomes(web, job) for job in jobs] == [["stalled", "completed"]] * 4
    until(lambda: all(sim.stats()["aborted"] == 1 for sim in engines.values()))


def test_a_decode_leg_waits_for_as_long_as_its_prefill_leg_may_take(cluster, web):
    prefill, decode = (
        cluster.sim(dialect="sglang", model="split", role=role) for role in ("prefill", "decode")
    )
    prefill.configure(first_token_delay=2 * TIMEOUT)
    cluster.worker(prefill, role="prefill", wait=False)
    cluster.worker(decode, role="decode", first_token_timeout=TIMEOUT)
    assert outcomes(web, web.submit(chat_body(model="split"))) == ["completed"]
