"""Several clocks, and deadlines with and without one."""

import os
import signal
import sys

import openai
import psutil
import pytest

from tasks.redis.lease import CLOCK_LEASE, lease_holder
from tests.streams import STEADY, Reading
from tests.support import until


def test_one_clock_leads_and_another_takes_over(cluster):
    clocks = [cluster.clock(clock_lease=1) for _ in range(2)]
    until(lambda: all("clock.started" in clock.log for clock in clocks))

    def leader():
        holder = lease_holder(cluster.store, CLOCK_LEASE) or ""
        return next((clock for clock in clocks if f"-{clock.process.pid}#" in holder), None)

    first = until(leader)
    (second,) = set(clocks) - {first}
    first.signal(signal.SIGSTOP)
    until(lambda: leader() is second)
    first.signal(signal.SIGCONT)
    until(lambda: "clock.following" in first.log)
    second.kill()
    until(lambda: leader() is first)
    assert first.stop() == 0
    assert lease_holder(cluster.store, CLOCK_LEASE) is None


def test_overdue_jobs_expire_with_no_clock_and_with_only_a_clock(cluster):
    web, sim = cluster.web(wait=False, wait_timeout=0.5, request_timeout=2), cluster.sim()
    worker = cluster.worker(sim, name="a", **STEADY)
    web.wait()
    with pytest.raises(openai.APIError, match="past its deadline"):
        Reading(web, {"hold": 4}).finish()
    until(lambda: not sim.stats()["running"])

    assert worker.stop() == 0
    refusal = web.chat()
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "queue_timeout")

    job = web.submit(timeout=0.5)
    web.kill()
    cluster.clock()
    until(lambda: cluster.job(job).status == "expired")
    counts = cluster.counts()
    assert (counts["waiters"], counts["acquires"]) == (0, counts["releases"])


@pytest.mark.skipif(sys.platform != "linux", reason="only there does a thread's id choose who gets a signal")
def test_it_stops_whichever_thread_gets_the_signal(cluster):
    clock = cluster.clock()
    until(lambda: "clock.leading" in clock.log)
    os.kill(psutil.Process(clock.process.pid).threads()[-1].id, signal.SIGTERM)
    assert clock.process.wait(20) == 0
