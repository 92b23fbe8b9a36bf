"""The official SDKs, through real processes, on an engine that serves only chat."""

import io
import json

import anthropic
import openai
import pytest

from tests.cluster import sse_events
from tests.streams import STEADY, paused, wait_held
from tests.support import until

HELLO = [{"role": "user", "content": "Hello"}]
LOOK = {"name": "look", "input_schema": {"type": "object"}}
THINKING = {"type": "enabled", "budget_tokens": 1024}
ARGUMENTS = {"path": "a file with a long name"}
BODIES = {
    "/v1/messages": {"model": "sim", "messages": HELLO, "max_tokens": 99, "thinking": THINKING},
    "/v1/responses": {"model": "sim", "input": "Hello"},
}
EITHER = pytest.mark.parametrize("path", BODIES)


def ways_of(web, *jobs):
    return [each["way"] for job in jobs for each in web.result(job)["attempts"][1:]]


def test_anthropics_sdk_finishes_a_task_while_the_engine_keeps_dying(web, claude, sim):
    def turn(messages):
        with claude.messages.stream(
            **BODIES["/v1/messages"] | {"messages": messages, "tools": [LOOK]}
        ) as events:
            return events.get_final_message()

    def task():
        first = turn(HELLO)
        result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "Seen"}
        return first, turn(
            [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        )

    def said(message):
        return (
            [block.model_dump(exclude={"id"}) for block in message.content],
            message.stop_reason,
            message.usage,
        )

    sim.configure(call=f"look {json.dumps(ARGUMENTS)}")
    undisturbed = task()
    sim.die_in("reasoning", "call", "content")
    first, second = task()
    assert [said(first), said(second)] == list(map(said, undisturbed))
    assert ([each.type for each in first.content], first.content[1].input) == (
        ["thinking", "tool_use"],
        ARGUMENTS,
    )
    assert (first.stop_reason, second.stop_reason) == ("tool_use", "end_turn")
    assert ways_of(web, *(each.id.removeprefix("msg_") for each in (first, second))) == ["text"] * 3


def test_openais_sdk_finishes_a_task_while_the_engine_keeps_dying(web, gpt, sim):
    def turn(**fields):
        tools = [{"type": "function", "name": "look", "parameters": {}}]
        with gpt.responses.stream(model="sim", tools=tools, **fields) as events:
            return events.get_final_response()

    def task():
        first = turn(input="Hello")
        result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Seen"}
        return first, turn(input=[result], previous_response_id=first.id)

    def said(response):
        return [
            item.model_dump(exclude={"id", "call_id"}, warnings=False) for item in response.output
        ], response.usage

    sim.configure(call=f"look {json.dumps(ARGUMENTS)}")
    undisturbed = task()
    sim.die_in("reasoning", "call", "content")
    first, second = task()
    assert [said(first), said(second)] == list(map(said, undisturbed))
    assert (json.loads(first.output[1].arguments), bool(second.output_text)) == (ARGUMENTS, True)
    assert ways_of(web, *(each.id.removeprefix("resp_") for each in (first, second))) == ["text"] * 3


def test_a_message_without_thinking_is_only_its_text(claude):
    reply = claude.messages.create(model="sim", messages=HELLO, max_tokens=3)
    assert ([block.type for block in reply.content], reply.stop_reason) == (["text"], "max_tokens")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (1, 3)


def test_tokens_are_counted_by_the_engine_or_else_estimated(cluster, claude, sim):
    asked = {"messages": [{"role": "user", "content": "a " * 50}]}
    assert claude.messages.count_tokens(model="sim", **asked).input_tokens == 51
    assert sim.stats()["seen"] == 0
    with cluster.scope():
        cluster.worker(cluster.sim(model="plain"), **STEADY)
        assert claude.messages.count_tokens(model="plain", **asked).input_tokens == 27


@EITHER
def test_a_stream_is_picked_up_through_another_gateway(web, other_web, sim, path):
    sim.hold(after=10)
    response = web.post(path, json=BODIES[path] | {"stream": True}, stream=True)
    events = (each for each in sse_events(response) if each["type"] not in ("ping", "keepalive"))
    seen = [next(events) for _ in range(5)]
    again = other_web.get(f"/v1/jobs/{response.headers['x-request-id']}/events?after=5", stream=True)
    sim.release()
    assert [each for each in sse_events(again) if each["type"] not in ("ping", "keepalive")] == list(events)
    assert seen[0]["type"] in ("message_start", "response.created")


@EITHER
def test_a_job_and_its_retry_answer_in_their_dialect(web, path):
    job = web.result(web.submit(BODIES[path], endpoint=path))
    again = web.result(web.post(f"/v1/jobs/{job['id']}/retry").json()["id"])
    for each in (job, again):
        blocks = each["result"].get("content") or each["result"]["output"]
        assert (each["endpoint"], len(blocks), each["usage"]["completion_tokens"]) == (path, 2, 24)


@EITHER
def test_a_batch_answers_in_its_dialect(cluster, gpt, path):
    with cluster.scope():
        cluster.clock()
        line = json.dumps({"custom_id": "a", "method": "POST", "url": path, "body": BODIES[path]})
        file = gpt.files.create(file=("in.jsonl", io.BytesIO(line.encode())), purpose="batch")
        batch = gpt.batches.create(input_file_id=file.id, endpoint=path, completion_window="24h")
        output = until(lambda: gpt.batches.retrieve(batch.id).output_file_id)
        body = json.loads(gpt.files.content(output).text)["response"]["body"]
        assert (body.get("type") or body["object"]) in ("message", "response")
        assert body["usage"]["output_tokens"] == 24


@pytest.mark.parametrize(("path", "kind"), [("/v1/messages", "ping"), ("/v1/responses", "keepalive")])
def test_a_waiting_stream_gets_events(cluster, web, sim, path, kind):
    with paused(cluster, "engine"):
        events = sse_events(web.post(path, json=BODIES[path] | {"stream": True}, stream=True))
        assert [next(events)["type"] for _ in range(4)][2:] == [kind, kind]
    assert list(events)[-1]["type"] in ("message_stop", "response.completed")


def test_the_sdks_read_past_keep_alives(claude, gpt, sim):
    sim.configure(first_token_delay=0.7)
    with claude.messages.stream(**BODIES["/v1/messages"]) as events:
        assert events.get_final_text()
    with gpt.responses.stream(**BODIES["/v1/responses"]) as events:
        assert events.get_final_response().output_text


def test_an_overflow_comes_in_the_form_that_agents_compact_on(web, claude, gpt, sim):
    sim.configure(context=10)
    long = [{"role": "user", "content": "word " * 25}]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 25 tokens > 10 maximum"):
        claude.messages.create(model="sim", messages=long, max_tokens=9)
    with pytest.raises(openai.BadRequestError) as raised:
        gpt.responses.create(model="sim", input=long)
    assert (
        raised.value.code == web.chat(long[0]["content"]).json()["error"]["code"] == "context_length_exceeded"
    )


def test_a_late_failure_is_a_failed_response_and_an_error(cluster, web, sim):
    sim.configure(context=1)
    with paused(cluster, "engine"):
        events = sse_events(
            web.post("/v1/responses", json={"model": "sim", "input": "Hi there", "stream": True}, stream=True)
        )
        next(events)
    *_, failed, error = events
    assert (failed["type"], error["type"]) == ("response.failed", "error")
    assert failed["response"]["error"]["code"] == error["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("words", "then"),
    [
        ("Requested token count exceeds the model's maximum context length of 4096 tokens.", {}),
        ("max_tokens=8000 cannot be greater than max_model_len=4096.", {}),
        (
            "'max_tokens' is not supported. Use 'max_completion_tokens' instead.",
            {"max_completion_tokens": 8000},
        ),
    ],
)
def test_a_limit_that_the_engine_refuses_is_only_a_limit(claude, sim, words, then):
    sim.fault("status", status=400, message=words)
    assert claude.messages.create(model="sim", messages=HELLO, max_tokens=8000).content
    limits = [{n: v for n, v in each["body"].items() if n.startswith("max_")} for each in sim.requests()]
    assert limits == [{"max_tokens": 8000}, then]


def test_a_tools_picture_does_not_block_a_model_that_cannot_see(claude, sim):
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
    used = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [picture]}
    turns = [*HELLO, {"role": "assistant", "content": [used]}, {"role": "user", "content": [result]}]
    assert claude.messages.create(model="sim", messages=turns, max_tokens=3).content
    assert "cannot see" in str(sim.requests()[-1]["body"]["messages"][-1])
    with pytest.raises(anthropic.BadRequestError, match="image input is not supported"):
        claude.messages.create(model="sim", messages=[{"role": "user", "content": [picture]}], max_tokens=3)


def test_a_takeover_leaves_out_what_the_first_engine_refused(cluster, web):
    with cluster.scope():
        sims = [cluster.sim(dialect="vllm", model="picky", refuses="reasoning_effort") for _ in range(2)]
        cluster.worker(*sims, **STEADY)
        body = {"model": "picky", "messages": HELLO, "max_tokens": 12, "stream": True}
        response = web.post("/v1/messages", json=body | {"sim": {"fault": "reset", "after": 5}}, stream=True)
        assert list(sse_events(response))[-1]["type"] == "message_stop"
        assert ways_of(web, response.headers["x-request-id"]) == ["text"]


def test_a_field_that_the_engine_refuses_is_left_out_for_that_key_alone(web, sim):
    sim.configure(refuses="brand_new")
    body = BODIES["/v1/messages"] | {"brand_new": 1, "min_p": 0.1}
    key = web.post("/admin/api/keys", json={"name": "other"}).json()["key"]
    assert all(web.post("/v1/messages", json=body, key=each).ok for each in (web.key, web.key, key))
    sent = [each["body"].keys() & {"brand_new", "min_p"} for each in sim.requests()]
    assert list(map(len, sent)) == [2, 1, 1, 2, 1]
    assert web.post("/v1/messages", json=body | {"lora": [1]}, key=key).status_code == 400


@EITHER
def test_only_a_model_of_native_nodes_gets_requests_as_they_came(cluster, web, path):
    with cluster.scope():
        hosted, local = (cluster.sim(model="hosted") for _ in range(2))
        cluster.worker(hosted, label=["dialects=native"], **STEADY)
        body = BODIES[path] | {"model": "hosted"}
        assert web.post(path, json=body).ok
        assert [(each["path"], each["body"]) for each in hosted.requests()] == [(path, body)]
        worker = cluster.worker(local, **STEADY)
        assert web.post(path, json=body).ok
        assert [each["path"] for each in hosted.requests()[1:] + local.requests()] == ["/v1/chat/completions"]
        worker.stop()
        assert web.post(path, json=body).ok
        assert hosted.requests()[-1]["path"] == path


def test_a_client_that_leaves_cancels_its_message(claude, sim):
    sim.hold(after=4)
    with claude.messages.stream(**BODIES["/v1/messages"]):
        wait_held(sim)
    until(lambda: sim.stats()["aborted"])
