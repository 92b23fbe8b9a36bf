"""The token ids in vLLM's streams, and what they hold beyond the text that a client has seen."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from tasks.engine import Json, Output, Outputs, Resume
from workers.engines.facts import REASONING_FIELDS, nested, objects, stop_strings

# Words, emoji and ordinary punctuation. Anything else may be a parser's markup, or half a character.
_PLAIN = re.compile(
    r"""[\w\s.,;:!?'"()*#$%&/+=@\-\u2010-\u2027\u3001\u3002\uff0c\u2600-\u27bf\U0001f300-\U0001faff]*"""
)


class Written(NamedTuple):
    """What the model wrote, markup included, as far as a continuation can build on it."""

    text: str
    unsent: str  # its end, which the engine had not yet given out


def take_ids(outputs: Outputs, *, keep: bool, continued: bool) -> Outputs:
    """Move the ids to `Output.token_ids`. Unless the client asked to `keep` them, it sees no trace of them.

    So a chunk that came only for its ids is just a sign, and they go with their choice's next chunk.
    """
    hidden = ["token_ids"] * (not keep) + ["prompt_token_ids"] * (continued or not keep)
    waiting: defaultdict[object, list[int]] = defaultdict(list)
    with closing(outputs):
        for output in outputs:
            choices = objects(output.data.get("choices"))
            made = [choice.get("token_ids") or [] for choice in choices]
            for holder in (output.data, *choices):
                for field in hidden:
                    holder.pop(field, None)
            if len(choices) == 1 and not output.whole:
                index = choices[0].get("index")
                output.sign = "token" if made[0] else None
                if made[0] and not (keep or _shows(choices[0])):
                    waiting[index] += made[0]
                    output = Output({}, sign="token", prompt_tokens=output.prompt_tokens)
                elif made[0] or index in waiting:
                    output.token_ids = waiting.pop(index, []) + made[0]
            yield output


def _shows(choice: Json) -> bool:
    delta = choice.get("delta") or {}
    return any(map(choice.get, ("text", "finish_reason", "logprobs"))) or any(delta.values())


def find_written(spelled: str, resume: Resume, stop: object) -> Written | None:
    """`spelled` is the text of the answer's ids. None if it does not hold what the client has seen.

    vLLM keeps back as many characters as a stop string could need, and its parsers keep back white space.
    """
    stops = stop_strings(stop)
    kept_back = max(map(len, stops), default=1) - 1
    if (start := spelled.find(resume.reasoning)) < 0:
        return None
    seen, start = resume.last_part, start + len(resume.reasoning) if resume.text else 0
    surely_sent = len(spelled[: max(len(spelled) - kept_back, 0)].rstrip())
    plain = _PLAIN.match(spelled[surely_sent:][::-1])
    assert plain
    if (at := spelled.find(seen, max(start, len(spelled) - plain.end() - len(seen)))) >= 0:
        return Written(spelled, spelled[at + len(seen) :])
    # What was kept back is left out, and the model writes it again.
    at = spelled.find(seen, start)
    return Written(spelled[: at + len(seen)], "") if 0 <= at == spelled.rfind(seen) else None


def without_reasoning(outputs: Outputs) -> Outputs:
    with closing(outputs):
        for output in outputs:
            for choice in objects(output.data.get("choices")):
                for name in REASONING_FIELDS:
                    nested(choice, "message" if output.whole else "delta").pop(name, None)
            yield output


def with_first_space(outputs: Outputs, spell: Callable[[list[int]], str | None]) -> Outputs:
    """Some parsers strip white space from the start of an answer, which after a takeover is its middle."""
    ids: list[int] = []
    with closing(outputs):
        for output in outputs:
            ids += output.token_ids or ()
            delta = next((each.get("delta") for each in objects(output.data.get("choices"))), None) or {}
            fields = [name for name in (*REASONING_FIELDS, "content") if delta.get(name)]
            if fields and ids and (spelled := spell(ids)):
                for name in fields:
                    text = delta[name]
                    missing = _space_before(spelled).removesuffix(_space_before(text))
                    if text.strip() and spelled.startswith(missing + text):
                        delta[name] = missing + text
            yield output
            if fields:
                break
        yield from outputs


def _space_before(text: str) -> str:
    return text.removesuffix(text.lstrip())
