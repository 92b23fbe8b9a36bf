"""What the gateway works out of a request so that scripts can route it: its size and its prefixes."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from tasks.engine import EMBEDDINGS, Json

Policy = Literal["cache_aware", "least_loaded", "power_of_two", "round_robin", "random", "blur"]

BYTES_A_TOKEN = 4
# Prefixes are hashed at lengths that grow by a quarter, so a 400 KB prompt has about 30.
_FIRST_PREFIX, _GROWTH, _MOST_PREFIXES = 256, 1.25, 40
# A prompt_cache_key says that the prefix is worth caching, whatever its size looks like.
_KEYED_TOKENS = 1024
# In the order that chat templates put them.
_PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "prompt", "input")
# Pictures and sound are large as base64 and small as tokens.
_MEDIA_FIELDS = frozenset(
    ("image_url", "input_audio", "audio_url", "video_url", "file", "file_data", "source")
)


@dataclass(frozen=True)
class Profile:
    tokens: int
    exact: bool
    prefix: str | None


def tier(priority: int, cost: float) -> int:
    """Lower goes first: priority decides, then cost, in hundredths up to 99.99."""
    return (1000 - priority) * 10_000 + min(9_999, round(cost * 100))


def profile(endpoint: str, body: Json) -> Profile:
    prompt = body.get("prompt", body.get("input"))
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        # Several prompts run as sequences of their own, so the longest is what must fit.
        prompt = max((each for each in prompt if isinstance(each, str | list)), key=len)
        body = body | {"prompt": prompt, "input": None}
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], int):
        text, tokens, exact = msgspec.json.encode(prompt), len(prompt), True
    else:
        text = "\n".join(part for name in _PROMPT_FIELDS for part in _texts(body.get(name))).encode()
        tokens, exact = len(text) // BYTES_A_TOKEN + 1, False
    if endpoint == EMBEDDINGS:
        return Profile(tokens, exact, None)
    prefixes = [f"{digest}:{tokens * size // len(text)}" for digest, size in _prefixes(text)]
    if isinstance(key := body.get("prompt_cache_key"), str) and key:
        digest = hashlib.sha256(b"key:" + key.encode()).hexdigest()[:12]
        prefixes.append(f"{digest}:{max(tokens, _KEYED_TOKENS)}")
    return Profile(tokens, exact, " ".join(prefixes) or None)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        for name in sorted(value, reverse=True):  # so that the role comes before the content
            if name not in _MEDIA_FIELDS:
                yield from _texts(value[name])


def _prefixes(text: bytes) -> Iterator[tuple[str, int]]:
    running, view = hashlib.sha256(), memoryview(text)
    done, size = 0, _FIRST_PREFIX
    for _ in range(_MOST_PREFIXES):
        if size > len(text):
            return
        running.update(view[done:size])
        yield running.hexdigest()[:12], size
        done, size = size, max(size + _FIRST_PREFIX, int(size * _GROWTH))
