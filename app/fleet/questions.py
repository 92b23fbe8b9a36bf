"""Puts a question to many nodes at once, through their queues."""

import secrets
import time
from collections.abc import Sequence

import msgspec

from app.fleet.members import address, public_id
from app.gateway.streaming.subscription import Subscription
from tasks.actors import Question
from tasks.engine import Json
from tasks.queue import fleet
from tasks.queue.records import Node

_LOAD_SECONDS, _FLUSH_SECONDS = 3.0, 15.0
_ANSWER_BYTES = 2048


def get_loads(subscription: Subscription, nodes: Sequence[Node]) -> Json:
    """A node's load is the tokens in its engine, or -1 where the engine does not tell."""
    answers = _ask(subscription, nodes, "load", _LOAD_SECONDS)
    workers: list[Json] = []
    for node in nodes:
        details, error = answers[node.id].get("load"), answers[node.id].get("error")
        tokens = (details or {}).get("tokens")
        workers.append(
            _named(node)
            | {"load": -1 if tokens is None else tokens, "in_flight": node.running, "details": details}
            | ({"error": error} if error else {})
        )
    failed = sum(each["load"] < 0 for each in workers)
    return {
        "workers": workers,
        "total_workers": len(nodes),
        "successful": len(nodes) - failed,
        "failed": failed,
    }


def flush_caches(subscription: Subscription, nodes: Sequence[Node]) -> Json:
    answers = _ask(subscription, nodes, "flush", _FLUSH_SECONDS)
    flushed = [node for node in nodes if "error" not in answers[node.id]]
    fleet.forget_prefixes(subscription.store, flushed)
    failed = [_named(node) | {"error": error} for node in nodes if (error := answers[node.id].get("error"))]
    return {
        "status": "partial_success" if failed else "success",
        "message": f"Flushed the cache of {len(flushed)} of {len(nodes)} nodes.",
        "workers_flushed": len(flushed),
        "total_workers": len(nodes),
        "successful": [address(node) for node in flushed],
        "failed": failed,
    }


def _named(node: Node) -> Json:
    return {"worker": address(node), "id": public_id(node)}


def _ask(
    subscription: Subscription, nodes: Sequence[Node], question: Question, seconds: float
) -> dict[str, Json]:
    """Each node's answer by its id. One that has none gets an `error` in its place."""
    asked = [node for node in nodes if node.state != "lost"]
    answers: dict[str, Json] = {}
    deadline = time.monotonic() + seconds
    mailbox = subscription.open(secrets.token_hex(8), (len(asked) + 1) * _ANSWER_BYTES)
    try:
        fleet.tell_nodes(
            subscription.store, asked, "ask", question=question, gateway=subscription.id, reply=mailbox.name
        )
        while len(answers) < len(asked) and mailbox.ready.wait(max(0.0, deadline - time.monotonic())):
            for frame in mailbox.take():
                answer = msgspec.json.decode(frame.lines[0])
                answers[answer["node"]] = answer
    finally:
        subscription.close(mailbox)
    return {node.id: answers.get(node.id, {"error": "the node did not answer"}) for node in nodes}
