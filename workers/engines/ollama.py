"""Ollama.

Its templates may close a last assistant message, and it puts a completion's prompt through the template
too. So an answer is continued on its own API instead: the prompt as Ollama renders it, then the text, raw.
"""

import re
import time
from collections.abc import Generator

from tasks.engine import (
    CHAT,
    COMPLETIONS,
    Call,
    Continuation,
    Discovery,
    Fault,
    Json,
    Output,
    Unreachable,
)
from workers.engines import chunks
from workers.engines.facts import nested, objects, positive, text_labels
from workers.engines.openai import OpenAIEngine
from workers.engines.sse import read_lines

RENDERS_SINCE = (0, 13)  # `_debug_render_only` on the OpenAI routes
OPTIONS = ("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty")


class OllamaEngine(OpenAIEngine):
    kind = "ollama"
    default_slots = 1  # as OLLAMA_NUM_PARALLEL, which it does not report
    health_route = "/api/version"
    _renders = False

    def discover(self) -> Discovery:
        version = str(self.require(self.http.get("/api/version"), "/api/version").object().get("version"))
        tags = objects(self.require(self.http.get("/api/tags"), "/api/tags").object().get("models"))
        digests = {
            name: str(tag.get("digest"))
            for tag in sorted(tags, key=lambda tag: str(tag.get("name")))
            if isinstance(tag.get("name"), str)
            for name in (tag["name"].removesuffix(":latest"), tag["name"])  # it answers to both
        }
        if self.spec.model and self.spec.model not in digests and len(tags) != 1:
            raise Unreachable(f"Ollama at {self.http.name} has no model {self.spec.model}; pull it.")
        models = self.model_names({"id": name} for name in digests)
        shown = self.http.ask("POST", "/api/show", {"model": models[0]}).object()
        facts = nested(shown, "model_info")
        family = facts.get("general.architecture")
        self._renders = tuple(map(int, re.findall(r"\d+", version)[:2])) >= RENDERS_SINCE
        weights = {name: f"{self.kind}:{digest[:16]}" for name, digest in digests.items()}
        return Discovery(
            kind=self.kind,
            models=models,
            endpoints=self.endpoints(),
            slots=self.default_slots,
            labels=text_labels(
                served_model_name=models[0],
                weight_version=digests.get(models[0], "")[:12],
                model_type=family,
                is_generation="completion" in shown["capabilities"] if shown.get("capabilities") else None,
                max_context_length=positive(facts.get(f"{family}.context_length")),
                vocab_size=positive(facts.get(f"{family}.vocab_size")),
                version=version,
            ),
            weights=weights.get(models[0], ""),
            model_weights=weights,
        )

    def flush(self) -> None:
        """Unloading a model is the only way to empty its cache. The next request loads it again."""
        for loaded in objects(self.require(self.http.get("/api/ps"), "/api/ps").object().get("models")):
            unload = {"model": loaded.get("name"), "keep_alive": 0, "stream": False}
            self.require(self.http.ask("POST", "/api/generate", unload), "/api/generate")

    def continuation(self, call: Call) -> Continuation | None:
        body = call.body
        if not self._renders or self.spec.labels.get("continuation") == "none":
            return None
        # Raw output goes through no tool parser, and a raw prompt holds no image.
        if call.endpoint not in (CHAT, COMPLETIONS) or body.get("tools") or body.get("logprobs"):
            return None
        contents = (message.get("content") for message in objects(body.get("messages")))
        return "text" if all(part.get("type") == "text" for c in contents for part in objects(c)) else None

    def request_body(self, call: Call) -> Json:
        limit = call.body.get("max_completion_tokens")  # which it would ignore
        return call.body | {"max_tokens": limit} if limit and call.endpoint == CHAT else call.body

    def run(self, call: Call) -> Generator[Output, None, None]:
        if not (call.resume and call.resume.text):
            return super().run(call)
        outputs = self._continue(call, call.resume.text)
        return outputs if call.body.get("stream") else chunks.gathered(outputs)

    def _continue(self, call: Call, text: str) -> Generator[Output, None, None]:
        body, headers = self.request_body(call), self.request_headers(call)
        prompt = self._render(call.endpoint, body, headers)
        # The defaults that its OpenAI routes apply.
        options = {"temperature": 1.0, "top_p": 1.0} | {
            n: body[n] for n in OPTIONS if body.get(n) is not None
        }
        if stop := body.get("stop"):
            options["stop"] = [stop] if isinstance(stop, str) else stop
        if body.get("max_tokens"):
            options["num_predict"] = body["max_tokens"]
        raw = {
            "model": body["model"],
            "prompt": prompt + text,
            "raw": True,
            "think": False,
            "options": options,
        }

        writer = chunks.ChunkWriter(call, int(time.time()))
        with self.post("/api/generate", raw, headers) as response:
            for line in filter(None, read_lines(response.read)):
                event = self.checked(line, call.endpoint, None)
                if event.get("response"):
                    yield Output(writer.text(event["response"]))
                if event.get("done") and event.get("done_reason"):
                    yield Output(writer.finish(event["done_reason"]))
                    yield Output(writer.usage(event.get("prompt_eval_count", 0), event.get("eval_count", 0)))

    def _render(self, route: str, body: Json, headers: dict[str, str]) -> str:
        if route == COMPLETIONS:  # which leaves the rendered prompt out of its reply
            route, body = "/api/generate", {name: body.get(name) for name in ("model", "prompt", "suffix")}
        ask = body | {"_debug_render_only": True, "stream": False, "stream_options": None}
        prompt = nested(self.answer(route, ask, headers), "_debug_info").get("rendered_template")
        if not isinstance(prompt, str):
            raise Fault("Ollama did not render the prompt, so it cannot continue this answer.")
        return prompt
