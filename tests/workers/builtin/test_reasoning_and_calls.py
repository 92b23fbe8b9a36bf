import json
from dataclasses import asdict, replace
from functools import reduce

import jsonschema_rs
import pytest

from tasks.runtime.errors import Refusal
from tests.workers.builtin.reciter import (
    CALLS,
    CITY,
    CONTENT,
    OFFER,
    REASONING,
    TEMPLATE,
    TOOLS,
    save_reciter,
    token_of,
)
from tests.workers.builtin.support import hear
from tests.workers.builtin.test_sampling import schema_format
from tests.workers.builtin.test_transfer import handoff
from tests.workers.builtin.tiny import Local
from workers.attempts.choices import one_choice

BODY = {"say": "hi", "tools": TOOLS, "max_tokens": 200}
OPENED = {"chat_template_kwargs": {"opening": "<think>\n"}}
NAMED = {"tool_choice": {"type": "function", "function": {"name": "clock"}}}
JSON = {"response_format": schema_format(CITY | {"type": "object"})}
NESTED = reduce(lambda schema, _: {"items": schema}, range(50_000), {})
UNENFORCEABLE = {"properties": {"a": {"type": "array", "uniqueItems": True}}, "additionalProperties": False}


def tool(**function):
    return {"type": "function", "function": {"name": "weather"} | function}


@pytest.fixture(scope="module")
def reciter(reciter_model):
    return Local(reciter_model)


def test_a_whole_answer_has_openais_shape(reciter):
    answer = reciter.whole(**BODY)
    [choice] = answer["choices"]
    assert len({call.pop("id") for call in choice["message"]["tool_calls"]}) == 2
    assert choice["message"] == {
        "role": "assistant",
        "reasoning_content": REASONING,
        "content": CONTENT,
        "tool_calls": [{"type": "function", "function": call} for call in CALLS],
    }
    assert choice["finish_reason"] == "tool_calls"
    assert answer["usage"]["completion_tokens_details"] == {"reasoning_tokens": 12}


@pytest.mark.parametrize(
    ("body", "reasoning", "text", "calls", "finish"),
    [
        ({}, REASONING, CONTENT, CALLS, "tool_calls"),
        (OPENED, REASONING, CONTENT, CALLS, "tool_calls"),
        ({"reasoning_effort": "none"}, "", CONTENT, CALLS, "tool_calls"),
        ({"parallel_tool_calls": False}, REASONING, CONTENT, CALLS[:1], "tool_calls"),
        ({"stop": ["towns", " moment, p"]}, REASONING, "One", [], "stop"),
        ({"max_tokens": 4}, "Two caf", "", [], "length"),
        ({"max_tokens": 18}, REASONING, CONTENT + '<tool_call>\n{"name": "weather", ', [], "length"),
        ({"max_tokens": 21}, REASONING, CONTENT, CALLS[:1], "length"),
        ({"tool_choice": "none", "stop": "\n"}, REASONING, CONTENT + "<tool_call>", [], "stop"),
    ],
    ids=str,
)
def test_a_stream_has_its_parts_and_continues_from_every_point(reciter, body, reasoning, text, calls, finish):
    heard = heard_at_every_cut(reciter, BODY | body)
    assert (heard.reasoning, heard.text, heard.calls, heard.finish) == (reasoning, text, calls, finish)


def heard_at_every_cut(engine, body):
    outputs = engine.outputs(**body)
    undisturbed = hear(outputs)
    for cut in range(len(outputs) - 1):
        before = hear(outputs[:cut])
        assert not before.calls
        assert (
            hear(outputs[:cut] + engine.outputs({"resume": asdict(before.resume())}, **body)) == undisturbed
        )
    return undisturbed


@pytest.mark.parametrize(
    ("body", "reasoning"),
    [
        (NAMED, REASONING),
        (NAMED | OPENED, REASONING),
        (NAMED | {"reasoning_effort": "none"}, ""),
        ({"tool_choice": "required", "tools": TOOLS[1:], "parallel_tool_calls": False}, REASONING),
    ],
    ids=["named", "opened", "no reasoning", "required"],
)
def test_a_forced_call_follows_the_reasoning_from_every_point(reciter, body, reasoning):
    heard = heard_at_every_cut(reciter, BODY | body)
    [call] = heard.calls
    assert (heard.reasoning, heard.text, call["name"], heard.finish) == (reasoning, "", "clock", "tool_calls")
    assert jsonschema_rs.is_valid(CITY, json.loads(call["arguments"]))


@pytest.mark.parametrize("choice", [NAMED, {"tool_choice": "required"}], ids=["named", "required"])
def test_a_call_can_be_forced_on_a_template_without_tools(local, tmp_path, choice):
    thinker = Local(save_reciter(tmp_path, template=TEMPLATE.replace(OFFER, "")))
    for engine, reasoning in [(local, ""), (thinker, REASONING)]:
        heard = heard_at_every_cut(engine, BODY | choice)
        [call] = heard.calls
        assert (heard.reasoning, heard.text, heard.finish) == (reasoning, "", "tool_calls")
        assert call["name"] in (["clock"] if choice is NAMED else ["clock", "weather"])
        assert jsonschema_rs.is_valid(CITY, json.loads(call["arguments"]))
    cut_short = local.hear(**BODY | choice | {"max_tokens": 7})
    assert (cut_short.text, cut_short.calls, cut_short.finish) == ('{"name"', [], "length")


@pytest.mark.parametrize("body", [{}, OPENED, {"tools": None}], ids=["tools", "opened", "no tools"])
def test_json_follows_the_reasoning_from_every_point(reciter, body):
    # The model would rather call a tool.
    no_call = {"logit_bias": {str(token_of("<tool_call>")): -100}}
    heard = heard_at_every_cut(reciter, BODY | JSON | no_call | body)
    assert (heard.reasoning, heard.finish) == (REASONING, "stop")
    assert jsonschema_rs.is_valid(CITY, json.loads(heard.text))


def test_only_a_strict_function_is_held_to_its_schema_when_the_call_is_free(reciter):
    bern = CITY | {"properties": {"city": {"const": "Bern"}}}
    for strict, city in [(False, "Oslo"), (True, "Bern")]:
        tools = [tool(parameters=bern, strict=strict)]
        heard = reciter.hear(**BODY | {"tools": tools, "parallel_tool_calls": False})
        assert (heard.text, json.loads(heard.calls[0]["arguments"])) == (CONTENT, {"city": city})


@pytest.mark.parametrize(("parameters", "arguments"), [(None, "{}"), (UNENFORCEABLE, '{"a": [""]}')])
def test_a_loose_function_can_be_forced(reciter, parameters, arguments):
    forced = {"tools": [tool(parameters=parameters)], "tool_choice": tool()}
    assert reciter.hear(**BODY | forced).calls == [{"name": "weather", "arguments": arguments}]


def test_a_split_job_continues_in_its_reasoning(reciter, reciter_model):
    prefill, decode = Local(reciter_model, "prefill"), Local(reciter_model, "decode")
    body = BODY | NAMED
    outputs = reciter.outputs(**body)
    assert decode.hear(handoff(prefill, **body), **body) == hear(outputs)
    orders = handoff(prefill, resume=asdict(hear(outputs[:5]).resume()), **body)
    assert hear(outputs[:5] + decode.outputs(orders, **body)) == hear(outputs)
    assert decode.service.load()["prompt_tokens_computed"] == 0


def test_only_what_the_client_lacks_is_sent_and_only_if_the_ids_spell_the_rest(reciter):
    resume = hear(reciter.outputs(**BODY)[:16]).resume()
    rest = reciter.hear({"resume": asdict(replace(resume, reasoning="Two", text=""))}, **BODY)
    assert ("Two" + rest.reasoning, rest.text) == (REASONING, CONTENT)
    with pytest.raises(Refusal, match="do not spell"):
        reciter.hear({"resume": asdict(replace(resume, reasoning="Three"))}, **BODY)


def test_a_seeded_choice_is_the_same_alone_and_each_chunk_tells_its_prompt(local):
    body = {"prompt": ["a", "bcd"], "n": 2, "temperature": 1, "seed": 5}
    together = [choice["token_ids"] for choice in local.whole(**body)["choices"]]
    assert [local.hear(**one_choice(body, index)).token_ids for index in range(4)] == together
    told = {(c["index"], chunk["prompt_tokens"]) for chunk in local.ask(**body) for c in chunk["choices"]}
    assert told == {(0, 1), (1, 1), (2, 3), (3, 3)}


@pytest.mark.parametrize(
    ("param", "body"),
    [
        ("tools", {"tools": [{"type": "custom", "custom": {"name": "f"}}]}),
        ("tools", {"tools": [tool(name='a"b')]}),
        ("tools", {"tools": [tool(parameters=UNENFORCEABLE, strict=True)]}),
        ("tools", {"tools": [tool(parameters={"$ref": "#/nowhere"})], "tool_choice": "required"}),
        ("body", {"tools": [tool(parameters=NESTED)]}),
        ("body", {"response_format": schema_format(NESTED)}),
        ("tool_choice", {"tool_choice": tool(name="other")}),
        ("tool_choice", {"tool_choice": {"type": "allowed_tools", "allowed_tools": {}}}),
        ("response_format", {"response_format": schema_format(UNENFORCEABLE)}),
        (
            "reasoning_effort",
            {
                "reasoning_effort": "none",
                "chat_template_kwargs": {"enable_thinking": 1, "opening": "<think>"},
            },
        ),
        ("reasoning_effort", {"reasoning_effort": "some"}),
        ("messages", {"messages": [{"role": "assistant", "tool_calls": [tool(arguments="{")]}]}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(reciter, param, body):
    with pytest.raises(Refusal) as refused:
        reciter.ask(**{"messages": [{"role": "user", "content": "hi"}], "tools": TOOLS} | body)
    assert (refused.value.status, refused.value.param) == (400, param)
