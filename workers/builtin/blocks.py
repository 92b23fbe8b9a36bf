"""Who holds which block of the KV cache, and the prefix cache.

A full block is named by a hash of the salt and all tokens up to its end. Sequences that start alike share
blocks, and one that nobody holds keeps its name until its memory is needed, least recently used first.
"""

import hashlib
from array import array
from collections import Counter, OrderedDict

from workers.builtin.sequence import Sequence


class BlockPool:
    def __init__(self, blocks: int, block_size: int, prefix_cache: bool) -> None:
        self.total = blocks
        self._size = block_size
        self._caching = prefix_cache
        self._empty = list(reversed(range(blocks)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._holders: Counter[int] = Counter()
        self._block_named: dict[bytes, int] = {}
        self._name_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def admit(self, sequence: Sequence, spare: int) -> bool:
        """Give a sequence blocks for all its tokens, cached ones first, if `spare` blocks then remain."""
        shared = []
        for name in self._names(sequence, sequence.first_needed):
            if name not in self._block_named:
                break
            shared.append(self._block_named[name])
        needed = self._needed(sequence) - sum(block not in self._idle for block in shared)
        if needed + spare > self.free:
            return False
        for block in shared:
            self._idle.pop(block, None)
            self._holders[block] += 1
        sequence.blocks = shared
        sequence.computed = len(shared) * self._size
        return self.grow(sequence)

    def grow(self, sequence: Sequence) -> bool:
        missing = self._needed(sequence) - len(sequence.blocks)
        if missing > self.free:
            return False
        for _ in range(missing):
            if self._empty:
                block = self._empty.pop()
            else:
                block, _ = self._idle.popitem(last=False)
                del self._block_named[self._name_of.pop(block)]
            self._holders[block] = 1
            sequence.blocks.append(block)
        return True

    def advance(self, sequence: Sequence, count: int) -> None:
        """Record that more of a sequence is computed, and offer the blocks that this fills to others."""
        first = sequence.computed // self._size
        sequence.computed += count
        if sequence.computed // self._size > first:
            names = self._names(sequence, sequence.computed)[first:]
            for name, block in zip(names, sequence.blocks[first:], strict=False):
                if name not in self._block_named:
                    self._block_named[name], self._name_of[block] = block, name

    def release(self, sequence: Sequence) -> None:
        # Last block first: the start of a prompt is the likeliest to be met again.
        for block in reversed(sequence.blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                if block in self._name_of:
                    self._idle[block] = None
                else:
                    self._empty.append(block)
        sequence.blocks, sequence.computed = [], 0

    def flush(self) -> None:
        self._empty += self._idle
        self._idle.clear()
        self._block_named.clear()
        self._name_of.clear()

    def _needed(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self._size)

    def _names(self, sequence: Sequence, tokens: int) -> list[bytes]:
        """The names of the full blocks among a sequence's first `tokens`."""
        names, count = sequence.block_names, tokens // self._size if self._caching else 0
        for start in range(len(names) * self._size, count * self._size, self._size):
            content = array("i", sequence.tokens[start : start + self._size]).tobytes()
            # Marked, so that no choice of salt gives the name of another sequence's block.
            before = (
                b"block" + names[-1] if names else b"salt." + hashlib.sha256(sequence.salt.encode()).digest()
            )
            names.append(hashlib.sha256(before + content).digest())
        return names[:count]
