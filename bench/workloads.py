"""The requests of each benchmark. One seed gives every system the same ones at the same times."""

import heapq
import json
import math
import random
import string
from pathlib import Path

from bench.load import request
from tests.sim.model import PrefixCache
from tests.sim.options import Options

ENGINES, SLOTS, LOAD = 4, 4, 0.8
PREFILL_DELAY = 1e-4

# Slow tokens keep the rate low enough for LiteLLM, so that queueing is measured and not its CPU.
TAIL_TOKEN_DELAY, TAIL_MEAN_TOKENS, TAIL_SIGMA, TAIL_MOST_TOKENS = 0.1, 8, 1.0, 100

DOCUMENTS, DOCUMENT_TOKENS, QUESTION_TOKENS = 24, 4000, 20
ANSWER_TOKENS, TOKEN_DELAY, DOCUMENT_RATE = 10, 0.02, 30

# The trace's times, prompts and answers are all divided by this, and the engines keep a real one's speeds.
TRACE_SHRINK, TRACE_BLOCK = 16, 512
TRACE_SLOTS, TRACE_CACHED_SHARE = 5, 0.25


def words(rng, count):
    """One token is a word of three letters and a space."""
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=3)) for _ in range(count))


def poisson(rng, rate, seconds):
    at = 0.0
    while (at := at + rng.expovariate(rate)) < seconds:
        yield at


def tail_engines(slowdown=1):
    """The last engine is `slowdown` times slower."""
    delays = [TAIL_TOKEN_DELAY] * (ENGINES - 1) + [TAIL_TOKEN_DELAY * slowdown]
    return [{"slots": SLOTS, "first_token_delay": each, "token_delay": each} for each in delays]


def heavy_tail(seed, engines, seconds):
    """Unrelated prompts and log-normal answers, which fill LOAD of the engines' capacity."""
    rng = random.Random(seed)
    capacity = sum(each["slots"] / each["token_delay"] for each in engines)
    mu = math.log(TAIL_MEAN_TOKENS) - TAIL_SIGMA**2 / 2
    return [
        request(
            words(rng, 30),
            min(TAIL_MOST_TOKENS, max(1, round(rng.lognormvariate(mu, TAIL_SIGMA)))),
            at,
            rng.randrange(4),
        )
        for at in poisson(rng, LOAD * capacity / TAIL_MEAN_TOKENS, seconds)
    ]


def ideal_first_tokens(requests, engines):
    """One first-come-first-served queue that costs nothing, and gives a job the slot that is free longest."""
    slots = [(0.0, each["token_delay"]) for each in engines for _ in range(each["slots"])]
    heapq.heapify(slots)
    for each in requests:
        free_at, delay = heapq.heappop(slots)
        start = max(free_at, each.at)
        heapq.heappush(slots, (start + each.tokens * delay, delay))
        yield start + delay - each.at


def document_engines():
    """Each caches a third of the documents."""
    cache = DOCUMENTS // 3 * (DOCUMENT_TOKENS + QUESTION_TOKENS)
    options = {"slots": SLOTS, "prefill_delay": PREFILL_DELAY, "token_delay": TOKEN_DELAY}
    return [options | {"cache_tokens": cache, "block_size": 100}] * ENGINES


def questions(seed, seconds, documents=DOCUMENTS, rate=DOCUMENT_RATE):
    """Each request is a document, drawn at random, and a question of its own. The caches start cold."""
    rng = random.Random(seed)
    texts = [words(rng, DOCUMENT_TOKENS) for _ in range(documents)]
    return [
        request(f"{rng.choice(texts)} {words(rng, QUESTION_TOKENS)}", ANSWER_TOKENS, at, rng.randrange(4))
        for at in poisson(rng, rate, seconds)
    ]


def read_trace(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def trace_engines(trace):
    """Together they cache TRACE_CACHED_SHARE of the trace's distinct blocks."""
    block = TRACE_BLOCK // TRACE_SHRINK
    distinct = len({each for row in trace for each in row["hash_ids"]})
    cache = int(distinct * block * TRACE_CACHED_SHARE / ENGINES)
    options = {"slots": TRACE_SLOTS, "prefill_delay": PREFILL_DELAY, "token_delay": TOKEN_DELAY}
    return [options | {"cache_tokens": cache, "block_size": block}] * ENGINES


def ideal_hits(requests, engines):
    """The hit rate of one cache that is as large as all the engines' together."""
    size = sum(each["cache_tokens"] for each in engines)
    cache = PrefixCache(Options(cache_tokens=size, block_size=engines[0]["block_size"]))
    prompts = [json.loads(each.body)["messages"][0]["content"].split() for each in requests]
    return sum(map(cache.visit, prompts)) / sum(map(len, prompts))


def traced(seed, trace):
    """A Mooncake trace. The seed chooses the text of each block, and each request's gateway."""
    rng, blocks, requests = random.Random(seed), {}, []
    for row in trace:
        for each in row["hash_ids"]:
            blocks[each] = blocks.get(each) or words(rng, TRACE_BLOCK // TRACE_SHRINK)
        size = 4 * math.ceil(row["input_length"] / TRACE_SHRINK)
        prompt = " ".join(blocks[each] for each in row["hash_ids"])[: size - 1]
        tokens = math.ceil(row["output_length"] / TRACE_SHRINK)
        requests.append(request(prompt, tokens, row["timestamp"] / 1000 / TRACE_SHRINK, rng.randrange(4)))
    return requests
