"""How long each fault is felt, at the default settings: python -m bench.takeover [--round-trip 0.1]

A pause is the longest wait between two tokens of a stream, on simulated engines that take 20 ms a token.
"""

import argparse
import io
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, redirect_stdout
from itertools import pairwise
from pathlib import Path

from tasks.redis.lease import CLOCK_LEASE, lease_holder
from tasks.runtime.settings import RedisSettings
from tests.cluster import Cluster, sse_events, text_of
from tests.proxy import Proxy
from tests.redis_server import RedisServer
from tests.sim import answer
from tests.streams import paused, wait_held
from tests.support import until

TOKENS = 60


def timed(action):
    began = time.monotonic()
    action()
    return time.monotonic() - began


class Bench:
    def __init__(self, server, cluster, workers_url):
        self.server, self.cluster = server, cluster
        self.web = cluster.web(wait=False)
        self.sim, spare = (cluster.sim(dialect="vllm", token_delay=0.02) for _ in range(2))
        self.clocks = [cluster.clock() for _ in range(2)]
        self.worker = cluster.worker(self.sim, name="first", redis_url=workers_url, drain_timeout=0)
        cluster.worker(spare, name="spare", redis_url=workers_url)
        self.web.wait()

    def round(self):
        """Yields what was measured, and its seconds."""
        worker = self.worker
        yield "pause: no fault", self.pause(lambda: None)
        yield "pause: engine killed", self.pause(self.sim.kill)
        self.sim.start()
        yield "engine back until its node is ready", timed(lambda: self.cluster.wait_ready(worker))
        yield "pause: worker frozen", self.pause(lambda: worker.signal(signal.SIGSTOP))
        worker.signal(signal.SIGCONT)
        yield "worker back until its node is ready", timed(lambda: self.cluster.wait_ready(worker))
        for name, end in (("killed", worker.kill), ("drained", self.drain)):
            yield f"pause: worker {name}", self.pause(end)
            worker.process.wait()
            worker.start()
            self.cluster.wait_ready(worker)
        yield "pause: Redis killed and started at once", self.pause(self.restart_redis)
        yield "client gone until the engine sees it", self.cancellation()
        yield "leading clock killed until another leads", self.change_of_clock()
        self.server.process.send_signal(signal.SIGSTOP)
        yield "first 503 from a paused Redis", timed(self.web.chat)
        yield "later 503s", timed(self.web.chat)
        self.server.process.send_signal(signal.SIGCONT)
        until(lambda: self.web.get("/ready").ok)

    def pause(self, fault):
        with paused(self.cluster, "spare"):
            events = sse_events(self.web.chat(stream=True, max_tokens=TOKENS))
            seen = [next(events) for _ in range(5)]
        times = [time.monotonic()]
        fault()
        for event in events:
            seen.append(event)
            times.append(time.monotonic())
        assert text_of(seen) == answer("Hello", TOKENS), seen[-1]
        return max(later - earlier for earlier, later in pairwise(times))

    def drain(self):
        self.worker.process.terminate()

    def restart_redis(self):
        self.server.kill()
        self.server.start()

    def cancellation(self):
        until(lambda: self.web.get("/ready").ok)
        with paused(self.cluster, "spare"):
            response = self.web.chat(stream=True, sim={"hold": 2})
        wait_held(self.sim)
        response.close()
        return timed(lambda: wait_held(self.sim, 0))

    def change_of_clock(self):
        def holder():
            return lease_holder(self.cluster.store, CLOCK_LEASE)

        until(lambda: all("clock.started" in each.log for each in self.clocks))
        old = until(holder)
        (leader,) = (each for each in self.clocks if f"-{each.process.pid}#" in old)
        leader.kill()
        seconds = timed(lambda: until(lambda: holder() not in (None, old)))
        self.clocks.remove(leader)
        self.clocks.append(self.cluster.clock())
        return seconds


def main():
    parser = argparse.ArgumentParser("python -m bench.takeover", description=__doc__.partition("\n\n")[2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--round-trip", type=float, default=0.0, help="seconds from workers to Redis and back"
    )
    args = parser.parse_args()
    figures = defaultdict(list)
    with redirect_stdout(io.StringIO()), ExitStack() as stack:  # a cluster prints the ends of its logs
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(RedisServer(folder, "--appendonly", "yes", "--appendfsync", "always"))
        way = (
            stack.enter_context(Proxy(server.port, args.round_trip)).redis_url
            if args.round_trip
            else server.url
        )
        bench = Bench(server, stack.enter_context(Cluster(RedisSettings(redis_url=server.url), folder)), way)
        for _ in range(args.rounds):
            for name, seconds in bench.round():
                figures[name].append(seconds)
    print("| | median, s | worst, s |\n|---|---|---|")
    for name, values in figures.items():
        print(f"| {name} | {statistics.median(values):.2f} | {max(values):.2f} |")


if __name__ == "__main__":
    main()
