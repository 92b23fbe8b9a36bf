"""A stand-in for Ollama."""

import hashlib
import re

from tests.sim import text
from tests.sim.formats import Completions, plain
from tests.sim.http import Refuse, encode
from tests.sim.parted_chat import JSON_START, PartedChat
from tests.sim.parts import OPEN
from tests.sim.server import ROUTES, OpenAI

TURN = "<turn>"
PARTS = re.compile(f"{OPEN}|{re.escape(JSON_START)}")


def _words(messages):
    return sum(len(plain(message).split()) for message in messages)


class Generate(Completions):
    """POST /api/generate, as lines of JSON."""

    def read(self):
        options = self.body.get("options") or {}
        self.body = self.body | {"max_tokens": options.get("num_predict"), "stop": options.get("stop")}
        self.body.setdefault("stream", True)
        whole, _, subject = self.body["prompt"].rpartition(TURN)
        return f"{whole} {subject}", subject

    def token(self, index, piece):
        return [{"model": self.model, "response": str(piece), "done": False}]

    def closing(self):
        counts = {"prompt_eval_count": len(self.job.context), "eval_count": self.job.record["tokens"]}
        return [{"model": self.model, "response": "", "done": True, "done_reason": self.finish(0)} | counts]


class PartedGenerate(Generate, PartedChat):
    """A raw prompt that ends in an answer with parts."""

    def read(self):
        whole, subject = super().read()
        self.begun = subject[PARTS.search(subject).start() :]
        return whole, subject

    def opening(self):
        return []

    def finish(self, index):
        return self.job.finish[index]


class Ollama(OpenAI):
    reasoning_field = "reasoning"
    owner = "library"
    served = tuple(ROUTES)[:5]
    busy = (503, "server busy, please try again.  maximum pending requests exceeded")

    @property
    def models(self):
        return [name if ":" in name else f"{name}:latest" for name in super().models]

    @property
    def paths(self):
        return [*super().paths, "/api/generate"]

    def own_routes(self):
        shown = {"general.architecture": "llama", "llama.context_length": 1 << 24}
        return {
            "GET /": lambda request: "Ollama is running",
            "GET /api/version": lambda request: self.health(request, {"version": "0.24.0"}),
            "GET /api/tags": self.tags,
            "GET /api/ps": self.loaded,
            "POST /api/embed": self.embed,
            "POST /api/show": lambda request: {
                "model_info": shown,
                "capabilities": ["completion"],
                "parameters": f"num_predict {self.options.default_limit or -1}",
            },
        }

    def tags(self, request):
        def digest(name):
            return hashlib.sha256(f"{name}{self.options.weights}".encode()).hexdigest()

        return {"models": [{"name": name, "model": name, "digest": digest(name)} for name in self.models]}

    def loaded(self, request):
        return {
            "models": [tag | {"context_length": self.options.context} for tag in self.tags(request)["models"]]
        }

    def embed(self, request):
        body = request.json()
        texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
        if not body.get("truncate", True) and any(len(each.split()) > self.options.context for each in texts):
            raise Refuse(400, "the input length exceeds the context length")
        vectors = [text.embedding(each, self.options.dimensions) for each in texts]
        return {"embeddings": vectors, "prompt_eval_count": len(" ".join(texts).split())}

    def sign(self, form, piece):
        return {"logprobs": form.logprobs([piece])} if form.body.get("logprobs") else None

    def render(self, body):
        *earlier, last = body.get("messages") or [body["prompt"]]
        begun = ""
        if earlier and last["role"] == "assistant":
            begun = self.begun(last) + ("<end>" if self.options.template == "closes" else "")
            *earlier, last = earlier
        return f"{' '.join(map(plain, earlier))}{TURN}{plain(last)}{begun}"

    def continues(self, body):
        return True

    def form(self, path, body):
        body = {key: value for key, value in body.items() if key not in ("max_completion_tokens", "n")}
        messages = body.get("messages")
        # It drops the oldest messages to fit, and says nothing.
        while isinstance(messages, list) and messages[1:] and _words(messages) > self.options.context:
            messages = body["messages"] = messages[1:]
        if path == "/api/generate":
            form = (PartedGenerate if PARTS.search(body["prompt"]) else Generate)(self, body)
        else:
            form = super().form(path, body)
        form.extra = {}
        return form

    def check(self, form):
        if not {form.model, f"{form.model}:latest"} & set(self.models):
            raise Refuse(404, f"model '{form.model}' not found")
        if type(form) is Completions and text.split(form.job.subject)[1]:
            form.job.subject += TURN  # a completion's prompt goes through the template too

    async def serve(self, request, connection):
        body = request.json()
        if body.get("keep_alive") == 0:
            self.model.flush()
            connection.send({"done": True, "done_reason": "unload"})
        elif body.get("_debug_render_only") and request.path == ROUTES["completions"]:
            connection.send({"choices": [{"index": 0, "text": "", "finish_reason": None}]})
        elif body.get("_debug_render_only"):
            rendered = self.render(self.form(request.path, body).body)
            connection.send({"choices": [], "_debug_info": {"rendered_template": rendered}})
        else:
            await super().serve(request, connection)

    def emit(self, form, connection, events, piece=None):
        if not isinstance(form, Generate):
            return super().emit(form, connection, events, piece)
        for event in events:
            connection.write(encode(event) + b"\n")
        return None

    def end(self, form, connection):
        if isinstance(form, Generate):
            connection.end_stream()
        else:
            super().end(form, connection)

    def fail_stream(self, form, connection, status, message):
        """On the OpenAI routes an error becomes an empty chunk, and no [DONE] follows."""
        if isinstance(form, Generate):
            self.emit(form, connection, [{"error": message}])
        else:
            self.emit(form, connection, form.token(0, ""))
        connection.end_stream()
