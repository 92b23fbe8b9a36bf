"""Takeovers on the vLLM stand-in, behind a real worker. test_real_vllm.py has them on vLLM's own server."""

import pytest
import requests

from tests.cluster import sse_events
from tests.sim import tokens
from tests.streams import STEADY
from tests.workers.engines.calls import PROMPT
from tests.workers.engines.cuts import streamed

CHAT, COMPLETIONS = "chat/completions", "completions"
# With reasoning=4: a mark, 4 tokens of reasoning, a mark, and then the content.
IN_REASONING, IN_CONTENT = 3, 9
NO_IDS = {"refuses": "return_token_ids"}
JSON = {"response_format": {"type": "json_object"}}
TOOLS = {"tools": [{"type": "function", "function": {"name": "note"}}]}
PICTURE = [{"type": "text", "text": PROMPT}, {"type": "image_url", "image_url": {"url": "data:,"}}]


@pytest.fixture(scope="module")
def engines(cluster):
    """By model. An engine that has refused ids is not asked for them again, so that one is apart."""
    engines = {name: cluster.sim(dialect="vllm", model=name) for name in ("sim", "old")}
    cluster.worker(*engines.values(), **STEADY)
    for role in ("prefill", "decode"):
        engines[role] = cluster.sim(dialect="vllm", model="split", role=role)
        cluster.worker(engines[role], role=role, **STEADY)
    return engines


@pytest.fixture
def broken(web, engines):
    """An undisturbed answer, the same one with the connection reset after each of `cuts`, and the ways."""

    def broken(cuts, options, endpoint=CHAT, **fields):
        model = fields.pop("model", "old" if "refuses" in options else "sim")
        sims = [engines["prefill"], engines["decode"]] if model == "split" else [engines[model]]
        for sim in sims:
            sim.reset()
            sim.configure(**options)
        asked = (
            {"messages": [{"role": "user", "content": PROMPT}]} if endpoint == CHAT else {"prompt": PROMPT}
        )
        body = {"model": model} | asked | fields
        whole = streamed(web, body, endpoint)[0]
        assert not whole["errors"]
        for cut in cuts:
            sims[-1].fault("hangup", after=cut)
        return whole, *streamed(web, body, endpoint)

    return broken


@pytest.mark.parametrize("cut", range(2, 12))
def test_ids_continue_an_answer_from_any_place(broken, cut):
    whole, continued, ways = broken([cut], {"prompt_ids": 1, "reasoning": 4, "template": "closes"})
    assert (continued, ways) == (whole, ["ids"])


@pytest.mark.parametrize(
    ("options", "cut", "way"),
    [
        ({}, IN_CONTENT, "text"),
        ({"template": "trims"}, IN_CONTENT, "text"),
        ({"template": "verbatim"}, IN_REASONING, "text"),
        ({"template": "verbatim"}, IN_CONTENT, "text"),
        ({"prompt_ids": 1, "template": "refuses"}, IN_CONTENT, "ids"),
        ({"prompt_ids": 1, "parser": "ignores"}, IN_CONTENT, "ids"),
        ({"prompt_ids": 1, "parser": "strips"}, IN_REASONING, "ids"),
        ({"parser": "strips"}, IN_CONTENT, "text"),
        (NO_IDS, IN_CONTENT, "text"),
    ],
)
def test_a_proved_way_gives_the_undisturbed_answer(broken, options, cut, way):
    whole, continued, ways = broken([cut], options | {"reasoning": 4})
    assert (continued, ways) == (whole, [way])


@pytest.mark.parametrize("options", [{}, NO_IDS, {"prompt_ids": 1, "parser": "ignores"}])
def test_reasoning_that_cannot_be_continued_begins_again(broken, options):
    whole, continued, ways = broken([IN_REASONING], options | {"reasoning": 4})
    [expected], [choice] = whole["choices"], continued["choices"]
    assert (choice["content"], ways) == (expected["content"], ["rethink"])
    assert choice["reasoning"].endswith("\n\n" + expected["reasoning"])


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({"template": "closes"}, {}),
        ({"template": "refuses"}, {}),
        ({"template": "closes", "prompt_ids": 1}, {"messages": [{"role": "user", "content": PICTURE}]}),
        # The parser would take the rest for reasoning, and hide it.
        (NO_IDS | {"reasoning": 4}, {"include_reasoning": False}),
        ({"prompt_ids": 1, "reasoning": 4}, {"include_reasoning": False, "logprobs": True}),
        (NO_IDS | {"template": "verbatim", "reasoning": 4}, {}),
        ({}, {"truncate_prompt_tokens": 5}),
    ],
)
def test_without_a_proof_the_client_gets_an_error_and_no_foreign_ending(broken, options, fields):
    whole, continued, ways = broken([IN_CONTENT], options, **fields)
    assert (continued["errors"], ways) == (["answer_interrupted"], [])
    assert whole["choices"][0]["content"].startswith(continued["choices"][0]["content"])


@pytest.mark.parametrize(
    "options", [{"prompt_ids": 1}, {"template": "trims"}, NO_IDS | {"template": "trims"}]
)
@pytest.mark.parametrize("cut", [1, 2, 3, 4])
def test_white_space_at_the_seam_comes_once(broken, options, cut):
    whole, continued, _ = broken([cut], options, sim={"pieces": ["One:", "\n", "\n", "two ", "3", " four"]})
    assert continued == whole


@pytest.mark.parametrize(("options", "way"), [({"prompt_ids": 1}, "ids"), ({}, "text")])
@pytest.mark.parametrize("endpoint", [CHAT, COMPLETIONS])
def test_text_that_was_kept_back_for_a_stop_string_is_not_lost(broken, options, way, endpoint):
    whole, continued, ways = broken([4, 3], options, endpoint, stop="never comes", max_tokens=12)
    assert (continued, ways) == (whole, ["ids" if endpoint == COMPLETIONS else way] * 2)


@pytest.mark.parametrize("endpoint", [CHAT, COMPLETIONS])
def test_a_stop_string_that_begins_in_what_was_kept_back_ends_the_answer(broken, endpoint):
    words = tokens(PROMPT)
    whole, continued, _ = broken([5], {"prompt_ids": 1}, endpoint, stop=words[4][-3:] + words[5][:3])
    assert continued["choices"] == whole["choices"]
    assert continued["choices"][0]["content"] == "".join(words[:5])[:-3]


@pytest.mark.parametrize("cuts", [[3], [3, 2]])
def test_what_was_kept_back_is_written_again_if_it_may_be_markup(broken, cuts):
    script = {"pieces": ["Either", " a", " <", " b", " or", " else", " it", " is", " not"]}
    whole, continued, ways = broken(cuts, {"prompt_ids": 1}, stop="STOP", sim=script)
    assert (continued["choices"], ways[0]) == (whole["choices"], "ids")


@pytest.mark.parametrize("fields", [JSON, TOOLS, {"n": 2}], ids=["json", "tools", "choices"])
@pytest.mark.parametrize("cut", [IN_REASONING, IN_CONTENT])
def test_json_calls_and_choices_go_on_by_ids(broken, fields, cut):
    whole, continued, ways = broken([cut], {"prompt_ids": 1, "reasoning": 4}, **fields)
    assert (continued, set(ways)) == (whole, {"ids"})


@pytest.mark.parametrize(("options", "way"), [({"prompt_ids": 1}, "ids"), ({}, "text")])
def test_hidden_reasoning_stays_hidden_and_goes_along(broken, options, way):
    whole, continued, ways = broken([IN_CONTENT], options | {"reasoning": 4}, include_reasoning=False)
    assert (continued, ways, whole["choices"][0]["reasoning"]) == (whole, [way], "")


@pytest.mark.parametrize("cut", [IN_REASONING, IN_CONTENT])
def test_both_legs_of_a_split_job_get_the_same_ids(broken, engines, cut):
    whole, continued, ways = broken([cut], {"reasoning": 4}, model="split")
    assert (continued, ways) == (whole, ["ids"])
    first, second = (engines[role].requests()[-1] for role in ("prefill", "decode"))
    assert second["computed_tokens"] == 0
    assert (
        len({tuple(each["body"]["kv_transfer_params"]["prompt_token_ids"]) for each in (first, second)}) == 1
    )


@pytest.mark.parametrize(("options", "limit"), [({"default_limit": 10}, 6), ({"context": 40}, None)])
def test_a_chat_without_a_limit_gets_the_rest_of_the_models_own(broken, engines, options, limit):
    whole, continued, _ = broken([4], options)
    assert (continued, engines["sim"].requests()[-1]["body"].get("max_tokens")) == (whole, limit)


@pytest.mark.parametrize(
    ("endpoint", "field"), [(CHAT, "max_completion_tokens"), (COMPLETIONS, "max_tokens")]
)
def test_a_limit_that_the_server_lowers_does_not_start_again(broken, endpoint, field):
    whole, continued, _ = broken([4], {"highest_limit": 10}, endpoint, **{field: 50})
    assert (continued, whole["usage"]) == (whole, [(4, 10)])


def test_without_its_tokenizer_an_open_message_is_proved_by_counting(broken):
    whole, continued, ways = broken([4], {"tokenizes": 0})
    assert (continued, ways) == (whole, ["text"])
    assert broken([4], {"tokenizes": 0, "template": "closes"})[1]["errors"] == ["answer_interrupted"]


@pytest.mark.parametrize("fields", [{}, {"max_tokens": None}])
def test_a_completion_without_a_limit_gets_the_rest_of_16(broken, fields):
    _, continued, _ = broken([4], {"length": 40}, COMPLETIONS, **fields)
    assert (continued["choices"][0]["content"], continued["usage"]) == ("".join(tokens(PROMPT)), [(4, 16)])


def test_trials_use_the_cache_of_the_answer_and_no_other(broken, engines):
    broken([4], {"prompt_ids": 1}, cache_salt="mine")
    trials = requests.get(f"{engines['sim'].url}/sim/trials", timeout=60).json()[-3:]
    assert [each["cache_salt"] for each in trials] == [
        engines["sim"].requests()[-1]["body"]["cache_salt"]
    ] * 3


@pytest.mark.parametrize("asked", [False, True])
def test_a_client_sees_ids_only_if_it_asks(web, engines, asked):
    engines["sim"].reset()
    engines["sim"].configure(prompt_ids=1, reasoning=4)
    engines["sim"].fault("hangup", after=IN_CONTENT)
    *chunks, _ = sse_events(web.chat(PROMPT, stream=True, **({"return_token_ids": True} if asked else {})))
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert sum("prompt_token_ids" in chunk for chunk in chunks) == asked
    assert sum(len(choice.get("token_ids", ())) for choice in choices) == 22 * asked
    assert asked or all(choice["delta"] or choice["finish_reason"] for choice in choices)
