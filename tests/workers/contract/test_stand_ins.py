"""The contract on each stand-in. The opt-in tests in tests/workers/engines run it on the real engines."""

import pytest

from tests.support import free_port
from tests.workers.contract.doctor import examined

CHECKS = ["discovery", "slots", "streaming", "load", "abort", "errors", "overflow"]
CHECKS += ["text", "reasoning", "tool calls", "json", "choices"]
UNTOLD = {"slots", "load", "abort"}


def examine(cluster, *flags, **options):
    return examined(cluster, cluster.sim(**{"context": 4000, "token_delay": 0.002} | options).url, *flags)


def troubles(findings, status="warn"):
    return {check for check, finding in findings.items() if finding["status"] == status}


@pytest.mark.parametrize(
    ("options", "warnings", "way"),
    [
        ({"dialect": "vllm", "prompt_ids": 1}, {"slots"}, "from its token ids"),
        ({"dialect": "vllm", "refuses": "return_token_ids"}, {"slots"}, "by reasoning anew"),
        ({"dialect": "sglang"}, set(), "from its text"),
        ({"dialect": "llamacpp"}, set(), "from its text"),
        ({"dialect": "ollama"}, UNTOLD | {"choices"}, "by reasoning anew"),
        ({"dialect": "openai"}, UNTOLD | {"overflow", "text", "json"}, "by reasoning anew"),
    ],
    ids=["vllm", "vllm-without-ids", "sglang", "llamacpp", "ollama", "openai"],
)
def test_each_stand_in_keeps_it(cluster, options, warnings, way):
    findings = examine(cluster, reasoning=6, **options)
    assert list(findings) == CHECKS
    assert (troubles(findings), troubles(findings, "fail")) == (warnings, set())
    assert way in findings["reasoning"]["text"]


def test_a_template_that_closes_the_message_shows(cluster):
    findings = examine(cluster, dialect="llamacpp", template="closes")
    assert troubles(findings) == {"text", "json", "choices"}
    assert "ends with an error" in findings["text"]["text"]


def test_a_label_that_is_wrong_shows(cluster):
    findings = examine(cluster, "--label", "continuation=flags", template="closes")
    assert "came out otherwise" in findings["text"]["text"]


def test_an_engine_that_takes_more_than_its_context_fails(cluster):
    assert troubles(examine(cluster, "--label", "max_context_length=1000"), "fail") == {"overflow"}


def test_an_engine_without_a_tool_parser_shows(cluster):
    assert "tool parser" in examine(cluster, streams_tools=0)["tool calls"]["fix"]


def test_a_key_is_used_and_never_shown(cluster):
    sim = cluster.sim(api_key="right-key")
    refused = examined(cluster, sim.url, "--engine-api-key", "wrong-key")
    assert (troubles(refused, "fail"), "wrong-key" in str(refused)) == ({"discovery"}, False)
    assert not troubles(examined(cluster, sim.url, "--engine-api-key", "right-key"), "fail")


def test_an_engine_that_is_not_there_is_said_in_one_line(cluster):
    ran = cluster.run("doctor", "--engine", f"http://127.0.0.1:{free_port()}")
    (line,) = ran.stdout.splitlines()
    assert (ran.returncode, "Cannot reach the engine" in line) == (1, True)
