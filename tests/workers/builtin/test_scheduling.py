from concurrent.futures import ThreadPoolExecutor

import pytest

from tasks.runtime.errors import Refusal
from tests.workers.builtin.support import call
from tests.workers.builtin.tiny import BLOCK_BYTES, Local, load, prompt_of
from workers.builtin.server import EngineRequest


def cached(local, prompt):
    return local.whole(prompt=prompt, max_tokens=2)["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_the_prefix_cache_saves_whole_blocks_until_it_is_flushed(tiny_model):
    local, document = Local(tiny_model), prompt_of(70)
    assert cached(local, document) == 0
    assert cached(local, [*document, 5, 6]) == 64
    assert local.service.load()["prompt_tokens_computed"] == 70 + 8
    assert cached(local, document[:64]) == 48  # the last token is needed for its logits
    assert cached(local, [7, *document[1:]]) == 0
    local.service.flush()
    assert cached(local, document) == 0


def test_the_prefix_cache_can_be_switched_off(tiny_model):
    local = Local(tiny_model, prefix_cache=False)
    assert [cached(local, prompt_of(70)) for _ in range(2)] == [0, 0]


def test_the_least_recently_used_prompt_is_evicted(tiny_model):
    local = Local(tiny_model, kv_memory=9 * BLOCK_BYTES)
    first, second, third = (prompt_of(49, seed) for seed in range(3))
    assert [cached(local, each) for each in (first, second, first, third, first)] == [0, 0, 48, 0, 48]
    assert cached(local, second) < 48


def test_answers_that_outgrow_the_budget_give_way_and_end_unchanged(tiny_model, local):
    small = Local(tiny_model, kv_memory=12 * BLOCK_BYTES)
    assert small.service.describe()["kv"] == {"blocks": 12, "block_size": 16}
    body = {"prompt": [prompt_of(10, seed) for seed in range(4)], "max_tokens": 120, "ignore_eos": True}
    body |= {"temperature": 1, "seed": 4}
    assert small.whole(**body)["choices"] == local.whole(**body)["choices"]
    assert small.service.load()["preemptions"] > 0
    assert small.service.load()["kv_usage"] == 0


def test_what_can_never_fit_the_budget_is_refused_and_what_just_fits_is_served(tiny_model):
    small = Local(tiny_model, kv_memory=2 * BLOCK_BYTES)
    assert small.hear(prompt=prompt_of(20), max_tokens=12, ignore_eos=True).usage["total_tokens"] == 32
    assert small.hear(say="hi", ignore_eos=True).usage["total_tokens"] == 32
    for prompt, limit, param in ((20, 13, "max_tokens"), (32, None, "prompt"), (33, 1, "prompt")):
        with pytest.raises(Refusal, match="maximum context length is 32") as refused:
            small.ask(prompt=prompt_of(prompt), max_tokens=limit)
        assert (refused.value.code, refused.value.param) == ("context_length_exceeded", param)


def test_a_long_prompt_is_computed_in_chunks_while_others_keep_decoding(tiny_model):
    local = Local(tiny_model, batch_tokens=10)
    chunks = local.ask(prompt=[prompt_of(10), prompt_of(100, 1)], max_tokens=30, ignore_eos=True)
    order = [choice["index"] for chunk in chunks for choice in chunk["choices"]]
    assert order.index(1) == 11


def test_requests_that_come_and_go_do_not_disturb_each_other(local):
    def ask(number):
        return local.hear(prompt=prompt_of(3 + 9 * number, number % 3), max_tokens=10 + 3 * number)

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(ask, range(12)))
    assert together == [ask(number) for number in range(12)]


def test_closing_a_stream_frees_its_running_and_waiting_choices(tiny_model):
    service = load(tiny_model, kv_memory=10 * BLOCK_BYTES)
    job = call(prompt=[prompt_of(90, 1), prompt_of(90, 2)], max_tokens=50, ignore_eos=True)
    # With no thread of its own, the engine takes a step only when this one waits for a token.
    step = service._scheduler.step
    chunks = service.answer(EngineRequest(job.endpoint, job.body, {}, step))
    next(chunks)
    assert [service.load()[name] for name in ("running", "waiting")] == [1, 1]
    chunks.close()
    step()
    assert [service.load()[name] for name in ("running", "waiting", "tokens")] == [0, 0, 0]
    assert service.load()["prompt_tokens_computed"] == 90
