"""Answers of several parts: reasoning, then text, JSON or tool calls. Like all, a function of the prompt."""

from dataclasses import dataclass

from tests.sim import text

OPEN, CLOSE = "<think>", "</think>"
VARIANTS = 16


class Token(str):
    """`kind` is reasoning, content, mark (a parser swallows it), or the number of a tool call."""

    def __new__(cls, piece, kind):
        token = super().__new__(cls, piece)
        token.kind = kind
        return token


@dataclass(frozen=True)
class Shape:
    reasoning: int = 0  # tokens, apart from the two marks
    length: int = text.DEFAULT_LENGTH  # words of the text, of the JSON's list, or of each call
    json: bool = False
    calls: int = 0
    preface: int = 0  # words of text before the calls
    arguments: str = ""  # of each call, in place of words
    pieces: tuple[str, ...] = ()  # the text's own tokens, in place of words


def tokens_of(prompt, shape, variant=0):
    """Each part begins with the variant's number, so a beginning tells which choice it is of."""

    def words(part, count):
        return [f" v{variant}", *text.tokens(f"{part}:{prompt}", count - 1, variant)][:count]

    made = []
    if shape.reasoning:
        thought = [Token(each, "reasoning") for each in words("think", shape.reasoning)]
        made += [Token(OPEN, "mark"), *thought, Token(CLOSE, "mark")]
    if shape.json and not shape.calls:
        first, *rest = (each.strip() for each in words("json", shape.length))
        said = [f'{{"words": ["{first}"', *(f', "{each}"' for each in rest), "]", "}"]
    else:
        said = shape.pieces or words("say", shape.preface if shape.calls else shape.length)
    made += [Token(each, "content") for each in said]
    for number in range(shape.calls):
        arguments = ['{"text": "', *words(f"call {number}", shape.length), '"}']
        if shape.arguments:
            arguments = [shape.arguments[at : at + 4] for at in range(0, len(shape.arguments), 4)]
        made += [Token("<call>", "mark"), *(Token(each, number) for each in arguments)]
    return made


def message_of(tokens):
    """The reasoning, the content, and the arguments of each call."""
    calls = sorted({token.kind for token in tokens if isinstance(token.kind, int)})
    reasoning, content, *arguments = (
        "".join(token for token in tokens if token.kind == kind) for kind in ("reasoning", "content", *calls)
    )
    return reasoning, content, arguments


def after(tokens, begun):
    """The tokens that follow the text `begun`; None if the answer does not begin so."""
    at = 0
    for place, token in enumerate(tokens):
        left = begun[at:]
        if len(left) < len(token) and token.startswith(left):
            return [Token(token[len(left) :], token.kind), *tokens[place + 1 :]]
        if not left.startswith(token):
            return None
        at += len(token)
    return [] if at == len(begun) else None


def schema_of(shape):
    words = {"type": "array", "items": {"type": "string"}, "minItems": shape.length, "maxItems": shape.length}
    return {"type": "object", "properties": {"words": words}, "required": ["words"]}
