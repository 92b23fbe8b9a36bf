"""A node with the label dialects=native, which gets Messages and Responses as they came."""

import json

import anthropic
import pytest

from tests.cluster import sse_events
from tests.sim import answer
from tests.streams import PROMPT, STEADY

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
QUESTION = [{"role": "user", "content": PROMPT}]
BODIES = {"/v1/messages": {"messages": QUESTION, "max_tokens": 12}, "/v1/responses": {"input": PROMPT}}


@pytest.fixture(scope="module")
def stack(cluster):
    web, sim = cluster.web(wait=False, admin_key="an-admin-key-for-tests", keepalive=0.2), cluster.sim()
    cluster.worker(sim, label=["dialects=native"], **STEADY)
    return [web.wait()], sim


@pytest.mark.parametrize("stream", [True, False])
def test_a_tool_loop_over_responses(web, sim, stream):
    responses, items = web.openai().responses, list(QUESTION)

    def turn():
        tools = [{"type": "function", "name": "look", "parameters": SCHEMA}]
        if not stream:
            return responses.create(model="sim", input=items, tools=tools, store=False)
        with responses.stream(model="sim", input=items, tools=tools, store=False) as events:
            return events.get_final_response()

    [asked] = turn().output
    assert (asked.name, json.loads(asked.arguments)) == ("look", {"text": answer(PROMPT)})
    items += [asked, {"type": "function_call_output", "call_id": asked.call_id, "output": "Found"}]
    assert turn().output_text == answer("Found")


@pytest.mark.parametrize("stream", [True, False])
def test_a_tool_loop_over_messages(web, sim, stream):
    api, messages = (
        anthropic.Anthropic(base_url=web.url, api_key=web.key, max_retries=0).messages,
        list(QUESTION),
    )

    def turn():
        fields = {"model": "sim", "max_tokens": 100, "tools": [{"name": "look", "input_schema": SCHEMA}]}
        if not stream:
            return api.create(messages=messages, **fields)
        with api.stream(messages=messages, **fields) as events:
            return events.get_final_message()

    assert api.count_tokens(model="sim", messages=messages).input_tokens == 3
    [asked] = (said := turn()).content
    assert (said.stop_reason, asked.name, asked.input) == ("tool_use", "look", {"text": answer(PROMPT)})
    result = {"type": "tool_result", "tool_use_id": asked.id, "content": "Found"}
    messages += [{"role": "assistant", "content": said.content}, {"role": "user", "content": [result]}]
    assert turn().content[0].text == answer("Found")


def stream(web, path):
    return sse_events(web.post(path, json=BODIES[path] | {"model": "sim", "stream": True}, stream=True))


@pytest.mark.parametrize(("path", "ending"), [("/v1/messages", []), ("/v1/responses", ["response.failed"])])
def test_a_stream_that_breaks_is_not_continued(web, sim, path, ending):
    sim.fault("reset", after=5)
    kinds = [event["type"] for event in stream(web, path)]
    assert kinds[-len(ending) - 1 :] == [*ending, "error"]
    assert kinds.count("message_start") + kinds.count("response.created") == 1


@pytest.mark.parametrize(("path", "kind"), [("/v1/messages", "ping"), ("/v1/responses", "keepalive")])
def test_a_silent_stream_gets_events(web, sim, path, kind):
    sim.hold(after=2)
    assert kind in (event["type"] for event in stream(web, path))


@pytest.mark.parametrize("field", ["previous_response_id", "conversation", "background"])
def test_no_key_reaches_what_the_service_has_stored(web, field):
    error = web.post("/v1/responses", json={"model": "sim", "input": PROMPT, field: "x"}).json()["error"]
    assert error["param"] == field


def test_an_alias_of_such_a_model_is_native_too(web, sim):
    assert web.request("PUT", "/admin/api/aliases/best", json={"model": "sim"}).ok
    assert web.post("/v1/responses", json={"model": "best", "input": PROMPT}).ok
    assert sim.requests()[-1]["path"] == "/v1/responses"
