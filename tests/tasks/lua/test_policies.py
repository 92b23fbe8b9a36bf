from collections import Counter

import pytest

from tasks.queue import jobs, models
from tasks.queue.prompt_profile import profile


def document(name):
    return f"{name} " * 4000


def test_round_robin_takes_turns(rig):
    for name in "abc":
        rig.node(name, hint="round_robin")
    placed = [rig.run_one() for _ in range(9)]
    assert sorted(placed[:3]) == ["a", "b", "c"]
    assert placed == placed[:3] * 3


@pytest.mark.parametrize("policy", ["random", "power_of_two", "round_robin"])
def test_a_policy_reaches_every_node_of_a_fleet_larger_than_its_window(rig, policy):
    rig.configure(policy=policy)
    names = {rig.node(f"n{i}") for i in range(20)}
    rig.run_one()
    placed = set()
    for _ in range(20):
        if placed != names:
            rig.advance(0.5)
            placed |= {rig.run_one() for _ in range(20)}
    assert placed == names


def test_power_of_two_compares_the_engines_tokens(rig):
    rig.configure(policy="power_of_two")
    rig.node("a", slots=9), rig.node("b", slots=9)
    rig.beat("a", tokens=9000), rig.beat("b", tokens=10)
    assert {rig.where(rig.submit()) for _ in range(6)} == {"b"}


def test_blur_picks_among_the_nodes_near_the_least_load(rig):
    rig.configure(policy="blur")
    for name in "abc":
        rig.node(name, slots=9)
    heavy = rig.where(rig.submit(document("x")))
    light = rig.where(rig.submit("word " * 10))
    assert {rig.run_one() for _ in range(40)} == set("abc") - {heavy} >= {light}


def test_the_operator_wins_over_the_first_hint_while_running(rig):
    rig.node("a", hint="random"), rig.node("b", hint="blur")
    assert rig.job(rig.submit()).attempt.reason.startswith("random")
    models.set_policy(rig.store, "m", "least_loaded")
    assert rig.job(rig.submit()).attempt.reason.startswith("least_loaded")
    assert models.get_model(rig.store, "m").policy() == "least_loaded"


@pytest.mark.parametrize(
    "policy", ["cache_aware", "least_loaded", "power_of_two", "round_robin", "random", "blur"]
)
def test_lower_priority_and_higher_cost_take_only_the_overflow(rig, policy):
    rig.configure(policy=policy, affinity_hold=0)
    rig.node("spare", priority=10), rig.node("dear", cost=5), rig.node("own", slots=2)
    assert [rig.where(rig.submit(document("x"))) for _ in range(4)] == ["own", "own", "dear", "spare"]


def test_cache_aware_returns_to_the_node_that_has_the_prefix(rig):
    for name in "abcd":
        rig.node(name, slots=4)
    homes = {name: rig.run_one(document(name)) for name in "wxyz"}
    assert sorted(homes.values()) == list("abcd")
    for name, home in [*homes.items()] * 3:
        assert rig.run_one(document(name) + "Another question?") == home


def test_prompt_cache_key_is_honoured(rig):
    for name in "abcd":
        rig.node(name, slots=4)
    assert len({rig.run_one(f"q{i}", body={"prompt_cache_key": "user-1"}) for i in range(10)}) == 1


def test_the_index_is_bounded_and_keeps_the_prefixes_in_use(rig):
    rig.configure(prefix_index=100)
    rig.node("a")

    def was_warm(text):
        job = rig.submit(text)
        reason = rig.job(job).attempt.reason
        rig.finish(job)
        return "holds" in reason

    assert not was_warm(document("x")) and not was_warm(document("y"))
    for number in range(60):
        assert not was_warm(f"{number} " * 500) and was_warm(document("x"))
    assert not was_warm(document("y"))
    sizes = [rig.redis.hlen(rig.store.key("prefixes", age, "m")) for age in ("new", "old")]
    assert sum(sizes) < 100 + 40  # a generation may run over by one prompt's hashes


def test_a_flushed_node_is_forgotten(rig):
    rig.node("a")
    rig.run_one(document("x"))
    warm = rig.submit(document("x"))
    assert "holds" in rig.job(warm).attempt.reason
    rig.finish(warm)
    rig.store.run("steer", node="a", flushed=True)
    assert "holds" not in rig.job(rig.submit(document("x"))).attempt.reason


def test_a_job_is_held_briefly_for_a_warm_node_and_blocks_no_other(rig):
    rig.node("a"), rig.node("b")
    first = rig.submit(document("x"))
    warm = rig.where(first)
    held = rig.submit(document("x"))
    assert rig.why(held) == "affinity"
    cold = rig.run_one("Something else")
    assert cold not in (None, warm)
    assert "wake" in [actor for actor, _ in rig.messages(cold)]
    rig.finish(first)
    assert rig.where(held) == warm

    late = rig.submit(document("x"))
    rig.jump(0.2)
    rig.store.run("wake", model="m")
    assert rig.where(late) == cold


def test_a_long_queue_keeps_its_affinity(rig):
    rig.node("a"), rig.node("b")
    first, second = rig.submit(document("x")), rig.submit(document("y"))
    homes = rig.where(first), rig.where(second)
    waiting = rig.submit(document("x")), rig.submit(document("y"))
    rig.jump(1)
    rig.finish(second)
    rig.finish(first)
    assert tuple(map(rig.where, waiting)) == homes


def test_a_hot_prefix_spreads(rig):
    for name in "abcd":
        rig.node(name, slots=100)
    spread = Counter(rig.where(rig.submit(document("x") + str(i))) for i in range(200))
    assert min(spread[name] for name in "abcd") >= 35


def test_a_warm_node_gets_no_job_of_a_model_that_it_dropped(rig):
    rig.node("a")
    rig.run_one(document("x"))
    rig.node("a", models=["other"])
    rig.node("b")
    job = rig.submit(document("x"))
    assert rig.where(job) == "b"
    jobs.cancel(rig.store, job)


def test_pictures_do_not_count_as_prompt_tokens():
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 400_000}}
    body = {"messages": [{"role": "user", "content": [picture, {"type": "text", "text": "What is it?"}]}]}
    assert profile("/v1/chat/completions", body).tokens < 20
