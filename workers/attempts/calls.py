"""Works out what to ask the engine for an attempt."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from tasks.engine import CHAT, COMPLETIONS, Call, Continuation, Engine, Json
from tasks.queue.records import Job
from workers.attempts.progress import can_be_continued, choice_count, read_progress, with_lower_limits


class Plan(NamedTuple):
    call: Call
    mode: Continuation | None = None
    spent: bool = False  # the earlier attempts used up max_tokens
    obstacle: str | None = None  # why the answer so far cannot be continued; the call then starts over


def engine_body(job: Job, body: Json, model: str, labels: Mapping[str, str]) -> Json:
    """Chat and completions are streamed where possible, so that they can be watched and taken over."""
    sent = body | {"model": model}
    if job.endpoint in (CHAT, COMPLETIONS) and (job.stream or _streams_alike(body, labels.get("stream"))):
        sent["stream"] = True
        sent["stream_options"] = (body.get("stream_options") or {}) | {"include_usage": True}
    return sent


def _streams_alike(body: Json, label: str | None) -> bool:
    """Whether a stream would hold all that the whole answer does."""
    if label == "asked" or (label == "without-tools" and (body.get("tools") or body.get("functions"))):
        return False
    # Engines refuse to stream these, or leave them out of a stream. 0 asks for the prompt's own logprobs.
    best_of = body.get("best_of")
    several = body.get("use_beam_search") or (isinstance(best_of, int) and best_of > 1)
    return not several and body.get("prompt_logprobs") is None


def plan(engine: Engine, weights: str, job: Job, call: Call, lines: list[bytes]) -> Plan:
    if not lines:
        return Plan(call)
    if job.weights != weights:
        return Plan(call, obstacle="no node with the same weights is left")
    if job.endpoint not in (CHAT, COMPLETIONS) or choice_count(call.body) > 1:
        return Plan(call, obstacle="only a single choice of a chat or text completion can be continued")
    progress = read_progress(lines)
    if progress is None:
        return Plan(call, obstacle="a tool call or reasoning was under way")
    resumed = dataclasses.replace(call, resume=progress)
    mode = engine.continuation(resumed)
    if mode == "tokens":
        return Plan(resumed, mode)
    if not can_be_continued(job.endpoint, call.body):
        return Plan(call, obstacle="a grammar or an echo cannot be continued from text")
    if mode is None:
        return Plan(call, obstacle="the engine cannot continue an answer")
    rest = with_lower_limits(call.body, progress.tokens)
    return Plan(dataclasses.replace(resumed, body=rest or call.body), mode, spent=rest is None)
