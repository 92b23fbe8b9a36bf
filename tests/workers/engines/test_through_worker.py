"""Each dialect behind a real gateway, Redis and worker. A model is named after its dialect."""

import json

import anthropic
import openai
import pytest

from tests.cluster import chat_body, sse_events, text_of
from tests.sim import Sim, answer, engine_cmd
from tests.support import children_of, until
from tests.workers.engines.calls import PROMPT

DIALECTS = ("openai", "vllm", "sglang", "sglang-old", "sglang-grpc", "llamacpp", "ollama")
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
QUESTION = [{"role": "user", "content": PROMPT}]


@pytest.fixture(scope="module")
def pairs(cluster):
    pairs = {name: [cluster.sim(dialect=name, model=name) for _ in "ab"] for name in DIALECTS}
    cluster.worker(*(sim for pair in pairs.values() for sim in pair), label=["continuation=flags"])
    return pairs


@pytest.fixture
def pair(cluster, pairs):
    def pair(dialect):
        for sim in pairs[dialect]:
            sim.reset()
        until(lambda: sum(n.state == "ready" and dialect in n.spec.models for n in cluster.nodes()) == 2)
        return pairs[dialect]

    return pair


def holder(sims):
    return until(lambda: next((sim for sim in sims if sim.stats()["held"]), None))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_dialect_answers_and_is_cancelled(web, pair, dialect):
    sims = pair(dialect)
    reply = web.openai().chat.completions.create(model=dialect, messages=QUESTION)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (answer(PROMPT), "stop")

    for sim in sims:
        sim.hold(after=2)
    with web.chat(PROMPT, model=dialect, stream=True):
        held = holder(sims)
    until(lambda: held.stats()["aborted"] == 1)


@pytest.mark.parametrize(
    ("dialect", "endpoint"),
    [
        *((name, "chat/completions") for name in DIALECTS),
        ("openai", "completions"),
        ("ollama", "completions"),
    ],
)
def test_a_stream_outlives_its_engine(web, pair, dialect, endpoint):
    sims, expected = pair(dialect), answer(PROMPT, 10)
    limit = len(expected.encode()) if dialect == "sglang-grpc" else 10
    body = {"model": dialect, "stream": True, "max_tokens": limit, "stream_options": {"include_usage": True}}
    body |= {"prompt": PROMPT} if endpoint == "completions" else {"messages": QUESTION}
    for sim in sims:
        sim.hold(after=4)
    events, chunks = sse_events(web.post(f"/v1/{endpoint}", json=body, stream=True)), []
    while text_of(chunks) != answer(PROMPT, 4):
        chunks.append(next(events))
    victim = holder(sims)
    [survivor] = [sim for sim in sims if sim is not victim]
    survivor.release()
    victim.kill()

    *chunks, usage, done = *chunks, *events
    assert (text_of(chunks), done) == (expected, "[DONE]")
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    assert usage["usage"]["completion_tokens"] == limit
    assert not any(chunk.get("usage") for chunk in chunks)
    assert survivor.stats()["tokens"] == 6


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "llamacpp", "ollama"])
@pytest.mark.parametrize("fault", ["error", "abort"])
def test_a_failure_inside_a_200_is_taken_over(web, pair, dialect, fault):
    pair(dialect)
    job = web.result(web.submit(chat_body(PROMPT, model=dialect, sim={"fault": fault, "after": 3})))
    assert job["result"]["choices"][0]["message"]["content"] == answer(PROMPT)
    assert len(job["attempts"]) == 2


def test_an_engines_400_reaches_the_client(web, pair):
    for sim in pair("sglang"):
        sim.configure(context=2)
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        web.openai().chat.completions.create(model="sglang", messages=QUESTION, stream=True)


@pytest.mark.parametrize("stream", [True, False])
def test_a_tool_loop_over_chat(web, pair, stream):
    pair("vllm")
    chat, messages = web.openai().chat.completions, list(QUESTION)

    def turn():
        tools = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]
        if not stream:
            return chat.create(model="vllm", messages=messages, tools=tools).choices[0].message
        with chat.stream(model="vllm", messages=messages, tools=tools) as events:
            return events.get_final_completion().choices[0].message

    [asked] = (said := turn()).tool_calls
    assert (asked.function.name, json.loads(asked.function.arguments)) == ("look", {"text": answer(PROMPT)})
    messages += [said, {"role": "tool", "tool_call_id": asked.id, "content": "Found"}]
    assert turn().content == answer("Found")


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_engine_answers_messages_and_responses(web, pair, dialect):
    pair(dialect)
    api = anthropic.Anthropic(base_url=web.url, api_key=web.key, max_retries=0).messages
    assert api.create(model=dialect, max_tokens=5, messages=QUESTION).content[0].text == text_of_chat(
        web, dialect
    )
    assert api.count_tokens(model=dialect, messages=QUESTION).input_tokens >= 4
    asked = {"input": PROMPT, "max_output_tokens": 5, "prompt_cache_key": "k"}
    assert web.openai().responses.create(model=dialect, **asked).output_text == text_of_chat(web, dialect)


def text_of_chat(web, model):
    return web.chat(PROMPT, model=model, max_tokens=5).json()["choices"][0]["message"]["content"]


def test_messages_errors_have_anthropics_shape(web, pair):
    for sim in pair("vllm"):
        sim.configure(context=2)
    api = anthropic.Anthropic(base_url=web.url, api_key=web.key, max_retries=0).messages
    with pytest.raises(anthropic.BadRequestError, match="maximum context length") as raised:
        api.create(model="vllm", max_tokens=5, messages=QUESTION)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == (
        "error",
        "invalid_request_error",
    )


def test_a_launched_engine_is_restarted_and_stopped_only_after_draining(cluster, web):
    worker = cluster.worker(engine_cmd=engine_cmd(dialect="vllm", model="own"))
    crashing = web.chat(PROMPT, model="own", sim={"fault": "exit", "after": 3})
    assert crashing.json()["choices"][0]["message"]["content"] == answer(PROMPT)

    (engine,) = children_of(worker.process.pid)
    sim = Sim(port=int(engine.cmdline()[-1].removeprefix("--port=")))
    events = sse_events(web.chat(PROMPT, model="own", stream=True, sim={"hold": 3}))
    until(lambda: sim.stats()["held"])
    worker.process.terminate()
    until(lambda: cluster.node(worker.name).state == "draining")
    sim.release()
    assert (text_of(events), worker.process.wait(60)) == (answer(PROMPT), 0)
    until(lambda: not engine.is_running())
