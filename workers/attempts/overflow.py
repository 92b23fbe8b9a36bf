"""A prompt that is too long for the context, said in the one way that every coding agent acts on."""

import re

from tasks.engine import Rejected
from tasks.queue.failures import OVERFLOW, prompt_too_long

_SIGNS = re.compile(
    rf"{OVERFLOW}|exceed_context_size|prompt is too long|maximum context length|maximum model length"
    r"|model's context length|exceeds the (available )?context|cannot be greater than max_model_len",
    re.IGNORECASE,
)
_PROMPT = re.compile(
    r"(\d+) (?:input tokens|tokens from the input|in the messages|tokens >)"
    r"|(?:input \(|length \(?|request \(|resulted in |prompt of |` has )(\d+)",
    re.IGNORECASE,
)
_CONTEXT = re.compile(
    r"(?:context (?:length|size)(?: is| of)?|allowed length|model length of|max_model_len=(?:\w+=)?|tokens >)"
    r" ?\(?(\d+)|context of (\d+)",
    re.IGNORECASE,
)


def is_overflow(error: Rejected) -> bool:
    named = f"{error} {error.error.get('code')} {error.error.get('type')}"
    return error.status in (400, 413) and bool(_SIGNS.search(named))


def as_overflow(error: Rejected, limit: int | None) -> Rejected:
    """With the figures that the engine named. `limit` is the request's `max_tokens`."""
    words = str(error)
    context = _figure(_CONTEXT, words)
    prompt = _figure(_PROMPT, _CONTEXT.sub("", words))
    if not words.startswith("prompt is too long"):
        # The prompt may be too long only beside the answer's limit.
        most = context and prompt and (context - (limit or 1) if prompt <= context else context)
        words = f"{prompt_too_long(prompt, most)} The engine says: {words}"
    return Rejected(400, words, error=error.error | {"type": "invalid_request_error", "code": OVERFLOW})


def _figure(pattern: re.Pattern[str], words: str) -> int | None:
    found = pattern.search(words)
    return int(next(filter(None, found.groups()))[:12]) if found else None
