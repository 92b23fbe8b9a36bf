"""Gathers all the changes of one pass into one request."""

import dataclasses

from app.scaling.providers import Inventory, Member, ScaleRequest
from tasks.runtime.logs import get_logger

log = get_logger(__name__)


def replicas(inventory: Inventory, kind: str) -> list[list[Member]]:
    """The members of a type that are not on their way out, with the hosts of one replica together."""
    groups: dict[tuple[bool, str], list[Member]] = {}
    for member in inventory.members:
        if member.type == kind:
            groups.setdefault((member.group is None, member.group or member.id), []).append(member)
    return [group for group in groups.values() if all(member.status != "deleting" for member in group)]


class RequestBuilder:
    def __init__(self, inventory: Inventory) -> None:
        self._before = inventory.counts
        self._counts = dict(inventory.counts)
        self._known = {member.id for member in inventory.members if member.type in inventory.counts}
        self._replicas = {
            member.id: replica
            for kind in inventory.counts
            for replica in replicas(inventory, kind)
            for member in replica
        }
        self._delete: list[Member] = []

    def resize(self, kind: str, count: int) -> None:
        self._counts[kind] = max(0, count)

    def delete(self, member_id: str, *, replace: bool = False) -> None:
        """Delete a member with the rest of its replica, and lower the count unless it is to be replaced."""
        replica = self._replicas.get(member_id)
        if replica is None:
            event = "scaler.already_deleting" if member_id in self._known else "scaler.unknown_member"
            log.warning(event, member=member_id)
            return
        for member in replica:
            del self._replicas[member.id]
        self._delete += [dataclasses.replace(each, status="failed") if replace else each for each in replica]
        if not replace:
            self.resize(replica[0].type, self._counts[replica[0].type] - 1)

    def request(self) -> ScaleRequest | None:
        """None if nothing has changed."""
        losing = {member.type for member in self._delete}
        counts = {
            kind: count
            for kind, count in self._counts.items()
            if count != self._before[kind] or kind in losing
        }
        return ScaleRequest(counts, self._delete) if counts else None
