"""Text that an engine had written and still held back when its attempt ended. The next attempt sends it."""

from collections.abc import Iterator

from tasks.engine import CHAT, Json, Output, Resume
from workers.attempts.choices import reasoning_of, shown_by, text_of
from workers.engines.facts import stop_strings


def after_unsent(
    outputs: Iterator[Output], unsent: str, endpoint: str, resume: Resume, stop: object, end: Output
) -> Iterator[Output]:
    """`unsent` waits for what follows it: a stop string may begin in it, which the engine cannot see."""
    stops = stop_strings(stop)
    read, part = (text_of, "content") if resume.text else (reasoning_of, "reasoning")
    held: list[Output] = []
    text, ends = unsent, False
    for output in outputs:
        if not output.data:
            yield output
            continue
        held.append(output)
        for choice in output.data.get("choices") or ():
            text += read(choice)
            ends |= bool(choice.get("finish_reason")) or shown_by(choice) not in (None, part)
        if met := [at for at in range(len(unsent)) if text.startswith(tuple(stops), at)]:
            yield from _as_output(unsent[: met[0]], endpoint, resume)
            yield end
            return
        may_stop = any(each.startswith(text[at:]) for each in stops for at in range(len(unsent)))
        if ends or (text != unsent and not may_stop):
            # A parser that holds white space in reasoning drops it if the reasoning ends there.
            last = part == "reasoning" and text == unsent
            yield from _as_output(unsent.rstrip() if last else unsent, endpoint, resume)
            yield from held
            break
    yield from outputs


def _as_output(text: str, endpoint: str, resume: Resume) -> Iterator[Output]:
    """Its tokens are in the log already."""
    field = "content" if resume.text else resume.reasoning_field
    piece: Json = {"delta": {field: text}} if endpoint == CHAT else {"text": text}
    if text:
        yield Output({"choices": [{"index": 0, **piece, "finish_reason": None}]}, tokens=0)
