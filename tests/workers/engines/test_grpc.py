"""SGLang's gRPC scheduler, on its stand-in, where a token is one byte."""

import json

import pytest
from tokenizers import pre_tokenizers

from tasks.engine import (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    Busy,
    Call,
    Continuation,
    Fault,
    Rejected,
    Resume,
    Unreachable,
)
from tasks.runtime.errors import SetupError
from tests.sim import answer, embedding
from tests.sim.scheduler import byte_tokenizer
from tests.support import free_port, until
from tests.workers.engines.calls import PROMPT, call, finish_of, run_split, text_of

WHOLE = answer(PROMPT)


@pytest.fixture
def sim(sims):
    return sims("sglang-grpc", slots=3, dp_size=2)


def test_it_is_described_and_tells_its_health(sim, connect):
    engine = connect(sim.url)
    found = engine.found
    assert (found.kind, found.models, found.slots, found.dp_size) == ("sglang", ["sim"], 3, 2)
    assert found.endpoints == [CHAT, COMPLETIONS]
    assert (found.labels["vocab_size"], found.labels["version"]) == ("256", "1.0.1")
    engine.health()
    engine.flush()
    assert sim.stats()["flushes"] == 1
    sim.configure(health_status=503)
    with pytest.raises(Unreachable, match="loading"):
        engine.health()
    with pytest.raises(Unreachable, match="Cannot reach"):
        connect(f"grpc://127.0.0.1:{free_port()}")


@pytest.mark.parametrize("endpoint", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("stream", [True, False])
def test_ids_become_whole_characters(sim, connect, endpoint, stream):
    size = len(WHOLE.encode())
    outputs = list(connect(sim.url).run(call(endpoint, stream=stream, max_tokens=size, temperature=0)))
    assert "é" in WHOLE
    assert (text_of(outputs), finish_of(outputs)) == (WHOLE, "length")
    assert outputs[-1].data["usage"]["completion_tokens"] == size
    sampling = sim.requests()[0]["body"]["sampling_params"]
    assert (sampling.get("temperature", 0), sampling["top_p"], sampling["top_k"]) == (0, 1, -1)


@pytest.mark.parametrize("limits", [{"stop": ["-2 ", "-1 x"]}, {"max_tokens": 25}])
def test_continuing_from_ids_at_any_point_changes_nothing(sim, connect, limits):
    engine = connect(sim.url)
    whole = list(engine.run(call(**limits)))
    expected = WHOLE.partition("-2 ")[0] if "stop" in limits else WHOLE.encode()[:25].decode()
    assert text_of(whole) == expected
    for cut in range(10, len(whole) - 1):
        ids = [token for output in whole[:cut] for token in output.token_ids]
        resumed = call(resume=Resume(text_of(whole[:cut]), len(ids), ids), **limits)
        assert engine.continuation(resumed) == Continuation("ids", resumed.body, exact=True)
        rest = list(engine.run(resumed))
        assert text_of(whole[:cut] + rest) == expected
        assert (finish_of(rest), rest[-1].data["usage"]) == (finish_of(whole), whole[-1].data["usage"])


def test_it_continues_from_text_when_there_are_no_ids(sim, connect):
    engine, resumed = connect(sim.url), call(resume=Resume(WHOLE[:20], 3, None))
    assert engine.continuation(resumed) == Continuation("text", resumed.body)
    assert text_of(engine.run(resumed)) == WHOLE[20:]
    assert [engine.default_limit(call(endpoint)) for endpoint in (CHAT, COMPLETIONS)] == [None, 16]


def test_what_only_http_can_go_on_with_is_left_to_it(sim, connect):
    engine, begun = connect(sim.url), Resume("One", 1, None)
    assert engine.continuation(call(resume=Resume("One", 5, None, reasoning="Hm"))) is None
    assert engine.continuation(call(resume=begun, tools=[{"name": "look"}])) is None


def test_text_is_not_continued_if_the_tokenizer_would_change_it(sim, connect, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    engine = connect(sim.url, tokenizer_path=str(tmp_path))
    ways = [engine.continuation(call(COMPLETIONS, resume=[text])) for text in (" One", "One")]
    assert [way and way.way for way in ways] == ["text", None]


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"name": "look"}]},
        {"n": 2},
        {"logprobs": True},
        {"seed": 0},
        {"temperature": "hot"},
        {"max_tokens": 0},
        {"stop": [1]},
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
    ],
)
def test_what_it_cannot_do_is_refused_by_name(sim, connect, fields):
    with pytest.raises(Rejected) as raised:
        list(connect(sim.url).run(call(**fields)))
    assert [raised.value.error["param"]] == list(fields)
    assert sim.stats()["seen"] == 0


def test_errors_are_laid_at_the_right_door(sim, connect):
    engine = connect(sim.url)
    for kind, status, error in [
        ("error", 400, Rejected),
        ("error", 503, Busy),
        ("error", 500, Fault),
        ("abort", 0, Fault),
    ]:
        sim.fault(
            kind, after=1, status=status, message="The request queue is full." if status == 503 else "No."
        )
        with pytest.raises(error):
            list(engine.run(call()))


def test_a_rank_is_addressed_and_closing_aborts(sim, connect):
    engine = connect(sim.url)
    sim.hold(after=1)
    stream = engine.run(call(rank=1))
    next(stream)
    assert [engine.load(rank).running for rank in (0, 1)] == [0, 1]
    stream.close()
    until(lambda: sim.requests()[0].get("aborted_by_id") and sim.stats()["aborted"])


def test_an_embedding_model_serves_embeddings(sim, connect):
    sim.configure(endpoints="embeddings")
    engine = connect(sim.url)
    [output] = engine.run(Call("id", EMBEDDINGS, {"model": "sim", "input": ["a", "bc"]}))
    assert engine.found.endpoints == [EMBEDDINGS]
    assert [item["embedding"] for item in output.data["data"]] == [embedding("a"), embedding("bc")]


def test_the_operators_tokenizer_and_template_win(sim, connect, tmp_path):
    with pytest.raises(SetupError, match="--tokenizer-path"):
        connect(sim.url, tokenizer_path=str(tmp_path))
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": {"content": "^"}}))
    assert connect(sim.url, tokenizer_path=str(tmp_path)).found.endpoints == [COMPLETIONS]
    template = tmp_path / "own.jinja"
    template.write_text("{{ bos_token }}{% generation %}{{ messages[0].content }}{% endgeneration %}")
    list(connect(sim.url, tokenizer_path=str(tmp_path), chat_template=str(template)).run(call()))
    assert sim.requests()[0]["body"]["prompt"] == f"^{PROMPT}"


def test_a_job_is_split(sims, connect):
    both = [sims("sglang-grpc", role, dp_size=3) for role in ("prefill", "decode")]
    engines = [connect(sim.url, role=sim.options.role) for sim in both]
    outputs, _ = run_split(*engines, call(), prefill_rank=2, decode_rank=1)
    assert text_of(outputs) == WHOLE
    assert both[1].requests()[0]["computed_tokens"] == 0
