"""Split jobs on the vLLM and SGLang stand-ins, behind real workers, with a node for each rank."""

import pytest

from tests.cluster import chat_body, sse_events, text_of
from tests.sim import answer
from tests.support import until
from tests.workers.engines.calls import PROMPT

DIALECTS = ("vllm", "sglang", "sglang-grpc")
ROLES = ("prefill", "decode")


@pytest.fixture(scope="module")
def pairs(cluster):
    pairs = {
        name: [cluster.sim(dialect=name, model=f"split-{name}", role=role, dp_size=2) for role in ROLES]
        for name in DIALECTS
    }
    workers = [
        cluster.worker(*sims, role=role, dp_aware=True, wait=False)
        for role, *sims in zip(ROLES, *pairs.values(), strict=True)
    ]
    for worker in workers:
        cluster.wait_ready(worker, nodes=2 * len(DIALECTS))
    return pairs


@pytest.fixture(params=DIALECTS)
def legs(request, cluster, pairs):
    """The prefill engine and the decode engine. Both must be left with nothing to do."""
    sims = pairs[request.param]
    for sim in sims:
        sim.reset()
    yield sims
    until(lambda: not any(sim.stats()["running"] for sim in sims))
    until(lambda: not any(node.running for node in cluster.nodes()))


def test_a_prompt_is_computed_on_one_engine_and_answered_by_another(cluster, web, legs):
    prefill, decode = legs
    assert text_of(sse_events(web.chat(PROMPT, model=prefill.options.model, stream=True))) == answer(PROMPT)
    [first], [second] = prefill.requests(), decode.requests()
    assert (first["computed_tokens"], second["computed_tokens"]) == (4, 0)
    assert {first["rank"], second["rank"]} <= {0, 1}
    assert {f"{prefill.url}@0", f"{prefill.url}@1"} <= {node.spec.name for node in cluster.nodes()}


@pytest.mark.parametrize(
    ("failing", "after"), [(0, 0), (1, 0), (1, 3)], ids=["prefill", "decode", "decoding"]
)
def test_either_leg_may_fail(web, legs, failing, after):
    legs[failing].fault("error" if after else "status", after=after)
    job = web.result(web.submit(chat_body(PROMPT, model=legs[0].options.model)))
    assert job["result"]["choices"][0]["message"]["content"] == answer(PROMPT)
    assert len(job["attempts"]) == 2
    assert [each["tokens"] for each in legs[1].requests() if each["state"] == "completed"] == [16 - after]


def test_cancelling_stops_both_legs(web, legs):
    legs[0].hold()
    job = web.submit(chat_body(PROMPT, model=legs[0].options.model))
    until(lambda: legs[0].stats()["held"])
    assert web.post(f"/v1/jobs/{job}/cancel").ok
    until(lambda: legs[0].stats()["aborted"] == 1)
