"""Fits what an engine writes to what the client has seen. Each step is a filter on the engine's outputs."""

from collections.abc import Iterator
from contextlib import closing

from tasks.engine import Fault, Json, Output, Outputs, Rejected, Resume
from tasks.queue.answers import as_chunks
from workers.attempts.choices import finish_chunk, reasoning_of, shown_by, text_of
from workers.attempts.json_rest import GrowingJson, JsonFormat
from workers.attempts.unsent import after_unsent
from workers.attempts.ways import Rest
from workers.engines.facts import REASONING_FIELDS, stop_strings

_LONGEST_STOP = 256


class Misfit(Exception):
    """The rest cannot follow what the client has seen. None of it has been sent."""


def fitted(outputs: Outputs, rest: Rest) -> Outputs:
    """The outputs of `rest.call`, as the next chunks of its choice."""
    assert rest.call
    endpoint, body, resume = rest.call.endpoint, rest.call.body, rest.call.resume
    with closing(outputs):
        chunks = _as_chunks(outputs, endpoint, refusable=resume is not None)
        stop = Output(finish_chunk(endpoint, 0, "stop"), tokens=0)
        if resume and not rest.exact:
            chunks = _without_overlap(_in_order(chunks, resume), rest.overlap, lenient=rest.last_try)
            if rest.unsent:
                chunks = after_unsent(chunks, rest.unsent, endpoint, resume, body.get("stop"), stop)
            chunks = _until_stop_string(chunks, body.get("stop"), resume.last_part + rest.overlap, stop)
        if resume and rest.json:
            chunks = _as_valid_json(chunks, rest.json, resume.text + rest.overlap, stop)
        for output in chunks:
            for choice in _choices(output):
                choice["index"] = rest.index
            yield output


def _choices(output: Output) -> list[Json]:
    return output.data.get("choices") or []


def _written(output: Output) -> str:
    return "".join(reasoning_of(choice) + text_of(choice) for choice in _choices(output))


def _finish(output: Output) -> str | None:
    return next((choice.get("finish_reason") for choice in _choices(output)), None)


def _rewrite(choice: Json, text: str) -> None:
    """Replace the text of a piece that has either reasoning or content."""
    delta = choice.get("delta")
    if delta is None:
        choice["text"] = text
    else:
        delta |= dict.fromkeys(["content"] if text_of(choice) else filter(delta.get, REASONING_FIELDS), text)


def _as_chunks(outputs: Outputs, endpoint: str, *, refusable: bool) -> Iterator[Output]:
    sent = False
    try:
        for output in outputs:
            if not output.whole:
                sent |= bool(output.data)
                yield output
                continue
            if not (isinstance(choices := output.data.get("choices"), list) and choices):
                raise Fault("the engine's answer has no choices")
            choices[0]["finish_reason"] = choices[0].get("finish_reason") or "stop"
            yield from map(Output, as_chunks(endpoint, output.data))
    except Rejected as error:
        # An engine has taken the client's request, so what this one refuses is the way of continuing.
        if refusable and not sent:
            raise Misfit(f"the engine refused to continue it: {error}") from None
        raise


def _in_order(outputs: Iterator[Output], resume: Resume) -> Iterator[Output]:
    """An engine that reasons after the content has begun has started afresh, or mistaken where it is."""
    for output in outputs if resume.text.strip() else ():
        shown = next(map(shown_by, _choices(output)), None)
        if shown == "reasoning":
            raise Misfit("the engine went back to reasoning")
        yield output
        if shown:
            break
    yield from outputs


def _without_overlap(outputs: Iterator[Output], overlap: str, *, lenient: bool) -> Iterator[Output]:
    """If `lenient`, white space may come otherwise than before, and then the client's stands."""
    for output in outputs if overlap else ():
        text, ends = _written(output), _finish(output) or "call" in map(shown_by, _choices(output))
        if overlap.startswith(text) and not ends:
            overlap = overlap.removeprefix(text)
            # These tokens are in the log already.
            yield Output({}, sign=output.sign, prompt_tokens=output.prompt_tokens)
            if overlap:
                continue
        elif not (
            text.startswith(overlap) or (overlap.isspace() and (lenient or (ends and not text.strip())))
        ):
            raise Misfit("the engine did not write the last tokens again")
        else:
            if text:
                _rewrite(
                    _choices(output)[0], text[len(overlap) :] if text.startswith(overlap) else text.lstrip()
                )
            output.tokens, output.token_ids = len(output.token_ids or ()) or output.tokens, None
            yield output
        break
    yield from outputs


def _until_stop_string(outputs: Iterator[Output], stop: object, before: str, end: Output) -> Iterator[Output]:
    """Watches for a stop string that began before the seam, which the engine cannot see."""
    stops = stop_strings(stop)
    rests = [
        each[cut:]
        for each in stops
        for cut in range(1, min(len(each), _LONGEST_STOP))
        if before.endswith(each[:cut])
    ]
    undecided: list[Output] = []
    for output in outputs if rests else ():
        text = _written(output)
        if any(map(text.startswith, rests)):
            yield end
            return
        rests = [each.removeprefix(text) for each in rests if each.startswith(text)]
        if text or undecided:
            undecided.append(output)
        else:
            yield output
        if not rests or _finish(output):
            yield from undecided
            break
    yield from outputs


def _as_valid_json(
    outputs: Iterator[Output], wanted: JsonFormat, before: str, end: Output
) -> Iterator[Output]:
    """The transcript holds all of it back until the finish, which passes only if the whole is valid."""
    growing = GrowingJson(before)
    for output in outputs:
        text, finish = "".join(map(text_of, _choices(output))), _finish(output)
        kept = growing.add(text)
        if (finish or kept != text) and not growing.fits(wanted, cut_short=finish == "length"):
            raise Misfit("the rest did not make the JSON valid")
        if kept != text:
            if kept:
                _rewrite(choice := _choices(output)[0], kept)
                choice["finish_reason"] = None
                yield output
            yield end
            return
        yield output
