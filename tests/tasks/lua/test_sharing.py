from collections import Counter

import pytest

from tasks.queue import jobs


def served_order(rig, count):
    order = []
    for _ in range(count):
        (job,) = rig.live("a")
        order.append(rig.job(job))
        rig.finish(job)
    return order


def classes_running(rig):
    return Counter(rig.job(job).priority for job in rig.live("a"))


def test_classes_go_in_order(rig):
    rig.node("a")
    for priority in ("normal", "batch", "normal", "interactive"):
        rig.submit(priority=priority)
    assert [job.priority for job in served_order(rig, 4)] == ["normal", "interactive", "normal", "batch"]


def test_one_keys_flood_does_not_starve_another(rig):
    rig.node("a")
    for owner in ["flood"] * 30 + ["quiet"] * 3:
        rig.submit(owner=owner)
    assert [job.owner for job in served_order(rig, 7)] == ["flood", *["flood", "quiet"] * 3]


def test_an_interactive_request_takes_a_batch_jobs_slot(rig):
    rig.node("a")
    batch, later = rig.submit(kind="batch"), rig.submit(kind="batch")
    rig.report(batch, 3)
    assert rig.where(rig.submit()) is None
    jobs.cancel(rig.store, "j3")
    rig.messages("a")
    chat = rig.submit(kind="request")
    assert [actor for actor, _ in rig.messages("a")] == ["abort_attempt", "run_attempt"]
    rig.finish(chat)
    assert (rig.where(batch), rig.where(later), rig.log_length(batch)) == ("a", None, 3)
    assert rig.job(batch).attempts[0].outcome == "preempted"


def test_a_watched_answer_that_cannot_be_continued_is_not_preempted(rig):
    rig.node("a")
    batch = rig.submit(kind="request", priority="batch", body={"stream": True})
    rig.report(batch, 1, not_resumable=True)
    assert rig.where(rig.submit(kind="request")) is None


def test_batches_keep_their_floor_under_constant_chat(rig):
    rig.node("a", slots=20)
    for kind in ["batch"] * 40 + ["request"] * 100:
        rig.submit(kind=kind)
    for _ in range(3):
        assert classes_running(rig) == {"interactive": 19, "batch": 1}
        for job in rig.live("a"):
            rig.finish(job)


def test_on_a_small_node_batches_keep_a_share_of_the_turns(rig):
    rig.node("a")
    for kind in ["request"] * 100 + ["batch"] * 10:
        rig.submit(kind=kind)
    assert Counter(job.priority for job in served_order(rig, 101))["batch"] == 5


@pytest.mark.parametrize(("share", "batch_slots"), [(0.5, 4), (1.0, 7)])
def test_batch_share_caps_batches_only_while_people_chat(rig, share, batch_slots):
    rig.configure(batch_share=share)
    rig.node("a", slots=8, claim_timeout=10**6)
    waiting = [rig.submit(kind="batch") for _ in range(20)][-1]
    assert classes_running(rig) == {"batch": 8}
    chat = rig.submit(kind="request")
    assert classes_running(rig) == {"batch": batch_slots, "interactive": 1}
    assert rig.why(waiting) == ("batch_share" if share < 1 else "full")
    rig.finish(chat)
    rig.advance(11)
    assert classes_running(rig) == {"batch": 8}
