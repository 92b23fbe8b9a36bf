"""Steady load with short retention: the memory of every process, and of Redis, must stay flat.

Besides plain and streamed requests, some clients hang up early and some use /v1/jobs.
"""

import asyncio
import random
import time

from bench import load, workloads
from bench.systems import Inferq, running
from tests.cluster import chat_body

RATE = 15
# On a machine too busy for that rate, the load stays steady and does not pile up.
MOST_AT_ONCE = 32
RETENTION = {
    "request_retention": 5,
    "job_retention": 10,
    "history": 500,
    "history_age": 60,
    "prefix_index": 2000,
}


def soak(options):
    engines = [{"slots": 8, "token_delay": 0.02, "cache_tokens": 20_000}] * 2
    with running([Inferq(settings=RETENTION)], engines, gateways=2) as (system,):
        return asyncio.run(_soak(system, options.soak_minutes * 60))


async def _soak(system, seconds):
    rng, tasks, samples = random.Random(1), set(), []
    sent, errors = 0, []
    shared = [workloads.words(rng, 300) for _ in range(50)]

    async def one(client):
        prompt = f"{rng.choice(shared)} {workloads.words(rng, 40)}"
        kind = rng.random()
        if kind < 0.1:
            job = {"endpoint": "/v1/chat/completions", "body": chat_body(prompt, max_tokens=8)}
            async with client.post(f"{system.urls[0]}/v1/jobs", json=job) as response:
                if response.status != 202:
                    errors.append(await response.text())
        elif kind < 0.15:
            sending = asyncio.create_task(load.send(client, system, load.request(prompt, 100)))
            await asyncio.sleep(0.1)
            sending.cancel()
        else:
            request = load.request(prompt, 8, gateway=rng.randrange(2), stream=kind < 0.7)
            outcome = await load.send(client, system, request)
            if outcome.error:
                errors.append(outcome.error)

    async with load.session() as client:
        start = time.monotonic()
        for at in workloads.poisson(rng, RATE, seconds):
            await asyncio.sleep(start + at - time.monotonic())
            if len(tasks) < MOST_AT_ONCE:
                tasks.add(task := asyncio.create_task(one(client)))
                task.add_done_callback(tasks.discard)
                sent += 1
            if at >= len(samples) * seconds / 60:
                samples.append(_sample(system, at))
        await asyncio.gather(*tasks)
    samples.append(_sample(system, seconds))
    return {"sent": sent, "failed": len(errors), "first_errors": errors[:10], "samples": samples}


def _sample(system, at):
    redis = system.redis.client
    megabytes = system.memory() | {"redis data": redis.info("memory")["used_memory"] / 1e6}
    return {"minute": at / 60, "keys": redis.dbsize(), "megabytes": megabytes}
