"""Takeovers at temperature 0 on llama.cpp and Ollama themselves, after every chunk of each kind of answer.

The model is too small to reason or to call tools by itself, so each request shows it examples.
"""

import json
from pathlib import Path

import pytest

from tests.streams import STEADY
from tests.workers.contract.doctor import examined
from tests.workers.engines.cuts import CuttingProxy, streamed
from tests.workers.engines.test_real_engines import address_of, start_llamacpp, start_ollama

pytestmark = [pytest.mark.optin, pytest.mark.timeout(1200)]

HERE = Path(__file__).parent
CAPITALS = [("Spain", "Madrid", "a plain"), ("Italy", "Rome", "the Tiber"), ("Egypt", "Cairo", "the Nile")]
TEXTS = {name: {"type": "string"} for name in ("capital", "place")}
SCHEMA = {"type": "object", "properties": TEXTS, "required": list(TEXTS)}
TOOLS = [{"type": "function", "function": {"name": "note", "description": "Notes", "parameters": SCHEMA}}]


def words(city, place):
    return {"content": f"The capital is {city}.\n\nIt lies on:\n  1. {place}"}


def as_json(city, place):
    return {"content": json.dumps({"capital": city, "place": place})}


def two_calls(city, place):
    arguments = [json.dumps({"capital": city, "place": each}) for each in (place, "a hill")]
    calls = [
        {"id": "c", "type": "function", "function": {"name": "note", "arguments": each}} for each in arguments
    ]
    # Without a full stop, which would share a token with the tag. Real tags have their own.
    return {"content": "I will note it", "tool_calls": calls}


def chat(answer, **fields):
    messages = []
    for land, city, place in CAPITALS:
        thought = f"The user asks about {land}.\nIts capital is {city}."
        messages.append({"role": "user", "content": f"What is the capital of {land}?"})
        messages.append(
            {"role": "assistant", "reasoning_content": thought, "reasoning": thought} | answer(city, place)
        )
    return {"messages": [*messages, {"role": "user", "content": "What is the capital of France?"}], **fields}


KINDS = {
    "text": chat(words),
    "limit": chat(words, max_tokens=24),
    "stop": chat(words, stop=["It lies on"]),
    "json": chat(
        as_json, response_format={"type": "json_schema", "json_schema": {"name": "c", "schema": SCHEMA}}
    ),
    "calls": chat(two_calls, tools=TOOLS),
    "forced": chat(two_calls, tools=TOOLS, tool_choice="required"),
    "choices": chat(words, n=2),
    "prompts": {"prompt": ["One, two, three,", "def add(a, b):"], "max_tokens": 12},
}
ENGINES = {
    "llamacpp": lambda *where: start_llamacpp(
        *where, f"-c 4096 --chat-template-file {HERE / 'thinking.jinja'}"
    ),
    "ollama": lambda *where: start_ollama(*where, (HERE / "thinking.gotmpl").read_text()),
}


@pytest.fixture(scope="module", params=ENGINES)
def real(request, cluster, gguf):
    """One worker only keeps the engine running. The other reaches it through the proxy."""
    keeper = ENGINES[request.param](cluster, gguf)
    with CuttingProxy(f"http://{address_of(keeper)}") as proxy:
        worker = cluster.worker(proxy.url, model="cut", **STEADY)
        yield request.param, proxy
        worker.stop()
    keeper.stop()


def answer_to(web, body, endpoint):
    """Ollama writes a call's arguments anew, in any order."""
    summary, ways = streamed(web, body, endpoint)
    for choice in summary["choices"]:
        choice["calls"] = [(name, json.loads(arguments)) for name, arguments in choice["calls"]]
    return summary, ways


@pytest.mark.parametrize("kind", KINDS)
def test_every_cut_gives_the_undisturbed_answer(web, real, kind):
    engine, proxy = real
    if engine == "ollama" and kind in ("forced", "choices", "prompts"):
        pytest.skip("Ollama has no such answer")
    body = {"model": "cut", "temperature": 0, "max_tokens": 120} | KINDS[kind]
    endpoint = "completions" if "prompt" in body else "chat/completions"
    whole, _ = answer_to(web, body, endpoint)
    first, events = whole["choices"][0], proxy.events
    print(f"{engine} {kind}: {events} events, {whole}")
    # A choice's last token is counted only in a usage. Ollama has no other count, and makes JSON in two runs.
    counts = len(whole["choices"]) == 1 and not (engine == "ollama" and kind in ("limit", "json"))
    assert bool(first["reasoning"]) == (kind != "prompts")
    assert bool(first["calls"]) == (kind in ("calls", "forced"))
    for cut in range(1, events):
        proxy.cut_after = cut
        again, ways = answer_to(web, body, endpoint)
        if "rethink" in ways:
            for choice in again["choices"]:
                choice["reasoning"] = choice["reasoning"].rpartition("\n\n")[2]
        if "rethink" in ways and kind == "limit":
            assert again["choices"][0]["finishes"] == ["length"]
        elif "rethink" in ways or cut == events - 1 or not counts:
            assert again | {"usage": None} == whole | {"usage": None}, cut
        else:
            assert again == whole, cut


def test_the_doctor_names_the_way_to_continue_reasoning(cluster, real):
    engine, proxy = real
    way = {"llamacpp": "from its text", "ollama": "by reasoning anew"}[engine]
    assert way in examined(cluster, proxy.url)["reasoning"]["text"]
