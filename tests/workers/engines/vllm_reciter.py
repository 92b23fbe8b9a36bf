"""Takes the place of the model in a real vLLM, so that all the rest of vLLM runs without a GPU.

    vllm serve MODEL --distributed-executor-backend vllm_reciter.Reciter --no-async-scheduling

It recites the last text that its prompt gives as "Recite HEX.", markup and all, and carries on from any true
beginning of it. After a false one it writes LOST. vLLM imports this file, in an environment of its own.
"""

import re
import time
from concurrent.futures import Future

import torch
from transformers import AutoTokenizer
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import ModelRunnerOutput

TURN = re.compile(r"<\|im_start\|>assistant\n|<\uff5cAssistant\uff5c></?think>")  # the second is DeepSeek's
NO_THOUGHT = "<think>\n\n</think>\n"
LOST = " LOST"
UNSCRIPTED = "<think>\nLet me count, then.\n</think>\n\n" + " ".join(map(str, range(300)))
# Where a grammar forbids the script, these bring it to an end.
CLOSERS = ('"', "]", "}", "</tool_call>", "{", "[")
STEP = 0.005  # seconds

# What vLLM asks of a model as it starts. All else is answered with None.
FACTS = {
    "get_supported_tasks": ("generate",),
    "get_supported_kv_cache_layouts": ["LBNHC"],
    "determine_available_memory": 4 << 20,
    "list_loras": set(),
}


class Reciter(Executor):
    def _init_executor(self):
        self.tokenizer = AutoTokenizer.from_pretrained(self.model_config.tokenizer)
        self.closers = [self.tokenizer.eos_token_id, *(self.encode(each)[0] for each in CLOSERS)]
        self.requests = {}  # each one's tokens so far, its tokens to come, and its parameters
        self.due = {}

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        return [FACTS.get(method)]

    def get_kv_cache_layer_configs(self):
        size = self.cache_config.block_size
        spec = AttentionSpec(block_size=size, num_kv_heads=1, head_size=8, dtype=torch.float16)
        return [{"model.layers.0": FullAttentionManager.layer_config(spec)}]

    def compile_or_warm_up_model(self):
        return []

    def check_health(self):
        pass

    def execute_model(self, scheduler_output, non_block=False):
        for name in scheduler_output.finished_req_ids:
            self.requests.pop(name, None)
        cached = scheduler_output.scheduled_cached_reqs
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for new in scheduler_output.scheduled_new_reqs:
            ids = [int(each) for each in new.prefill_token_ids]
            self.requests[new.req_id] = ids, self.rest(ids), new.sampling_params
            computed[new.req_id] = new.num_computed_tokens
        self.due = {
            name: computed[name] + count >= len(self.requests[name][0])
            for name, count in scheduler_output.num_scheduled_tokens.items()
        }
        done = Future()
        done.set_result(None)
        return done if non_block else None

    def sample_tokens(self, grammar_output, non_block=False):
        time.sleep(STEP)
        masks = {}
        if grammar_output:
            names = grammar_output.structured_output_request_ids
            masks = dict(zip(names, grammar_output.grammar_bitmask, strict=False))
        tokens = [[self.next_token(name, masks.get(name))] if due else [] for name, due in self.due.items()]
        return ModelRunnerOutput(req_ids=list(self.due), sampled_token_ids=tokens)

    def next_token(self, name, mask):
        made, rest, params = self.requests[name]
        wanted = [*(params.logit_bias or ()), rest.pop(0) if rest else self.tokenizer.eos_token_id]
        choices = (token for tokens in (wanted, self.closers, range(len(self.tokenizer))) for token in tokens)
        made.append(next(each for each in choices if mask is None or mask[each // 32] >> each % 32 & 1))
        return made[-1]

    def rest(self, ids):
        prompt = self.tokenizer.decode(ids)
        *_, order = [None, *re.finditer(r"Recite ([0-9a-f]+)\.", prompt)]
        script = bytes.fromhex(order[1]).decode() if order else UNSCRIPTED
        turns = TURN.split(prompt[order.end() if order else 0 :])
        begun = turns[-1] if order or len(turns) > 1 else ""
        if begun.startswith(NO_THOUGHT):
            script, begun = script.rpartition("</think>")[2].lstrip("\n"), begun.removeprefix(NO_THOUGHT)
        # A template may have left the reasoning out.
        for whole in (script, script.rpartition("</think>")[2].lstrip("\n")):
            tokens = self.encode(whole)
            for count in range(len(tokens) + 1) if whole.startswith(begun) else ():
                if self.tokenizer.decode(tokens[:count]) == begun:
                    return tokens[count:]
            if whole.startswith(begun):
                return self.encode(whole.removeprefix(begun))
        return self.encode(LOST)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)
