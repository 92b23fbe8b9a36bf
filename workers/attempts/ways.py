"""Finds the way in which an attempt continues an interrupted answer, and the call for it.

An attempt asks its engine for the rest of one choice, once. If that rest does not fit what the client
has seen, the attempt ends as a misfit, and the next one tries a little differently.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import msgspec

from tasks.engine import CHAT, COMPLETIONS, Call, Continuation, Engine, Json, Resume, Way
from tasks.queue.prompt_profile import BYTES_A_TOKEN
from workers.attempts import json_rest
from workers.attempts.carried import Carried
from workers.attempts.choices import choice_count, choices_a_prompt, one_choice
from workers.attempts.progress import Progress, read_progress
from workers.engines.continuation import has_grammar

_MOST_TRIES, _TRIES_BY_IDS = 4, 2
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "n_predict")


class CannotContinue(Exception):
    """Its text says why the answer so far cannot be continued."""


@dataclass(frozen=True)
class Past:
    """What a job's record says of the attempts before."""

    seen: bool = True  # a client has some of the answer, so it cannot start over
    same_weights: bool = True
    misfits: int = 0  # since its last progress


@dataclass(frozen=True)
class Rest:
    """What is left of one choice."""

    call: Call | None  # None if no token is left
    index: int
    carried: Carried
    progress: Progress
    more_choices: bool  # others are unfinished too
    way: Way | None = None  # None for a choice that had not begun
    exact: bool = False  # as in `Continuation`
    overlap: str = ""  # the client has seen it and the engine has not, so the engine must write it again
    unsent: str = ""  # as in `Continuation`
    last_try: bool = False
    json: json_rest.JsonFormat | None = None  # what the whole must be, since the rest has no grammar


def find_rest(
    call: Call, engine: Engine, lines: list[bytes], past: Past, default_limit: int | None = None
) -> Rest:
    """Takes the first way that is open. Asks the engine, to prove that it is."""
    if call.endpoint not in (CHAT, COMPLETIONS):
        raise CannotContinue("only a chat or a text completion can be continued")
    if past.misfits >= 2 * _MOST_TRIES:
        raise CannotContinue("its prefill and decode engines do not agree on how to continue it")
    choices, count = read_progress(lines), choice_count(call.body)
    index, *others = [each for each in range(count) if not choices[each].finished] or [0]
    if others and not past.seen:
        raise CannotContinue("its choices are made sooner all at once than one by one")
    progress, carried = choices[index], _carried(call.body, choices, index)
    call = replace(call, body=one_choice(call.body, index))
    rest = Rest(call, index, carried, progress, bool(others))
    if progress.finished:
        return replace(rest, call=None)
    if not progress.begun:
        return rest
    if progress.obstacle:
        raise CannotContinue(progress.obstacle)
    try:
        rest = _continuing(rest, call, engine, past)
    except CannotContinue:
        # The job's weights become this node's, which must not happen under another choice.
        if not (progress.only_reasoned and past.seen and (past.same_weights or count == 1)):
            raise
        rest = replace(rest, way="rethink")
    return _within_limits(rest, lambda: default_limit or engine.default_limit(call))


def can_continue_text(call: Call, engine: Engine) -> bool:
    """Whether a way is sure to be open once the answer has content, as far as can be told before."""
    return (
        engine.continuation(replace(call, body=one_choice(call.body, 0), resume=Resume("One", 0, [])))
        is not None
    )


def fingerprint(rest: Rest | None) -> str | None:
    """Equal on both legs of a split job only if they give their engines the same prompt."""
    if not (rest and rest.call):
        return None
    # Engines may differ in a model's name and in their default limit.
    asked = [rest.call.body | dict.fromkeys(("model", *_TOKEN_LIMITS)), rest.call.resume]
    return hashlib.blake2b(msgspec.json.encode(asked, order="sorted"), digest_size=8).hexdigest()


def _continuing(rest: Rest, call: Call, engine: Engine, past: Past) -> Rest:
    if not past.same_weights:
        raise CannotContinue("no node with the same weights is left")
    if past.misfits >= _MOST_TRIES:
        raise CannotContinue(f"in {past.misfits} tries, the engine wrote no rest that fits it")
    progress, wanted = rest.progress, json_rest.format_of(call.body)

    def on_engine(body: Json) -> Rest | None:
        return _first_open(
            rest, past, lambda resume: engine.continuation(replace(call, body=body, resume=resume))
        )

    if found := on_engine(call.body):
        return found
    # No rest without its grammar is as sure to be valid as a new answer.
    if wanted and past.seen and not progress.only_reasoned:
        loose = json_rest.without_grammar(call.body, wanted if past.misfits else None)
        if found := on_engine(loose):
            return replace(found, json=wanted)
    elif has_grammar(call.body):
        raise CannotContinue("the engine cannot resume a grammar")
    raise CannotContinue("the engine is not known to continue an answer of this model")


def _first_open(rest: Rest, past: Past, ask: Callable[[Resume], Continuation | None]) -> Rest | None:
    """From where the client is, or from just before the white space there.

    Templates trim white space. And at the end of a prompt it makes other tokens than it did in the answer,
    after which a model tends to write more of it.
    """
    whole, last_try = rest.progress.resume(), past.misfits == _MOST_TRIES - 1
    here = whole if past.misfits < _TRIES_BY_IDS else replace(whole, token_ids=None)
    found = ask(here)
    if whole.last_part[-1:].isspace() and not (
        found and (found.way == "ids" or found.unsent or past.misfits)
    ):
        # From the end of a token, the model would write the same again. The last try must not depend on that.
        earlier = not last_try and rest.progress.before_white_space(whole_tokens=True)
        earlier = earlier or rest.progress.before_white_space(whole_tokens=False)
        if earlier and (from_there := ask(earlier)):
            here, found = earlier, from_there
    if not found:
        return None
    assert rest.call
    here = replace(here, tokens=found.tokens or here.tokens)
    counted = here.tokens if found.exact else 0
    again = whole.tokens - here.tokens + counted
    reasoned_again = rest.progress.spent_on_reasoning if found.exact else 0 if here.text else again
    return replace(
        rest,
        call=replace(rest.call, body=found.body, resume=here),
        carried=replace(
            rest.carried,
            tokens=rest.carried.tokens - again,
            own_tokens=rest.carried.own_tokens - again,
            reasoning_tokens=rest.carried.reasoning_tokens - reasoned_again,
            as_prompt=here.tokens - counted,
        ),
        way=found.way,
        exact=found.exact,
        overlap=whole.last_part[len(here.last_part) :],
        unsent=found.unsent,
        last_try=last_try,
    )


def _within_limits(rest: Rest, default_limit: Callable[[], int | None]) -> Rest:
    """The engine counts from nothing again, so it gets only what is left of each limit."""
    assert rest.call
    body, spent = rest.call.body, rest.carried.own_tokens
    limits = {name: limit for name in _TOKEN_LIMITS if isinstance(limit := body.get(name), int) and limit > 0}
    if not limits and (default := default_limit()):
        limits = {"max_tokens": default}
    if not rest.exact and any(limit <= max(spent, rest.progress.spent) for limit in limits.values()):
        return replace(rest, call=None)
    left = {name: limit - spent for name, limit in limits.items()}
    if isinstance(least := body.get("min_tokens"), int):
        left["min_tokens"] = max(0, least - spent)
    return replace(rest, call=replace(rest.call, body=body | left))


def _carried(body: Json, choices: dict[int, Progress], index: int) -> Carried:
    each = choices_a_prompt(body)
    prompts: dict[int, int] = {}
    for number, progress in choices.items():
        if progress.prompt_tokens:
            prompts[number // each] = progress.prompt_tokens
    others = [number for number in range(choice_count(body) // each) if number != index // each]
    spent = sum(progress.spent for progress in choices.values())
    return Carried(
        all_tokens=spent,
        tokens=spent,
        own_tokens=choices[index].spent,
        reasoning_tokens=sum(progress.spent_on_reasoning for progress in choices.values()),
        prompt_tokens=prompts.get(index // each),
        other_prompts=sum(
            prompts.get(number) or len(msgspec.json.encode(body["prompt"][number])) // BYTES_A_TOKEN
            for number in others
        ),
    )
