"""Reading a request and writing its answer, for chat, completions and embeddings."""

import base64
import json
import secrets
import struct
import time

from tests.sim import text
from tests.sim.http import Refuse
from tests.sim.model import Job

KNOWN = frozenset(
    """model messages prompt input stream stream_options max_tokens max_completion_tokens n stop temperature
    top_p seed tools tool_choice logprobs top_logprobs response_format user sim encoding_format
    continue_final_message add_generation_prompt return_token_ids kv_transfer_params rid bootstrap_host
    bootstrap_port bootstrap_room routed_dp_rank data_parallel_rank disagg_prefill_dp_rank timings_per_token
    max_output_tokens instructions store system stop_sequences
    cache_salt cache_prompt return_progress request_id""".split()  # noqa: SIM905
)


def plain(content):
    """The text in a string or in a list of parts."""
    if isinstance(content, list):
        return "".join(plain(part) for part in content)
    if isinstance(content, dict):
        return plain(content.get("text") or content.get("content") or content.get("output"))
    return content if isinstance(content, str) else ""


class Format:
    """One request. `opening`, `token` and `closing` give a stream's events, and `whole` the plain answer."""

    prefix = "cmpl"
    named_events = False
    limit_fields = ("max_completion_tokens", "max_tokens")
    stop_field = "stop"

    def __init__(self, engine, body):
        self.engine, self.body = engine, body
        self.id = f"{self.prefix}-{secrets.token_hex(8)}"
        self.created = int(time.time())
        self.model = body.get("model") or engine.models[0]
        self.extra = {"echo": echo} if (echo := {k: v for k, v in body.items() if k not in KNOWN}) else {}
        self.tool = None  # the name of the tool that the answer calls
        self.texts = {}

    def start(self, record):
        whole, subject = self.read()
        limit = next((self.body[name] for name in self.limit_fields if self.body.get(name) is not None), None)
        if limit is not None and (not isinstance(limit, int) or limit < 1):
            raise Refuse(400, f"max_tokens must be at least 1, got {limit}.")
        stop = self.body.get(self.stop_field) or []
        stop = [stop] if isinstance(stop, str) else stop
        choices = self.body.get("n") or 1
        self.job = Job(record, whole.split(), subject, limit, stop, choices, self.body.get("sim") or {})
        self.texts = {choice: [] for choice in range(choices)}
        return self.job

    def conversation(self, messages, answered, begun=""):
        """A request with tools calls the first one, unless it ends with a tool's result."""
        if not isinstance(messages, list) or not messages or not all(isinstance(m, dict) for m in messages):
            raise Refuse(400, "messages must be a list of objects, and not empty.")
        parses = self.engine.options.streams_tools or not self.body.get("stream")
        if (
            parses
            and self.body.get("tools")
            and self.body.get("tool_choice") != "none"
            and not answered(messages[-1])
        ):
            first = self.body["tools"][0]
            self.tool = first.get("function", first)["name"]
        said = [plain(message) for message in messages]
        return " ".join([*said, begun]), said[-1] + begun

    def text(self, choice=0):
        return "".join(self.texts[choice])

    def arguments(self, choice=0):
        return json.dumps({"text": self.text(choice)}, ensure_ascii=False)

    def usage(self):
        prompt, made = len(self.job.context), self.job.record["tokens"]
        return {
            "prompt_tokens": prompt,
            "completion_tokens": made,
            "total_tokens": prompt + made,
            "prompt_tokens_details": {"cached_tokens": self.job.cached},
        }

    def opening(self):
        return []


class Completions(Format):
    kind = chunk_kind = "text_completion"

    def read(self):
        prompt = self.body.get("prompt")
        if not isinstance(prompt, str | list):
            raise Refuse(400, "prompt is required.")
        prompt = prompt if isinstance(prompt, str) else " ".join(map(str, prompt))
        return prompt, prompt

    def envelope(self, choices, kind=None):
        data = {"id": self.id, "object": kind or self.chunk_kind, "created": self.created}
        data |= {"model": self.model, "choices": choices} | self.extra
        if self.engine.options.name:
            data["system_fingerprint"] = self.engine.options.name
        return data

    def choice(self, index, piece, finish=None):
        return {"index": index, "text": piece, "logprobs": self.logprobs([piece]), "finish_reason": finish}

    def logprobs(self, pieces):
        if self.body.get("logprobs") is None or not any(pieces):
            return None
        return {"tokens": pieces, "token_logprobs": [-0.5] * len(pieces)}

    def finish(self, index):
        reason = self.job.finish[index]
        return "tool_calls" if self.tool and reason == "stop" else reason

    def token(self, index, piece):
        return [self.envelope([self.choice(index, piece)])]

    def closing(self):
        finished = self.texts if self.engine.options.finishes else ()
        chunks = [self.envelope([self.choice(index, "", self.finish(index))]) for index in finished]
        if (self.body.get("stream_options") or {}).get("include_usage"):
            chunks.append(self.envelope([]) | {"usage": self.usage()})
        return chunks

    def whole_choice(self, index):
        return self.choice(index, self.text(index), self.finish(index))

    def whole(self):
        choices = [self.whole_choice(i) | {"logprobs": self.logprobs(self.texts[i])} for i in self.texts]
        scored = self.body.get("prompt_logprobs") is not None
        choices = [choice | {"prompt_logprobs": [None]} if scored else choice for choice in choices]
        return self.envelope(choices, self.kind) | {"usage": self.usage()}


class Chat(Completions):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def read(self):
        messages, self.begun = self.engine.conversation(self.body)
        return self.conversation(messages, lambda message: message.get("role") == "tool", self.begun)

    def delta(self, index, delta, finish=None):
        logprobs = self.logprobs([delta.get("content")])
        return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}

    def logprobs(self, pieces):
        if not self.body.get("logprobs") or not any(pieces):
            return None
        return {"content": [{"token": p, "logprob": -0.5, "bytes": None, "top_logprobs": []} for p in pieces]}

    def call(self, arguments):
        function = {"name": self.tool, "arguments": arguments}
        return {"id": f"call_{self.id[-8:]}", "type": "function", "function": function}

    def opening(self):
        deltas = [{"role": "assistant", "content": self.engine.first_content}]
        if self.tool:
            deltas.append({"tool_calls": [{"index": 0} | self.call('{"text": "')]})
        return [self.envelope([self.delta(index, delta)]) for index in self.texts for delta in deltas]

    def choice(self, index, piece, finish=None):
        if finish:
            return self.delta(index, {}, finish)
        if self.tool:
            return self.delta(index, {"tool_calls": [{"index": 0, "function": {"arguments": piece}}]})
        return self.delta(index, {self.job.script.get("field", "content"): piece})

    def closing(self):
        tails = [self.envelope([self.choice(index, '"}')]) for index in self.texts if self.tool]
        return tails + super().closing()

    def whole_choice(self, index):
        message = {"role": "assistant", "content": None}
        if self.tool:
            message["tool_calls"] = [self.call(self.arguments(index))]
        else:
            message[self.job.script.get("field", "content")] = self.text(index)
        return {"index": index, "message": message, "finish_reason": self.finish(index)}


class Embeddings(Format):
    def read(self):
        given = self.body.get("input")
        if not given or not isinstance(given, str | list):
            raise Refuse(400, "input is required.")
        self.inputs = [given] if isinstance(given, str) else [str(item) for item in given]
        self.body = self.body | {"stream": False, "sim": (self.body.get("sim") or {}) | {"length": 0}}
        return " ".join(self.inputs), ""

    def whole(self):
        vectors = [text.embedding(item, self.engine.options.dimensions) for item in self.inputs]
        if self.body.get("encoding_format") == "base64":
            vectors = [base64.b64encode(struct.pack(f"<{len(v)}f", *v)).decode() for v in vectors]
        data = [{"object": "embedding", "index": i, "embedding": vector} for i, vector in enumerate(vectors)]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), len(self.job.context))
        return {"object": "list", "model": self.model, "data": data, "usage": usage} | self.extra
