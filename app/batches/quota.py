"""How much more may be stored: in Redis as a whole, and by one key."""

from typing import NamedTuple

from app.batches.settings import FileSettings
from app.intake.intake import Intake
from tasks.redis.store import Store
from tasks.runtime.errors import Refusal

MOST_FILES = 10_000
# Of the memory budget. Files and batch lines leave it free, so that they never get chat refused.
_KEPT_FOR_CHAT = 0.1


class StoredFiles(NamedTuple):
    files: int
    stored: int


def spare_memory(intake: Intake) -> int:
    return max(0, intake.memory_limit.room(without=_KEPT_FOR_CHAT))


def held_by(store: Store, owner: str) -> StoredFiles:
    key, now = store.key("file_space", owner), store.now()
    entries = {name: [int(part) for part in text.split()] for name, text in store.redis.hgetall(key).items()}
    if expired := [name for name, (_, expiry) in entries.items() if expiry <= now]:
        store.redis.hdel(key, *expired)
    sizes = [stored for stored, expiry in entries.values() if expiry > now]
    return StoredFiles(len(sizes), sum(sizes))


def quota_left(store: Store, settings: FileSettings, owner: str) -> int:
    """Raises a Refusal if the key is over its quota."""
    held = held_by(store, owner)
    if held.files > MOST_FILES or held.stored > settings.file_quota:
        raise Refusal(
            413,
            "file_quota_exceeded",
            f"A key may keep {MOST_FILES} files and {settings.file_quota} compressed bytes (--file-quota). "
            "Delete some files.",
        )
    return settings.file_quota - held.stored
