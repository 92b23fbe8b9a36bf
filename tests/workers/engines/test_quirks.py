"""Services that are strict, or that stream otherwise than they answer whole, behind a real worker."""

import json
import zlib

import pytest

from tests.cluster import sse_events, text_of
from tests.sim import answer, embedding
from tests.support import until
from tests.workers.engines.calls import PROMPT
from tests.workers.engines.test_openai import http, scripted
from workers.settings import MAX_ANSWER

TOOLS = [{"type": "function", "function": {"name": "note", "parameters": {"type": "object"}}}]
ENGINES = {
    "strict": {"refuses": "stream_options"},
    "curt": {"refuses": "stream_options", "refusal": "Invalid request."},
    "whole": {"refuses": "stream"},
    "old-vllm": {"dialect": "vllm", "refuses": "return_token_ids,stream_options"},
    "unfinishing": {"finishes": 0},
    "plain": {"streams_tools": 0},
    "vllm": {"dialect": "vllm", "streams_tools": 0, "dimensions": 1024},
    "ollama": {"dialect": "ollama", "context": 2100, "dimensions": 1024},
}


@pytest.fixture(scope="module")
def engines(cluster):
    sims = {name: cluster.sim(model=name, **options) for name, options in ENGINES.items()}
    cluster.worker(*sims.values())
    return sims


def message(response):
    assert response.ok, response.text
    return response.json()["choices"][0]["message"]


@pytest.mark.parametrize("model", ["strict", "curt", "whole"])
def test_an_added_field_that_is_refused_is_left_out_from_then_on(web, engines, model):
    assert [message(web.chat(PROMPT, model=model))["content"] for _ in range(3)] == [answer(PROMPT)] * 3
    assert engines[model].stats()["seen"] == 3 + 1
    assert engines[model].requests()[-1]["body"].get("stream") is (None if model == "whole" else True)


def test_so_are_an_adapters_fields(web, engines):
    reply = web.chat(PROMPT, model="old-vllm", tools=TOOLS, stream=True)
    assert list(sse_events(reply))[-2]["choices"][0]["finish_reason"] == "tool_calls"


def test_a_field_of_the_clients_own_is_still_its_mistake(web, engines):
    reply = web.chat(model="strict", stream=True, stream_options={"include_usage": True})
    assert (reply.status_code, "stream_options" in reply.text) == (422, True)


@pytest.mark.parametrize(
    ("fields", "reason"), [({}, "stop"), ({"max_tokens": 16}, "length"), ({"tools": TOOLS}, "tool_calls")]
)
def test_usage_and_done_finish_an_answer(web, engines, fields, reason):
    engines["unfinishing"].reset()
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, finish, usage, _ = sse_events(web.chat(PROMPT, model="unfinishing", **options, **fields))
    assert text_of(chunks) == ("" if "tools" in fields else answer(PROMPT))
    assert (finish["choices"][0]["finish_reason"], usage["usage"]["completion_tokens"]) == (reason, 16)
    assert engines["unfinishing"].stats()["seen"] == 1


@pytest.mark.parametrize("fault", ["truncate", "hangup"])
def test_a_stream_that_just_stops_never_looks_complete(web, engines, fault):
    reply = web.chat(PROMPT, model="unfinishing", stream=True, sim={"fault": fault, "after": 3})
    *chunks, last = (each for each in sse_events(reply) if each != "[DONE]")
    assert last["error"]["code"] == "answer_interrupted"
    assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)


def test_a_plain_service_gets_a_request_with_tools_as_it_came(web, engines):
    [called] = message(web.chat(PROMPT, model="plain", tools=TOOLS))["tool_calls"]
    assert json.loads(called["function"]["arguments"]) == {"text": answer(PROMPT)}
    assert web.chat(model="plain").ok
    assert [each["body"].get("stream") for each in engines["plain"].requests()] == [None, True]


def test_a_label_has_any_node_sent_requests_as_they_came(cluster, web, engines):
    sim = engines["vllm"]
    assert "tool_calls" not in message(web.chat(model="vllm", tools=TOOLS))
    route = f"/workers/{cluster.node(sim.url).id}"
    wrong = web.request("PATCH", route, json={"labels": {"stream": "never"}})
    assert (wrong.status_code, "choose from always" in wrong.text) == (400, True)
    for label in ("asked", "always"):
        assert web.request("PATCH", route, json={"labels": {"stream": label}}).ok
        until(lambda label=label: cluster.node(sim.url).info.labels.get("stream") == label)
        assert ("tool_calls" in message(web.chat(model="vllm", tools=TOOLS))) == (label == "asked")


def test_zero_asks_for_prompt_logprobs(web, engines):
    reply = web.post("/v1/completions", json={"model": "vllm", "prompt": PROMPT, "prompt_logprobs": 0})
    assert reply.json()["choices"][0]["prompt_logprobs"] == [None]


@pytest.mark.parametrize("model", ["vllm", "ollama"])
@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
@pytest.mark.parametrize("count", [1, 200])
def test_embeddings_arrive_unchanged_however_many(web, engines, model, encoding, count):
    texts = [f"text {number}" for number in range(count)]
    reply = web.openai().embeddings.create(model=model, input=texts, **encoding)
    assert [each.embedding for each in reply.data] == [embedding(text, 1024) for text in texts]
    assert (reply.model, reply.usage.prompt_tokens) == (model, 2 * count)


def test_embeddings_may_be_larger_than_any_other_answer(cluster, web):
    data = b",".join(b'{"embedding":[%b]}' % b",".join([b"-0.01234567890123456"] * 3072) for _ in range(1100))
    reply = http(f'{{"data":[{data.decode()}]}}')
    assert len(reply) > MAX_ANSWER
    with scripted(lambda head, _: reply if "/embeddings" in head else http("", 404)) as url:
        cluster.worker(url, model="large")
        answered = web.post("/v1/embeddings", json={"model": "large", "input": ["a"] * 1100})
    assert zlib.crc32(answered.content.strip()) == zlib.crc32(b'{"data":[%b]}' % data)


def turn(words, role="user"):
    return {"role": role, "content": "word " * words}


def test_ollama_shows_the_context_that_it_runs_with(cluster, web, engines):
    assert cluster.node(engines["ollama"].url).info.labels["max_context_length"] == "2100"
    assert web.chat(model="ollama", messages=[turn(1000), turn(1, "assistant"), turn(1000)]).ok


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("chat/completions", {"messages": [turn(1500), turn(1, "assistant"), turn(1500)]}),
        ("chat/completions", {"messages": [turn(3000)], "stream": True}),
        ("completions", {"prompt": "word " * 3000}),
        ("responses", {"input": [turn(3000)]}),
        ("messages", {"messages": [turn(3000)], "max_tokens": 5}),
        ("embeddings", {"input": ["word", "word " * 3000]}),
    ],
)
def test_a_prompt_that_ollama_would_cut_is_refused(web, engines, route, fields):
    engines["ollama"].reset()
    reply = web.post(f"/v1/{route}", json={"model": "ollama"} | fields)
    assert (reply.status_code, reply.json()["error"]["message"][:18]) == (400, "prompt is too long")
    assert route == "messages" or reply.json()["error"]["code"] == "context_length_exceeded"
    assert engines["ollama"].stats()["seen"] == 0


def test_several_prompts_are_all_counted_where_the_engine_reports_no_usage(web, engines):
    body = {"model": "strict", "prompt": ["x" * 400] * 100, "max_tokens": 1}
    usage = web.result(web.submit(body, endpoint="/v1/completions"))["usage"]
    assert usage["prompt_tokens"] == 10_100
