"""A plain OpenAI-style service, and the base of the adapters that know their engine better."""

import json
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager

import msgspec

from tasks.engine import (
    CHAT,
    COMPLETIONS,
    COUNT_TOKENS,
    EMBEDDINGS,
    ENDPOINTS,
    MESSAGES,
    RESPONSES,
    Call,
    Continuation,
    Died,
    Discovery,
    EngineError,
    EngineLoad,
    EngineSpec,
    Fault,
    Json,
    Output,
    Unreachable,
)
from tasks.errors import SetupError
from workers.engines import failures, resume
from workers.engines.facts import nested, objects, positive, text_labels
from workers.engines.response import Response
from workers.engines.sse import read_events
from workers.engines.transport import Reply, Transport, read_all

HEALTH_TIMEOUT = 30.0  # a backstop: the worker has its own deadline for probes
PROBE_TIMEOUT = 3.0
LAST_BYTES_WAIT = 0.05
LAST_EVENTS = frozenset({"message_stop", "response.completed", "response.incomplete"})
ERROR_EVENTS = ("error", "response.failed", "response.error")
BROKEN_FINISHES = ("abort", "error")
ENDPOINT_NAMES = {
    "chat": CHAT,
    "completions": COMPLETIONS,
    "embeddings": EMBEDDINGS,
    "responses": RESPONSES,
    "messages": MESSAGES,
    "count_tokens": COUNT_TOKENS,
}

_decode = msgspec.json.Decoder(dict).decode


class OpenAIEngine:
    kind = "openai"
    default_slots = 16
    health_route = "/v1/models"
    continues_chat = False  # whether every engine of this kind honours `continue_final_message`

    def __init__(self, spec: EngineSpec, http: Transport | None = None) -> None:
        self.spec = spec
        self.http = http or Transport(spec.url, spec.api_key)
        self._chat_style = resume.chat_style(spec.labels, "flags" if self.continues_chat else "none")
        self._endpoints: list[str] | None = None

    def discover(self) -> Discovery:
        cards = self.model_cards()
        models = self.model_names(cards)
        if self.spec.model and self.spec.model not in models and len(models) > 1:
            # Among several it can be no other name for one of them, and a list may be incomplete.
            models.insert(0, self.spec.model)
        card = next((card for card in cards if card["id"] == models[0]), {})
        self.health_route = "/health" if self.optional("/health").status in (200, 503) else "/v1/models"
        # A server that does not know the field ignores it and starts afresh, so only its schema can tell.
        declared = b'"continue_final_message"' in self.optional("/openapi.json").body
        self._chat_style = resume.chat_style(self.spec.labels, "flags" if declared else "none")
        return Discovery(
            kind=self.kind,
            models=models,
            endpoints=self.endpoints(),
            slots=self.default_slots,
            labels=text_labels(
                served_model_name=models[0],
                max_context_length=positive(card.get("max_model_len") or card.get("context_length")),
            ),
            weights=f"{self.kind}:{models[0]}",
            model_weights={name: f"{self.kind}:{name}" for name in models[1:]},
        )

    def model_cards(self) -> list[Json]:
        """The entries of /v1/models; none if the service has no such list."""
        reply = self.http.get("/v1/models")
        if reply.status not in (404, 405, 501):
            self.require(reply, "/v1/models")
        listed = reply.json()
        cards = objects(listed.get("data") if isinstance(listed, dict) else listed)
        return [card for card in cards if isinstance(card.get("id"), str) and card["id"]]

    def model_names(self, cards: Iterable[Json]) -> list[str]:
        """The configured model comes first, if the engine has it."""
        names = sorted(dict.fromkeys(card["id"] for card in cards), key=lambda name: name != self.spec.model)
        if names:
            return names
        if self.spec.model:
            return [self.spec.model]
        raise Unreachable(
            f"The engine at {self.http.name} lists no model; load one, or name it with --model."
        )

    def endpoints(self) -> list[str]:
        """Asked once for each run of the engine: a probe is a failed request in its log."""
        if self._endpoints is None:
            self._endpoints = self.named_endpoints() or self.probe_endpoints()
        return self._endpoints

    def forget(self) -> None:
        """The engine was away, and may be back with other flags."""
        self._endpoints = None

    def probe_endpoints(self) -> list[str]:
        paths = nested(self.optional("/openapi.json").object(), "paths")
        listed = [route for route in ENDPOINTS if route in paths]
        return listed or [
            CHAT,
            COMPLETIONS,
            EMBEDDINGS,
            *filter(self.has_route, (RESPONSES, MESSAGES, COUNT_TOKENS)),
        ]

    def named_endpoints(self) -> list[str]:
        names = [name.strip() for name in self.spec.labels.get("endpoints", "").split(",") if name]
        if unknown := [name for name in names if name not in ENDPOINT_NAMES]:
            raise SetupError(
                f"The label endpoints names {unknown[0]!r}; choose from {', '.join(ENDPOINT_NAMES)}."
            )
        return [ENDPOINT_NAMES[name] for name in names]

    def optional(self, route: str) -> Reply:
        """GET a route that a server may lack, and may then mishandle."""
        try:
            return self.http.get(route)
        except Fault:
            return Reply(404, b"")

    def has_route(self, route: str) -> bool:
        """An empty body costs nothing, and only a server that has the route complains of it."""
        try:
            reply = self.http.ask("POST", route, {}, PROBE_TIMEOUT)
        except Fault:
            return False
        error = failures.error_object(reply.body.decode(errors="replace"))
        return reply.status in (400, 422) or (reply.status == 404 and "model" in error["message"].lower())

    def require(self, reply: Reply, route: str) -> Reply:
        """Raise unless a control route answered with success."""
        if 200 <= reply.status < 300:
            return reply
        text = self.http.scrub(reply.body.decode(errors="replace"))
        if reply.status in (401, 403):
            raise failures.from_status(reply.status, text, route)
        reason = failures.error_object(text)["message"][:200] or "no reason given"
        if reply.status == 503:
            raise Unreachable(f"The engine at {self.http.name} is loading or not ready: {reason}")
        raise Fault(f"The engine at {self.http.name} answered {route} with HTTP {reply.status}: {reason}")

    def health(self) -> None:
        route = "/" + (self.spec.health_endpoint or self.health_route).lstrip("/")
        reply = self.http.get(route, HEALTH_TIMEOUT)
        # A service without a health route shows life by any considered answer.
        if self.spec.health_endpoint or route != "/v1/models" or reply.status not in (404, 405, 429, 501):
            self.require(reply, route)

    def load(self, rank: int | None) -> EngineLoad | None:
        return None

    def flush(self) -> None:
        raise EngineError("An OpenAI-style service has no route that empties its cache.")

    def continuation(self, call: Call) -> Continuation | None:
        return "text" if resume.can_continue(call, self._chat_style) else None

    def prefill(self, call: Call) -> Json:
        raise Fault(f"An engine of kind {self.kind} cannot run the prefill leg of a split job.")

    def request_body(self, call: Call) -> Json:
        """What is sent for `call`. The client's body is never changed in place."""
        return resume.continued_body(call, self._chat_style) if call.resume else call.body

    def request_headers(self, call: Call) -> dict[str, str]:
        headers = {name.lower(): value for name, value in call.headers.items()}
        headers["x-request-id"] = call.id
        if call.endpoint in (MESSAGES, COUNT_TOKENS):
            headers.setdefault("anthropic-version", "2023-06-01")
            if self.http.api_key:
                headers["x-api-key"] = self.http.api_key
        return headers

    def run(self, call: Call) -> Generator[Output, None, None]:
        return self.exchange(call.endpoint, self.request_body(call), self.request_headers(call))

    @contextmanager
    def post(self, route: str, body: Json, headers: dict[str, str]) -> Iterator[Response]:
        with self.http.open("POST", route, body, headers) as response:
            if response.status != 200:
                text = self.http.scrub(read_all(response).decode(errors="replace"))
                raise self.failure(response.status, text, route, response.headers)
            yield response

    def exchange(self, route: str, body: Json, headers: dict[str, str]) -> Generator[Output, None, None]:
        """POST a body, and yield the events or the whole answer that comes back."""
        with self.post(route, body, headers) as response:
            if "event-stream" in response.headers.get("content-type", ""):
                for event, raw in read_events(response.read):
                    if raw == b"[DONE]":
                        return response.finish(LAST_BYTES_WAIT)
                    if raw:
                        yield Output(self.checked(raw, route, event), False, event)
                    if event in LAST_EVENTS:
                        return response.finish(LAST_BYTES_WAIT)
                return None
            raw = read_all(response)
        if raw.lstrip().startswith((b"data:", b"event:")):  # a stream under the wrong content type
            blocks = iter([raw])
            for event, data in read_events(lambda: next(blocks, b"")):
                if data and data != b"[DONE]":
                    yield Output(self.checked(data, route, event), False, event)
        else:
            yield Output(self.checked(raw, route, None), whole=True)
        return None

    def answer(self, route: str, body: Json, headers: dict[str, str]) -> Json:
        """The reply to a request that does not stream."""
        with closing(self.exchange(route, body, headers)) as outputs:
            for output in outputs:
                return output.data
        raise Died(f"The engine at {self.http.name} closed the connection without an answer.")

    def failure(self, status: int, text: str, route: str, headers: Mapping[str, str]) -> EngineError:
        return failures.from_status(status, text, route, headers)

    def checked(self, raw: bytes, route: str, event: str | None) -> Json:
        """An event or an answer, unless it reports a failure."""
        try:
            data: Json = _decode(raw)
        except (ValueError, RecursionError):
            data = {} if event == "error" else _decode_leniently(raw)
        choices = data.get("choices")
        if (
            data.get("error")
            or event == "error"
            or (not choices and (data.get("type") in ERROR_EVENTS or data.get("object") == "error"))
        ):
            raise failures.from_event(self.http.scrub(raw.decode(errors="replace")), route)
        if choices:
            try:
                for choice in choices:
                    if choice.get("finish_reason") in BROKEN_FINISHES:
                        raise Fault(f"The engine gave the request up ({choice['finish_reason']}).")
            except (AttributeError, TypeError):
                raise Fault("The engine sent choices that are not a list of objects.") from None
        return data

    def close(self) -> None:
        self.http.close()


def _decode_leniently(raw: bytes) -> Json:
    """Servers do send -Infinity as a logprob, and half a character as a token."""
    try:
        loose = json.loads(raw.decode(errors="replace"), parse_constant=lambda _: None)
        return _decode(json.dumps(loose, ensure_ascii=False).encode(errors="replace"))
    except (ValueError, RecursionError):
        raise Fault("The engine sent something that is not a JSON object.") from None
