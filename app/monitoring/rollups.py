"""The last 24 hours in a fixed amount of Redis: rings of buckets, for the cluster and for each model.

rollup:1:MODEL   hash   "last" -> a Reading, and "SPAN:PLACE" -> a Bucket; expires

The cluster's MODEL is empty. A bucket holds the running totals at its two ends, not sums,
so two clocks at once count nothing twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec
from msgspec import Struct

from app.monitoring.status import by_model
from tasks.queue.fleet import list_nodes
from tasks.queue.stats import ModelStats, Slots, count_slots, model_stats
from tasks.redis.layout import FIRST_TOKEN_BOUNDS
from tasks.redis.store import Store

# Part of the key. Rollups of another version are left to expire, since they are only a day's charts.
_VERSION = "1"
MOST_MODELS = 100
_KEEP = 25 * 3600
# After a longer silence, nobody knows when the jobs in between ended.
_LONGEST_GAP = 30


@dataclass(frozen=True)
class ChartSpan:
    name: str
    label: str
    step: int  # seconds
    buckets: int

    @property
    def seconds(self) -> int:
        return self.step * self.buckets


SpanName = Literal["5m", "1h", "6h", "24h"]
SPANS = {
    span.name: span
    for span in (
        ChartSpan("5m", "5 minutes", 5, 60),
        ChartSpan("1h", "hour", 60, 60),
        ChartSpan("6h", "6 hours", 300, 72),
        ChartSpan("24h", "24 hours", 900, 96),
    )
}


class Reading(Struct, array_like=True):
    at: float
    totals: list[int]  # as `_totals` orders them


class Bucket(Struct, array_like=True):
    number: int  # its start, in steps since 1970
    since: Reading
    until: Reading
    waiting: int = 0  # the most seen, like the next
    oldest_wait: float = 0
    running: int = 0  # summed over the samples, like the next
    slots: int = 0


class Point(Struct):
    """Rates are a second and times in seconds. A figure is null where nothing was measured."""

    at: float
    requests: float | None = None
    errors: float | None = None
    prompt_tokens: float | None = None
    completion_tokens: float | None = None
    first_token_p50: float | None = None
    first_token_p99: float | None = None
    cache_hits: float | None = None  # the share of prompt tokens
    waiting: int | None = None
    oldest_wait: float | None = None
    slot_use: float | None = None


class Series(Struct):
    span: str
    step: int
    points: list[Point]
    overall: Point  # the whole span as one point


def leading_models(models: list[ModelStats]) -> list[ModelStats]:
    """Those that get figures of their own: the oldest, so that the choice stays put."""
    return sorted(models, key=lambda each: (each.model.created, each.model.id))[:MOST_MODELS]


def sample(store: Store, now: float | None = None) -> None:
    models, nodes = model_stats(store), list_nodes(store)
    now, serving = now or store.now() / 1000, by_model(nodes)
    subjects = [("", models, count_slots(nodes))]
    subjects += [
        (each.model.id, [each], count_slots(serving[each.model.id])) for each in leading_models(models)
    ]
    fields = [_field(span, int(now // span.step)) for span in SPANS.values()]
    stored = store.execute(*(("HMGET", _key(store, name), "last", *fields) for name, _, _ in subjects))
    writes: list[Sequence[object]] = []
    for (name, stats, slots), (last, *buckets) in zip(subjects, stored, strict=True):
        reading = Reading(now, _totals(stats))
        before = msgspec.msgpack.decode(last, type=Reading) if last else reading
        if before.at > now and before.at - now < _LONGEST_GAP:  # another clock was quicker
            continue
        values: list[object] = ["last", msgspec.msgpack.encode(reading)]
        for span, field, text in zip(SPANS.values(), fields, buckets, strict=True):
            bucket = _extend(_decode(text), int(now // span.step), before, reading)
            _add_gauges(bucket, stats, slots)
            values += (field, msgspec.msgpack.encode(bucket))
        writes += (("HSET", _key(store, name), *values), ("EXPIRE", _key(store, name), _KEEP))
    if writes:
        store.execute(*writes)


def read_series(store: Store, span: ChartSpan, model: str = "", now: float | None = None) -> Series:
    newest = int((now or store.now() / 1000) // span.step)
    numbers = range(newest - span.buckets, newest + 1)
    (texts,) = store.execute(("HMGET", _key(store, model), *(_field(span, each) for each in numbers)))
    found = {bucket.number: bucket for bucket in map(_decode, texts) if bucket and bucket.number in numbers}
    # The bucket that has just begun may have no sample yet.
    shown = numbers[1:] if newest in found else numbers[:-1]
    points = [_point(each * span.step, [found[each]] if each in found else []) for each in shown]
    overall = _point(shown[0] * span.step, [found[each] for each in shown if each in found])
    return Series(span.name, span.step, points, overall)


def quantile(histogram: Sequence[int], share: float) -> float | None:
    """In seconds, interpolated within its bucket as Prometheus does."""
    rank, lower = share * sum(histogram), 0
    if not rank:
        return None
    for upper, jobs in zip(FIRST_TOKEN_BOUNDS, histogram, strict=False):
        if rank <= jobs:
            return (lower + (upper - lower) * rank / jobs) / 1000
        rank, lower = rank - jobs, upper
    return lower / 1000


def _extend(bucket: Bucket | None, number: int, before: Reading, reading: Reading) -> Bucket:
    # Totals fall when a model is removed, or Redis is emptied.
    fell = any(new < old for old, new in zip(before.totals, reading.totals, strict=True))
    if bucket is None or bucket.number != number:
        unbroken = 0 <= reading.at - before.at <= _LONGEST_GAP and not fell
        return Bucket(number, before if unbroken else reading, reading)
    if fell:
        gained = _gained(bucket)
        bucket.since.totals = [new - own for new, own in zip(reading.totals, gained, strict=True)]
    bucket.until = reading
    return bucket


def _add_gauges(bucket: Bucket, stats: list[ModelStats], slots: Slots) -> None:
    bucket.waiting = max(bucket.waiting, sum(each.waiting for each in stats))
    bucket.oldest_wait = max([bucket.oldest_wait, *(each.oldest_wait for each in stats)])
    bucket.running += min(slots.running, slots.total)
    bucket.slots += slots.total


def _totals(stats: list[ModelStats]) -> list[int]:
    rows = [
        (
            t.arrivals,
            t.failed - t.rejected + t.expired,
            t.prompt_tokens,
            t.completion_tokens,
            t.cached_tokens,
            *t.first_token,
        )
        for t in (each.totals for each in stats)
    ]
    return [sum(column) for column in zip(*rows, strict=True)] or [0] * (5 + len(FIRST_TOKEN_BOUNDS) + 1)


def _gained(bucket: Bucket) -> list[int]:
    return [new - old for old, new in zip(bucket.since.totals, bucket.until.totals, strict=True)]


def _point(at: float, buckets: list[Bucket]) -> Point:
    point = Point(at)
    if not buckets:
        return point
    point.waiting = max(each.waiting for each in buckets)
    point.oldest_wait = max(each.oldest_wait for each in buckets)
    if slots := sum(each.slots for each in buckets):
        point.slot_use = sum(each.running for each in buckets) / slots
    if (seconds := sum(each.until.at - each.since.at for each in buckets)) > 0:
        gained = [sum(column) for column in zip(*map(_gained, buckets), strict=True)]
        arrivals, errors, prompt, completion, cached, *histogram = gained
        point.requests, point.errors = arrivals / seconds, errors / seconds
        point.prompt_tokens, point.completion_tokens = prompt / seconds, completion / seconds
        point.first_token_p50, point.first_token_p99 = quantile(histogram, 0.5), quantile(histogram, 0.99)
        point.cache_hits = min(1, cached / prompt) if prompt else None
    return point


def _key(store: Store, model: str) -> str:
    return store.key("rollup", _VERSION, model)


def _field(span: ChartSpan, number: int) -> str:
    return f"{span.name}:{number % (span.buckets + 1)}"


def _decode(text: bytes | None) -> Bucket | None:
    return msgspec.msgpack.decode(text, type=Bucket) if text else None
