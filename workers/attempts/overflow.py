"""A prompt that is too long for the context, said in the one way that every coding agent acts on."""

import re

from tasks.engine import EngineError, Rejected
from tasks.queue.failures import OVERFLOW, prompt_too_long

_SIGNS = re.compile(
    rf"{OVERFLOW}|exceed_context_size|prompt is too long|maximum context length|maximum model length"
    r"|model's context length|exceeds the (available )?context",
    re.IGNORECASE,
)
_PROMPT = re.compile(
    r"(\d+) (?:input tokens|tokens from the input|in the messages|tokens >)"
    r"|(?:input \(|length \(?|request \(|resulted in |prompt of |` has )(\d+)",
    re.IGNORECASE,
)
_CONTEXT = re.compile(
    r"(?:context (?:length|size)(?: is| of)?|allowed length|model length of|tokens >)"
    r" ?\(?(\d+)|context of (\d+)",
    re.IGNORECASE,
)


def is_overflow(error: EngineError) -> bool:
    if not (isinstance(error, Rejected) and error.status in (400, 413)):
        return False
    return bool(_SIGNS.search(f"{error} {error.error.get('code')} {error.error.get('type')}"))


def as_overflow(error: EngineError, limit: int | None) -> EngineError:
    """With the figures that the engine named; any other error as it is. `limit` is `max_tokens`."""
    if not (isinstance(error, Rejected) and is_overflow(error)):
        return error
    words = str(error)
    context, prompt = _figure(_CONTEXT, words), _figure(_PROMPT, _CONTEXT.sub("", words))
    # The prompt may be too long only beside the answer's limit.
    most = context and (context if (prompt or 0) > context else context - (limit or 1))
    if most is not None and most <= 0:  # no shorter prompt would help
        return error
    if not words.startswith("prompt is too long"):
        words = f"{prompt_too_long(prompt, most)} The engine says: {words}"
    return Rejected(400, words, error=error.error | {"type": "invalid_request_error", "code": OVERFLOW})


def _figure(pattern: re.Pattern[str], words: str) -> int | None:
    found = pattern.search(words)
    return int(next(filter(None, found.groups()))[:12]) if found else None
