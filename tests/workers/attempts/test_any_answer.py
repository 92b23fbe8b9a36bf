"""Reasoning, tool calls, JSON and several choices, through real workers that lose their engines or leave."""

import json

import openai
import pytest

from tests.cluster import chat_body, sse_events
from tests.sim import parts
from tests.sim.parts import Shape
from tests.streams import STEADY, TOOLS, log_length, summary_of, wait_held
from tests.support import until
from tests.workers.engines.cuts import CuttingProxy, streamed

JSON = {"type": "json_schema", "json_schema": {"name": "w", "schema": parts.schema_of(Shape(length=16))}}
KINDS = {
    "in the reasoning": ({}, {"after": 4}),
    "after the reasoning": ({}, {"after": 14}),
    "in a call": ({"tools": TOOLS}, {"after": 14}),
    "between forced calls": ({"tools": TOOLS, "tool_choice": "required"}, {"calls": 2, "after": 28}),
    "in JSON": ({"response_format": JSON}, {"after": 14}),
    "in three choices": ({"n": 3, "seed": 0}, {"after": 14}),
}


@pytest.fixture(scope="module")
def cluster(shared_cluster):
    return shared_cluster


@pytest.fixture(scope="module")
def web(cluster):
    return cluster.web()


@pytest.fixture(scope="module")
def engines(cluster):
    sims = [cluster.sim(dialect="llamacpp", reasoning=6) for _ in range(2)]
    cluster.worker(*sims, max_answer=100_000, **STEADY)
    return sims


def stream(web, **fields):
    body = chat_body(stream=True, stream_options={"include_usage": True}, **fields)
    response = web.post("/v1/chat/completions", json=body, stream=True)
    return response.headers["x-request-id"], sse_events(response)


@pytest.mark.parametrize("kind", KINDS)
def test_the_client_sees_no_trace_of_a_fault(web, engines, kind):
    fields, script = KINDS[kind]
    whole, _ = streamed(web, chat_body(sim=script, **fields))
    again, ways = streamed(web, chat_body(sim=script | {"fault": "reset"}, **fields))
    assert again == whole
    assert (whole["errors"], whole["ids"], len(whole["usage"])) == ([], 1, 1)
    assert set(ways) == {"text"}


def test_the_sdk_parses_json_that_was_continued(web, engines):
    asked = chat_body(response_format=JSON, extra_body={"sim": {"fault": "error", "after": 14}})
    with web.openai().chat.completions.stream(**asked) as events:
        assert len(json.loads(events.get_final_completion().choices[0].message.content)["words"]) == 16


def test_json_that_cannot_be_made_valid_ends_with_an_error_and_no_more_text(web, engines):
    script = {"fault": "error", "after": 12, "unguided": "strays"}
    job, events = stream(web, response_format=JSON, sim=script)
    got = summary_of(events)
    assert (got["errors"], got["choices"][0]["content"].count(",")) == (["answer_interrupted"], 3)
    assert [each["outcome"] for each in web.result(job)["attempts"]].count("misfit") == 4


def test_the_timeline_names_the_way(web, engines):
    job, events = stream(web, sim={"fault": "error", "after": 4})
    list(events)
    assert "carried the answer on from its text" in web.get(f"/admin/jobs/{job}").text


def test_a_call_shows_only_when_it_is_whole(cluster, web, engines):
    job, events = stream(web, tools=TOOLS, sim={"hold": 20})
    until(lambda: sum(sim.stats()["held"] for sim in engines))
    until(lambda: log_length(cluster, job) >= 8)  # with all of the reasoning
    for sim in engines:
        sim.release()
    deltas = [choice["delta"] for event in list(events)[:-1] for choice in event["choices"]]
    (call,) = [call for delta in deltas for call in delta.get("tool_calls", ())]
    assert len(json.loads(call["function"]["arguments"])["text"].split()) == 16


def test_a_held_call_that_never_ends_is_bounded(web, engines):
    with pytest.raises(openai.BadRequestError, match="outgrew"):
        web.openai().chat.completions.create(**chat_body(tools=TOOLS), extra_body={"sim": {"length": 5000}})


def test_a_batch_job_is_preempted_in_its_reasoning(cluster, web):
    with cluster.scope():
        sim = cluster.sim(model="one", reasoning=6)
        cluster.worker(sim, slots=1, **STEADY)
        job = web.submit(chat_body(model="one", stream=True, sim={"hold": 4}), priority="batch")
        events = sse_events(web.get(f"/v1/jobs/{job}/events", stream=True))
        seen = [next(events) for _ in range(4)]
        whole = web.chat(model="one").json()["choices"][0]["message"]
        until(lambda: sim.stats()["seen"] == 3 and sim.stats()["held"])
        sim.release()
        (again,) = summary_of([*seen, *events])["choices"]
        assert again["reasoning"].endswith("\n\n" + whole["reasoning_content"])
        assert again["content"] == whole["content"]
        attempts = web.result(job)["attempts"]
        assert [(each["outcome"], each["way"]) for each in attempts] == [
            ("preempted", None),
            ("completed", "rethink"),
        ]


def test_other_weights_may_reason_anew(cluster, web):
    with cluster.scope():
        sim = cluster.sim(dialect="llamacpp", model="tuned", reasoning=6)
        cluster.worker(sim, **STEADY)
        sim.hold(after=4)
        job, events = stream(web, model="tuned")
        until(lambda: log_length(cluster, job) > 3)
        sim.restart(weights="newer")
        until(lambda: cluster.job(job).why == "weights")
        cluster.store.redis.zrem(cluster.store.key("weights", "tuned"), cluster.job(job).weights)
        assert summary_of(events)["errors"] == []
        assert web.result(job)["attempts"][-1]["way"] == "rethink"


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
def test_a_split_job_is_continued_in_its_content(cluster, web, dialect):
    with cluster.scope():
        for role in ("prefill", "decode"):
            cluster.worker(
                cluster.sim(dialect=dialect, model=dialect, role=role, reasoning=6), role=role, **STEADY
            )
        whole, _ = streamed(web, chat_body(model=dialect))
        again, ways = streamed(web, chat_body(model=dialect, sim={"fault": "error", "after": 14}))
        assert (again, len(ways)) == (whole, 1)


@pytest.mark.parametrize("dialect", ["llamacpp", "openai"])
def test_a_rolling_restart_in_the_middle_of_reasoning_breaks_no_answer(cluster, web, dialect):
    with cluster.scope():
        sims = [cluster.sim(dialect=dialect, model=dialect, reasoning=40) for _ in range(2)]
        workers = [cluster.worker(sim, drain_timeout=0.01, **STEADY) for sim in sims]
        (whole,) = streamed(web, chat_body(model=dialect))[0]["choices"]
        for sim in sims:
            sim.hold(after=10)
        streams = [stream(web, model=dialect) for _ in range(6)]
        until(lambda: all(log_length(cluster, job) > 5 for job, _ in streams))
        for worker, other in zip(workers, reversed(sims), strict=True):
            assert worker.stop() == 0
            wait_held(other, 6)
            worker.start()
            cluster.wait_ready(worker)
        for sim in sims:
            sim.release()
        for job, events in streams:
            (again,) = summary_of(events)["choices"]
            assert again | {"reasoning": again["reasoning"].rpartition("\n\n")[2]} == whole
            ways = {each["way"] for each in web.result(job)["attempts"][1:]}
            assert ways == {"text" if dialect == "llamacpp" else "rethink"}


def test_an_answer_that_lacks_only_its_usage_gets_it(cluster, web):
    sim = cluster.sim(dialect="llamacpp", model="cut")
    with cluster.scope(), CuttingProxy(sim.url) as proxy:
        cluster.worker(proxy.url, **STEADY)
        whole = streamed(web, chat_body(model="cut"))
        proxy.cut_after = proxy.events - 1
        assert streamed(web, chat_body(model="cut")) == whole
