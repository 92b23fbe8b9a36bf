"""Exact token counts for each chunk, from engines that can put a running total in every one.

A chunk may hold several tokens, and a takeover must know how much of `max_tokens` is spent.
"""

from collections.abc import Callable
from contextlib import closing

from tasks.engine import CHAT, COMPLETIONS, Call, Died, Fault, Json, Outputs, Rejected
from workers.engines.facts import nested, positive

SHAPE_A_PROMPT = ("model", "tools", "chat_template_kwargs", "reasoning_effort")


def is_text_stream(call: Call) -> bool:
    return call.endpoint in (CHAT, COMPLETIONS) and bool(call.body.get("stream"))


def with_running_usage(body: Json) -> Json:
    options = nested(body, "stream_options") | {"include_usage": True, "continuous_usage_stats": True}
    return body | {"stream_options": options}


def count_by_usage(outputs: Outputs, body: Json) -> Outputs:
    """Turn the totals into `Output.tokens`, and remove them unless the client's `body` asked for them."""
    keep = nested(body, "stream_options").get("continuous_usage_stats")
    totals: dict[object, int] = {}  # by choice
    with closing(outputs):
        for output in outputs:
            data = output.data
            usage = data.get("usage")
            if isinstance(usage, dict) and data.get("choices") and not output.whole:
                index, made = data["choices"][0].get("index"), usage.get("completion_tokens")
                if isinstance(made, int):
                    output.tokens = max(made - totals.get(index, 0), 0)
                    totals[index] = made
                output.prompt_tokens = usage.get("prompt_tokens")
                if not keep:
                    del data["usage"]
            elif totals and data.get("choices"):
                output.tokens = 0
            yield output


def prompt_count(answer: Json) -> Json:
    """The part of a prefill leg's result that corrects the gateway's estimate."""
    usage = nested(answer, "usage")
    count = positive(usage.get("prompt_tokens") or usage.get("input_tokens"))
    return {"prompt_tokens": count} if count else {}


def count_chat(call: Call, tokenize: Callable[[Json], list[int] | None]) -> int | None:
    """The tokens in its prompt; None if the engine will not tell."""
    try:
        asked = {name: call.body[name] for name in (*SHAPE_A_PROMPT, "messages") if name in call.body}
        return len(tokenize(asked) or ()) or None
    except Died:
        raise
    except (Rejected, Fault):
        return None
