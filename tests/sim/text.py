"""What the simulated model says: a pure function of the prompt and the position."""

import re
import zlib

WORDS = ("river", "stone", "café", "north", "amber", "quiet", "field", "light", "cedar", "ocean", "paper")
FIRST_TOKEN = re.compile(rf" (?:{'|'.join(WORDS)})-0")
DEFAULT_LENGTH = 16


def token_at(seed, position):
    return f" {WORDS[zlib.crc32(b'%d' % position, seed) % len(WORDS)]}-{position}"


def seed_of(prompt, choice=0):
    return zlib.crc32(prompt.encode(errors="replace"), choice)


def tokens(prompt, count=DEFAULT_LENGTH, choice=0):
    """The first `count` tokens of the answer to `prompt`, such as [" cedar-0", " north-1"]."""
    seed = seed_of(prompt, choice)
    return [token_at(seed, position) for position in range(count)]


def answer(prompt, count=DEFAULT_LENGTH, choice=0):
    """`prompt` is a completion's prompt, or the text of a conversation's last user or tool message."""
    return "".join(tokens(prompt, count, choice))


def split(text):
    """The prompt in `text`, how many whole tokens of its answer follow it, and how much of the next.

    Text that is no true beginning of the answer counts as prompt, so a wrong seam changes all that follows.
    """
    for match in reversed(list(FIRST_TOKEN.finditer(text))):
        prompt, at = text[: match.start()], match.start()
        seed, position = seed_of(prompt), 0
        while text.startswith(token := token_at(seed, position), at):
            at += len(token)
            position += 1
        if position and token.startswith(text[at:]):
            return prompt, position, len(text) - at
    return text, 0, 0


def token_id(word):
    return zlib.crc32(word.strip().encode(errors="replace")) % 50_000


def embedding(text, size=8):
    return [(seed_of(text, axis) % 2049 - 1024) / 1024 for axis in range(size)]
