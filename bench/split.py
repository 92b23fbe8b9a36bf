"""What splitting prefill from decode does to the gaps between tokens, and what the hand-off costs.

    python -m bench.split [gaps | handoff]

gaps     Three clusters of two one-thread engines take turns. Streams run through the gateway, first alone and
         then while long prompts arrive, one at a time.
handoff  Both engines' CPU time to a first token with a hand-off, less the same without one. The prompt is in
         the prefill engine's prefix cache both times, so that the noise of computing it does not hide that.
"""

import argparse
import itertools
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path

from bench.builtin_engine import cpu_seconds
from tasks.runtime.settings import RedisSettings
from tests.cluster import Cluster, sse_events
from tests.redis_server import RedisServer
from tests.support import until
from tests.workers.builtin.support import MODEL, SECRET, call, decode_leg, launched, started, wait_healthy

# Patient, so that a busy machine causes no takeovers.
WORKERS = {"device": "cpu", "threads": 1, "log_level": "error", "stall_timeout": 300, "node_silence": 30}
LAYOUTS = {
    "2 mixed": [{"role": "mixed"}] * 2,
    "2 mixed, `--batch-tokens 32`": [{"role": "mixed", "batch_tokens": 32}] * 2,
    "1 prefill, 1 decode": [{"role": "prefill"}, {"role": "decode"}],
}


def fresh_prompt(length):
    return [random.randrange(100, 20_000) for _ in range(length)]


def arrivals(web, model, prompt_tokens, tokens):
    """When each token came, in seconds after the request."""
    body = {"model": model, "prompt": fresh_prompt(prompt_tokens), "max_tokens": tokens, "ignore_eos": True}
    sent = time.monotonic()
    with web.post("/v1/completions", json=body | {"stream": True}, stream=True, timeout=300) as response:
        times = [time.monotonic() - sent for event in sse_events(response) if "choices" in event]
    assert len(times) == tokens, f"{len(times)} of {tokens} tokens came"
    return times


def one_round(web, args, disturbed):
    """The streams' gaps, and the long prompts' times to their first token."""
    with ThreadPoolExecutor(args.streams) as pool:
        streams = [pool.submit(arrivals, web, args.model, 8, args.tokens) for _ in range(args.streams)]
        firsts = []
        for _ in range(args.prompts if disturbed else 0):
            wait(streams, timeout=1)
            firsts.append(arrivals(web, args.model, args.prompt_tokens, 1)[0])
    return [b - a for stream in streams for a, b in itertools.pairwise(stream.result())], firsts


def gaps(args):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = stack.enter_context(RedisServer(folder))
        clusters, webs = [], {}
        for number, (name, layout) in enumerate(LAYOUTS.items()):
            settings = RedisSettings(redis_url=redis.url, namespace=f"split{number}")
            clusters.append(stack.enter_context(Cluster(settings, folder, **WORKERS)))
            for each in layout:
                clusters[-1].worker(model=args.model, wait=False, **each)
            webs[name] = clusters[-1].web(wait=False)
        until(
            lambda: sum(node.state == "ready" for each in clusters for node in each.nodes()) == 6, timeout=600
        )
        for web in webs.values():
            arrivals(web.wait(), args.model, 8, 2)

        found = defaultdict(lambda: ([], []))
        for _, disturbed, name in itertools.product(range(args.rounds), (False, True), webs):
            for kept, new in zip(found[disturbed, name], one_round(webs[name], args, disturbed), strict=True):
                kept += new
        print("| long prompts | nodes | median gap | mean gap | p99 gap | long prompt's first token |")
        print("|---|---|---|---|---|---|")
        for (disturbed, name), (between, firsts) in found.items():
            figures = (
                statistics.median(between),
                statistics.mean(between),
                statistics.quantiles(between, n=100)[98],
            )
            cells = [f"{figure * 1000:,.0f} ms" for figure in figures]
            cells.append(f"{statistics.median(firsts):.1f} s" if firsts else "")
            print(f"| {'yes' if disturbed else 'no'} | {name} | {' | '.join(cells)} |", flush=True)


def handoff(args):
    tcp = {"kv_port": 0, "kv_host": "127.0.0.1", "kv_secret": SECRET}
    with (
        launched(args.model, "prefill", **tcp) as prefill,
        started(args.model, "decode", kv_secret=SECRET) as decode,
    ):
        wait_healthy(prefill)

        def answer(body, protocol=None):
            if protocol is None:
                return list(prefill.run(call(**body)))
            return list(decode.run(call(leg=decode_leg(prefill.prefill(call(**body)), protocol), **body)))

        def timed(*job):
            before = cpu_seconds(os.getpid())
            answer(*job)
            return cpu_seconds(os.getpid()) - before

        answer({"prompt": fresh_prompt(16), "max_tokens": 1}, "ipc")
        print("| prompt tokens | KV cache | computing it | hand-off by ipc | by tcp on loopback |")
        print("|---|---|---|---|---|")
        for length in args.lengths:
            body = {"prompt": fresh_prompt(length), "max_tokens": 1}
            computing, costs = timed(body), defaultdict(list)
            for _, protocol in itertools.product(range(7), ("ipc", "tcp")):
                decode.flush()
                costs[protocol].append(timed(body, protocol) - timed(body))
            size = prefill.prefill(call(**body))["bytes"]
            cells = " | ".join(f"{statistics.mean(each) * 1000:.0f} ms" for each in costs.values())
            print(f"| {length:,} | {size / 1e6:.0f} MB | {computing * 1000:,.0f} ms | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["gaps", "handoff"], help="by default both")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--streams", type=int, default=6)
    parser.add_argument("--tokens", type=int, default=150, help="in each stream")
    parser.add_argument("--prompts", type=int, default=2, help="long ones, in each round")
    parser.add_argument("--prompt-tokens", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--lengths", type=int, nargs="+", default=[256, 1024, 2048], help="of handed-off prompts"
    )
    args = parser.parse_args()
    for part in (gaps, handoff):
        if args.part in (None, part.__name__):
            part(args)
            print(f"Load average {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores.\n")


if __name__ == "__main__":
    main()
