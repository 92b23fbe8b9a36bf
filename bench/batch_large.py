"""`inferq batch` on a file at the limits, with the runner killed halfway. Watches every process's memory.

    python -m bench.batch_large [--lines 50000] [--megabytes 190]

It fails unless each line has exactly one right answer, in order. The engine is simulated and answers at once.
"""

import argparse
import json
import random
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tasks.runtime.settings import RedisSettings
from tests.app.batches.support import content, line
from tests.cluster import Cluster
from tests.redis_server import RedisServer
from tests.sim import answer
from tests.support import children_of, until

LINE_OVERHEAD = 220


def write_input(path, count, size):
    """The bulk is a system prompt of random words, which compresses about as prose does."""
    chance = random.Random(1)
    words = [chance.randbytes(4).hex() for _ in range(3000)]
    with path.open("w") as stream:
        for number in range(count):
            request = line(number, max_tokens=1)
            filler = " ".join(chance.choices(words, k=max(0, size - LINE_OVERHEAD) // 9))
            request["body"]["messages"].insert(0, {"role": "system", "content": filler})
            stream.write(json.dumps(request) + "\n")


def child_of(process):
    return until(lambda: children_of(process.process.pid))[0]


def watch(web, clock, parts, command, count):
    """Megabytes of each process over time, and the seconds without a result after the kill."""
    memory, killed_at, stalled, seen = defaultdict(list), None, None, None
    while command.process.poll() is None:
        for name, process in (parts | {"chores": child_of(clock)}).items():
            with suppress(psutil.NoSuchProcess):
                memory[name].append(process.memory_info().rss / 1e6)
        batches = web.get("/v1/batches").json()["data"]
        done = batches[0]["request_counts"]["completed"] if batches else 0
        if not killed_at and done >= count / 2:
            child_of(clock).kill()
            killed_at = time.monotonic()
            seen = web.get("/v1/batches").json()["data"][0]["request_counts"]["completed"]
            print(f"Killed the runner at {seen} results.", flush=True)
        elif killed_at and stalled is None and done > seen:
            stalled = time.monotonic() - killed_at
        time.sleep(0.25)
    return memory, stalled


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--lines", type=int, default=50_000)
    parser.add_argument("--megabytes", type=float, default=190)
    given = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = stack.enter_context(RedisServer(folder))
        cluster = stack.enter_context(Cluster(RedisSettings(redis_url=redis.url), folder, log_level="error"))
        web, clock, sim = cluster.web(wait=False), cluster.clock(), cluster.sim(slots=64)
        worker = cluster.worker(sim, slots=64, wait=False)
        source, output = folder / "in.jsonl", folder / "out.jsonl"
        write_input(source, given.lines, int(given.megabytes * 1e6 / given.lines))
        cluster.wait_ready(worker)
        began = time.monotonic()
        command = cluster.start("batch", str(source), "-o", str(output), url=web.wait().url)
        named = {"inferq batch": command, "clock": clock, "worker": worker, "Redis": redis}
        parts = {name: psutil.Process(each.process.pid) for name, each in named.items()} | {
            "web": child_of(web)
        }
        memory, stalled = watch(web, clock, parts, command, given.lines)
        took = time.monotonic() - began
        assert command.process.returncode == 0, command.log

        with output.open() as stream:
            results = [(each["custom_id"], content(each)) for each in map(json.loads, stream)]
        assert results == [(str(i), answer(f"prompt {i}", 1)) for i in range(given.lines)]
        (batch,), counts = web.get("/v1/batches").json()["data"], cluster.counts()
        assert batch["request_counts"] == {"total": given.lines, "completed": given.lines, "failed": 0}
        facts = [
            f"{given.lines} lines, {source.stat().st_size / 1e6:.0f} MB, {took:.0f} s: each answered once.",
            f"The engine saw {sim.stats()['seen']} requests. At most {counts['most_waiters']} jobs waited.",
            f"Results went on {stalled:.1f} s after the kill. Jobs reclaimed: {counts['reclaims']}.",
        ]
    print(*facts, "| process | MB a tenth of the way in | at most |", "|---|---|---|", sep="\n")
    for name, readings in memory.items():
        print(f"| {name} | {readings[len(readings) // 10]:.0f} | {max(readings):.0f} |")


if __name__ == "__main__":
    main()
