"""Messages and Responses as chat requests."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.dialects import messages_request, responses_request
from tasks.runtime.errors import Refusal

HELLO = [{"role": "user", "content": "Hello"}]
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
LOOK = {"name": "look", "input_schema": {"type": "object"}}
FUNCTION = {"type": "function", "name": "look", "parameters": {"type": "object"}}
CALL = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": '{"at": "é"}'}}


def messages(**fields):
    return messages_request.translate({"model": "m", "messages": HELLO} | fields)


def responses(**fields):
    return responses_request.translate({"model": "m", "input": "Hello"} | fields, [])


def text(words, **more):
    return {"type": "text", "text": words, **more}


def test_a_turn_of_claude_code():
    used = {"type": "tool_use", "id": "c1", "name": "look", "input": {"at": "é"}}
    result = {"type": "tool_result", "tool_use_id": "c1", "is_error": True, "content": [text("No"), IMAGE]}
    thoughts = [{"type": "thinking", "thinking": "Hm", "signature": "x"}, {"type": "redacted_thinking"}]
    made = messages(
        system=[text("x-anthropic-billing-header: 1"), text("Be brief."), text("Be kind.", cache_control={})],
        messages=[
            *HELLO,
            {"role": "assistant", "content": [*thoughts, text("I look."), used]},
            {"role": "system", "content": "It is late."},
            {"role": "user", "content": [result, text("Go on")]},
        ],
    )
    assert made.chat["messages"] == [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        *HELLO,
        {"role": "assistant", "content": "I look.", "reasoning_content": "Hm", "tool_calls": [CALL]},
        {"role": "tool", "content": "The tool failed.\n\nNo", "tool_call_id": "c1"},
        {"role": "user", "content": [text("It is late."), PICTURE, text("Go on")]},
    ]


def test_a_turn_of_codex():
    thought = {
        "type": "reasoning",
        "summary": [{"type": "summary_text", "text": "Hm"}],
        "encrypted_content": "x",
    }
    made = responses(
        instructions="Be brief.",
        input=[
            {"role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]},
            *HELLO,
            thought,
            {"type": "function_call", "call_id": "c1", "name": "look", "arguments": '{"at": "é"}'},
            {
                "type": "custom_tool_call",
                "call_id": "c2",
                "namespace": "files",
                "name": "patch",
                "input": "+a",
            },
            {
                "type": "function_call_output",
                "call_id": "c1",
                "output": [{"type": "input_image", "image_url": PICTURE["image_url"]["url"]}],
            },
            {"type": "custom_tool_call_output", "call_id": "c2", "output": "Done"},
        ],
    )
    patch = {
        "id": "c2",
        "type": "function",
        "function": {"name": "files__patch", "arguments": '{"input": "+a"}'},
    }
    assert made.chat["messages"] == [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        *HELLO,
        {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [CALL, patch]},
        {"role": "tool", "content": "", "tool_call_id": "c1"},
        {"role": "tool", "content": "Done", "tool_call_id": "c2"},
        {"role": "user", "content": [PICTURE]},
    ]


SCHEMA = {"type": "json_schema", "schema": {"type": "object"}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "object"}}}
FORCED = {"type": "function", "function": {"name": "look"}}


@pytest.mark.parametrize(
    ("made", "expected"),
    [
        (
            messages(stop_sequences=["END"], top_k=3, max_tokens=9),
            {"stop": ["END"], "top_k": 3, "max_tokens": 9},
        ),
        (messages(output_config={"format": SCHEMA}), {"response_format": FORMAT}),
        (messages(tools=[LOOK], tool_choice={"type": "tool", "name": "look"}), {"tool_choice": FORCED}),
        (
            messages(tools=[LOOK], tool_choice={"type": "any", "disable_parallel_tool_use": True}),
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            messages(messages=[*HELLO, {"role": "assistant", "content": "{"}]),
            {"continue_final_message": True},
        ),
        (
            responses(max_output_tokens=9, text={"format": SCHEMA}),
            {"max_tokens": 9, "response_format": FORMAT},
        ),
        (
            responses(tools=[FUNCTION], tool_choice={"type": "function", "name": "look"}),
            {"tool_choice": FORCED},
        ),
    ],
)
def test_what_steers_the_answer_is_kept(made, expected):
    assert {name: made.chat[name] for name in expected} == expected


def test_only_the_allowed_tools_are_offered_and_none_of_a_servers():
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "look"}]}
    tools = [FUNCTION, FUNCTION | {"name": "other"}, {"type": "web_search"}]
    for made in (
        responses(tools=tools, tool_choice=choice),
        messages(tools=[LOOK, {"type": "web_search_20250305"}]),
    ):
        assert [tool["function"]["name"] for tool in made.chat["tools"]] == ["look"]


def test_long_names_in_a_namespace_fit_and_stay_apart():
    tools = [{"type": "namespace", "name": first + "n" * 60, "tools": [FUNCTION]} for first in "ab"]
    names = {tool["function"]["name"] for tool in responses(tools=tools).chat["tools"]}
    assert list(map(len, names)) == [64, 64]


def test_thinking_is_asked_for_only_when_the_client_does():
    for made, effort, thinks in [
        (messages(), "none", False),
        (messages(thinking={"type": "adaptive"}, output_config={"effort": "max"}), "high", True),
    ]:
        assert (made.body["reasoning_effort"], made.hides_reasoning) == (effort, not thinks)
        assert made.body["chat_template_kwargs"]["enable_thinking"] == thinks
    assert responses().optional == []


@pytest.mark.parametrize("translate", [messages, responses])
def test_an_unknown_field_is_passed_on_and_optional_unless_it_binds_the_answer(translate):
    made = translate(min_p=0.1, regex="a", n=2, metadata={"a": "b"})
    assert made.body.keys() & {"n", "metadata", "min_p", "regex"} == {"min_p", "regex"}
    assert {"min_p", "regex"} & set(made.optional) == {"min_p"}


def test_a_turn_of_only_results_ends_with_them():
    used = {"type": "tool_use", "id": "c1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "42"}
    turns = [
        *HELLO,
        {"role": "assistant", "content": [used]},
        {"role": "user", "content": [result, text("")]},
    ]
    assert [each["role"] for each in messages(messages=turns).chat["messages"]] == [
        "user",
        "assistant",
        "tool",
    ]


@pytest.mark.parametrize(
    ("translate", "fields", "param"),
    [
        (messages, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        (messages, {"tools": [LOOK, {"type": "bash_20250124", "name": "bash"}]}, "tools[1].type"),
        (messages, {"mcp_servers": [{}]}, "mcp_servers"),
        (
            messages,
            {"messages": [{"role": "user", "content": [{"type": "new"}]}]},
            "messages[0].content[0].type",
        ),
        (messages, {"messages": [{"role": "user", "content": 7}]}, "messages[0].content"),
        (responses, {"include": ["message.output_text.logprobs"]}, "include"),
        (responses, {"conversation": "c"}, "conversation"),
        (responses, {"tools": [FUNCTION, {"type": "file_search"}]}, "tools[1].type"),
        (responses, {"tools": [FUNCTION, FUNCTION]}, "tools[1].name"),
        (responses, {"input": [{"type": "compaction"}]}, "input[0].type"),
        (
            responses,
            {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]},
            "input[0].content[0].file_id",
        ),
        (responses, {"background": True, "store": False}, "store"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(translate, fields, param):
    with pytest.raises(Refusal) as refused:
        translate(**fields)
    assert (refused.value.status, refused.value.param) == (400, param)
    assert f"`{param}`" in refused.value.message


WORDS = st.sampled_from(["a", "b", ""])
USER_BLOCKS = (
    WORDS.map(text) | st.just(IMAGE) | st.just({"type": "tool_result", "tool_use_id": "c", "content": "r"})
)
OWN_BLOCKS = WORDS.map(text) | st.sampled_from(
    [{"type": "thinking", "thinking": "t"}, {"type": "tool_use", "id": "c", "name": "look", "input": {}}]
)
ROUNDS = st.lists(
    st.tuples(st.lists(OWN_BLOCKS, min_size=1), st.lists(USER_BLOCKS, min_size=1), WORDS), max_size=4
)


@settings(deadline=None)
@given(ROUNDS)
def test_a_growing_conversation_keeps_its_beginning(rounds):
    turns, earlier = list(HELLO), []
    for own, users, reminder in rounds:
        turns += [{"role": "assistant", "content": own}, {"role": "user", "content": users}]
        turns += [{"role": "system", "content": reminder}] * bool(reminder)
        made = messages(system="Be brief.", messages=turns).chat["messages"]
        assert made[: len(earlier)] == earlier
        assert [each["role"] for each in made].count("system") == 1
        earlier = made


NAMES = "type role content text source input output id name call_id tool_use_id tools summary format schema"
KINDS = "text image document tool_use tool_result search_result user assistant function custom namespace"
KINDS += " message reasoning function_call function_call_output allowed_tools json_schema base64 input_image"
ANYTHING = st.recursive(
    st.none() | st.integers() | st.sampled_from(KINDS.split()),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES.split()), inner, max_size=4)
    ),
)
FIELDS = "messages system input instructions tools tool_choice text reasoning thinking output_config store"


@settings(max_examples=300, deadline=None)
@given(
    st.sampled_from([messages, responses]),
    st.dictionaries(st.sampled_from(FIELDS.split()), ANYTHING, max_size=2),
)
def test_any_json_is_translated_or_refused(translate, fields):
    try:
        assert translate(**fields).chat["messages"]
    except Refusal as refusal:
        assert refusal.param
