"""The grammar of a whole answer, in llguidance's Lark: free reasoning, and then JSON or tool calls."""

import json
from typing import Any

from tasks.engine import Json
from workers.builtin.params import Chat, Function, Generation, invalid
from workers.builtin.parts import CALL, END_CALL, END_THINK, THINK, Layout
from workers.builtin.text import Vocabulary

# Free whitespace would let a small model fill its answer with blanks.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_PARAMETERS = {"additionalProperties": False}
# Text never matches a tag, nor the end of the answer.
_TERMINALS = r"""
TEXT: /(?s:.+)/
GAP: /\n{1,2}/
"""


def grammar_for(params: Generation, layout: Layout, vocabulary: Vocabulary) -> Any | None:
    """A matcher, or None if the model may write what it likes."""
    tags = {tag: f"<[{token}]>" for token, tag in layout.tags.items()}

    def compiled(param: str, answer: str) -> Any:
        matcher = vocabulary.matcher(
            f"start: {_reasoning(layout, tags)} answer\nanswer: {answer}{_TERMINALS}"
        )
        if matcher.is_error():
            raise invalid(param, f"has a schema that cannot be used: {_reason(matcher.get_error())}")
        return matcher

    content = None if params.schema is None else _json(params.schema)
    without_calls = compiled("response_format", content) if content else None
    if not (isinstance(params, Chat) and params.callable):
        return without_calls
    functions = " | ".join(map(_function, params.callable))
    if layout.bare_call:
        return compiled("tools", f'({functions}) "}}"')
    calls = 'call ("\\n" call)*' if params.tool_choice in ("auto", "required") else "call"
    if params.tool_choice != "auto":
        answer = calls
    elif content:
        answer = f"{content} | {calls}"
    elif any(function.strict for function in params.callable):
        answer = "TEXT? (call TEXT?)*"
    else:
        return None
    return compiled("tools", f'{answer}\ncall: {tags[CALL]} "\\n" ({functions}) "}}\\n" {tags[END_CALL]}')


def _reasoning(layout: Layout, tags: dict[str, str]) -> str:
    if layout.first == "content":
        return ""
    rest = f"TEXT? {tags[END_THINK]} GAP?"
    return rest if layout.first == "reasoning" else f"({tags[THINK]} {rest})?"


def _function(function: Function) -> str:
    """Only a strict function is refused for a keyword that cannot be enforced."""
    head = f'{{"name": "{function.name}", "arguments": '
    schema = (function.parameters or _NO_PARAMETERS) | {"type": "object"}
    return f"{json.dumps(head)} {_json(schema, lenient=not function.strict)}"


def _json(schema: Json, lenient: bool = False) -> str:
    return "%json " + json.dumps({"x-guidance": _JSON_STYLE | {"lenient": lenient}} | schema)


def _reason(error: str) -> str:
    """Without the place in our grammar, which the client has never seen."""
    return error.partition("\n")[0].rpartition("): ")[2][:300]
