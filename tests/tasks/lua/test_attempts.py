import pytest

from tasks.queue import jobs
from tasks.queue.reports import OVER


def test_a_write_needs_the_current_token_and_offset(rig):
    rig.node("a")
    job = rig.submit()
    write = rig.report_call(job, 2)
    assert [rig.send(write), rig.send(write), rig.send(rig.report_call(job, 1, offset=5))] == [2, 2, 2]
    stale = rig.report_call(job, 1)
    rig.report(job, outcome="drained")
    assert (rig.where(job), rig.send(stale), rig.log_length(job)) == ("a", OVER, 2)


def test_an_interrupted_job_goes_to_the_front_and_elsewhere(rig):
    rig.node("a"), rig.node("b")
    first, other = rig.submit(), rig.submit()
    dead, alive = rig.where(first), rig.where(other)
    rig.fail(first, "gone", "engine_died", tokens=1)
    behind = rig.submit()
    rig.finish(other)
    assert (rig.where(first), rig.where(behind), rig.live(dead)) == (alive, None, {})


def test_heartbeats_compare_attempts_both_ways(rig):
    rig.node("a")
    job = rig.submit()
    orders = rig.beat("a", attempts={"old": "gone"})
    assert (orders.stale, orders.missed) == (["old"], {rig.job(job).attempt.token: job})
    assert rig.beat("unknown") is None


def test_a_silent_node_is_skipped_then_loses_its_jobs_then_is_forgotten(rig):
    rig.node("a", slots=2)
    job = rig.submit()
    rig.claim(job)
    rig.silent.add("a")
    rig.advance(2)
    assert (rig.where(job), rig.where(rig.submit())) == ("a", None)
    rig.advance(1)
    assert (rig.job(job).status, rig.job(job).attempts[0].outcome) == ("queued", "node_lost")
    rig.advance(57)
    assert rig.record("nodes", "a") is None


def test_time_that_redis_was_away_is_not_held_against_nodes(rig):
    rig.node("a")
    job = rig.submit()
    rig.silent.add("a")
    rig.jump(30)
    rig.advance(2.5)
    assert rig.job(job).attempt.number == 1
    rig.advance(1)
    assert rig.job(job).status == "queued"


def test_an_unclaimed_or_dropped_attempt_is_taken_back(rig):
    rig.node("a", slots=2)
    unclaimed, dropped = rig.submit(), rig.submit()
    rig.claim(dropped)
    rig.advance(10)
    assert (rig.job(unclaimed).attempts[0].outcome, rig.job(dropped).attempts) == ("unclaimed", [])
    rig.beat("a", attempts={})
    rig.advance(10)
    assert rig.job(dropped).attempts[0].outcome == "unclaimed"


@pytest.mark.parametrize("cause", ["drained", "busy", "unreachable"])
def test_blameless_interruptions_never_fail_a_job(rig, cause):
    rig.node("a")
    job = rig.submit()
    for _ in range(30):
        rig.report(job, outcome=cause)
        rig.advance(0.5)
    assert (rig.job(job).attempt.number, len(rig.job(job).attempts)) == (31, 20)
    assert "open_until" not in rig.record("nodes", "a")


def test_an_answer_that_was_seen_waits_for_its_own_weights_while_they_live(rig):
    rig.node("a"), rig.node("b")
    job, other = rig.submit(kind="request", body={"stream": True}), rig.submit()
    rig.claim(other)
    rig.node("c", weights="other")
    dead = rig.where(job)
    rig.fail(job, "gone", "engine_died", tokens=1)
    rig.silent.add(dead)
    rig.advance(5)
    assert rig.why(job) == "weights"
    rig.store.run("steer", node=rig.where(other), paused=True)
    rig.advance(3.5)
    assert rig.where(job) == "c"


def test_only_the_weights_of_the_jobs_own_model_count(rig):
    rig.node("a", models=("m", "x"), weights="x", model_weights={"m": "w"})
    job = rig.submit(kind="request", body={"stream": True})
    rig.node("other", models=("m", "x"), weights="x", model_weights={"m": "newer"}, priority=99)
    rig.node("same", weights="w")
    rig.report(job, 1, "engine_died")
    assert rig.where(job) == "same"


def test_a_cancelled_attempt_is_aborted_at_its_node(rig):
    rig.node("a")
    job = rig.submit()
    token, ending = rig.job(job).attempt.token, rig.report_call(job, 1, "completed")
    jobs.cancel(rig.store, job)
    assert ("abort_attempt", {"node": "a", "token": token}) in rig.messages("a")
    assert (rig.send(ending), rig.job(job).status, rig.counts()["releases"]) == (OVER, "cancelled", 1)


def test_probes_have_thresholds_both_ways_and_end_no_job(rig):
    rig.node("a", slots=2)
    running = rig.submit()
    rig.claim(running)

    def probe(answer):
        rig.advance(1)
        rules = {"interval": 1000, "timeout": 500, "failures": 2, "successes": 2}
        rig.store.run("probe", **rules)
        (sent,) = [kwargs for actor, kwargs in rig.messages("a") if actor == "probe"]
        if answer == "none":
            rig.advance(0.5)
            rig.store.run("probe", **rules)
        else:
            rig.store.run("answer_probe", **sent, failure=None if answer == "pass" else "503")
        return "unhealthy" in rig.record("nodes", "a")

    assert [probe(each) for each in ("fail", "pass", "fail", "none")] == [False, False, False, True]
    waiting = rig.submit()
    assert (rig.where(running), rig.where(waiting)) == ("a", None)
    assert [probe("pass"), probe("pass")] == [True, False]
    assert rig.where(waiting) == "a"
