"""Whether an interrupted answer can be continued, and with what request."""

from typing import Any

from tasks.engine import CHAT, COMPLETIONS, Json, Resume
from tasks.queue.deltas import is_plain_text
from tasks.queue.eventlog import CHUNK, read_entry
from workers.engines.facts import each_prompt

# With any of these the engine holds state that text does not carry, or the text is not only the answer.
_STATEFUL = (
    *("echo", "use_beam_search", "grammar", "json_schema", "regex", "ebnf", "structured_outputs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag", "format"),
)
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "n_predict")
_LONGEST_OVERLAP = 256


def choice_count(body: Json) -> int:
    count: int = (body.get("n") or 1) * len(each_prompt(body.get("prompt")))
    return count


def can_be_continued(endpoint: str, body: Json) -> bool:
    # An empty schema is a grammar too: it allows any JSON.
    stateful = any(body.get(name) or body.get(name) == {} for name in _STATEFUL)
    if endpoint not in (CHAT, COMPLETIONS) or choice_count(body) > 1 or stateful:
        return False
    shape = body.get("response_format")
    forced_tool = body.get("tool_choice") not in (None, "auto", "none")
    return not forced_tool and not (isinstance(shape, dict) and shape.get("type") != "text")


def text_of(choice: Json) -> str:
    text = (choice.get("delta") or {}).get("content") or choice.get("text")
    if isinstance(text, list):
        return "".join(part["text"] for part in text if is_plain_text(part))
    return text if isinstance(text, str) else ""


def beyond_text(choice: Json) -> bool:
    """Whether it holds a tool call, reasoning, or anything else that a prompt cannot be extended with."""
    delta = choice.get("delta") or {}
    if isinstance(parts := delta.get("content"), list) and not all(map(is_plain_text, parts)):
        return True
    return any(value and name != "role" and name != "content" for name, value in delta.items())


def read_progress(lines: list[bytes]) -> Resume | None:
    """The answer so far; None if it is more than unfinished plain text."""
    pieces: list[str] = []
    ids: list[int] = []
    tokens = 0
    for entry in map(read_entry, lines):
        choices = entry.json().get("choices") or ()
        if entry.kind != CHUNK or any(beyond_text(each) or each.get("finish_reason") for each in choices):
            return None
        pieces += map(text_of, choices)
        if entry.note.startswith(b"="):
            own = [int(each) for each in entry.note[1:].split(b",")]
            ids += own
            tokens += len(own)
        else:
            tokens += int(entry.note)
    return Resume("".join(pieces), tokens, ids if len(ids) == tokens else None)


def _limits(body: Json) -> dict[str, int]:
    return {name: limit for name in _TOKEN_LIMITS if isinstance(limit := body.get(name), int) and limit > 0}


def is_spent(body: Json, resume: Resume) -> bool:
    """Whether no token is left. An engine that continues from token ids sees that for itself."""
    return resume.token_ids is None and any(limit <= resume.tokens for limit in _limits(body).values())


def with_lower_limits(body: Json, spent: int) -> Json:
    """The body for the rest of the answer. It leaves at least one token, which a prefill leg needs."""
    rest = body | {name: max(limit - spent, 1) for name, limit in _limits(body).items()}
    if isinstance(least := body.get("min_tokens"), int):
        rest["min_tokens"] = max(0, least - spent)
    return rest


def mend_usage(usage: Json, spent: int) -> None:
    """The engine counted the earlier text as prompt."""
    prompt = usage["prompt_tokens"] = max(0, (usage.get("prompt_tokens") or 0) - spent)
    usage["completion_tokens"] = (usage.get("completion_tokens") or 0) + spent
    usage["total_tokens"] = prompt + usage["completion_tokens"]
    details = usage.get("prompt_tokens_details")
    if isinstance(details, dict) and details.get("cached_tokens"):
        details["cached_tokens"] = min(details["cached_tokens"], prompt)


class Seam:
    """Watches for a stop string that began before the takeover, which the new engine cannot see."""

    def __init__(self, stop: Any, before: str) -> None:
        stops = [each for each in (stop if isinstance(stop, list) else [stop]) if isinstance(each, str)]
        self._rests = [
            each[cut:]
            for each in stops
            for cut in range(1, min(len(each), _LONGEST_OVERLAP))
            if before.endswith(each[:cut])
        ]
        self.stopped = False

    @property
    def undecided(self) -> bool:
        return bool(self._rests)

    def feed(self, text: str) -> None:
        alive = [rest for rest in self._rests if rest.startswith(text) or text.startswith(rest)]
        self._rests = [rest[len(text) :] for rest in alive]
        self.stopped = "" in self._rests
