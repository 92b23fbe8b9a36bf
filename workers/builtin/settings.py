from dataclasses import dataclass
from typing import Literal

from tasks.runtime.errors import SetupError
from tasks.runtime.settings import setting

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SHORTEST_SECRET = 16
# The field of a request to the engine that holds what the worker asks for, beside what the client does.
ORDERS = "inferq"


@dataclass(frozen=True)
class BuiltinSettings:
    device: str = setting("auto", "Built-in engine: cpu, mps, cuda or cuda:N; auto takes the best there is.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto", "Built-in engine: auto is float32 on a CPU, and half precision on a GPU."
    )
    threads: int | None = setting(None, "Built-in engine: CPU threads; by default all cores.", least=1)
    revision: str | None = setting(None, "Built-in engine: branch, tag or commit of the Hugging Face model.")
    max_context: int | None = setting(
        None, "Built-in engine: most tokens in a prompt and its answer; by default the model's.", least=2
    )
    kv_memory: int | None = setting(
        None, "Built-in engine: bytes of KV cache; by default a share of the device's free memory.", least=1
    )
    block_size: int = setting(16, "Built-in engine: tokens in a block of KV cache.", least=1, most=1024)
    batch_tokens: int | None = setting(
        None, "Built-in engine: most prompt tokens in a step; 256 on a CPU and 2048 on a GPU.", least=1
    )
    start_wait: float = setting(
        30.0, "Built-in engine: seconds after which jobs that it has not started return to the queue."
    )
    prefix_cache: bool = setting(True, "Built-in engine: keep the KV cache of prompts for later ones.")
    kv_port: int | None = setting(
        None, "Port on which a built-in prefill engine hands KV caches to other hosts; 0 is any.", most=65535
    )
    kv_host: str | None = setting(None, "This host's address for --kv-port, as decode workers reach it.")
    kv_secret: str | None = setting(
        None, "Secret that prefill and decode workers share to transfer over TCP."
    )
    kv_ticket_ttl: float = setting(
        60.0, "Seconds that a computed prompt waits for its decode node.", least=0.05
    )

    def __post_init__(self) -> None:
        if self.kv_port is not None and not (self.kv_secret and self.kv_host):
            raise SetupError("--kv-port needs --kv-host, and a --kv-secret that the decode workers have too.")
        if self.kv_secret is not None and len(self.kv_secret) < SHORTEST_SECRET:
            raise SetupError(f"--kv-secret needs at least {SHORTEST_SECRET} characters.")
