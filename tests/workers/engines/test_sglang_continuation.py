"""Takeovers on the SGLang stand-ins, behind a real worker. test_real_sglang.py has them on SGLang itself."""

import pytest

from tasks.engine import Resume
from tests.cluster import sse_events
from tests.sim import answer, tokens
from tests.streams import STEADY, summary_of
from tests.workers.engines.calls import PROMPT, call
from tests.workers.engines.cuts import streamed

CHAT, COMPLETIONS = "chat/completions", "completions"
QUESTION = [{"role": "user", "content": PROMPT}]
THINKS = {"reasoning": 4}  # a tag, 4 tokens of reasoning, a tag, and then the content
IN_REASONING, IN_CONTENT = 3, 9
JSON = {"response_format": {"type": "json_object"}}
TOOLS = {"tools": [{"type": "function", "function": {"name": "note"}}]}
INTERRUPTED = ["answer_interrupted"]


@pytest.fixture(scope="module")
def engines(cluster):
    """By model. The last engine of each writes the answer."""
    engines = {
        "sim": [cluster.sim(dialect="sglang")],
        "old": [cluster.sim(dialect="sglang-old", model="old")],
        "grpc": [cluster.sim(dialect="sglang-grpc", model="grpc")],
        "harmony": [cluster.sim(dialect="sglang", model="harmony", reasoning_parser="gpt-oss")],
    }
    cluster.worker(*(sims[0] for sims in engines.values()), **STEADY)
    split = {"split": "sglang", "split-grpc": "sglang-grpc"}
    for role in ("prefill", "decode"):
        for model, dialect in split.items():
            engines.setdefault(model, []).append(cluster.sim(dialect=dialect, model=model, role=role))
        cluster.worker(*(engines[model][-1] for model in split), role=role, **STEADY)
    return engines


@pytest.fixture
def compare(web, engines):
    """An undisturbed answer, the same one with an error after each of `cuts` tokens, and its ways."""

    def compare(cuts, options=None, *, model="sim", endpoint=CHAT, **fields):
        for sim in engines[model]:
            sim.reset()
            sim.configure(**options or {})
        body = (
            {"model": model} | ({"messages": QUESTION} if endpoint == CHAT else {"prompt": PROMPT}) | fields
        )
        whole, _ = streamed(web, body, endpoint)
        assert whole["errors"] == []
        for cut in cuts:
            engines[model][-1].fault("error", after=cut)
        return whole, *streamed(web, body, endpoint)

    return compare


@pytest.mark.parametrize("opens", [0, 1], ids=["the model opens", "the template opens"])
@pytest.mark.parametrize("cut", range(2, 10))
def test_reasoning_and_the_content_after_it_go_on_from_any_place(compare, cut, opens):
    whole, continued, ways = compare([cut], THINKS | {"opens_reasoning": opens})
    assert (continued, ways) == (whole, ["text"])


@pytest.mark.parametrize("model", ["sim", "split"])
@pytest.mark.parametrize(
    "fields",
    [{}, {"max_tokens": 12}, {"chat_template_kwargs": {"enable_thinking": False}}, {"stop": ["-7"]}],
    ids=["plain", "limit", "thinking off", "stop"],
)
def test_one_answer_is_taken_over_twice(compare, model, fields):
    whole, continued, ways = compare([IN_REASONING, 4], THINKS, model=model, **fields)
    assert (continued, ways) == (whole, ["text", "text"])


@pytest.mark.parametrize("opens", [0, 1])
def test_content_after_empty_reasoning_is_not_taken_for_reasoning(compare, opens):
    only_tags = {"reasoning": -1, "opens_reasoning": opens}
    whole, continued, ways = compare([5], only_tags)
    assert whole["choices"][0]["reasoning"] == ""
    assert (continued, ways) == (whole, ["text"])


@pytest.mark.parametrize("cut", range(1, 7))
def test_white_space_at_the_seam_is_kept(compare, cut):
    whole, continued, ways = compare([cut], sim={"pieces": ["One", " ", "2", "\n", "\n", "Three", " four"]})
    assert (continued, ways) == (whole, ["text"])


@pytest.mark.parametrize(
    ("fields", "cut"),
    [(JSON, IN_REASONING), (JSON, IN_CONTENT), (TOOLS, IN_REASONING), (TOOLS, IN_CONTENT), ({"n": 2}, 8)],
    ids=["before json", "in json", "before a call", "in a call", "choices"],
)
def test_other_kinds_of_answer_go_on(compare, fields, cut):
    whole, continued, ways = compare([cut], THINKS, **fields)
    assert (continued, set(ways)) == (whole, {"text"})


def test_an_answer_that_the_client_began_goes_on(compare):
    messages = [*QUESTION, {"role": "assistant", "content": answer(PROMPT, 2)}]
    whole, continued, ways = compare([3], messages=messages, continue_final_message=True)
    assert (continued, ways) == (whole, ["text"])


def test_content_is_not_counted_as_reasoning(web, engines):
    [sim] = engines["sim"]
    sim.reset()
    sim.configure(**THINKS)
    sim.fault("error", after=IN_CONTENT)
    usage = web.chat(PROMPT).json()["usage"]
    assert (usage["completion_tokens"], usage["reasoning_tokens"]) == (22, 5)  # all but the closing tag


@pytest.mark.parametrize(
    ("model", "options"),
    [("harmony", THINKS), ("sim", THINKS | {"template": "closes"})],
    ids=["tags", "prompt"],
)
def test_without_a_proof_it_reasons_anew_or_gives_an_error(compare, model, options):
    whole, continued, ways = compare([IN_REASONING], options, model=model)
    assert (continued["choices"][0]["content"], ways) == (whole["choices"][0]["content"], ["rethink"])
    whole, continued, _ = compare([IN_CONTENT], options, model=model)
    assert continued["errors"] == INTERRUPTED
    assert whole["choices"][0]["content"].startswith(continued["choices"][0]["content"])


@pytest.mark.parametrize(
    "options",
    [{"reasoning_parser": "mistral"}, {"reasoning_parser": ""}, {"strict_thinking": 1}],
    ids=["other tags", "no parser", "strict"],
)
def test_an_engine_that_would_misread_the_tags_is_not_given_them(sims, connect, options):
    resumed = call(resume=Resume(" One", 4, None, reasoning=" Hm"))
    assert connect(sims("sglang", **THINKS).url).continuation(resumed)
    assert connect(sims("sglang", **THINKS | options).url).continuation(resumed) is None


def test_a_prompt_of_ids_is_never_started_afresh_and_spliced(web, engines):
    [sim] = engines["sim"]
    sim.reset()
    sim.fault("error", after=3)
    body = {"model": "sim", "messages": QUESTION, "input_ids": [1, 2, 3], "stream": True}
    admin = {"authorization": "Bearer an-admin-key-for-tests"}
    events = sse_events(web.post(f"/v1/{CHAT}", json=body, headers=admin, stream=True))
    assert (summary_of(events)["errors"], sim.stats()["seen"]) == (INTERRUPTED, 1)


@pytest.mark.parametrize("model", ["sim", "old", "split"])
@pytest.mark.parametrize("fields", [{}, {"max_completion_tokens": 30}])
def test_a_completion_keeps_to_the_default_limit(compare, model, fields):
    whole, continued, ways = compare([5], {"length": 40}, model=model, endpoint=COMPLETIONS, **fields)
    assert whole["choices"][0]["content"] == answer(PROMPT, 16)
    assert (continued, ways) == (whole, ["text"])


def test_an_old_release_is_proved_by_its_count_of_the_prompt(compare):
    whole, continued, ways = compare([3], model="old")
    assert (continued, ways) == (whole, ["text"])
    assert compare([3], {"template": "closes"}, model="old")[1]["errors"] == INTERRUPTED


@pytest.mark.parametrize("model", ["grpc", "split-grpc"])
@pytest.mark.parametrize(
    ("endpoint", "fields"),
    [(CHAT, {}), (CHAT, {"max_tokens": 70}), (CHAT, {"stop": [tokens(PROMPT)[5]]}), (COMPLETIONS, {})],
    ids=["plain", "limit", "stop", "default limit"],
)
def test_grpc_goes_on_from_ids(compare, model, endpoint, fields):
    whole, continued, ways = compare([1], model=model, endpoint=endpoint, **fields)
    assert (continued, ways) == (whole, ["ids"])


def test_grpc_never_ends_json_with_a_rest_that_is_not_valid(compare):
    """This stand-in has no grammar, so no rest of its answer is JSON."""
    _, continued, _ = compare([3], model="grpc", **JSON)
    assert (continued["choices"][0]["content"], continued["errors"]) == (answer(PROMPT, 3), INTERRUPTED)
