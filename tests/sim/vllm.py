"""A stand-in for vLLM with the NIXL connector. The decode engine fetches what the prefill one holds."""

import secrets

from tests.sim import text
from tests.sim.http import Refuse
from tests.sim.peers import DataParallel, fetch


class Vllm(DataParallel):
    owner = "vllm"
    busy = (503, "The engine is overloaded.")

    def own_routes(self):
        self.blocks = {}  # each finished prefill's prompt, until it is fetched
        return {
            "GET /health": self.health,
            "GET /version": lambda request: {"version": "0.35.0"},
            "GET /openapi.json": self.openapi,
            "GET /metrics": self.metrics,
            "POST /reset_prefix_cache": self.reset_cache,
            "POST /sim/kv": self.hand_over,
        }

    def model_path(self):
        return f"/models/{self.models[0]}/{self.options.weights}"

    def metrics(self, request):
        lines = ["# TYPE vllm:num_requests_running gauge"]
        for rank in range(self.options.dp_size):
            running, waiting, tokens = self.rank_load(rank)
            labels = f'engine="{rank}",model_name="{self.models[0]}"'
            blocks = self.kv_tokens // 16 * self.options.dp_size * (4 if self.options.hybrid else 1)
            size = f'kv_cache_size_tokens="{self.kv_tokens if self.options.hybrid else None}"'
            lines += [
                f"vllm:num_requests_running{{{labels}}} {running:.1f}",
                f"vllm:num_requests_waiting{{{labels}}} {waiting:.1f}",
                f'vllm:num_requests_waiting_by_reason{{{labels},reason="capacity"}} {waiting:.1f}',
                f"vllm:kv_cache_usage_perc{{{labels}}} {tokens / self.kv_tokens}",
                f'vllm:cache_config_info{{block_size="16",{size},num_gpu_blocks="{blocks}"}} 1.0',
                f"vllm:generation_tokens_total{{{labels}}} {self.model.counts['tokens']:.1f}",
            ]
        return "\n".join(lines) + "\n"

    def reset_cache(self, request):
        if not self.model.running:
            self.model.flush()
        return {"success": not self.model.running}

    def error(self, status, message):
        kind = {400: "BadRequestError", 404: "NotFoundError"}.get(status, "InternalServerError")
        return {"error": {"message": message, "type": kind, "param": None, "code": status}}

    def check(self, form):
        super().check(form)
        body = form.body
        if body.get("continue_final_message") and body.get("add_generation_prompt", True):
            raise Refuse(400, "Cannot set both `continue_final_message` and `add_generation_prompt` to True.")
        if body.get("stream_options") and not body.get("stream"):
            raise Refuse(400, "Stream options can only be defined when `stream=True`.")
        if form.job.limit and body.get("min_tokens", 0) > form.job.limit:
            raise Refuse(400, "min_tokens must be less than or equal to max_tokens.")
        self.route_to(form, form.job.record["headers"].get("x-data-parallel-rank"))

    async def transfer(self, form):
        params = form.body.get("kv_transfer_params") or {}
        if params.get("do_remote_prefill"):
            held = await fetch(params["remote_host"], params["remote_port"], b"/sim/kv", params)
            if held != form.job.context:
                raise Refuse(500, "The KV cache is of another prompt.")
            form.job.prefilled = True

    def hand_over(self, request):
        held = self.blocks.pop(request.json()["remote_request_id"], None)
        if held is None:
            raise Refuse(404, "The blocks are gone.")
        return held

    def sign(self, form, piece):
        if form.body.get("return_token_ids") and form.body.get("include_reasoning") is not False:
            return {"token_ids": [text.token_id(piece)]}
        return None

    def dress(self, form, data, piece=None):
        if piece is not None and form.body.get("return_token_ids"):
            data["choices"][0]["token_ids"] = [text.token_id(piece)]
        if form.body.get("return_token_ids") and not form.job.record["tokens"]:
            data["prompt_token_ids"] = [text.token_id(word) for word in form.job.context]
        if form.body.get("stream"):
            return self.running_usage(form, data)
        data["kv_transfer_params"] = None
        if (form.body.get("kv_transfer_params") or {}).get("do_remote_decode"):
            self.blocks[name := secrets.token_hex(8)] = form.job.context
            data["kv_transfer_params"] = {
                "do_remote_prefill": True,
                "do_remote_decode": False,
                "remote_block_ids": list(range(1, len(form.job.context) // 16 + 2)),
                "remote_engine_id": f"engine-{self.options.port}",
                "remote_request_id": name,
                "remote_host": self.options.host,
                "remote_port": self.options.port,
                "tp_size": 1,
            }
        return data


class RustVllm(Vllm):
    owner = "vllm-frontend-rs"
    served = ("chat", "completions")

    def own_routes(self):
        return {route: handler for route, handler in super().own_routes().items() if "openapi" not in route}
