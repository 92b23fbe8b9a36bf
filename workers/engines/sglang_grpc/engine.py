"""The adapter for `grpc://` engines."""

import time
import zipfile
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import gevent.monkey
import grpc
from google.protobuf.json_format import MessageToDict
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from tasks.engine import (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    Busy,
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
    Outputs,
    Rejected,
    Unreachable,
)
from tasks.runtime.errors import SetupError
from workers.engines import chunks, continuation, counts, failures, sglang_info
from workers.engines.sglang_grpc import request
from workers.engines.sglang_grpc.answer import AnswerDecoder
from workers.engines.sglang_grpc.tokenizer import MAX_FILE, ChatTokenizer, named_files, zipped_files
from workers.engines.transport import CONTROL_TIMEOUT, HEALTH_TIMEOUT, MAX_BODY, parse_json

CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", MAX_BODY),
    ("grpc.max_send_message_length", MAX_BODY),
    # By default the wait grows to two minutes, and an engine that is back would stand idle.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.use_local_subchannel_pool", 1),
]


@cache
def _join_gevent() -> None:
    if gevent.monkey.is_module_patched("socket"):
        from grpc.experimental.gevent import init_gevent

        init_gevent()


class GrpcEngine:
    def __init__(self, spec: EngineSpec) -> None:
        try:
            parts = urlsplit(spec.url)
            self._host, port = parts.hostname or "", parts.port
        except ValueError:
            port = None
        if not port or not self._host:
            raise SetupError("A gRPC engine's URL must be grpc://HOST:PORT.")
        _join_gevent()
        self.spec = spec
        self._name = parts.netloc.rpartition("@")[2]
        self._channel = grpc.insecure_channel(self._name, CHANNEL_OPTIONS)
        self._stub = SglangSchedulerStub(self._channel)
        self._metadata = [("authorization", f"Bearer {spec.api_key}")] if spec.api_key else []
        self._tokenizer: ChatTokenizer | None = None
        self._tokenizer_of: object = None
        self._defaults: Json = {}

    def discover(self) -> Discovery:
        model = _fields(self._ask(self._stub.GetModelInfo, pb.GetModelInfoRequest()))
        server = self._ask(self._stub.GetServerInfo, pb.GetServerInfoRequest())
        info = MessageToDict(server.server_args) | MessageToDict(server.scheduler_info) | model
        info["version"] = server.sglang_version
        info["max_total_num_tokens"] = server.max_total_num_tokens or info.get("max_total_num_tokens")

        source = (model["model_path"], model["tokenizer_path"])
        if self._tokenizer is None or source != self._tokenizer_of:
            self._tokenizer, self._tokenizer_of = self._load_tokenizer(source[1] or source[0]), source
        self._defaults = {}
        for name in ("default_sampling_params_json", "preferred_sampling_params"):
            if isinstance(found := parse_json(model.get(name, "").encode()), dict):
                self._defaults |= found
        text_routes = [CHAT, COMPLETIONS] if self._tokenizer.has_template else [COMPLETIONS]
        endpoints = text_routes if model["is_generation"] else [EMBEDDINGS]
        name = model["served_model_name"] or model["model_path"]
        return sglang_info.describe(self.spec, self._host, info, [name], endpoints)

    def _load_tokenizer(self, engines_path: str) -> ChatTokenizer:
        """The operator's, else the files that the engine sends, else the path that it names."""
        source = self.spec.tokenizer_path
        if not source:
            archive = bytearray()
            stream = self._stub.GetTokenizer(
                common.GetTokenizerRequest(), timeout=120, metadata=self._metadata
            )
            try:
                with suppress(grpc.RpcError, zipfile.BadZipFile):
                    for chunk in stream:
                        archive += chunk.data
                        if len(archive) > MAX_FILE:
                            break
                    files = zipped_files(bytes(archive))
                    return ChatTokenizer(files, "The engine's tokenizer", self.spec.chat_template)
            finally:
                stream.cancel()
            self.health()  # an engine that went away meanwhile is no mistake in the set-up
        source = source or engines_path
        return ChatTokenizer(named_files(source), source, self.spec.chat_template)

    def changed(self) -> bool:
        return False  # it has one model, and takes far longer to restart than a reading of its load

    def health(self) -> None:
        reply = self._ask(self._stub.HealthCheck, pb.HealthCheckRequest(), HEALTH_TIMEOUT)
        if not reply.healthy:
            raise Unreachable(f"The engine at {self._name} is loading or not ready: {reply.message}")

    def load(self, rank: int | None) -> EngineLoad | None:
        reply = self._ask(self._stub.GetLoads, pb.GetLoadsRequest(include=["core"]))
        return sglang_info.summed_load([_fields(load) for load in reply.loads], rank)

    def flush(self) -> None:
        reply = self._ask(self._stub.FlushCache, common.FlushCacheRequest())
        if not reply.success:
            raise EngineError(f"SGLang kept its cache: {reply.message}")

    def continuation(self, call: Call) -> Continuation | None:
        assert call.resume
        resume = call.resume
        # Reasoning came from a parser over HTTP. Here its rest would be content, with a closing tag.
        if resume.reasoning or not continuation.can_be_prompt(call):
            return None
        try:
            prompt = request.prompt_ids(call, tokenizer := self._ready_tokenizer(call))
        except Rejected:  # the request has a field that only HTTP takes
            return None
        if resume.token_ids is not None:
            return Continuation("ids", call.body, exact=True)
        # Some tokenizers put a space before every text.
        written = map(tokenizer.decoder(prompt, False), tokenizer.encode(resume.text, special=False))
        return Continuation("text", call.body) if "".join(written) == resume.text else None

    def default_limit(self, call: Call) -> int | None:
        return request.token_limit(call)

    def count_prompt(self, call: Call) -> int | None:
        return counts.count_chat(call, lambda _: request.prompt_ids(call, self._ready_tokenizer(call)))

    def run(self, call: Call) -> Outputs:
        if call.endpoint == EMBEDDINGS:
            return self._embed(call)
        return self._answer(call) if call.body.get("stream") else chunks.gathered(self._answer(call))

    def prefill(self, call: Call) -> Json:
        prompt, made, message = self._prepare(call)
        message.sampling_params.max_new_tokens = 1
        with closing(self._generate(message)) as replies:
            if not any(reply.HasField("complete") for reply in replies):
                raise Died(f"The engine at {self._name} ended the prefill without an answer.")
        return {"prompt_tokens": len(prompt) + len(made)}

    def close(self) -> None:
        self._channel.close()

    def _ready_tokenizer(self, call: Call) -> ChatTokenizer:
        request.check_fields(call)
        if self._tokenizer is None:
            raise Unreachable(f"The engine at {self._name} has not answered yet.")
        return self._tokenizer

    def _prepare(self, call: Call) -> tuple[list[int], list[int], Any]:
        """The prompt's ids, the ids of the answer so far, and the request."""
        tokenizer = self._ready_tokenizer(call)
        prompt, made = request.prompt_ids(call, tokenizer), []
        if call.resume and call.resume.token_ids is not None:
            made = call.resume.token_ids
        elif call.resume:
            prompt += tokenizer.encode(call.resume.text, special=False)
        limit = request.token_limit(call)
        try:
            sampling = pb.SamplingParams(
                **request.sampling(call.body, self._defaults, len(made)),
                max_new_tokens=None if limit is None else max(limit - len(made), 1),
            )
        except (TypeError, ValueError, OverflowError) as error:
            raise Rejected(400, f"A sampling parameter is out of range: {error}") from None
        message = pb.GenerateRequest(
            request_id=call.id,
            tokenized=pb.TokenizedInput(input_ids=prompt + made),
            sampling_params=sampling,
            logprob_start_len=-1,
            data_parallel_rank=call.rank,
            log_metrics=True,
            stream=True,
        )
        if call.leg:
            meeting = message.disaggregated_params
            meeting.bootstrap_host = call.leg.prefill_contact["host"]
            meeting.bootstrap_port = call.leg.prefill_contact["port"]
            meeting.bootstrap_room = sglang_info.room(call.leg, 31)
        return prompt, made, message

    def _answer(self, call: Call) -> Outputs:
        prompt, made, message = self._prepare(call)
        decode = self._ready_tokenizer(call).decoder(
            prompt, call.body.get("skip_special_tokens") is not False
        )
        answer = AnswerDecoder(decode, request.stop_strings(call.body))
        if made and call.resume:
            answer.replay(made, call.resume.text)
        writer = chunks.ChunkWriter(call, int(time.time()))
        limit, cached = request.token_limit(call), 0
        # The attempt before may have made the last token and ended before its finish.
        finish = "stop" if answer.stopped else "length" if limit and len(made) >= limit else None
        if finish is None:
            with closing(self._generate(message)) as replies:
                for reply in replies:
                    if reply.HasField("complete"):
                        finish = reply.complete.finish_reason
                        continue
                    cached = reply.chunk.cached_tokens
                    answer.add(reply.chunk.token_ids)
                    if answer.stopped:
                        finish = "stop"
                        break
                    if piece := answer.take():
                        yield Output(writer.text(piece[0]), token_ids=piece[1], prompt_tokens=len(prompt))
        if finish:
            if piece := answer.take(last=True):
                yield Output(writer.text(piece[0]), token_ids=piece[1])
            yield Output(writer.finish(finish), token_ids=[])
            # Its requests have no field for a salt, so a hit may be on another key's prompt.
            shown = not call.salt or self.spec.labels.get("cache") == "shared"
            usage = writer.usage(len(prompt), answer.tokens, min(cached, len(prompt)) if shown else 0)
            yield Output(usage, token_ids=[])

    def _generate(self, message: Any) -> Generator[Any, None, None]:
        stream = self._stub.Generate(message, metadata=self._metadata)
        unfinished = True
        try:
            with self._translated():
                for reply in stream:
                    if reply.HasField("complete"):
                        unfinished = False
                        if reply.complete.finish_reason == "abort":
                            raise Fault("The engine gave the request up (abort).")
                    yield reply
        finally:
            stream.cancel()
            if unfinished:
                with suppress(ValueError):  # the channel is closed
                    abort = pb.AbortRequest(request_id=message.request_id, reason="cancelled")
                    sent = self._stub.Abort.future(abort, timeout=CONTROL_TIMEOUT, metadata=self._metadata)
                    # A future that nobody holds cancels itself.
                    sent.add_done_callback(lambda _: sent)

    def _embed(self, call: Call) -> Outputs:
        inputs = request.input_ids(call.body, "input", self._ready_tokenizer(call))
        data: list[Json] = []
        for index, ids in enumerate(inputs):
            message = pb.EmbedRequest(
                request_id=f"{call.id}-{index:06}",
                tokenized=pb.TokenizedInput(input_ids=ids),
                data_parallel_rank=call.rank,
            )
            vector = list(self._ask(self._stub.Embed, message, None).embedding)
            data.append(chunks.embedding(index, vector, call.body, many=len(inputs) > chunks.MANY_VECTORS))
        yield Output(chunks.embeddings(call.body.get("model"), data, sum(map(len, inputs))), whole=True)

    def _ask(self, method: Any, message: Any, timeout: float | None = CONTROL_TIMEOUT) -> Any:
        # Unlike a plain call, a future can be left when the greenlet is killed.
        future = method.future(message, timeout=timeout, metadata=self._metadata)
        try:
            with self._translated():
                return future.result()
        finally:
            future.cancel()

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            code, text = error.code().name, str(error.details())[: failures.MAX_MESSAGE]
            text = text.replace(self.spec.api_key, "[hidden]") if self.spec.api_key else text
            if code in ("INVALID_ARGUMENT", "OUT_OF_RANGE"):
                raise Rejected(400, text) from None
            if code == "RESOURCE_EXHAUSTED" or failures.QUEUE_FULL.search(text):
                raise Busy(f"The engine is busy: {text}") from None
            if code == "UNAVAILABLE" and "failed to connect" in text:
                raise Unreachable(f"Cannot reach the engine at {self._name}.") from None
            if code == "UNAVAILABLE":
                raise Died(f"The connection to the engine at {self._name} broke: {text}") from None
            raise Fault(f"The engine at {self._name} failed ({code}): {text}") from None


def _fields(message: Any) -> Json:
    found: Json = MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
    return found
