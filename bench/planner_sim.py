"""A fleet in simulated time, for bench/planner.py.

Jobs wait in one first-come-first-served queue and take a slot on the least loaded node. A node prefills one
prompt at a time, and its tokens come slower the more jobs it runs. A node is paid for from the moment it is
asked for until its last job ends.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from app.scaling.load import CounterReading, Counters

Request = tuple[float, int, int]  # arrival, prompt tokens, answer tokens
TICK = 5.0


@dataclass(frozen=True)
class Hardware:
    slots: int = 24
    prefill_pace: float = 1 / 20_000  # seconds a prompt token
    decode_pace: float = 0.03  # seconds between tokens with every slot busy; half of it when alone
    start: float = 60.0

    def work(self, request: Request) -> float:
        """Slot-seconds on a full node."""
        return request[1] * self.prefill_pace + request[2] * self.decode_pace


@dataclass(eq=False, slots=True)
class Node:
    asked: float
    ready: float
    running: int = 0
    prefill_free: float = 0.0
    last_end: float = 0.0


@dataclass
class Result:
    first_tokens: list[float] = field(default_factory=list)  # in the order of arrival
    node_hours: float = 0.0
    counts: list[int] = field(default_factory=list)  # at each tick

    def share_within(self, target: float) -> float:
        return sum(seconds <= target for seconds in self.first_tokens) / len(self.first_tokens)


class Fleet:
    def __init__(self, hardware: Hardware, warm: int) -> None:
        self.hardware = hardware
        self.serving = [Node(0, 0) for _ in range(warm)]
        self.starting: list[Node] = []
        self.waiting: deque[Request] = deque()
        self.result = Result()
        self._ends: list[tuple[float, int, Node, Request, float, float]] = []
        self._totals = [0.0] * 6  # the fields of Counters

    @property
    def desired(self) -> int:
        return len(self.serving) + len(self.starting)

    def reading(self, now: float) -> CounterReading:
        oldest = now - self.waiting[0][0] if self.waiting else 0.0
        return CounterReading(Counters(*self._totals), len(self.waiting), oldest, len(self._ends))

    def run(
        self, requests: Sequence[Request], seconds: float, steer: Callable[[float, "Fleet"], int]
    ) -> Result:
        upcoming = deque(requests)
        now = 0.0
        while now < seconds or self.waiting:
            self._resize(now, steer(now, self))
            self.result.counts.append(self.desired)
            now += TICK
            while upcoming and upcoming[0][0] < now:
                request = upcoming.popleft()
                self._finish_until(request[0])
                self._totals[0] += 1
                self.waiting.append(request)
                self._dispatch(request[0])
            self._finish_until(now)
            while self.starting and self.starting[0].ready <= now:
                self.serving.append(self.starting.pop(0))
            self._dispatch(now)
        self.result.node_hours += sum(now - node.asked for node in self.serving + self.starting) / 3600
        return self.result

    def _resize(self, now: float, count: int) -> None:
        self.starting += [Node(now, now + self.hardware.start) for _ in range(count - self.desired)]
        while self.desired > count:
            if self.starting:
                node = self.starting.pop()
            else:
                self.serving.remove(node := min(self.serving, key=_running))
            self.result.node_hours += (max(now, node.last_end) - node.asked) / 3600

    def _finish_until(self, now: float) -> None:
        totals = self._totals
        while self._ends and self._ends[0][0] <= now:
            at, _, node, (_, prompt, answer), prefill, decode = heapq.heappop(self._ends)
            node.running -= 1
            for index, amount in enumerate((1, prompt, answer, prefill, decode), 1):
                totals[index] += amount
            self._dispatch(at)

    def _dispatch(self, now: float) -> None:
        hardware = self.hardware
        while self.waiting and self.serving:
            node = min(self.serving, key=_running)
            if node.running >= hardware.slots:
                return
            request = arrival, prompt, answer = self.waiting.popleft()
            node.running += 1
            first = node.prefill_free = max(now, node.prefill_free) + prompt * hardware.prefill_pace
            decode = answer * hardware.decode_pace * (1 + node.running / hardware.slots) / 2
            node.last_end = max(node.last_end, first + decode)
            order = len(self.result.first_tokens)
            self.result.first_tokens.append(first - arrival)
            heapq.heappush(self._ends, (first + decode, order, node, request, first - now, decode))


def _running(node: Node) -> int:
    return node.running


def busy_slots(requests: Sequence[Request], hardware: Hardware, seconds: float, span: float) -> list[float]:
    """For each tick, the work that arrives in the `span` seconds around it, as busy slots on full nodes."""
    work = [0.0] * math.ceil(seconds / TICK)
    for request in requests:
        work[int(request[0] / TICK)] += hardware.work(request)
    reach = round(span / TICK / 2)
    windows = (work[max(0, tick - reach) : tick + reach] for tick in range(len(work)))
    return [sum(window) / (len(window) * TICK) for window in windows]
