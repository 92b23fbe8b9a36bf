"""Notices when an engine answers with another model than the one that it was discovered with."""

from contextlib import closing, suppress

import redis

from tasks.engine import Call, Died, Fault, Json, Outputs, Rejected
from tasks.queue import fleet
from tasks.queue.reports import Ending
from tasks.redis.store import Store
from workers.attempts.endings import failed
from workers.nodes.node import LocalNode

_MOST_NAMES = 256


class ModelGone(Exception):
    """The node no longer offers the job's model, or offers other weights under its name."""


def outputs_of(node: LocalNode, model: str, call: Call) -> Outputs:
    """`node.engine.run(call)`. Raises ModelGone before any output of another model."""
    asked, weights = call.body["model"], node.spec.weights_of(model)

    def confirm() -> None:
        if model not in node.spec.models or node.spec.weights_of(model) != weights:
            raise ModelGone

    confirm()
    with closing(node.engine.run(call)) as outputs:
        try:
            for output in outputs:
                # Services also answer to one name with another, such as one with a date.
                named = _model_named(output.data)
                if named and named != asked and (asked, named) not in node.other_names:
                    node.recheck_models()
                    confirm()
                    if len(node.other_names) < _MOST_NAMES:
                        node.other_names.add((asked, named))
                checked = bool(output.data)
                yield output
                if checked:
                    break
        except (Rejected, Fault) as error:
            if not isinstance(error, Died) and (asked in str(error) or "model" in str(error).lower()):
                node.recheck_models()
                confirm()
            raise
        yield from outputs


def ending_without_model(store: Store, node: LocalNode, model: str) -> Ending:
    """Nobody is to blame. The job waits for another node, if there is one with its model."""
    elsewhere = True
    with suppress(redis.RedisError):
        elsewhere = any(each.id != node.id and model in each.spec.models for each in fleet.list_nodes(store))
    if elsewhere or model in node.spec.models:
        return Ending(outcome="unreachable", detail="the engine no longer has the job's model")
    return failed(
        404, "model_not_found", f"The model {model!r} is no longer served: its engine has dropped it."
    )


def _model_named(data: Json) -> str | None:
    holder = data.get("response") or data.get("message") or data
    named = holder.get("model") if isinstance(holder, dict) else None
    return named if isinstance(named, str) and named else None
