import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.cluster import chat_body, sse_events, text_of
from tests.sim import answer, embedding
from tests.support import until

CHAT = "/v1/chat/completions"


def test_chat_through_the_sdk(web):
    raw = web.openai().chat.completions.with_raw_response.create(**chat_body(max_tokens=7))
    reply = raw.parse()
    assert reply.choices[0].message.content == answer("Hello", 7)
    assert (reply.choices[0].message.role, reply.choices[0].finish_reason) == ("assistant", "length")
    assert (reply.object, reply.model, reply.usage.completion_tokens) == ("chat.completion", "sim", 7)
    job = web.get(f"/v1/jobs/{raw.headers['x-request-id']}").json()
    assert (job["status"], job["result"]["id"], job["attempts"][0]["node"]) == ("completed", reply.id, "a")


def test_a_stream_has_one_id_and_one_role(web):
    chunks = list(web.openai().chat.completions.create(**chat_body(max_tokens=9, stream=True)))
    assert text_of(chunks) == answer("Hello", 9)
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    assert [chunk.choices[0].delta.role for chunk in chunks].count("assistant") == 1


def test_usage_comes_only_when_asked_and_is_always_counted(web):
    asked = list(sse_events(web.chat(max_tokens=3, stream=True, stream_options={"include_usage": True})))
    assert asked[-1] == "[DONE]"
    assert (asked[-2]["choices"], asked[-2]["usage"]["completion_tokens"]) == ([], 3)
    response = web.chat(max_tokens=3, stream=True)
    assert all(chunk["choices"] and "usage" not in chunk for chunk in list(sse_events(response))[:-1])
    assert web.result(response.headers["x-request-id"])["usage"]["completion_tokens"] == 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK's, for completions
def test_completions_embeddings_and_models(web):
    client, asked = web.openai(), {"model": "sim", "prompt": "Hi", "max_tokens": 4}
    assert client.completions.create(**asked).choices[0].text == answer("Hi", 4)
    assert text_of(client.completions.create(**asked, stream=True)) == answer("Hi", 4)
    vector = client.embeddings.create(model="sim", input="Hi").data[0].embedding
    assert vector == pytest.approx(embedding("Hi"), abs=1e-6)
    assert [model.id for model in client.models.list()] == ["sim"] == [client.models.retrieve("sim").id]


def test_several_choices_and_tool_calls_are_put_together(web):
    assert [choice["index"] for choice in web.chat(n=3, max_tokens=2).json()["choices"]] == [0, 1, 2]
    tools = [{"type": "function", "function": {"name": "note", "parameters": {}}}]
    (choice,) = web.chat(tools=tools).json()["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "note")
    assert "text" in json.loads(call["function"]["arguments"])


def test_unknown_fields_pass_both_ways_and_no_default_is_added(web, sim):
    extra = {"made_up": {"deep": [1, None]}, "chat_template_kwargs": {"thinking": False}}
    parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    reply = web.post(CHAT, json=chat_body(**extra), headers={"traceparent": parent}).json()
    assert reply["echo"]["made_up"] == extra["made_up"]
    seen = sim.requests()[-1]
    assert seen["body"] == chat_body(**extra, stream=True, stream_options={"include_usage": True})
    assert seen["headers"]["traceparent"] == parent


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_keeps_its_name(web, field):
    message = web.chat(max_tokens=5, sim={"field": field}).json()["choices"][0]["message"]
    assert message[field] == answer("Hello", 5)


@pytest.mark.parametrize("stream", [False, True])
def test_an_engine_that_does_not_stream_still_serves(web, stream):
    response = web.chat(max_tokens=5, stream=stream, sim={"whole": True})
    text = text_of(sse_events(response)) if stream else response.json()["choices"][0]["message"]["content"]
    assert text == answer("Hello", 5)


@pytest.mark.parametrize("stream", [False, True])
def test_an_engines_400_is_relayed_and_not_retried(web, sim, stream):
    sim.reset()
    sim.fault("status", status=400, message="temperature is silly")
    with pytest.raises(openai.BadRequestError, match="temperature is silly"):
        web.openai().chat.completions.create(**chat_body(stream=stream))
    assert sim.stats()["seen"] == 1


def test_an_unknown_model_is_a_404_that_names_the_known(web):
    response = web.chat(model="nope")
    assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")
    assert "sim" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "empty"),
        (b"{", 400, "not valid JSON"),
        (b'{"model": "\xff"}', 400, "not valid JSON"),
        (b'{"model": "sim", "x": 1e999}', 400, "not valid JSON"),
        (b"[1]", 400, "object"),
        (b'{"a":' * 50_000, 400, "nested"),
        (b'{"a":' * 200 + b"1" + b"}" * 200, 400, "nested"),
        ({}, 400, "`model` is required"),
        (chat_body(model=["sim"]), 400, "`model`"),
        (chat_body(model="a\nb"), 400, "`model`"),
        (chat_body(messages="Hi"), 400, "`messages`"),
        (chat_body(messages=[1]), 400, "`messages`"),
        (chat_body(stream="yes"), 400, "`stream`"),
        (chat_body(max_tokens="5"), 400, "`max_tokens`"),
        (chat_body(n=0), 400, "`n`"),
        (chat_body(stream_options=[]), 400, "`stream_options`"),
        (chat_body("x" * (1 << 20)), 413, "larger than"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_gets_a_clear_answer(web, body, status, cause):
    response = web.post(CHAT, data=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}


def test_a_chunked_body_is_bounded_too(web):
    assert web.post(CHAT, data=iter([b" " * (1 << 19)] * 3)).status_code == 413
    assert web.post(CHAT, data=iter([json.dumps(chat_body()).encode()])).ok


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_plain_curl_and_files_from_windows_are_accepted(web, encoding):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    reply = web.post(CHAT, data=json.dumps(chat_body(max_tokens=2)).encode(encoding), headers=form).json()
    assert reply["choices"][0]["message"]["content"] == answer("Hello", 2)


def test_unknown_routes_and_methods_have_the_error_shape(web):
    assert web.get("/v1/nothing").json()["error"]["code"] == "not_found"
    assert web.get(CHAT).status_code == 405
    assert web.post("/v1/messages", data=b"{").json()["type"] == "error"


def test_more_requests_than_slots_all_finish_within_the_slots(web, sim):
    sim.reset()
    with ThreadPoolExecutor(10) as pool:
        replies = list(
            pool.map(lambda i: web.chat(f"q{i}", max_tokens=5, sim={"token_delay": 0.02}), range(10))
        )
    assert [r.json()["choices"][0]["message"]["content"] for r in replies] == [
        answer(f"q{i}", 5) for i in range(10)
    ]
    assert sim.stats()["most_at_once"] <= 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_cancelled_at_the_engine(web, sim, shared_cluster, stream):
    sim.reset()
    with web.send_raw(chat_body(stream=stream, sim={"hold": 2})):
        until(lambda: sim.stats()["held"] == 1)
        assert shared_cluster.node("a").running == 1
    until(lambda: sim.stats()["aborted"] == 1)
    assert shared_cluster.node("a").running == 0
    assert web.get("/v1/jobs?limit=1").json()["data"][0]["status"] == "cancelled"


def test_a_client_that_leaves_while_queued_never_reaches_the_engine(web, sim, shared_cluster):
    sim.reset()
    sim.hold(after=1)
    running = [web.submit() for _ in range(4)]
    with web.send_raw(chat_body()):
        until(lambda: shared_cluster.counts()["waiters"] == 1)
    until(lambda: shared_cluster.counts()["waiters"] == 0)
    sim.release()
    assert [web.result(job)["status"] for job in running] == ["completed"] * 4
    assert sim.stats()["seen"] == 4
