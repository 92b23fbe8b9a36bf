"""llama.cpp's server."""

import re
from collections.abc import Generator
from contextlib import closing

from tasks.engine import (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    ENDPOINTS,
    Call,
    Discovery,
    EngineError,
    EngineLoad,
    Json,
    Output,
)
from workers.engines import counts, metrics, resume
from workers.engines.facts import nested, objects, positive, text_labels
from workers.engines.openai import OpenAIEngine

CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


class LlamaCppEngine(OpenAIEngine):
    kind = "llamacpp"
    default_slots = 4
    health_route = "/health"
    _slots = 0
    _has_metrics = False

    def discover(self) -> Discovery:
        cards = self.model_cards()
        models = self.model_names(cards)
        meta = nested(cards[0], "meta") if cards else {}
        props = self.http.get("/props").object()
        path = str(props.get("model_path") or models[0])
        context = positive(nested(props, "default_generation_settings").get("n_ctx"))
        self._slots = positive(props.get("total_slots")) or 0
        self._has_metrics = bool(props.get("endpoint_metrics"))
        self._chat_style = resume.chat_style(self.spec.labels, "prefill" if self._prefills() else "none")
        endpoints = self.endpoints()
        file = re.split(r"[/\\]", path)[-1]
        return Discovery(
            kind=self.kind,
            models=models,
            endpoints=endpoints,
            slots=self._slots or self.default_slots,
            labels=text_labels(
                model_path=path,
                served_model_name=models[0],
                is_generation=EMBEDDINGS not in endpoints,
                max_context_length=context,
                vocab_size=positive(meta.get("n_vocab")),
                max_running_requests=self._slots or None,
                version=props.get("build_info"),
            ),
            # The same file may lie in another folder on each machine.
            weights=f"{self.kind}:{file}:{meta.get('size', '')}",
            cache_tokens=context * self._slots if context and self._slots else None,
        )

    def _prefills(self) -> bool:
        """Whether it carries on from a last assistant message. Flags and some templates turn that off."""
        messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "One, two"}]
        prompt = (
            self.http.ask("POST", "/apply-template", {"messages": messages} | CONTINUE).object().get("prompt")
        )
        return isinstance(prompt, str) and prompt.endswith("One, two")

    def probe_endpoints(self) -> list[str]:
        """Some of its routes answer an empty body with a 500, and one that is switched off with a 501."""
        served = (
            route for route in ENDPOINTS[2:] if self.http.ask("POST", route, {}).status not in (404, 405, 501)
        )
        return [CHAT, COMPLETIONS, *served]

    def load(self, rank: int | None) -> EngineLoad | None:
        if self._has_metrics:
            page = self.http.get("/metrics").body.decode(errors="replace")
            running, waiting = (
                metrics.total([value for _, value in metrics.samples(page, f"llamacpp:requests_{name}")])
                for name in ("processing", "deferred")
            )
            return EngineLoad(running=running, waiting=waiting)
        slots = objects(self.http.get("/slots").json())
        return EngineLoad(running=sum(bool(slot.get("is_processing")) for slot in slots)) if slots else None

    def flush(self) -> None:
        for slot in range(self._slots or 1):
            reply = self.http.ask("POST", f"/slots/{slot}?action=erase", {})
            if reply.status == 501:
                raise EngineError(
                    "llama.cpp empties its cache only when it is started with --slot-save-path."
                )
            self.require(reply, "/slots")

    def request_body(self, call: Call) -> Json:
        body = super().request_body(call)
        if call.resume and call.resume.text and call.endpoint == CHAT:
            body = body | CONTINUE
        return body | {"timings_per_token": True} if counts.is_text_stream(call) else body

    def run(self, call: Call) -> Generator[Output, None, None]:
        counted, made = counts.is_text_stream(call), 0
        with closing(super().run(call)) as outputs:
            for output in outputs:
                data = output.data
                if output.whole:
                    _drop_echo(data, call)
                elif counted:
                    timings = nested(data, "timings")
                    total = positive(timings.get("predicted_n")) or made
                    if (call.body.get("n") or 1) == 1:
                        output.tokens, made = max(total - made, 0), total
                    if timings:
                        output.prompt_tokens = sum(
                            positive(timings.get(n)) or 0 for n in ("cache_n", "prompt_n")
                        )
                    # The last chunk has timings unasked.
                    last = not data.get("choices") or data["choices"][0].get("finish_reason")
                    if not (last or call.body.get("timings_per_token")):
                        data.pop("timings", None)
                yield output


def _drop_echo(answer: Json, call: Call) -> None:
    """An answer that is not streamed repeats the assistant message that it carried on from."""
    if call.resume and call.resume.text and call.endpoint == CHAT:
        last = call.body["messages"][-1]
        own = last["content"] if last.get("role") == "assistant" else ""
        for choice in objects(answer.get("choices")):
            message = nested(choice, "message")
            if isinstance(message.get("content"), str):
                message["content"] = message["content"].removeprefix(own + call.resume.text)
