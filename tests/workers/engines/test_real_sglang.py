"""SGLang itself, on a CPU, with SmolLM2. docs/engines.md says what must be installed."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pytest
import requests
from huggingface_hub import snapshot_download

from tests.streams import STEADY
from tests.support import free_port, until
from tests.workers.contract.doctor import examined
from tests.workers.engines.cuts import CuttingProxy, streamed
from tests.workers.engines.gguf_model import MODEL
from workers.engines.sglang_tags import TAGS

pytestmark = [pytest.mark.optin, pytest.mark.timeout(1200)]

FILES = Path(__file__).with_name("sglang_cpu")
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
JSON = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
CAPITAL, WEATHER, FRUITS = (
    "What is the capital of France?",
    "What is the weather in Paris?",
    "List three fruits.",
)


def chat(question, **fields):
    messages = [{"role": "user", "content": question}]
    return {"model": "smol", "messages": messages, "temperature": 0, "max_tokens": 60} | fields


# Each request, and the parts that its answer has.
ANSWERS = {
    "text": (chat(FRUITS, **NO_THINKING), {"content"}),
    "limit": (chat(FRUITS, max_tokens=10, **NO_THINKING), {"content"}),
    "stop": (chat(FRUITS, stop=["\n- Oranges"], **NO_THINKING), {"content"}),
    "reasoning": (chat(CAPITAL), {"reasoning", "content"}),
    "own tag": (chat(CAPITAL, chat_template_kwargs={"opens": False}), {"reasoning", "content"}),
    "call": (chat(WEATHER, tools=TOOLS), {"reasoning", "content", "calls"}),
    "forced call": (chat(WEATHER, tools=TOOLS, tool_choice="required"), {"reasoning", "calls"}),
    "choices": (chat(FRUITS, n=2, max_tokens=7, **NO_THINKING), {"content"}),
    "completion": ({"model": "smol", "prompt": "Once upon a time, there was", "temperature": 0}, {"content"}),
}


@pytest.fixture(scope="module")
def python():
    program = shutil.which("sglang")
    assert program, "sglang is not on PATH"
    return Path(program).with_name("python")


@pytest.fixture(scope="module")
def url(python, tmp_path_factory):
    port, folder = free_port(), tmp_path_factory.mktemp("sglang")
    options = {
        "model-path": snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"]),
        "served-model-name": "smol",
        "chat-template": FILES / "chat_template.jinja",
        "reasoning-parser": "qwen3",
        "tool-call-parser": "qwen",
        "preferred-sampling-params": '{"max_new_tokens": 3}',  # which must turn out to limit nothing
        "device": "cpu",
        "dtype": "float32",
        "context-length": 1024,
        "max-total-tokens": 4096,
        "max-running-requests": 4,
        "host": "127.0.0.1",
        "port": port,
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    env = os.environ | {"SGLANG_USE_CPU_ENGINE": "1", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(FILES)}
    # Otherwise torch listens on every address of the machine.
    env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = (folder / "ranks").as_uri()
    command = [python, "-m", "sglang.launch_server", "--disable-overlap-schedule", *flags]
    url = f"http://127.0.0.1:{port}"

    def ready():
        assert server.poll() is None, "SGLang has exited"
        with suppress(requests.ConnectionError):
            return requests.get(f"{url}/ready").ok

    with subprocess.Popen(command, env=env, cwd=folder, start_new_session=True) as server:
        try:
            until(ready, timeout=600)
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def proxy(cluster, url):
    with CuttingProxy(url) as proxy:
        cluster.worker(proxy.url, **STEADY)
        yield proxy


def at_every_cut(web, proxy, body):
    """The undisturbed answer, and one for each place between its first token and its finish."""
    endpoint, choices = "completions" if "prompt" in body else "chat/completions", body.get("n", 1)
    whole, answers = streamed(web, body, endpoint)[0], []
    roles = choices if "messages" in body else 0
    for cut in range(roles + 1, proxy.events - choices):
        proxy.cut_after = cut
        answer, ways = streamed(web, body, endpoint)
        assert set(ways) == {"text"}, cut
        answers.append(answer)
    print(f"{len(answers)} cuts")
    assert len(answers) >= 5
    return whole, answers


def test_it_keeps_the_contract(cluster, url):
    findings = examined(cluster, url)
    assert [each for each in findings.values() if each["status"] != "ok"] == []
    assert all("from its text" in findings[check]["text"] for check in ("text", "reasoning", "choices"))


@pytest.mark.parametrize("kind", ANSWERS)
def test_a_takeover_at_any_place_gives_the_undisturbed_answer(web, proxy, kind):
    body, parts = ANSWERS[kind]
    whole, answers = at_every_cut(web, proxy, body)
    assert {part for part in ("reasoning", "content", "calls") if whole["choices"][0][part]} == parts
    assert answers == [whole] * len(answers)


def test_json_ends_valid_or_with_an_error(web, proxy):
    """Its rest is written without the grammar, and so small a model may then stray from the schema."""
    _, answers = at_every_cut(web, proxy, chat(CAPITAL, response_format=JSON))
    ended = [json.loads(each["choices"][0]["content"]) for each in answers if not each["errors"]]
    print(f"{len(ended)} ended valid")
    assert all(isinstance(each["city"], str) for each in ended)
    assert len(ended) > len(answers) / 2
    assert {code for each in answers for code in each["errors"]} <= {"answer_interrupted"}


@pytest.mark.parametrize(
    ("cut", "left_out"), [(5, 0), (8, 0), (13, 3)], ids=["word", "line break", "content"]
)
def test_reasoning_tokens_add_up_but_for_the_closing_tag(web, proxy, cut, left_out):
    whole = web.post("/v1/chat/completions", json=chat(CAPITAL), timeout=600).json()["usage"]
    proxy.cut_after = cut
    usage = web.post("/v1/chat/completions", json=chat(CAPITAL), timeout=600).json()["usage"]
    assert usage["completion_tokens"] == whole["completion_tokens"]
    assert usage["reasoning_tokens"] == whole["reasoning_tokens"] - left_out


def test_every_listed_parser_keeps_the_text_and_goes_on_from_its_tags(python):
    cases = []
    for name, (start, end) in TAGS.items():
        cases += [
            [name, "", [start, "\n", "A", "\n", end, "\n\n", "B"]],
            [name, f"{start}A", [" a", end, "B"]],
            [name, f"{start}A{end}B", ["\n", "b"]],
            [name, f"A{end}B", ["\n", "b"]],
            [name, "A", [" a", end, "B"]],
            [name, "", [" a", end, "B"]],
        ]
    printed = subprocess.check_output([python, FILES / "parse.py"], input=json.dumps(cases), text=True)
    parsed = iter(json.loads(printed.splitlines()[-1]))
    for name in TAGS:
        *tagged, continued, fresh = islice(parsed, 6)
        assert tagged == [["\nA\n", "\n\nB"], [" a", "B"], ["", "\nb"], ["", "\nb"]], name
        assert continued == fresh, name  # as after a template that opens the reasoning
