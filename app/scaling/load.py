"""A model's load, estimated from readings of its counters. Pure."""

import math

from msgspec import Struct
from msgspec.structs import astuple, replace

TREND_WINDOWS = 3  # the slow average, against which growth is measured, spans so many windows
PEAK_WINDOWS = 10  # the slowest pace and the most live jobs are forgotten over so many


class Counters(Struct, frozen=True):
    """Totals since any fixed moment. All but `arrivals` are over the finished jobs."""

    arrivals: float = 0
    finished: float = 0
    prompt_tokens: float = 0
    answer_tokens: float = 0
    prefill_seconds: float = 0
    decode_seconds: float = 0


class CounterReading(Struct, frozen=True):
    counters: Counters | None  # None if they are missing
    backlog: int = 0
    oldest_wait: float = 0.0
    running: int = 0


class Load(Struct, frozen=True):
    measured: bool = False  # False after a gap in the counters, and before their second reading
    rate: float = 0.0  # requests a second
    growth: float = 0.0  # of the rate, a second
    prompt_tokens: float = 0.0  # of a request
    answer_tokens: float = 0.0
    prefill_pace: float = 0.0  # seconds a token, in one slot
    decode_pace: float = 0.0
    # An engine is slower when full. Sized by its pace in a lull, a pool would be too small after it.
    busy_decode_pace: float = 0.0
    backlog: int = 0
    oldest_wait: float = 0.0
    running: float = 0.0  # on average
    most_live: float = 0.0  # jobs that lately ran or waited at once
    active_at: float = 0.0  # when a job last arrived, waited or ran

    def forecast(self, seconds: float) -> float:
        """The rate so many seconds from now. Only growth is extrapolated, and by half at most."""
        return self.rate + min(max(0.0, self.growth) * seconds, self.rate / 2)


class LoadAverages(Struct, frozen=True):
    """What `observe` carries from one reading to the next."""

    at: float | None = None
    last: Counters | None = None
    recent: Counters = Counters()  # decayed sums over the finished jobs
    watched: float = 0.0  # seconds of readings in the averages
    slow_rate: float = 0.0
    surging: bool = False
    load: Load = Load()


def observe(now: float, reading: CounterReading, averages: LoadAverages, window: float) -> LoadAverages:
    old = averages.load
    step = _difference(reading.counters, averages.last)
    # A job that waited at the last reading may be between the queue and a node at this one.
    live = reading.backlog or reading.running or old.backlog
    active = averages.at is None or step is None or step.arrivals or live
    load = replace(
        old,
        measured=False,
        backlog=reading.backlog,
        oldest_wait=reading.oldest_wait,
        active_at=now if active else old.active_at,
    )
    if step is None or averages.at is None or now <= averages.at:
        return replace(averages, at=now, last=reading.counters, load=load)

    seconds = now - averages.at
    expected = old.rate * seconds
    surging = step.arrivals > 1.5 * expected + 4 * math.sqrt(expected + 1)
    # Two readings in a row far beyond chance are a new level, not a burst: the averages start afresh.
    watched = seconds if surging and averages.surging else averages.watched + seconds
    watched = max(watched, window / 12)  # a moment's arrivals are no rate

    def average(value: float, new: float, span: float) -> float:
        # Weighted by the time watched so far, so that the first readings are not averaged with zeros.
        return value + (new - value) * math.expm1(-seconds / span) / math.expm1(-watched / span)

    rate_now = step.arrivals / seconds
    rate = average(old.rate, rate_now, window / 2)
    slow_rate = average(averages.slow_rate, rate_now, window / 2 * TREND_WINDOWS)
    # While nothing finishes, the last known lengths and speeds stay.
    kept = math.exp(-seconds / (window / 2)) if step.finished else 1.0
    recent = Counters(
        *(kept * total + new for total, new in zip(astuple(averages.recent), astuple(step), strict=True))
    )
    # An answer of unknown length counts as one token, so that its time still counts.
    prompt_tokens, answer_tokens = (
        max(recent.prompt_tokens, recent.finished),
        max(recent.answer_tokens, recent.finished),
    )
    decode_pace = _ratio(recent.decode_seconds, answer_tokens)
    faded = math.exp(-seconds / (window * PEAK_WINDOWS))
    load = replace(
        load,
        measured=True,
        rate=rate,
        growth=(rate - slow_rate) / (window / 2 * (TREND_WINDOWS - 1)),
        prompt_tokens=_ratio(prompt_tokens, recent.finished),
        answer_tokens=_ratio(answer_tokens, recent.finished),
        prefill_pace=_ratio(recent.prefill_seconds, prompt_tokens),
        decode_pace=decode_pace,
        busy_decode_pace=decode_pace + max(0.0, old.busy_decode_pace - decode_pace) * faded,
        most_live=max(reading.running + reading.backlog, old.most_live * faded),
        running=average(old.running, reading.running, window / 2),
    )
    return LoadAverages(now, reading.counters, recent, watched, slow_rate, surging, load)


def _difference(new: Counters | None, old: Counters | None) -> Counters | None:
    """None if either is missing, or if the counters were reset in between."""
    if new is None or old is None:
        return None
    steps = [after - before for after, before in zip(astuple(new), astuple(old), strict=True)]
    return Counters(*steps) if min(steps) >= 0 else None


def _ratio(total: float, count: float) -> float:
    return total / count if count else 0.0
