"""What a saturating batch costs the people who chat, with and without --batch-share.

    python -m bench.batch_share                 a simulated engine of 32 slots; about 3 minutes
    python -m bench.batch_share --model ID --slots 8 --rate 0.25 --seconds 20     the built-in engine

The conditions take turns, so that other work on the machine slows all alike. The simulated engine runs in
this process. It notes when each request reaches it and how long its slots are busy, and each running request
adds 2 ms to its step of 20 ms, so the gaps that it gives follow from that rule.
"""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import aiohttp
from aiohttp import web as server

from bench.load import percentile
from tasks.runtime.settings import RedisSettings
from tests.app.batches.support import CHAT, ended, line, start
from tests.cluster import Cluster, chat_body
from tests.redis_server import RedisServer
from tests.support import free_port

STEP, CROWDING = 0.020, 0.002
CHAT_TOKENS, LINE_TOKENS = 12, (30, 90)


class Engine:
    def __init__(self):
        self.port, self.arrived = free_port(), {}
        self.running, self._busy, self._at = 0, 0.0, time.monotonic()

    def busy(self, change=0):
        """Slot-seconds so far."""
        now = time.monotonic()
        self._busy += self.running * (now - self._at)
        self.running, self._at = self.running + change, now
        return self._busy

    async def listen(self):
        async def models(request):
            return server.json_response({"object": "list", "data": [{"id": "sim"}]})

        app = server.Application()
        app.add_routes([server.get("/v1/models", models), server.post(CHAT, self._chat)])
        runner = server.AppRunner(app, handler_cancellation=True, access_log=None)
        await runner.setup()
        await server.TCPSite(runner, "127.0.0.1", self.port).start()

    async def _chat(self, request):
        body = await request.json()
        self.arrived[body["messages"][0]["content"]] = time.monotonic()
        response = server.StreamResponse(headers={"Content-Type": "text/event-stream"})
        self.busy(+1)
        try:
            await response.prepare(request)
            for left in reversed(range(body["max_tokens"])):
                await asyncio.sleep(STEP + CROWDING * self.running)
                choice = {"index": 0, "delta": {"content": " a"}, "finish_reason": None if left else "length"}
                await response.write(b"data: %b\n\n" % json.dumps({"choices": [choice]}).encode())
            await response.write(b"data: [DONE]\n\n")
        except ConnectionError:
            pass
        finally:
            self.busy(-1)
        return response


async def chat(client, url, model, prompt, engine, into):
    body, sent, times = (
        chat_body(prompt, model=model, max_tokens=CHAT_TOKENS, stream=True),
        time.monotonic(),
        [],
    )
    async with client.post(url + CHAT, json=body, raise_for_status=True) as response:
        async for raw in response.content:
            if raw.startswith(b"data: {") and json.loads(raw[6:])["choices"][0]["delta"].get("content"):
                times.append(time.monotonic())
    into["reach"].append(engine.arrived.get(prompt, times[0]) - sent)
    into["gap"].append((times[-1] - times[0]) / max(1, len(times) - 1))


async def measure(cluster, engine, given):
    model, chance, numbers = given.model or "sim", random.Random(1), itertools.count()
    capped = f"batch, --batch-share {given.share}"
    plain, sharing = cluster.web(wait=False), cluster.web(wait=False, batch_share=given.share)
    cluster.clock()
    source = {"model": model} if given.model else {"engine": [f"http://127.0.0.1:{engine.port}"]}
    await asyncio.to_thread(cluster.worker, slots=given.slots, **source)
    await asyncio.to_thread(lambda: (plain.wait(), sharing.wait()))
    story = "Write a long story about the number {}."
    lines = [
        line(i, story.format(i), model=model, max_tokens=chance.randint(*LINE_TOKENS)) for i in range(5000)
    ]
    found = defaultdict(lambda: defaultdict(list))

    def batching():
        return cluster.store.redis.zcard(cluster.store.key("batching", model))

    async def phase(client, name, web, settled):
        # A gateway's share takes effect with its first request.
        await chat(client, web.url, model, story.format("zero"), engine, defaultdict(list))
        while not settled(batching()):
            await asyncio.sleep(0.1)
        await asyncio.sleep(1)
        began, busy, chats = time.monotonic(), engine.busy(), []
        while time.monotonic() - began < given.seconds:
            prompt = story.format(-next(numbers))
            chats.append(asyncio.create_task(chat(client, web.url, model, prompt, engine, found[name])))
            await asyncio.sleep(min(chance.expovariate(given.rate), 5))
        found[name]["busy"].append((engine.busy() - busy) / (time.monotonic() - began) / given.slots)
        await asyncio.gather(*chats)

    async with aiohttp.ClientSession() as client:
        for _ in range(given.rounds):
            await phase(client, "idle", plain, lambda count: count == 0)
            batch_id = await asyncio.to_thread(start, plain, lines)
            await phase(client, "batch", plain, lambda count: count == given.slots)
            await phase(client, capped, sharing, lambda count: count < given.slots)
            await asyncio.to_thread(plain.post, f"/v1/batches/{batch_id}/cancel")
            await asyncio.to_thread(ended, plain, batch_id)
    return found


def report(found, real):
    first = "first token" if real else "to the engine"
    print(f"| condition | requests | slots busy | {first}, p50 | p99 | gap between tokens, median |")
    print("|---" * 6 + "|")
    for name, values in found.items():
        busy = "not measured" if real else f"{statistics.mean(values['busy']):.1%}"
        times = (
            *(percentile(values["reach"], share) for share in (0.5, 0.99)),
            statistics.median(values["gap"]),
        )
        print(
            f"| {name} | {len(values['reach'])} | {busy} |",
            " | ".join(f"{each * 1000:.0f} ms" for each in times),
            "|",
        )


async def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", help="run the built-in engine with this model")
    parser.add_argument("--slots", type=int, default=32)
    parser.add_argument("--share", type=float, default=0.25)
    parser.add_argument("--rate", type=float, default=6, help="chat requests a second")
    parser.add_argument("--seconds", type=float, default=10, help="of each condition in a round")
    parser.add_argument("--rounds", type=int, default=4)
    given, engine = parser.parse_args(), Engine()
    await engine.listen()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = stack.enter_context(RedisServer(folder, "--appendonly", "yes"))
        cluster = stack.enter_context(Cluster(RedisSettings(redis_url=redis.url), folder, log_level="error"))
        found = await measure(cluster, engine, given)
    report(found, real=bool(given.model))


if __name__ == "__main__":
    asyncio.run(main())
