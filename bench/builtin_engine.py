"""The built-in engine beside `transformers serve --continuous-batching`, at 1, 8 and 16 streams.

    python -m bench.builtin_engine [--python PATH]

PATH is an interpreter with the same torch and transformers, and with fastapi, uvicorn and accelerate.
Both engines get the same prompts, greedy in float32 on a CPU, and take turns, so that other work on the
machine slows both alike. Tokens are counted by each engine's usage, and time includes the prompts.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from tasks.engine import CHAT, Call, EngineSpec
from tests.support import free_port
from tests.workers.builtin.support import MODEL, started, wait_healthy
from workers.engines.openai import OpenAIEngine

TOPICS = (
    "a lighthouse",
    "a fox",
    "a clockmaker",
    "a desert town",
    "a violin",
    "a glacier",
    "a baker",
    "a kite",
)


@contextlib.contextmanager
def transformers_serve(python, model, threads):
    port = free_port()
    command = [python, "-m", "transformers.cli.transformers", "serve", model, "--continuous-batching"]
    command += ["--device", "cpu", "--dtype", "float32", "--host", "127.0.0.1", "--port", str(port)]
    # The built-in engine's step size, and a cache that holds every stream.
    command += ["--cb-num-blocks", "64", "--cb-max-batch-tokens", "256", "--log-level", "error"]
    environ = os.environ | {"OMP_NUM_THREADS": str(threads), "HF_HUB_DISABLE_TELEMETRY": "1"}
    with subprocess.Popen(command, env=environ, stdout=subprocess.DEVNULL) as process:
        try:
            engine = OpenAIEngine(EngineSpec(f"http://127.0.0.1:{port}", health_endpoint="/health"))
            wait_healthy(engine)
            yield engine, process.pid
        finally:
            process.terminate()


def cpu_seconds(pid):
    process = psutil.Process(pid)
    return sum(sum(each.cpu_times()[:2]) for each in [process, *process.children(recursive=True)])


def measure(engine, pid, model, streams, tokens, serial):
    """Tokens a second of wall time, and tokens a second of the engine's CPU time."""

    def ask(stream):
        prompt = f"Story {serial}-{stream}: write a very long story about {TOPICS[stream % len(TOPICS)]}."
        body = {"model": model, "messages": [{"role": "user", "content": prompt}], "max_tokens": tokens}
        body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        usages = [output.data.get("usage") for output in engine.run(Call("bench", CHAT, body))]
        return [usage for usage in usages if usage][-1]["completion_tokens"]

    wall, cpu = time.monotonic(), cpu_seconds(pid)
    with ThreadPoolExecutor(streams) as pool:
        made = sum(pool.map(ask, range(streams)))
    return made / (time.monotonic() - wall), made / (cpu_seconds(pid) - cpu)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8, 16])
    args = parser.parse_args()

    with (
        started(args.model, device="cpu", threads=args.threads) as ours,
        transformers_serve(args.python, args.model, args.threads) as theirs,
    ):
        engines = {"built-in": (ours, ours.child.pid), "serve": theirs}
        for engine, pid in engines.values():
            measure(engine, pid, args.model, 2, 4, "warm-up")
        print("| streams | clock | built-in, tokens/s | serve, tokens/s | ratio (least to most) |")
        print("|---|---|---|---|---|")
        for streams in args.streams:
            rates = {name: [] for name in engines}
            for number in range(args.rounds):
                for name in sorted(engines, reverse=bool(number % 2)):
                    serial = f"{streams}-{number}"
                    rates[name].append(measure(*engines[name], args.model, streams, args.tokens, serial))
            for column, clock in enumerate(("wall", "CPU")):
                mine, other = ([rate[column] for rate in rates[name]] for name in engines)
                ratios = [a / b for a, b in zip(mine, other, strict=True)]
                print(
                    f"| {streams} | {clock} | {statistics.median(mine):.1f} | {statistics.median(other):.1f} "
                    f"| {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
