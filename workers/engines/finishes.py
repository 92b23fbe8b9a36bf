"""Some services end an answer with its usage and `[DONE]`, and name no finish reason."""

from collections.abc import Generator
from contextlib import closing

from tasks.engine import CHAT, Call, Json, Output, Outputs
from workers.engines.facts import nested, positive


def with_finishes(outputs: Generator[Output, None, bool], call: Call) -> Outputs:
    """Add the reasons. `outputs` returns whether `[DONE]` came; a stream that just stops gets none."""
    reasons: dict[object, str | None] = {}  # for each choice, the one that it lacks
    usage: Json = {}  # of the last chunk
    with closing(outputs):
        while True:
            try:
                output = next(outputs)
            except StopIteration as end:
                done = end.value
                break
            for choice in output.data.get("choices") or ():
                index = choice.get("index") or 0
                if choice.get("finish_reason"):
                    reasons[index] = None
                elif reasons.setdefault(index, "stop") and nested(choice, "delta").get("tool_calls"):
                    reasons[index] = "tool_calls"
            usage = nested(output.data, "usage")
            yield output
    if done and usage:
        made = positive(usage.get("completion_tokens")) or 0
        limit = positive(call.body.get("max_completion_tokens") or call.body.get("max_tokens"))
        spent = limit is not None and made >= limit * len(reasons)
        for index, reason in reasons.items():
            if reason:
                part: Json = {"delta": {}} if call.endpoint == CHAT else {"text": ""}
                choice = {"index": index, **part, "finish_reason": "length" if spent else reason}
                yield Output({"choices": [choice]})
