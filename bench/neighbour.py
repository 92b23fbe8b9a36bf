"""One key sends each kind of bad input in turn, while another key's first tokens are timed."""

import argparse
import asyncio
import multiprocessing
import random
import socket
import statistics
import sys
from collections import Counter
from contextlib import suppress
from functools import partial

import aiohttp
import msgspec
import psutil

from app.intake.bodies import MOST_PARTS
from app.intake.settings import QueueSettings
from app.intake.steering import STEERING
from bench import load
from bench.systems import Inferq, running
from tasks.queue import jobs, stats
from tasks.runtime.pacing import lower_priority
from tests.cluster import chat_body
from tests.sim import Sim
from tests.support import until

ENGINE = {"slots": 16, "first_token_delay": 0.05, "token_delay": 0.01}
SLOTS = 2 * ENGINE["slots"]
RATE, TOKENS = 20, 10
GOAL = 1.5
CHAT = "/v1/chat/completions"


class Neighbour:
    """Each kind of noise is a few clients, which send their next request when the last is over."""

    def __init__(self, client):
        self.client, self.seen = client, Counter()

    async def repeat(self, clients, action, pause=0.0):
        async def one_client():
            while True:
                try:
                    self.seen[await action()] += 1
                except aiohttp.ClientError as error:
                    self.seen[type(error).__name__] += 1
                await asyncio.sleep(pause)

        await asyncio.gather(*(one_client() for _ in range(clients)))

    async def post(self, body, path=CHAT):
        data = body if isinstance(body, bytes) else msgspec.json.encode(body)

        async def pieces():
            for at in range(0, len(data), 1 << 18):
                yield data[at : at + (1 << 18)]

        length = {"Content-Length": str(len(data))}
        async with self.client.post(path, data=pieces(), headers=length) as response:
            await response.read()
            return response.status

    async def quiet(self):
        await asyncio.Future()

    async def poison(self):
        faults = [{"fault": "status", "status": status} for status in (500, 403)]
        faults += [{"fault": "hangup"}, {"fault": "error", "after": 2}, {"fault": "garbage"}]
        bodies = [chat_body(sim=fault | {"always": True}) for fault in faults]
        await self.repeat(8, lambda: self.post(random.choice(bodies)), 0.2)

    async def fair_share(self):
        """As many requests as keep every slot busy, and no more."""
        await self.repeat(SLOTS + 8, partial(self.post, chat_body(max_tokens=40)))

    async def flood(self):
        job = {"endpoint": CHAT, "body": chat_body(max_tokens=40), "priority": "interactive"}
        await asyncio.gather(
            self.repeat(500, partial(self.post, job["body"])),
            self.repeat(4, partial(self.post, job, "/v1/jobs"), 0.02),
        )

    async def large_bodies(self):
        """For a third engine on the same worker: how long a prompt takes there is not inferq's doing."""
        text = chat_body("x" * (QueueSettings().max_body - 200), model="other", max_tokens=1)
        parts = chat_body(model="other", max_tokens=1, sim={"padding": [{}] * (MOST_PARTS // 2 - 20)})
        bodies = [msgspec.json.encode(each) for each in (text, parts)]
        await self.repeat(2, lambda: self.post(random.choice(bodies)), 0.5)

    async def hang_ups(self):
        async def hang_up():
            with suppress(TimeoutError):
                await asyncio.wait_for(self.post(chat_body(max_tokens=1000, stream=True)), random.random())
            return "hung up"

        await self.repeat(8, hang_up)

    async def slow_reading(self):
        """Each asks for an answer of some megabytes, and reads a kilobyte a second."""
        job = {
            "endpoint": "/v1/embeddings",
            "body": {"model": "other", "input": ["x"] * 20_000},
        }
        async with self.client.post("/v1/jobs", json=job) as response:
            path = f"/v1/jobs/{(await response.json())['id']}?wait=60"

        async def read_slowly():
            await asyncio.sleep(random.random() * 5)
            async with self.client.get(path) as response:
                self.seen["reading"] += 1
                while await response.content.read(1024):
                    await asyncio.sleep(1)
            return response.status

        await self.repeat(100, read_slowly)

    async def steering(self):
        fields = [*STEERING, "rid"]
        await self.repeat(4, lambda: self.post(chat_body(max_tokens=1, **{random.choice(fields): "1"})), 0.05)


# Each, and the run that it is compared with.
NOISES = dict.fromkeys(("quiet", "poison", "large_bodies", "hang_ups", "slow_reading", "steering"), "quiet")
NOISES |= dict.fromkeys(("fair_share", "flood"), "fair_share")


def _small_buffer(address):
    client = socket.socket(*address[:3])
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    return client


def make_noise(name, url, key, seconds, results):
    lower_priority()  # a real neighbour has a machine of its own

    async def run():
        connector = aiohttp.TCPConnector(limit=0, socket_factory=_small_buffer)
        headers = {"Authorization": f"Bearer {key}"}
        async with aiohttp.ClientSession(url, connector=connector, headers=headers) as client:
            neighbour = Neighbour(client)
            results.put("started")
            with suppress(TimeoutError):
                await asyncio.wait_for(getattr(neighbour, name)(), seconds)
            results.put(dict(neighbour.seen))

    asyncio.run(run())


def measure(system, key, name, seed, seconds):
    """The other key's outcomes, and what the neighbour got."""
    rng, requests, at = random.Random(seed), [], 1.0
    while (at := at + rng.expovariate(RATE)) < seconds + 1:
        requests.append(load.request(f"question {len(requests)}", TOKENS, at))
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    noise = context.Process(target=make_noise, args=(name, system.urls[0], key, seconds + 2, results))
    noise.start()
    results.get(timeout=60)

    async def send_all():
        async def send(each):
            await asyncio.sleep(each.at)
            return await load.send(client, system, each)

        async with load.session() as client:
            return await asyncio.gather(*map(send, requests))

    outcomes, seen = asyncio.run(send_all()), results.get(timeout=60)
    noise.join()
    store = system.cluster.store
    while waiting := jobs.waiting_jobs(store, "sim", 500):
        for job in waiting:
            jobs.cancel(store, job.id)
    until(lambda: not stats.count_slots(system.cluster.nodes()).running)
    return outcomes, seen


def main():
    parser = argparse.ArgumentParser("python -m bench.neighbour", description=__doc__)
    parser.add_argument("noises", nargs="*", help=", ".join(NOISES))
    parser.add_argument("--seconds", type=float, default=20, help="of each noise, in each round")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    names = [
        name for name in NOISES if name in (given.noises or NOISES) or name in map(NOISES.get, given.noises)
    ]
    firsts, errors = {name: [] for name in names}, {name: [] for name in names}
    seen = {name: Counter() for name in names}
    with running([_OneWorker()], []) as (system,):
        key = system.web.post("/admin/api/keys", json={"name": "neighbour"}).json()["key"]
        for seed in range(given.rounds):
            for name in names:
                outcomes, got = measure(system, key, name, seed, given.seconds)
                firsts[name] += [each.first for each in outcomes if not each.error]
                errors[name] += [each.error for each in outcomes if each.error]
                seen[name].update(got)

    print("| noise | requests | failed | median, ms | p99, ms | p99 against | ratio | the neighbour got |")
    print("|---" * 8 + "|")
    missed = False
    for name, times in firsts.items():
        p99 = load.percentile(times, 0.99)
        ratio = p99 / load.percentile(firsts[NOISES[name]], 0.99)
        missed |= ratio > GOAL or bool(errors[name])
        got = ", ".join(f"{count} × {what}" for what, count in seen[name].most_common())
        counts = f"{len(times) + len(errors[name])} | {len(errors[name])}"
        figures = f"{statistics.median(times) * 1000:.0f} | {p99 * 1000:.0f} | {NOISES[name]} | {ratio:.2f}"
        print(f"| {name} | {counts} | {figures} | {got} |")
    for error in {each for found in errors.values() for each in found[:3]}:
        print(error, file=sys.stderr)
    sys.exit(missed)


class _OneWorker(Inferq):
    """One gateway and one worker, so that the two keys share every process."""

    def start(self, system, gateways):
        super().start(system, gateways)
        sims = [system.enter_context(Sim(dialect="sglang", **ENGINE)) for _ in range(2)]
        other = system.enter_context(Sim(model="other"))
        psutil.Process(other.process.pid).nice(10)  # a real engine has a machine of its own
        system.cluster.worker(*sims, other)
        system.web = next(each for each in system.cluster.processes if each.name.startswith("web"))


if __name__ == "__main__":
    main()
