"""2,000 streams open at once on one web process."""

import asyncio
import random

from bench import load, workloads
from bench.systems import Inferq, megabytes, running

STREAMS, TOKENS = 2000, 10


def streams(options):
    with running([Inferq()], [{"slots": STREAMS // 2, "token_delay": 0.3}] * 2) as (system,):
        return {"inferq": [asyncio.run(_open_all(system, random.Random(seed))) for seed in options.seeds]}


async def _open_all(system, rng):
    """The engines stop each answer after its second token until every stream has begun."""
    for sim in system.engines:
        sim.hold(after=2)
    requests = [load.request(workloads.words(rng, 200), TOKENS) for _ in range(STREAMS)]
    outcomes = [load.Outcome(0.0) for _ in requests]
    web, worker = system.family("gateway 1"), system.family("worker 1")
    most = {"web_mb": 0, "worker_mb": 0, "connections": 0}

    async def look():
        names = [client["name"] for client in system.redis.client.client_list()]
        seen = (megabytes(web), megabytes(worker), sum(name.endswith(f":{web[-1].pid}") for name in names))
        most.update({name: max(most[name], value) for name, value in zip(most, seen, strict=True)})
        await asyncio.sleep(0.25)

    async with load.session() as client:
        sending = asyncio.gather(
            *(load.send(client, system, *each) for each in zip(requests, outcomes, strict=True))
        )
        while not all(each.first or each.error for each in outcomes):
            await look()
        at_once = sum(sim.stats()["running"] for sim in system.engines)
        for sim in system.engines:
            sim.release()
        while not sending.done():
            await look()
    return most | {"at_once": at_once, "finished": sum(not each.error for each in outcomes)}
