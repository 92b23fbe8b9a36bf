"""The gateway's one way to queue a job, for every route and page."""

import redis

from app.gateway.errors import redis_unavailable
from app.gateway.state import Gateway
from app.intake.orders import Order
from tasks.queue.jobs import Accepted, Submission
from tasks.redis.store import script_call
from tasks.runtime.errors import Refusal


def accept(state: Gateway, order: Order) -> Accepted:
    return accept_prepared(state, state.intake.prepare(order))


def accept_prepared(state: Gateway, submission: Submission, *, watch: bool = False) -> Accepted:
    """A client that is told 503 must not find that its job ran all the same."""
    job = submission.job
    if state.subscription.redis_away:
        raise redis_unavailable()
    try:
        accepted = state.intake.submit_prepared(submission, state.subscription.id if watch else None)
        if job.kind == "job":
            state.intake.durability.wait(accepted.job.id)
    except (redis.RedisError, Refusal) as error:
        in_doubt = not isinstance(error, Refusal) or error.code == "not_durable"
        # With an Idempotency-Key, the client's next try may already have taken the job up.
        if in_doubt and not job.idempotency:
            state.subscription.owe(
                script_call("cancel", job=job.id, reason="Its client was told that it was not accepted.")
            )
        raise
    return accepted
