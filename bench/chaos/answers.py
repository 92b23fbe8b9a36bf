"""The kinds of answer that clients ask for, and what each must come out as."""

import json

from tests.sim import answer, parts
from tests.sim.parts import Shape
from tests.streams import TOOLS, summary_of

KINDS = ("text", "reasoning", "tool calls", "forced calls", "json", "choices")


class Order:
    """A request. Of the kinds other than text and reasoning, half reason first."""

    def __init__(self, prompt, rng, kinds):
        self.prompt, self.kind = prompt, rng.choice(kinds)
        self.choices = rng.randint(2, 3) if self.kind == "choices" else 1
        self.shape = Shape(
            reasoning=rng.randint(4, 12) if self.kind == "reasoning" or rng.random() < 0.5 else 0,
            length=rng.randint(4, 28) if self.kind == "text" else rng.randint(3, 10),
            json=self.kind == "json",
            calls=rng.randint(1, 2) if self.kind.endswith("calls") else 0,
            preface=rng.choice([0, 3]),
        )

    @property
    def fields(self):
        shape = self.shape
        if self.kind == "text":
            return {"max_tokens": shape.length}
        schema = {"name": "words", "schema": parts.schema_of(shape)}
        script = {name: getattr(shape, name) for name in ("reasoning", "length", "calls", "preface")}
        return {"sim": script, "seed": 0} | {
            "tool calls": {"tools": TOOLS},
            "forced calls": {"tools": TOOLS, "tool_choice": "required"},
            "json": {"response_format": {"type": "json_schema", "json_schema": schema}},
            "choices": {"n": self.choices},
        }.get(self.kind, {})

    def difference(self, events):
        """How the stream's events differ from an undisturbed answer; None if they do not."""
        found, rethought = summary_of(map(json.loads, events)), 0
        choices, tokens = zip(*map(self._choice, range(self.choices)), strict=True)
        for got, due in zip(found["choices"], choices, strict=False):
            # Reasoning that was given up stays in the stream, before a paragraph break, and is paid for.
            *given_up, got["reasoning"] = got["reasoning"].split("\n\n")
            if not all(map(due["reasoning"].startswith, given_up)):
                return f"{given_up} is not how {due['reasoning']!r} begins"
            rethought += sum(len(each.split()) + 1 for each in given_up)  # and the mark that opened it
        usage = (len(self.prompt.split()), sum(tokens) + rethought)
        expected = {"ids": 1, "errors": [], "usage": [usage], "choices": list(choices)}
        return None if found == expected else f"{found} is not {expected}"

    def _choice(self, index):
        """As `summary_of` gives it, and its number of tokens."""
        if self.kind == "text":
            reasoning, content, calls = "", answer(self.prompt, self.shape.length), []
            finish, count = "length", self.shape.length
        else:
            tokens = parts.tokens_of(self.prompt, self.shape, index)
            reasoning, content, calls = parts.message_of(tokens)
            finish, count = "tool_calls" if calls else "stop", len(tokens)
        said = {"reasoning": reasoning, "content": content, "calls": [["note", each] for each in calls]}
        return said | {"roles": 1, "finishes": [finish]}, count
