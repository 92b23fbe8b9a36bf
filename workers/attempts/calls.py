"""Works out what to ask the engine for an attempt."""

from collections.abc import Mapping
from dataclasses import replace

from tasks.engine import CHAT, COMPLETIONS, Call, Engine, Json
from tasks.queue.records import Job
from workers.attempts.progress import can_be_continued, choice_count, read_progress, with_lower_limits


class CannotContinue(Exception):
    """Its text says why the answer so far cannot be continued."""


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


def continued(call: Call, engine: Engine, lines: list[bytes], *, same_weights: bool) -> Call:
    """The call for the rest of the answer whose log so far is `lines`."""
    if not same_weights:
        raise CannotContinue("no node with the same weights is left")
    if call.endpoint not in (CHAT, COMPLETIONS) or choice_count(call.body) > 1:
        raise CannotContinue("only a single choice of a chat or text completion can be continued")
    if (resume := read_progress(lines)) is None:
        raise CannotContinue("a tool call or reasoning was under way")
    call = replace(call, resume=resume)
    way = engine.continuation(call)
    if way == "tokens":
        return call
    if not can_be_continued(call.endpoint, call.body):
        raise CannotContinue("a grammar or an echo cannot be continued from text")
    if way is None:
        raise CannotContinue("the engine cannot continue an answer")
    return replace(
        call, body=with_lower_limits(call.body, resume.tokens), resume=replace(resume, token_ids=None)
    )
