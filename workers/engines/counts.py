"""Exact token counts for each chunk, from engines that can put a running total in every one.

A chunk may hold several tokens, and a takeover must know how much of `max_tokens` is spent.
"""

from collections.abc import Generator
from contextlib import closing

from tasks.engine import CHAT, COMPLETIONS, Call, Json, Output


def is_text_stream(call: Call) -> bool:
    return call.endpoint in (CHAT, COMPLETIONS) and bool(call.body.get("stream"))


def with_running_usage(body: Json) -> Json:
    options = _options(body) | {"include_usage": True, "continuous_usage_stats": True}
    return body | {"stream_options": options}


def count_by_usage(outputs: Generator[Output, None, None], body: Json) -> Generator[Output, None, None]:
    """Turn the totals into `Output.tokens`, and remove them unless the client's `body` asked for them."""
    keep = _options(body).get("continuous_usage_stats")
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


def _options(body: Json) -> Json:
    options = body.get("stream_options")
    return options if isinstance(options, dict) else {}
