"""A stand-in for SGLang's gRPC scheduler, after smg-grpc-servicer 0.14. A token is one byte.

It listens on --grpc-port; the control routes stay on --port.
"""

import asyncio
import io
import json
import os
import zipfile
from types import SimpleNamespace

import grpc
from google.protobuf.json_format import MessageToDict
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated import sglang_scheduler_pb2_grpc as service
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.sim import text
from tests.sim.http import Refuse
from tests.sim.model import Break, Job
from tests.sim.sglang import Sglang

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
CODES = {400: grpc.StatusCode.INVALID_ARGUMENT, 503: grpc.StatusCode.UNAVAILABLE}


def byte_tokenizer():
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


class Scheduler(Sglang, service.SglangSchedulerServicer):
    async def started(self):
        await super().started()
        self.tokenizer = byte_tokenizer()
        self.server = grpc.aio.server()
        service.add_SglangSchedulerServicer_to_server(self, self.server)
        self.options.grpc_port = self.server.add_insecure_port(
            f"{self.options.host}:{self.options.grpc_port}"
        )
        await self.server.start()

    async def GetModelInfo(self, request, context):
        info = self.model_info(None)
        return pb.GetModelInfoResponse(**info, max_context_length=self.options.context, vocab_size=256)

    async def GetServerInfo(self, request, context):
        reply = pb.GetServerInfoResponse(sglang_version="1.0.1", max_total_num_tokens=self.kv_tokens)
        reply.server_args.update({k: v for k, v in self.server_info(None).items() if k != "internal_states"})
        return reply

    async def GetTokenizer(self, request, context):
        with zipfile.ZipFile(archive := io.BytesIO(), "w") as bundle:
            bundle.writestr("tokenizer.json", self.tokenizer.to_str())
            bundle.writestr("tokenizer_config.json", json.dumps({"chat_template": TEMPLATE}))
        for part in (archive.getvalue()[:1000], archive.getvalue()[1000:]):
            yield common.GetTokenizerChunk(data=part)

    async def HealthCheck(self, request, context):
        return pb.HealthCheckResponse(healthy=self.options.health_status == 200)

    async def GetLoads(self, request, context):
        loads, known = self.loads(None)["loads"], pb.SchedulerLoad.DESCRIPTOR.fields_by_name
        return pb.GetLoadsResponse(loads=[{k: v for k, v in load.items() if k in known} for load in loads])

    async def FlushCache(self, request, context):
        if not self.model.live:
            self.model.flush()
        return common.FlushCacheResponse(success=not self.model.live)

    async def Abort(self, request, context):
        self.abort(SimpleNamespace(json=lambda: {"rid": request.request_id}))
        return pb.AbortResponse(success=True)

    async def Embed(self, request, context):
        ids = list(request.tokenized.input_ids)
        return pb.EmbedResponse(embedding=text.embedding(self.tokenizer.decode(ids)), prompt_tokens=len(ids))

    async def Generate(self, request, context):
        body = MessageToDict(request, preserving_proto_field_name=True)
        body |= body.get("disaggregated_params", {}) | {"rid": request.request_id}
        prompt = self.tokenizer.decode(list(request.tokenized.input_ids))
        record = self.model.record(SimpleNamespace(path="Generate", headers={}), body | {"prompt": prompt})
        record["rank"] = body.get("data_parallel_rank")
        subject = prompt.rpartition("<user>")[2].replace("<assistant>", "")
        limit = 1 if self.options.role == "prefill" else request.sampling_params.max_new_tokens or None
        form = SimpleNamespace(body=body, job=Job(record, prompt.split(), subject, limit))
        self.model.script(form.job)
        model, made, finish = self.model, [], "stop"
        try:
            async with model.slot(form.job):
                await self.transfer(form)
                await model.prefill(form.job)
                async for _, piece in model.generate(form.job):
                    for token in self.tokenizer.encode(piece).ids[: limit and limit - len(made)]:
                        made.append(token)
                        yield pb.GenerateResponse(chunk=pb.GenerateStreamChunk(token_ids=[token]))
                    if len(made) == limit:
                        finish = "length"
                        break
            self.offer(form)
        except Refuse as refusal:
            await context.abort(grpc.StatusCode.INTERNAL, refusal.message)
        except Break as broken:
            fault, finish = broken.fault, "abort"
            if fault["fault"] == "exit":
                await asyncio.sleep(0.05)  # lets gRPC write what it has been given
                os._exit(1)
            if fault["fault"] != "abort":
                code = CODES.get(fault.get("status"), grpc.StatusCode.INTERNAL)
                await context.abort(code, fault.get("message", "A scripted failure."))
        yield pb.GenerateResponse(complete=pb.GenerateComplete(output_ids=made, finish_reason=finish))
