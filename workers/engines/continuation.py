"""Asking an engine to carry on from the text of an interrupted answer."""

from tasks.engine import CHAT, COMPLETIONS, Call, Json
from workers.engines.facts import each_prompt

# The styles of continuing a chat:
# flags:   a last assistant message, with `continue_final_message` and no generation prompt
# prefill: a last assistant message alone
# prefix:  a last assistant message marked `"prefix": true`

COMPLETION_TOKENS = 16  # OpenAI's, vLLM's and SGLang's limit for a completion that names none
FLAGS = {"continue_final_message": True, "add_generation_prompt": False}


def can_continue(call: Call, style: str) -> bool:
    body = call.body
    if body.get("echo"):  # the text so far would hold the prompt
        return False
    if call.endpoint == COMPLETIONS:
        return _single_prompt(body) is not None
    if call.endpoint != CHAT or style == "none" or not body.get("messages"):
        return False
    if _is_open(body, style):
        return isinstance(body["messages"][-1].get("content"), str)
    # Engines disagree on what a finished assistant turn at the end means once another follows it.
    return not _ends_with_assistant(body) and body.get("add_generation_prompt") is not False


def continued_body(call: Call, style: str) -> Json:
    body, text = call.body, call.text_so_far
    if not text:
        return body
    if call.endpoint == COMPLETIONS:
        return body | {"prompt": f"{_single_prompt(body)}{text}"}
    messages = list(body["messages"])
    last = messages.pop() if _is_open(body, style) else {"role": "assistant", "content": ""}
    last = last | {"content": last["content"] + text}
    if style == "prefix":
        last["prefix"] = True
    return body | (FLAGS if style == "flags" else {}) | {"messages": [*messages, last]}


def rest_of_default_limit(call: Call) -> Json:
    """The engine takes the text so far for prompt, and would grant its default limit afresh."""
    if call.resume and call.endpoint == COMPLETIONS and "max_tokens" not in call.body:
        return {"max_tokens": max(COMPLETION_TOKENS - call.resume.tokens, 1)}
    return {}


def _single_prompt(body: Json) -> str | None:
    first, *others = each_prompt(body.get("prompt"))
    return first if isinstance(first, str) and not others else None


def _is_open(body: Json, style: str) -> bool:
    """Whether the client itself began the answer, in a last assistant message."""
    last = body["messages"][-1]
    return _ends_with_assistant(body) and bool(
        style == "prefill" or last.get("prefix") or body.get("continue_final_message")
    )


def _ends_with_assistant(body: Json) -> bool:
    last = body["messages"][-1]
    return isinstance(last, dict) and last.get("role") == "assistant"
