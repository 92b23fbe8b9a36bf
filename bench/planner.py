"""Replays a request trace against the planner's policy in simulated time.

    python -m bench.planner AzureLLMInferenceTrace_conv.csv

The trace is the conversation trace of Azure/AzurePublicDataset (CC-BY-4.0; Patel et al., "Splitwise",
ISCA 2024), or any CSV with its columns: a time, prompt tokens and answer tokens.
"""

import argparse
import csv
import dataclasses
import gc
import math
import random
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path

from app.scaling.handshake import Coordinator, DecisionReader
from app.scaling.load import LoadAverages, observe
from app.scaling.policy import PoolHistory, PoolLimits, Supply, plan
from app.scaling.settings import PlannerSettings
from bench.planner_sim import TICK, Fleet, Hardware, Request, Result, busy_slots

TARGET = 2.0
SHARE = 0.99
PEAK_NODES = 20
SWELLS = {
    "shifted": "copies of the trace run side by side, each from another point of it",
    "aligned": "each request comes several times within its minute, so the trace's own swings grow too",
    "faster": "the trace is played faster, so its swings also come up to 10 times as fast",
}


def read_trace(path: Path) -> list[Request]:
    with path.open(newline="") as file:
        rows = list(csv.reader(file))[1:]
    times = [datetime.fromisoformat(row[0]).timestamp() for row in rows]
    return [(at - times[0], int(row[1]), int(row[2])) for at, row in zip(times, rows, strict=True)]


def replay(
    trace: Sequence[Request], seconds: float, times: Callable[[float], float], swell: str, seed: int
) -> list[Request]:
    """The trace, repeated for `seconds`, at `times(t)` its own rate."""
    rng = random.Random(seed)
    period = trace[-1][0] * (1 + 1 / len(trace))
    requests = []
    if swell == "faster":
        now = before = 0.0
        while now < seconds:
            for at, prompt, answer in trace:
                now += (at - before) % period / times(min(now, seconds))
                before = at
                requests.append((now, prompt, answer))
        return [request for request in requests if request[0] < seconds]
    for copy in range(math.ceil(max(times(at) for at in range(int(seconds))))):
        shift = rng.uniform(0, period) if copy and swell == "shifted" else 0
        for lap in range(math.ceil(seconds / period) + 1):
            for at, prompt, answer in trace:
                at += lap * period - shift + (rng.uniform(-30, 30) if copy and swell == "aligned" else 0)
                if 0 <= at < seconds and rng.random() < times(at) - copy:
                    requests.append((at, prompt, answer))
    return sorted(requests)


class MemoryDecisions:
    def __init__(self) -> None:
        self.values: dict[str, str] = {}

    def read(self, namespace: str) -> tuple[dict[str, str], str]:
        return dict(self.values), ""

    def write(self, namespace: str, values: Mapping[str, str], unless_changed: object) -> bool:
        self.values |= values
        return True


class Planner:
    """The real policy and handshake on their default settings. It sees only what the clock would see."""

    def __init__(self) -> None:
        self.settings = settings = PlannerSettings()
        self.limits = PoolLimits(
            min=1, max=1000, headroom=settings.headroom, scale_down_delay=settings.scale_down_delay
        )
        self.gauge, self.memory, self.now = LoadAverages(), PoolHistory(), 0.0
        board = MemoryDecisions()
        self.coordinator = Coordinator(board, "", max_wait=settings.decision_wait, clock=lambda: self.now)
        self.scaler = DecisionReader(board, "")

    def __call__(self, now: float, fleet: Fleet) -> int:
        self.now = now
        if not fleet.starting:
            self.scaler.complete(self.scaler.get())
        self.gauge = observe(now, fleet.reading(now), self.gauge, self.settings.plan_window)
        ready, running = len(fleet.serving), sum(node.running for node in fleet.serving)
        supply = Supply(fleet.desired, ready, ready * fleet.hardware.slots, running)
        advice, self.memory = plan(now, self.limits, supply, self.gauge.load, self.memory)
        self.coordinator.update({"mixed": advice.count})
        return self.coordinator.state.counts["mixed"]


def foresight(requests: Sequence[Request], hardware: Hardware, seconds: float, span: float) -> Result:
    """The cheapest schedule that meets the target, of those that follow the true load of each `span` seconds.

    It asks for each node one start ahead, and keeps it through dips shorter than a start. Its headroom, in
    square roots of the load, is found by bisection, with hindsight.
    """
    busy = busy_slots(requests, hardware, seconds, span)
    lead = round(hardware.start / TICK)

    def attempt(headroom: float) -> Result:
        needs = [max(1, math.ceil((slots + headroom * math.sqrt(slots)) / hardware.slots)) for slots in busy]
        counts = [max(needs[tick : tick + lead + 1]) for tick in range(len(needs))]
        fleet = Fleet(hardware, counts[0])
        return fleet.run(requests, seconds, lambda now, _: counts[min(int(now / TICK), len(counts) - 1)])

    low, high, best = -3.0, 3.0, None
    for _ in range(7):
        result = attempt(middle := (low + high) / 2)
        if result.share_within(TARGET) >= SHARE:
            high, best = middle, result
        else:
            low = middle
    return best or attempt(high)


def size_nodes(requests: Sequence[Request], seconds: float) -> Hardware:
    """Nodes so fast that the busiest minute needs PEAK_NODES of them: one fewer could not keep up."""
    base = Hardware()
    scale = (PEAK_NODES - 0.5) * base.slots / max(busy_slots(requests, base, seconds, 60))
    return dataclasses.replace(
        base, prefill_pace=base.prefill_pace * scale, decode_pace=base.decode_pace * scale
    )


def planned(requests: Sequence[Request], hardware: Hardware, seconds: float) -> Result:
    warm = (
        math.ceil(max(busy_slots(requests, hardware, seconds, 60)[: round(60 / TICK)]) / hardware.slots) + 1
    )
    return Fleet(hardware, warm).run(requests, seconds, Planner())


def compare(trace: Sequence[Request], swell: str, seconds: float, seed: int) -> Hardware:
    requests = replay(trace, seconds, lambda at: 1 + 9 * math.sin(math.pi * at / seconds) ** 2, swell, seed)
    hardware = size_nodes(requests, seconds)
    oracle = min(
        (foresight(requests, hardware, seconds, span) for span in (30, 120)), key=lambda each: each.node_hours
    )
    results = {
        "planner": planned(requests, hardware, seconds),
        "knows the future": oracle,
        f"fixed at {PEAK_NODES}": Fleet(hardware, PEAK_NODES).run(requests, seconds, lambda *_: PEAK_NODES),
    }
    print(f"\n{swell}: {SWELLS[swell]}")
    print(
        f"{len(requests):,} requests; a node has {hardware.slots} slots, prefills"
        f" {1 / hardware.prefill_pace:,.0f} tokens/s and, when full, a token takes"
        f" {hardware.decode_pace * 1000:.0f} ms"
    )
    print(f"{'':18}{'within 2 s':>11}{'p99 s':>8}{'node-hours':>12}{'ratio':>7}{'peak':>6}{'changes':>9}")
    for name, result in results.items():
        p99 = sorted(result.first_tokens)[int(SHARE * len(requests))]
        changes = sum(a != b for a, b in zip(result.counts, result.counts[1:], strict=False))
        print(
            f"{name:18}{result.share_within(TARGET):11.2%}{p99:8.2f}{result.node_hours:12.1f}"
            f"{result.node_hours / oracle.node_hours:7.2f}{max(result.counts):6}{changes:9}"
        )
    floor = sum(map(hardware.work, requests)) / hardware.slots / 3600
    print(f"{'the work alone':18}{'':19}{floor:12.1f}{floor / oracle.node_hours:7.2f}")
    return hardware


def tripling(trace: Sequence[Request], hardware: Hardware, swell: str, seed: int) -> None:
    step, seconds = 900, 1800
    requests = replay(trace, seconds, lambda at: 3 if at < step else 9, swell, seed)
    result = planned(requests, hardware, seconds)
    after = [
        (request[0] - step, wait)
        for request, wait in zip(requests, result.first_tokens, strict=True)
        if request[0] >= step
    ]
    # Recovered: from then on, a whole minute's arrivals meet the target.
    recovered = next(
        (
            start
            for start in range(0, seconds - step - 60, 5)
            if (waits := [wait for at, wait in after if start <= at < start + 60])
            and sum(wait <= TARGET for wait in waits) >= SHARE * len(waits)
        ),
        math.inf,
    )
    before, later = result.counts[int(step / TICK) - 1], result.counts[int(step / TICK) :]
    print(
        f"sudden tripling (3 to 9 times): back on target after {recovered} s; longest first token"
        f" {max(wait for _, wait in after):.0f} s; nodes {before}, up to {max(later)}, last {later[-1]}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--swell", choices=SWELLS, default="aligned", help="how the rate is multiplied")
    parser.add_argument("--hours", type=float, default=6)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    gc.disable()  # millions of small tuples and no cycles
    trace = read_trace(arguments.trace)
    hardware = compare(trace, arguments.swell, arguments.hours * 3600, arguments.seed)
    tripling(trace, hardware, arguments.swell, arguments.seed)


if __name__ == "__main__":
    main()
