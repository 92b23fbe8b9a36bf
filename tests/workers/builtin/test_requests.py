from dataclasses import asdict

import pytest

from tasks.runtime.errors import Refusal
from tests.workers.builtin.support import hear
from tests.workers.builtin.test_sampling import PERSON, schema_format
from tests.workers.builtin.tiny import END, byte_tokenizer

TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.mark.parametrize(
    ("param", "value"),
    [
        ("tools", TOOLS),
        ("tool_choice", "required"),
        ("reasoning_effort", "high"),
        ("best_of", 2),
        ("made_up", 1),
        ("kv_transfer_params", {"remote_host": "elsewhere"}),
        ("temperature", 3),
        ("temperature", "1"),
        ("top_p", True),
        ("max_tokens", 0),
        ("max_completion_tokens", 10**30),
        ("n", 129),
        ("stop", [1]),
        ("stop", "x" * 1001),
        ("top_logprobs", 2),
        ("logit_bias", {"264": 1}),
        ("logit_bias", {"x": 1}),
        ("response_format", {"type": "yaml"}),
        ("response_format", {"type": "json_schema"}),
        ("response_format", schema_format({"type": "nonsense"})),
        ("response_format", schema_format({"$ref": "#/nowhere"})),
        ("chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
        ("messages", []),
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]),
        ("messages", [{"role": "user", "content": "x" * 1_000_000}]),
        ("messages", [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "["}}]}]),
        ("prompt", ""),
        ("prompt", []),
        ("prompt", [264]),
        ("prompt", [-1]),
        ("prompt", [1, "a"]),
        ("prompt", ["a"] * 129),
        ("prompt", None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_honoured_is_a_400_that_names_it(local, param, value):
    with pytest.raises(Refusal) as refused:
        local.ask(**({} if param in ("prompt", "messages") else {"say": "hi"}), **{param: value})
    assert (refused.value.status, refused.value.param) == (400, param)
    assert f"`{param}`" in refused.value.message


def test_harmless_parameters_change_nothing(local):
    harmless = {"user": "u", "metadata": {"a": "b"}, "prompt_cache_key": "k", "store": False, "best_of": 1}
    harmless |= {"tools": TOOLS, "tool_choice": "none", "made_up": None, "stop": None, "top_k": -1, "n": 1}
    harmless |= {"response_format": {"type": "text"}, "logit_bias": {}, "logprobs": False}
    assert local.hear(say="hi", max_tokens=8, **harmless) == local.hear(say="hi", max_tokens=8)


def test_messages_go_through_the_chat_template(local):
    messages = [
        {"role": "developer", "content": "a"},
        {"role": "user", "content": [{"type": "text", "text": "b"}]},
    ]
    chat = local.hear(messages=messages, chat_template_kwargs={"opening": "c"}, max_completion_tokens=8)
    assert chat == local.hear(prompt="<system>a\n<user>b\n<assistant>c", max_tokens=8)
    messages.append({"role": "assistant", "content": "d"})
    continued = local.hear(messages=messages, continue_final_message=True, max_tokens=8)
    assert continued == local.hear(prompt="<system>a\n<user>b\n<assistant>d", max_tokens=8)


def test_a_stream_is_the_whole_answer_and_the_tokenizers_text(local):
    body = {"say": "hi", "max_tokens": 60, "ignore_eos": True}
    heard, whole = local.hear(**body), local.whole(**body)
    assert heard.text == whole["choices"][0]["message"]["content"]
    assert heard.text == byte_tokenizer().decode(heard.token_ids, skip_special_tokens=True)
    assert (heard.finish, heard.usage) == (
        "length",
        {"prompt_tokens": 20, "completion_tokens": 60, "total_tokens": 80},
    )
    assert not any("usage" in chunk for chunk in local.ask(**body, stream_options=None))


def test_a_completion_has_16_tokens_by_default_and_can_echo(local):
    plain = local.hear(prompt="once", ignore_eos=True)
    assert len(plain.token_ids) == 16
    assert local.hear(prompt="once", ignore_eos=True, echo=True).text == "once" + plain.text


def spelling(text):
    """Makes the random model say only these characters."""
    return {
        "logit_bias": {str(token): 100 for token in byte_tokenizer().encode(text)},
        "temperature": 2,
        "seed": 1,
    }


@pytest.mark.parametrize(
    ("body", "finish"),
    [
        ({"say": "hi", "max_tokens": 14}, "length"),
        ({"prompt": "hi", "echo": True, "max_tokens": 14, **spelling("é")}, "length"),
        (
            {
                "say": "hi",
                "max_tokens": 14,
                "frequency_penalty": 2,
                "repetition_penalty": 2,
                **spelling("abc"),
            },
            "length",
        ),
        ({"say": "hi", "max_tokens": 99, "stop": ["aba", "bbb"], **spelling("abc")}, "stop"),
        ({"say": "hi", "max_tokens": 99, "logit_bias": {str(END): 4}, "temperature": 1, "seed": 2}, "stop"),
        ({"say": "hi", "response_format": schema_format(PERSON), "temperature": 1, "seed": 3}, "stop"),
    ],
    ids=["greedy", "half characters", "penalties", "stop strings", "end token", "grammar"],
)
def test_an_answer_continues_exactly_from_every_point(local, body, finish):
    outputs = local.outputs(**body)
    undisturbed = hear(outputs)
    assert undisturbed.finish == finish
    assert 3 < len(undisturbed.token_ids) < 45
    for cut in range(len(outputs)):
        before = hear(outputs[:cut])
        rest = local.outputs({"resume": asdict(before.resume())}, **body)
        assert hear(outputs[:cut] + rest) == undisturbed
