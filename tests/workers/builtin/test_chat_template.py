import json

import pytest

from tasks.runtime.errors import Refusal
from tests.workers.builtin.reciter import EARLIER_CALLS, OFFER, TEMPLATE, TOOLS, tagged_tokenizer
from tests.workers.builtin.tiny import END
from workers.builtin.chat_template import ChatTemplate
from workers.builtin.params import Chat, parse
from workers.builtin.text import Vocabulary

ASKED = {"role": "user", "content": "a"}
CALL = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": '{"city":"Zürich"}'}}
CHAT = [
    ASKED,
    {"role": "assistant", "content": None, "reasoning_content": "b", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "noon"}]},
]
WRITTEN = '{"name": "clock", "arguments": {"city": "Zürich"}}'


def rendered(template=TEMPLATE, **body):
    tokenizer = tagged_tokenizer(template=template)
    template = ChatTemplate(tokenizer, Vocabulary(tokenizer, 300, [END]))
    params = parse(Chat, {"messages": [ASKED]} | body)
    prompt = template.render(params)
    return prompt, template.layout(params, prompt)


def test_earlier_reasoning_calls_and_results_reach_the_template():
    prompt, _ = rendered(messages=CHAT)
    turn = f"<assistant><think>b</think><tool_call>{WRITTEN}</tool_call>"
    assert prompt == f"<user>a\n{turn}\n<tool>noon\n<assistant>"


def test_a_template_that_takes_xml_tools_and_drops_calls_gets_both():
    template = TEMPLATE.replace(OFFER, OFFER.replace(" tools ", " xml_tools ")).replace(EARLIER_CALLS, "")
    prompt, layout = rendered(template, messages=CHAT, tools=TOOLS)
    assert prompt.startswith('<tools>[{"type": "function", "function": {"name": "weather", "parameters": {')
    assert f"</think><tool_call>\n{WRITTEN}\n</tool_call>\n<tool>noon" in prompt
    assert layout.functions == {"weather", "clock"}


@pytest.mark.parametrize(
    "template",
    [
        TEMPLATE.replace(OFFER, ""),
        TEMPLATE.replace("c.function | tojson", "c.function.name ~ c.function.arguments"),
        TEMPLATE.replace("in messages", "in messages if m.role != 'tool'"),
        TEMPLATE.replace("{% if tools %}", "{% if tools and messages[0].content != 'a' %}"),
    ],
    ids=["no tools", "another syntax", "no results", "not for this chat"],
)
def test_tools_that_the_template_cannot_express_are_refused(template):
    with pytest.raises(Refusal) as refused:
        rendered(template, tools=TOOLS)
    assert (refused.value.param, refused.value.code) == ("tools", "unsupported_parameter")


def test_a_template_without_tools_gets_forced_ones_and_earlier_calls_in_plain_words():
    more = [CHAT[2], {"role": "user", "content": "c"}]
    forced = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "clock"}}}
    prompt, layout = rendered(TEMPLATE.replace(OFFER, ""), messages=[*CHAT, *more], **forced)
    offer, turns = prompt.split("\n\n", 1)
    assert offer.startswith("<user>Answer by calling")
    assert json.loads(offer.splitlines()[-1]) == TOOLS[1]["function"]
    results = "The call's result: noon\n\n" * 2
    assert turns == f"a\n<assistant><think>b</think>{WRITTEN}\n<user>{results}c\n<assistant>"
    assert (layout.bare_call, layout.functions) == (True, {"clock"})


def begun(text):
    return {"messages": [ASKED, {"role": "assistant", "content": text}], "continue_final_message": True}


@pytest.mark.parametrize(
    ("body", "first"),
    [
        ({}, "start"),
        ({"messages": [{"role": "user", "content": "<think>"}]}, "start"),
        ({"chat_template_kwargs": {"opening": "<think>\n"}}, "reasoning"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "content"),
        ({"reasoning_effort": "none"}, "content"),
        ({"reasoning_effort": "high"}, "start"),
        (begun("<think>So "), "reasoning"),
        (begun("<think>So</think>"), "content"),
        (begun("The <think> tag"), "content"),
    ],
)
def test_the_prompts_end_says_where_the_answer_begins(body, first):
    assert rendered(**body)[1].first == first
