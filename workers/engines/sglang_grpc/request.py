"""From an OpenAI body to what the scheduler takes. What cannot be put that way is refused by name."""

import json
import math

from tasks.engine import CHAT, COMPLETIONS, EMBEDDINGS, Call, Json, Rejected
from workers.engines.continuation import COMPLETION_TOKENS
from workers.engines.facts import each_prompt, nested, objects
from workers.engines.failures import bad_request
from workers.engines.sglang_grpc.tokenizer import ChatTokenizer

# Protobuf sends a missing number as zero, so each needs its neutral value.
SAMPLING: Json = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
    "ignore_eos": False,
    "stop_token_ids": [],
    "logit_bias": {},
}
SHARED = {
    "model",
    "stream",
    "stream_options",
    "user",
    "metadata",
    "store",
    "service_tier",
    "prompt_cache_key",
}
TEXT = SHARED | {*SAMPLING, "max_tokens", "min_tokens", "stop", "response_format", "skip_special_tokens"}
FIELDS = {
    CHAT: TEXT | {"messages", "max_completion_tokens", "chat_template_kwargs", "parallel_tool_calls"},
    COMPLETIONS: TEXT | {"prompt"},
    EMBEDDINGS: SHARED | {"input", "encoding_format"},
}
NEUTRAL = {"n": (1,), "best_of": (1,), "tool_choice": ("none", "auto")}
MAX_STOPS = 64
MAX_STOP_LENGTH = 1000


def refusal(param: str, reason: str) -> Rejected:
    return bad_request(f"{param} {reason}.", param=param)


def check_fields(call: Call) -> None:
    if call.endpoint not in FIELDS:
        raise Rejected(404, f"This model's engine does not serve {call.endpoint}.")
    for name, value in call.body.items():
        unset = value is None or value is False or value == [] or value in NEUTRAL.get(name, ())
        if name not in FIELDS[call.endpoint] and not unset and name not in call.optional:
            raise refusal(name[:100], "is not supported by this model's engine, which is reached over gRPC")


def prompt_ids(call: Call, tokenizer: ChatTokenizer) -> list[int]:
    if call.endpoint == COMPLETIONS:
        prompts = input_ids(call.body, "prompt", tokenizer)
        if len(prompts) > 1:
            raise refusal("prompt", "must be a single prompt for this model")
        return prompts[0]
    messages = [message | {"content": _text(message)} for message in objects(call.body.get("messages"))]
    if not messages:
        raise refusal("messages", "must be a list of messages")
    return tokenizer.encode(
        tokenizer.render(messages, nested(call.body, "chat_template_kwargs")), special=False
    )


def input_ids(body: Json, name: str, tokenizer: ChatTokenizer) -> list[list[int]]:
    items = each_prompt(body.get(name))
    found = [tokenizer.encode(item, special=True) if isinstance(item, str) else item for item in items]
    for ids in found:
        if not (
            ids and isinstance(ids, list) and all(type(i) is int and 0 <= i < tokenizer.size for i in ids)
        ):
            raise refusal(name, "must be text or token ids of this model, and not empty")
    return found


def _text(message: Json) -> str:
    content = message.get("content") or ""
    if message.get("tool_calls") or message.get("role") == "tool":
        raise refusal("messages", "holds a tool call, which this model's engine does not support")
    if isinstance(content, str):
        return content
    parts = [part.get("text") for part in objects(content)]
    if not parts or not all(isinstance(part, str) for part in parts):
        raise refusal("messages", "may hold only text for this model")
    return "".join(map(str, parts))


def stop_strings(body: Json) -> list[str]:
    stop = body.get("stop") or []
    stops = [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, list) or len(stops) > MAX_STOPS:
        raise refusal("stop", f"must be a string or a list of at most {MAX_STOPS}")
    if not all(isinstance(item, str) and len(item) <= MAX_STOP_LENGTH for item in stops):
        raise refusal("stop", f"must hold strings of at most {MAX_STOP_LENGTH} characters")
    return [item for item in stops if item]


def token_limit(call: Call) -> int | None:
    for name in ("max_completion_tokens", "max_tokens"):
        if (limit := call.body.get(name)) is not None:
            if type(limit) is not int or not 0 < limit < 2**31:
                raise refusal(name, "must be a positive whole number")
            return limit
    return COMPLETION_TOKENS if call.endpoint == COMPLETIONS else None


def sampling(body: Json, defaults: Json, made: int) -> Json:
    """The fields of SamplingParams, but for the token limit. `made` tokens of the answer exist already."""
    chosen: Json = {"n": 1, "skip_special_tokens": True}
    for name, neutral in SAMPLING.items():
        value = next(v for v in (body.get(name), defaults.get(name), neutral) if v is not None)
        if isinstance(neutral, float) and type(value) in (int, float) and abs(value) < math.inf:
            value = float(value)
        if type(value) is not type(neutral):
            raise refusal(name, f"must be of the same type as {json.dumps(neutral)}")
        chosen[name] = value
    if type(least := body.get("min_tokens") or 0) is not int:
        raise refusal("min_tokens", "must be a whole number")
    chosen["min_new_tokens"] = max(least - made, 0)

    form = nested(body, "response_format")
    if form.get("type") == "json_schema":
        chosen["json_schema"] = json.dumps(nested(nested(form, "json_schema"), "schema"))
    elif form.get("type") == "json_object":
        chosen["json_schema"] = '{"type": "object"}'
    elif form.get("type") not in (None, "text"):
        raise refusal("response_format", "must be of type text, json_object or json_schema")
    return chosen
