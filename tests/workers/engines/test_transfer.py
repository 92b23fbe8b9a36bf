"""The two legs of a split job, on the vLLM and SGLang stand-ins."""

import pytest

from tasks.engine import CHAT, COMPLETIONS, EMBEDDINGS
from tasks.runtime.errors import SetupError
from tests.sim import answer, tokens
from tests.workers.engines.calls import PROMPT, call, continued, run_split, text_of


@pytest.fixture
def pair(sims, connect):
    def pair(dialect, **options):
        both = [sims(dialect, role, **options) for role in ("prefill", "decode")]
        return both, [connect(sim.url, role=sim.options.role) for sim in both]

    return pair


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "sglang-old"])
@pytest.mark.parametrize("endpoint", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("stream", [True, False])
def test_the_decode_engine_computes_no_prompt(pair, dialect, endpoint, stream):
    (first, second), engines = pair(dialect, dp_size=3)
    request = call(endpoint, stream=stream, max_tokens=6, min_tokens=2)
    outputs, handoff = run_split(*engines, request, prefill_rank=2, decode_rank=1)
    assert text_of(outputs) == answer(PROMPT, 6)
    assert handoff["prompt_tokens"] == 4
    assert not any("kv_transfer_params" in output.data for output in outputs)
    [prefill], [decode] = first.requests(), second.requests()
    assert (prefill["rank"], prefill["computed_tokens"], prefill["tokens"]) == (2, 4, 1)
    assert (decode["rank"], decode["computed_tokens"], decode["tokens"]) == (1, 0, 6)
    assert prefill["headers"]["x-request-id"] == decode["headers"]["x-request-id"] == request.id
    assert engines[0].found.protocols == ["rdma", "tcp"]
    assert EMBEDDINGS not in engines[0].found.endpoints


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
def test_both_legs_continue_an_answer(pair, dialect):
    engines = pair(dialect)[1]
    outputs, _ = run_split(*engines, continued(engines[1], call(resume=tokens(PROMPT, 3), max_tokens=2)))
    assert answer(PROMPT, 3) + text_of(outputs) == answer(PROMPT, 5)


@pytest.mark.parametrize("stream", [True, False])
def test_sglang_prompt_logprobs_go_in_front(pair, stream):
    request = call(COMPLETIONS, stream=stream, max_tokens=2, echo=True, logprobs=1)
    outputs, _ = run_split(*pair("sglang")[1], request)
    scored = [
        choice["logprobs"] for output in outputs for choice in output.data["choices"] if choice["logprobs"]
    ]
    assert [token for part in scored for token in part["tokens"]] == PROMPT.split() + tokens(PROMPT, 2)
    assert [value for part in scored for value in part["token_logprobs"]] == [None, -1, -1, -1, -0.5, -0.5]


def test_sglang_gives_each_prompt_of_a_batch_a_room_of_the_prefill_rank(pair):
    (first, second), engines = pair("sglang", dp_size=3)
    run_split(*engines, call(COMPLETIONS, prompt=["a", "b"]), prefill_rank=1)
    rooms = first.requests()[0]["body"]["bootstrap_room"]
    assert rooms == second.requests()[0]["body"]["bootstrap_room"]
    assert [room % 3 for room in set(rooms)] == [1, 1]


def test_the_operator_can_name_the_bootstrap_address(sims, connect):
    url = sims("sglang", "prefill").url
    engine = connect(url, role="prefill", bootstrap_port=9001, labels={"bootstrap_host": "gpu-1"})
    assert engine.found.contact == {"host": "gpu-1", "port": 9001, "dp_size": 1}


def test_sglang_in_another_role_is_a_setup_error(sims, connect):
    with pytest.raises(SetupError, match="--role prefill"):
        connect(sims("sglang", "prefill").url)
