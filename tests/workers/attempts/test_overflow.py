import pytest

from tasks.engine import Rejected
from workers.attempts.overflow import as_overflow, is_overflow

WORDS = {
    "vllm": "This model's maximum context length is 4096 tokens. However, your prompt contains at least 5000 "
    "input tokens, which exceeds this limit even without any output tokens.",
    "vllm's core": "The decoder prompt (length 5000) is longer than the maximum model length of 4096.",
    "sglang": "Input length (5000 tokens) exceeds the maximum allowed length (4096 tokens). This model's "
    "maximum context length is 4096 tokens on this server.",
    "older sglang": "The input (5000 tokens) is longer than the model's context length (4096 tokens).",
    "llama.cpp": "request (5000 tokens) exceeds the available context size (4096 tokens), try increasing it",
    "openai": "This model's maximum context length is 4096 tokens. However, your messages resulted "
    "in 5000 tokens.",
    "anthropic": "prompt is too long: 5000 tokens > 4096 maximum",
    "built-in": "`messages` has 5000 tokens, but this model's maximum context length is 4096 tokens.",
}


@pytest.mark.parametrize("engine", WORDS)
def test_every_engines_words_become_the_same(engine):
    refusal = Rejected(400, WORDS[engine], error={"code": 400, "param": "p"})
    assert is_overflow(refusal)
    said = as_overflow(refusal, None)
    assert str(said).startswith("prompt is too long: 5000 tokens > 4096 maximum")
    assert (said.error["code"], said.error["param"], WORDS[engine] in str(said)) == (
        "context_length_exceeded",
        "p",
        True,
    )


def test_the_answers_limit_takes_from_the_prompts_room():
    words = "This model's maximum context length is 4096 tokens. You requested a total of 5000 tokens: 4000 "
    said = as_overflow(
        Rejected(400, words + "tokens from the input messages and 1000 for the completion."), 1000
    )
    assert str(said).startswith("prompt is too long: 4000 tokens > 3096 maximum.")


def test_no_figure_is_made_up():
    said = as_overflow(Rejected(400, "the request exceeds the available context size"), None)
    assert str(said).startswith("prompt is too long. The engine says")
    assert not is_overflow(Rejected(400, "temperature must be at most 2"))


def test_a_limit_that_no_prompt_would_fit_beside_is_no_overflow():
    refusal = Rejected(400, "This model's maximum context length is 4096 tokens. You requested 32001 tokens.")
    assert as_overflow(refusal, 32_000) is refusal
