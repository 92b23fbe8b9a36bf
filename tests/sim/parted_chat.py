"""A chat whose answer has parts (see parts.py), with the parsers that engines run on it."""

from dataclasses import replace

from tests.sim import parts
from tests.sim.formats import Chat
from tests.sim.parts import Shape, Token

HINT = "\n\nAnswer with JSON"  # as in workers/attempts/json_rest.py
JSON_START = '{"words"'


def wants_json(body):
    shape = body.get("response_format")
    return isinstance(shape, dict) and str(shape.get("type")).startswith("json")


def has_parts(engine, body):
    script = body.get("sim") or {}
    json = wants_json(body) or JSON_START in engine.conversation(body)[1]
    return engine.options.reasoning or json or script.keys() & {"reasoning", "calls", "pieces"}


class PartedChat(Chat):
    def start(self, record):
        job = super().start(record)
        script, options = job.script, self.engine.options
        name, _, arguments = options.call.partition(" ")
        if name:
            offered = name in (tool["function"]["name"] for tool in self.body.get("tools") or ())
            self.tool = offered and all(each["role"] != "tool" for each in self.body["messages"]) and name
        thinks = (self.body.get("chat_template_kwargs") or {}).get("enable_thinking", True)
        shape = Shape(
            reasoning=script.get("reasoning", options.reasoning) if thinks else 0,
            length=script.get("length", options.length),
            json=wants_json(self.body),
            calls=script.get("calls", 1) if self.tool else 0,
            preface=script.get("preface", 0),
            arguments=arguments,
            pieces=tuple(script.get("pieces", ())),
        )
        prompt, hinted, _ = job.subject.removesuffix(self.begun).partition(HINT)
        first = (self.body.get("seed") or 0) % parts.VARIANTS
        job.plans = {index: parts.tokens_of(prompt, shape, first + index) for index in self.texts}
        if self.begun:
            job.plans, job.continues = dict.fromkeys(self.texts, self._rest(prompt, shape, hinted)), True
        self.calls_begun = set()
        return job

    def _rest(self, prompt, shape, hinted):
        """What is no true beginning of an answer gets a foreign one, so a wrong seam shows."""
        script = self.job.script
        for variant in range(2 * parts.VARIANTS):
            for as_json in (shape.json, not shape.json):
                whole = parts.tokens_of(prompt, replace(shape, json=as_json), variant)
                if (rest := parts.after(whole, self.begun)) is None:
                    continue
                if shape.json and parts.message_of(rest)[1] != parts.message_of(whole)[1]:
                    return [token for token in whole if token.kind == "content"]  # a grammar starts afresh
                unguided = as_json and not shape.json and not (hinted and script.get("takes_hints"))
                return self._without_grammar(rest) if unguided else rest
        return parts.tokens_of(prompt + self.begun, shape)

    def _without_grammar(self, rest):
        match self.job.script.get("unguided"):
            case "rambles":
                return [*rest[:-1], Token("}\nThat", "content"), Token(" is all.", "content")]
            case "strays":  # still JSON, and no longer of the schema
                return [*rest[:-2], Token(", 7", "content"), *rest[-2:]]
        return rest

    def finish(self, index):
        called = any(isinstance(token.kind, int) for token in self.texts[index])
        return "tool_calls" if called and self.job.finish[index] == "stop" else self.job.finish[index]

    def opening(self):
        role = {"role": "assistant", "content": self.engine.first_content}
        return [self.envelope([self.delta(index, role)]) for index in self.texts]

    def token(self, index, piece):
        delta = {}
        if isinstance(number := piece.kind, int):
            fragment = {"function": {"arguments": str(piece)}}
            if (index, number) not in self.calls_begun:
                self.calls_begun.add((index, number))
                fragment = self.numbered_call(index, number, piece)
            delta = {"tool_calls": [{"index": number} | fragment]}
        elif piece.kind != "mark":
            delta = {self.engine.reasoning_field if piece.kind == "reasoning" else "content": str(piece)}
        return [self.envelope([self.delta(index, delta)])]

    def numbered_call(self, index, number, arguments):
        call = self.call(str(arguments))
        return call | {"id": f"{call['id']}_{index}_{number}"}

    def closing(self):
        return super(Chat, self).closing()

    def logprobs(self, pieces):
        return super().logprobs([piece and str(piece) for piece in pieces])

    def whole_choice(self, index):
        reasoning, content, calls = parts.message_of(self.texts[index])
        message = {"role": "assistant", "content": content or None}
        if reasoning:
            message[self.engine.reasoning_field] = reasoning
        if calls:
            message["tool_calls"] = [self.numbered_call(index, *each) for each in enumerate(calls)]
        return {"index": index, "message": message, "finish_reason": self.finish(index)}
