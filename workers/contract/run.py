"""All the checks, in order."""

from collections.abc import Callable, Iterator
from functools import partial

from tasks.engine import CHAT, Engine, EngineError
from tasks.runtime.finding import Finding
from workers.contract import serving
from workers.contract.answers import Answers
from workers.contract.rehearsal import Rehearsal


def examine_engine(engine: Engine, labels: dict[str, str]) -> Iterator[Finding]:
    """It sends about twenty chat requests, one at a time."""
    try:
        stage = Rehearsal(engine, engine.discover(), labels)
        engine.health()
    except EngineError as error:
        yield Finding("discovery", "fail", str(error))
        return
    yield serving.discovery(stage)
    yield serving.slots(stage)
    if CHAT not in stage.found.endpoints:
        yield Finding("streaming", "warn", "It serves no chat, which the other checks need.")
        return
    (streaming,) = _guarded("streaming", partial(serving.streaming, stage))
    yield streaming
    if streaming.status == "fail":
        return
    # Some engines learn their context length only as they load the model.
    stage = Rehearsal(engine, engine.discover(), labels) if engine.changed() else stage
    answers = Answers(stage)
    checks: dict[str, Callable[[], Finding | list[Finding]]] = {
        "load": partial(serving.load_and_abort, stage),
        "errors": partial(serving.errors, stage),
        "overflow": partial(serving.overflow, stage),
        "text": answers.text,
        "reasoning": answers.reasoning,
        "tool calls": answers.tool_calls,
        "json": answers.json,
        "choices": answers.choices,
    }
    for name, check in checks.items():
        yield from _guarded(name, check)


def _guarded(name: str, check: Callable[[], Finding | list[Finding]]) -> list[Finding]:
    try:
        found = check()
    except EngineError as error:
        return [Finding(name, "fail", f"The request failed: {error}")]
    return found if isinstance(found, list) else [found]
