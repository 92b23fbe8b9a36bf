"""Keeps one key's prompts from another on an engine that takes no cache salt."""

import hashlib
from collections import OrderedDict
from typing import Any

import msgspec

from tasks.engine import Call, Json
from tasks.queue.token_usage import DETAILS, is_count

_ANTHROPIC_CACHE = ("cache_read_input_tokens", "cache_creation_input_tokens")
# In the order in which templates put them.
_PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt")
_BLOCK, _MOST_BLOCKS, _MOST_REMEMBERED = 256, 4096, 100_000


def hide_cache_hits(data: Json) -> None:
    """Take out of a chunk, an event or an answer whatever tells how much of its prompt was cached."""
    for holder in (data, data.get("message"), data.get("response")):
        if isinstance(holder, dict):
            for name in ("timings", "prompt_progress", "tokens_cached"):
                holder.pop(name, None)
            if isinstance(usage := holder.get("usage"), dict):
                _hide_in_usage(usage)


def _hide_in_usage(usage: Json) -> None:
    details = [each for each in map(usage.get, DETAILS) if isinstance(each, dict)]
    if is_count(usage.get("input_tokens")) and not details:
        usage["input_tokens"] += sum(filter(is_count, map(usage.get, _ANTHROPIC_CACHE)))
    for name in [name for name in usage if "cache" in name]:
        del usage[name]
    for each in details:
        each |= {name: 0 for name in each if "cache" in name}


class PromptHistory:
    """Which beginnings of prompts an engine has been sent lately, and under which salts."""

    def __init__(self) -> None:
        self._seen: OrderedDict[int, None] = OrderedDict()

    def would_borrow(self, call: Call) -> bool:
        """Note a call's prompt, and say whether others have sent more of it than its own salt has."""
        borrows = False
        for name in _block_names(call.body):
            own = hash((call.salt, name))
            borrows |= name in self._seen and own not in self._seen
            for each in (name, own):
                self._seen[each] = None
                self._seen.move_to_end(each)
        while len(self._seen) > _MOST_REMEMBERED:
            self._seen.popitem(last=False)
        return borrows


def _block_names(body: Json) -> list[int]:
    prompt: list[Any] = [body[name] for name in _PROMPT_FIELDS if body.get(name)]
    text = memoryview(msgspec.json.encode(prompt, order="sorted"))[: _BLOCK * _MOST_BLOCKS]
    running, names = hashlib.blake2b(digest_size=8), []
    for start in range(0, len(text), _BLOCK):
        running.update(text[start : start + _BLOCK])
        names.append(int.from_bytes(running.digest()))
    return names
