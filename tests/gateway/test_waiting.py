"""Requests that wait: for a declared model that has no node, with no clock running."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tasks import jobs
from tasks.models import declare_model
from tests.cluster import chat_body
from tests.sim import answer
from tests.support import until


@pytest.fixture(autouse=True)
def declared(cluster):
    declare_model(cluster.store, "sim", "{}")


def test_a_timeout_is_a_503_and_a_full_queue_a_429(cluster):
    web = cluster.web(wait_timeout=0.3, max_waiting=1)
    for stream in (False, True):
        response = web.chat(stream=stream)
        assert (response.status_code, response.json()["error"]["code"]) == (503, "queue_timeout")
    web.submit()
    response = web.chat()
    assert (response.status_code, response.headers["Retry-After"]) == (429, "1")


def test_a_long_wait_is_kept_alive_and_then_answered(cluster):
    web = cluster.web(keepalive=0.05, pad_after=0.05)
    comments = web.chat(stream=True).iter_lines(chunk_size=None)
    assert [next(comments) for _ in range(3)] == [b": keep-alive", b"", b": keep-alive"]
    padded = web.post("/v1/chat/completions", json=chat_body(max_tokens=3), stream=True)
    pieces = padded.iter_content(chunk_size=None)
    assert (next(pieces) + next(pieces)).isspace()

    with ThreadPoolExecutor() as pool:
        doomed = pool.submit(web.openai().chat.completions.create, **chat_body())
        job = until(lambda: jobs.waiting_jobs(cluster.store, "sim", 1, start=2))[0]
        for _ in range(5):  # until the last request's headers are out too
            next(pieces)
        jobs.cancel(cluster.store, job.id)
        with pytest.raises(openai.APIError):
            doomed.result()

    cluster.worker(cluster.sim())
    assert json.loads(b"".join(pieces))["choices"][0]["message"]["content"] == answer("Hello", 3)
    assert b"data: [DONE]" in list(comments)


def test_gateways_and_their_processes_share_the_slots_exactly(cluster):
    gateways = [cluster.web(processes=2, wait=False), cluster.web(wait=False)]
    sim = cluster.sim(slots=99, token_delay=0.005)
    cluster.worker(sim, slots=3)
    for web in gateways:
        web.wait()
    with ThreadPoolExecutor(30) as pool:
        assert all(pool.map(lambda i: gateways[i % 2].chat(f"q{i}").ok, range(60)))
    assert sim.stats()["most_at_once"] == 3
    assert cluster.counts()["acquires"] == cluster.counts()["releases"] == 60


def test_a_full_gateway_refuses_and_stays_healthy(cluster):
    web = cluster.web(max_streams=2, keepalive=0.05)
    held = [web.chat(stream=True) for _ in range(2)]
    assert web.chat().json()["error"]["code"] == "gateway_full"
    assert web.get("/health").ok
    assert all(response.ok for response in held)
