"""Shares a GPU budget between pools. Pure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class GpuRequest:
    model: str
    gpus: int  # for each worker
    floor: int  # its minimum, or the count set by hand
    need: int  # for its present load
    count: int  # what it would have without a budget
    held: int  # what it has now
    live: bool  # its model has jobs that wait or run


def share(claims: Sequence[GpuRequest], budget: int) -> list[int]:
    """Each claim's count. GPUs go to floors, then to a first worker of each model with live jobs, then to
    those models' needs, and only then to idle pools and spare workers. At a tie, whoever has them keeps them.
    """
    granted = [0 if claim.gpus else claim.count for claim in claims]
    left = budget

    def fill(goal: Callable[[GpuRequest], int]) -> None:
        """One worker at a time, to the pool with the fewest GPUs, so that no backlog starves another."""
        nonlocal left
        while short := [
            (granted[index] * claim.gpus, granted[index] >= claim.held, index)
            for index, claim in enumerate(claims)
            if granted[index] < min(goal(claim), claim.count) and claim.gpus <= left
        ]:
            index = min(short)[2]
            granted[index] += 1
            left -= claims[index].gpus

    fill(lambda claim: claim.floor)
    # Prefill is of no use without decode, so a model gets its first workers together or not at all.
    unserved = set()
    holders_first = sorted(claims, key=lambda claim: not claim.held)
    for model in dict.fromkeys(claim.model for claim in holders_first if claim.live):
        first = [
            i for i, claim in enumerate(claims) if claim.model == model and claim.count and not granted[i]
        ]
        if (cost := sum(claims[index].gpus for index in first)) > left:
            unserved.add(model)
            continue
        left -= cost
        for index in first:
            granted[index] = 1
    fill(lambda claim: claim.need if claim.live and claim.model not in unserved else 0)
    fill(lambda claim: claim.held if claim.model not in unserved else 0)
    fill(lambda claim: claim.count if claim.model not in unserved else 0)
    return granted
