"""How soon a worker that has been idle for 10 s starts a job, and what an idle cluster asks of Redis."""

import asyncio
import time

from bench import load
from bench.systems import Inferq, running
from tasks.queue import jobs

IDLE = 10.0


def pickup(options):
    with running([Inferq()], [{"slots": 4}]) as (system,):
        return {"inferq": [_after_idling(system, IDLE + seed * 0.13) for seed in options.seeds]}


def _after_idling(system, idle):
    redis, store = system.redis.client, system.cluster.store
    redis.config_resetstat()
    before = system.cpu()
    time.sleep(idle)
    stats, cpu = redis.info("all"), sum(system.cpu().values()) - sum(before.values())

    async def ask():
        async with load.session() as client:
            return time.time(), await load.send(client, system, load.request("Hello", 1))

    sent, outcome = asyncio.run(ask())
    assert not outcome.error, outcome.error
    (newest,) = store.redis.zrange(store.key("jobs"), -1, -1)
    job = jobs.get_job(store, newest.decode())
    return {
        "claim_ms": job.attempts[0].claimed - job.created,
        "engine_ms": (system.engines[0].requests()[-1]["at"] - sent) * 1000,
        "round_trips_a_second": stats["total_reads_processed"] / idle,
        # With those that scripts run.
        "commands_a_second": stats["total_commands_processed"] / idle,
        "cpu_percent": cpu / idle * 100,
    }
