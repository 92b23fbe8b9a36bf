"""The token ids in vLLM's streams, and what they hold beyond the text that a client has seen."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from tasks.engine import Json, Output, Outputs, Resume
from workers.engines.facts import objects

# Words and ordinary punctuation. Anything else may be a parser's markup, or half a character.
_PLAIN = re.compile(r"""[\w\s.,;:!?'"()*#%&/+=\-\u2010-\u2027\u3001\u3002\uff0c]*""")
_TEXT_FIELDS = ("reasoning", "reasoning_content", "content")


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
    stops = [each for each in (stop if isinstance(stop, list) else [stop]) if isinstance(each, str)]
    kept_back = max(map(len, stops), default=1) - 1
    start = spelled.find(resume.reasoning)
    after = start + len(resume.reasoning) if resume.text else 0
    first, last = spelled.find(resume.last_part, after), spelled.rfind(resume.last_part, after)
    if start < 0 or first < 0:
        return None
    if not kept_back and spelled.endswith(resume.last_part):
        return Written(spelled, "")
    if first != last:
        return None
    end = first + len(resume.last_part)
    unsent = spelled[end:]
    plain = len(unsent.lstrip()) <= kept_back and _PLAIN.fullmatch(unsent)
    return Written(spelled, unsent) if plain else Written(spelled[:end], "")


def with_first_space(outputs: Outputs, spell: Callable[[list[int]], str | None]) -> Outputs:
    """Some parsers strip white space from the start of an answer, which after a takeover is its middle."""
    ids: list[int] = []
    with closing(outputs):
        for output in outputs:
            ids += output.token_ids or ()
            delta = next((each.get("delta") for each in objects(output.data.get("choices"))), None) or {}
            fields = [name for name in _TEXT_FIELDS if delta.get(name)]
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
