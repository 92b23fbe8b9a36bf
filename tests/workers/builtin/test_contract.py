"""What `inferq doctor --engine` asks of any engine, and takeovers through the worker's own code."""

import pytest

from tasks.queue.eventlog import read_entry
from tests.workers.builtin.reciter import TOOLS
from tests.workers.builtin.support import started
from workers.contract.rehearsal import Rehearsal
from workers.contract.run import examine_engine
from workers.contract.serving import chat


@pytest.fixture(scope="module")
def engine(reciter_model):
    with started(reciter_model, max_context=2048) as engine:
        yield engine


def test_it_keeps_the_contract(engine):
    findings = {finding.check: finding for finding in examine_engine(engine, {})}
    assert [finding for finding in findings.values() if finding.status != "ok"] == []
    for check in ("text", "reasoning", "json", "choices"):
        assert "from its token ids" in findings[check].text


def outcome(answer):
    messages = answer.messages
    for message in messages:
        for call in message.get("tool_calls", ()):
            del call["id"]
    usage = read_entry(answer.lines[-1]).json()["usage"]
    return (
        messages,
        usage["prompt_tokens"],
        usage["completion_tokens"],
        usage.get("completion_tokens_details"),
    )


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tool_choice": "required", "parallel_tool_calls": False},
        {"stop": " moment, p"},
        {"n": 2, "temperature": 2, "seed": 1, "max_tokens": 12},
    ],
    ids=["calls", "forced call", "stop string", "choices"],
)
def test_a_takeover_after_any_entry_changes_nothing(engine, fields):
    stage, body = Rehearsal(engine, engine.discover(), {}), chat("hi", tools=TOOLS, **fields)
    whole = stage.answer(body)
    cuts = range(1, len(whole.lines) - 1)
    assert len(cuts) > 5
    assert [cut for cut in cuts if outcome(stage.answer(body, whole.lines[:cut])) != outcome(whole)] == []
