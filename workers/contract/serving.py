"""Checks of what every job needs of an engine."""

import time
from contextlib import closing

from tasks.engine import Json, Rejected
from tasks.runtime.finding import Finding
from workers.attempts.choices import shown_by
from workers.contract.rehearsal import Rehearsal

_SETTLES_IN, _POLL = 15.0, 0.05


def chat(text: str, **fields: object) -> Json:
    return {"messages": [{"role": "user", "content": text}], "temperature": 0, **fields}


def discovery(stage: Rehearsal) -> Finding:
    found, version = stage.found, stage.labels.get("version")
    kind = f"{found.kind} {version}" if version else found.kind
    routes = ", ".join(route.removeprefix("/v1/") for route in found.endpoints) or "no route of inferq's"
    return Finding("discovery", "ok", f"Engine type {kind}, with {found.models[0]}. It serves {routes}.")


def slots(stage: Rehearsal) -> Finding:
    count = stage.found.slots
    if "max_running_requests" in stage.found.labels:
        return Finding("slots", "ok", f"It says that it runs {count} at once.")
    text = f"It does not say how many jobs it runs at once, so inferq takes {count}."
    return Finding("slots", "warn", text, "If it runs more or fewer, give the worker --slots.")


def streaming(stage: Rehearsal) -> Finding:
    answer = stage.answer(chat("Count from one to twenty, in words.", max_tokens=8))
    if not answer.usage or answer.usage.estimated:
        return Finding("streaming", "warn", "A stream has no count of tokens, so usage is estimated.")
    if answer.usage.completion_tokens > 8:
        return Finding("streaming", "fail", f"Asked for 8 tokens, it made {answer.usage.completion_tokens}.")
    if len(answer.places_of("content") + answer.places_of("reasoning")) == 1:
        return Finding("streaming", "warn", "The answer came in one piece.")
    return Finding("streaming", "ok", "Answers stream, keep to their limit and count their tokens.")


def errors(stage: Rehearsal) -> Finding:
    try:
        stage.answer({"messages": "This is no list.", "max_tokens": 1})
    except Rejected as refusal:
        return Finding("errors", "ok", f"A malformed request is refused with HTTP {refusal.status}.")
    return Finding("errors", "warn", "It answered a malformed request.")


def overflow(stage: Rehearsal) -> Finding:
    if not stage.context:
        text = "It does not tell its context length, so a longer prompt was not tried."
        return Finding("overflow", "warn", text, "Give the worker --label max_context_length=N.")
    # In several turns, since some engines drop the oldest to make room.
    turn = "word " * (stage.context // 3 + 16)
    turns = [{"role": role, "content": turn} for role in ("user", "assistant", "user")]
    try:
        stage.answer({"messages": turns, "max_tokens": 1})
    except Rejected:
        return Finding("overflow", "ok", f"A prompt of more than {stage.context:,} tokens is refused.")
    text = f"It answered a prompt of more than {stage.context:,} tokens, so it may have cut it short."
    return Finding("overflow", "fail", text, "Turn off the engine's truncation or context shift.")


def load_and_abort(stage: Rehearsal) -> list[Finding]:
    """The engine's count of running requests is the only sign that it has dropped one."""
    before = stage.engine.load(None)
    if before is None or before.running is None:
        return [
            Finding("load", "warn", "It does not tell its load, so inferq counts only its own jobs."),
            Finding("abort", "warn", "So nothing shows whether it stops for a client that left."),
        ]
    endless = chat("Write a long story.", max_tokens=min(stage.context or 8192, 32768) // 2, ignore_eos=True)
    with closing(stage.stream(endless)) as outputs:
        next((each for each in outputs if any(map(shown_by, each.data.get("choices") or ()))), None)
        counted = _comes_to(stage, above=True, running=before.running)
    if not counted:
        return [
            Finding("load", "warn", "Its load did not rise with a running request."),
            Finding("abort", "warn", "So nothing shows whether it stops for a client that left."),
        ]
    load = Finding("load", "ok", "It tells how many requests it runs.")
    if _comes_to(stage, above=False, running=before.running):
        return [load, Finding("abort", "ok", "It stops a request whose client has left.")]
    text = f"{_SETTLES_IN:g} s after a client had left, it ran more requests than before."
    return [load, Finding("abort", "warn", text, "Try again while nobody else uses the engine.")]


def _comes_to(stage: Rehearsal, *, above: bool, running: int) -> bool:
    deadline = time.monotonic() + _SETTLES_IN
    while time.monotonic() < deadline:
        now = stage.engine.load(None)
        if now and ((now.running or 0) > running) == above:
            return True
        time.sleep(_POLL)
    return False
