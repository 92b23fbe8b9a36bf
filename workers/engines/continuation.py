"""What adapters share in asking an engine to go on with an interrupted answer."""

from collections.abc import Callable
from contextlib import suppress

from tasks.engine import Call, Continuation, Died, Fault, Json, Rejected
from workers.engines.facts import each_prompt, nested

COMPLETION_TOKENS = 16  # OpenAI's, vLLM's and SGLang's limit for a completion that names none
FLAGS = {"continue_final_message": True, "add_generation_prompt": False}
GRAMMAR_FIELDS = (
    *("grammar", "json_schema", "regex", "ebnf", "structured_outputs", "structural_tag", "format"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
# With these the text is more than the answer, or the prompt is not the one that would be made longer.
_NOT_FROM_TEXT = ("echo", "use_beam_search", "suffix", "input_ids", "prompt_embeds")


def forces_a_call(body: Json) -> bool:
    choice = body.get("tool_choice") or body.get("function_call")
    optional = isinstance(choice, dict) and nested(choice, "allowed_tools").get("mode") == "auto"
    return choice not in (None, "auto", "none") and not optional


def has_grammar(body: Json) -> bool:
    # An empty schema is a grammar too: it allows any JSON.
    named = any(body.get(name) or body.get(name) == {} for name in GRAMMAR_FIELDS)
    return named or forces_a_call(body) or nested(body, "response_format").get("type", "text") != "text"


def can_be_prompt(call: Call) -> bool:
    """Whether the answer so far could be given as the prompt's end. A grammar would start afresh after it."""
    assert call.resume
    body = call.body
    own_prompt = any(map(body.get, _NOT_FROM_TEXT)) or nested(body, "kv_transfer_params").get(
        "prompt_token_ids"
    )
    return not own_prompt and not (call.resume.text.strip() and has_grammar(body))


def longer_prompt(call: Call) -> Continuation | None:
    """Of a text completion."""
    assert call.resume
    prompt = each_prompt(call.body.get("prompt"))[0]
    if not isinstance(prompt, str):
        return None
    return Continuation("text", call.body | {"prompt": prompt + call.resume.text})


def open_message(call: Call, style: str = "flags") -> Json | None:
    """The chat with the answer so far as its last message; None if one cannot be added.

    flags:   with `continue_final_message`, and no generation prompt
    prefill: the message alone
    prefix:  the message, marked `"prefix": true`
    """
    assert call.resume
    body, resume = call.body, call.resume
    *messages, last = body.get("messages") or [None]
    if not isinstance(last, dict):
        return None
    if last.get("role") != "assistant":
        if body.get("add_generation_prompt") is False:
            return None
        messages, last = [*messages, last], {"role": "assistant", "content": ""}
    # The client itself began the answer. A finished turn at the end means different things to engines.
    elif not (style == "prefill" or last.get("prefix") or body.get("continue_final_message")):
        return None
    if not isinstance(last.get("content"), str) or (last["content"] and resume.reasoning):
        return None
    last = last | {"content": last["content"] + resume.text}
    if resume.reasoning:
        last[resume.reasoning_field] = resume.reasoning
    if style == "prefix":
        last["prefix"] = True
    return body | (FLAGS if style == "flags" else {}) | {"messages": [*messages, last]}


def unseen(call: Call, style: str) -> Continuation | None:
    """For an engine that shows no prompt. Its template may close reasoning, and may trim white space."""
    assert call.resume
    text = call.resume.text
    body = open_message(call, style) if text and not text[-1].isspace() else None
    return Continuation("text", body) if body else None


def is_left_open(call: Call, body: Json, render: Callable[[Json], str | None]) -> bool:
    """Whether the prompt that the engine makes of `body` ends with the answer so far, to the character."""
    assert call.resume
    try:
        prompt = render(body)
    except Died:
        raise
    except (Rejected, Fault):
        # A template's complaint may come as a 500. If the client's own request gets one too, it is a fault.
        with suppress(Rejected):
            render(call.body)
        return False
    ending = call.resume.last_part.lstrip()
    return bool(prompt and ending and prompt.endswith(ending))
