"""vLLM itself, with vllm_reciter.py in place of a model. docs/engines.md says what must be installed."""

import os
import shlex
import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
import requests

from tests.streams import STEADY
from tests.support import free_port, until
from tests.workers.engines.cuts import CuttingProxy, answers_at_cuts, streamed
from workers.contract.run import examine_engine

pytestmark = [pytest.mark.optin, pytest.mark.timeout(900)]

SERVE = """vllm serve HuggingFaceTB/SmolLM3-3B --host 127.0.0.1 --max-model-len 4096 --enforce-eager
    --distributed-executor-backend tests.workers.engines.vllm_reciter.Reciter --no-async-scheduling"""
ENV = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",  # or it wants a build of Triton for CPUs, though no kernel runs
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(Path(__file__).parents[3]),
}
PARSERS = "--reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser hermes"
LIMIT = "--override-generation-config.max_new_tokens 400"
SERVERS = {
    "ids": f"{PARSERS} --enable-prompt-token-ids",
    "text": f"{PARSERS} --trust-request-chat-template {LIMIT}",
    "rust": f"{PARSERS} {LIMIT}",
    # This one's renderer is not a template, and closes a last message whatever it is asked.
    "closes": "--tokenizer-mode deepseek_v4",
    "strips": "--reasoning-parser granite_thinking_parser --enable-prompt-token-ids",
}

THOUGHT = "<think>\nLet me see.\n\nA crab 🦀 walks, if a < b.\n</think>"
TEXT = "It walks:\n\n- left  \n  - café 日本語 🦀🦀 and right.\nDone now."
CALL = '<tool_call>\n{"name": "note", "arguments": {"text": "a b"}}\n</tool_call>'
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOLS = {"tools": [{"type": "function", "function": {"name": "note", "parameters": SCHEMA}}]}
ANSWERS = {
    "reasoned": (f"{THOUGHT}\n\n{TEXT}", {}),
    "hidden": (f"{THOUGHT}\n\n{TEXT}", {"include_reasoning": False}),
    "unreasoned": (TEXT, {"chat_template_kwargs": {"enable_thinking": False}}),
    "stopped": (f"{THOUGHT}\n\n{TEXT}", {"stop": "\nDone"}),
    "call": (f"{THOUGHT}\n\nI will note it.\n\n{CALL}", TOOLS),
    "forced": (f"{THOUGHT}GAP{CALL}", TOOLS | {"tool_choice": "required"}),
    "json": (THOUGHT + 'GAP{"words": ["one", "two"]}', {"response_format": {"type": "json_object"}}),
}
TEMPLATE = """{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.role == "assistant" %}<think>

</think>
{% endif %}{{ CONTENT }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
<think>

</think>
{% endif %}"""


def on(*servers):
    return pytest.mark.parametrize("vllm", servers, indirect=True, scope="module")


@pytest.fixture(scope="module")
def vllm(request, cluster):
    """A proxy to the server, behind a worker. The model has the server's name."""
    name, port = request.param, free_port()
    command = shlex.split(f"{SERVE} --served-model-name {name} --port {port} {SERVERS[name]}")
    env = os.environ | ENV | {"VLLM_USE_RUST_FRONTEND": str(int(name == "rust"))}
    with (log := cluster.folder / f"vllm-{name}.log").open("w") as output:
        server = subprocess.Popen(command, env=env, stdout=output, stderr=subprocess.STDOUT)

    def answers():
        assert server.poll() is None, log.read_text()
        with suppress(requests.RequestException):
            return requests.get(f"http://127.0.0.1:{port}/health", timeout=5).ok

    try:
        until(answers, timeout=600)
        with CuttingProxy(f"http://127.0.0.1:{port}") as proxy:
            proxy.model, worker = name, cluster.worker(proxy.url, **STEADY)
            yield proxy
            worker.stop()
    finally:
        server.terminate()
        server.wait()


def order(script):
    return f"Recite {script.encode().hex()}."


def chat(vllm, script, **fields):
    return {"model": vllm.model, "messages": [{"role": "user", "content": order(script)}]} | fields


def ways_taken(web, vllm, body, endpoint="chat/completions"):
    """Of a cut after every third event. Each must give the undisturbed answer, or a true beginning of it."""
    [(prompt_tokens, tokens)] = streamed(web, body, endpoint)[0]["usage"]
    whole, continued = answers_at_cuts(web, vllm, body, range(2, tokens, 3), endpoint)
    [expected], ways = whole["choices"], Counter()
    for cut, (summary, taken) in continued.items():
        [choice] = summary["choices"] or [{"content": ""}]
        ways.update(summary["errors"] or taken[-1:])
        if summary["errors"]:
            assert expected["content"].startswith(choice["content"]), cut
        elif "rethink" in taken:
            assert choice | {"reasoning": expected["reasoning"]} == expected, cut
        else:
            assert choice == expected, cut
            # A cut in the middle of a token makes two of it, and a stop string at the seam may end one.
            assert summary["usage"] == [(prompt_tokens, pytest.approx(tokens, abs=1))], cut
    print(vllm.model, dict(ways))
    return ways


@on("ids", "text", "rust")
def test_it_keeps_the_contract(vllm, connect):
    """But for JSON and tool calls, which only a model makes up."""
    found = {each.check: each for each in examine_engine(connect(vllm.url), {})}
    checks = ("discovery", "streaming", "load", "abort", "errors", "overflow", "text", "reasoning", "choices")
    assert [found[check] for check in checks if found[check].status != "ok"] == []


@on("ids", "text", "rust")
@pytest.mark.parametrize("kind", ANSWERS)
def test_an_answer_goes_on_wherever_it_is_cut(web, vllm, kind):
    script, fields = ANSWERS[kind]
    # What a grammar wants after the reasoning.
    script = script.replace("GAP", "\n\n" if vllm.model == "rust" else "")
    assert set(ways_taken(web, vllm, chat(vllm, script, **fields))) == {
        "ids" if vllm.model == "ids" else "text"
    }


@on("text", "rust")
@pytest.mark.parametrize("fields", [{"max_tokens": 50, "stop": "\nDone"}, {}])
def test_a_completion_goes_on_by_ids_whatever_the_flags(web, vllm, fields):
    body = {"model": vllm.model, "prompt": order(TEXT)} | fields
    assert set(ways_taken(web, vllm, body, "completions")) == {"ids"}


@on("text", "rust")
def test_the_limit_of_a_generation_config_holds_across_the_seam(web, vllm):
    whole, continued = answers_at_cuts(
        web, vllm, {"model": vllm.model, "messages": [{"role": "user", "content": "Count."}]}, [100]
    )
    assert continued[100] == (whole, ["text"])
    assert whole["usage"][0][1] == 400


@on("text")
@pytest.mark.parametrize(
    ("content", "way"),
    [
        ("message.content | trim", "text"),
        ("raise_exception('No.') if message.role == 'assistant' else message.content", "answer_interrupted"),
        ("'...' if message.role == 'assistant' else message.content", "answer_interrupted"),
    ],
    ids=["trims", "refuses", "drops"],
)
def test_a_template_is_judged_by_its_prompt(web, vllm, content, way):
    body = chat(vllm, TEXT, chat_template=TEMPLATE.replace("CONTENT", content))
    assert set(ways_taken(web, vllm, body)) == {way}


@on("closes")
def test_nothing_is_spliced_on_to_a_closed_message(web, vllm):
    assert set(ways_taken(web, vllm, chat(vllm, TEXT))) == {"answer_interrupted"}


@on("strips")
def test_a_parser_that_strips_line_breaks_leaves_no_trace(web, vllm):
    assert set(ways_taken(web, vllm, chat(vllm, ANSWERS["reasoned"][0]))) == {"ids"}
