"""Tools in plain words, for a chat template that has none. Only a grammar gets such a model to call one."""

from tasks.engine import Json
from workers.builtin.params import Function
from workers.builtin.parts import one_line

_OFFER = 'Answer by calling one of these functions, as JSON: {"name": NAME, "arguments": ARGUMENTS}'


def with_plain_tools(messages: list[Json], functions: list[Function]) -> list[Json]:
    """It adds no turn, since some templates take no system message, or want the roles to alternate."""
    plain: list[Json] = []
    after_result = False
    for message in messages:
        role, text = message["role"], message["content"]
        if role == "tool":
            message = {"role": "user", "content": f"The call's result: {text}"}
        if after_result and message["role"] == "user":
            plain[-1]["content"] += f"\n\n{message['content']}"
        else:
            plain.append(message)
        after_result = role == "tool"
    if functions:
        offer = "\n".join([_OFFER, *map(one_line, functions)])
        plain[0] = plain[0] | {"content": f"{offer}\n\n{plain[0]['content']}"}
    return plain
