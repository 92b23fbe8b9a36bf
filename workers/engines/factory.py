"""From what the operator gave to an Engine."""

from dataclasses import replace
from typing import Any

from tasks.engine import Discovery, Engine, EngineError, EngineSpec
from tasks.runtime.errors import SetupError
from workers.engines.llamacpp import LlamaCppEngine
from workers.engines.ollama import OllamaEngine
from workers.engines.openai import OpenAIEngine
from workers.engines.process import EngineProcess, start_command
from workers.engines.sglang import SglangEngine
from workers.engines.vllm import VllmEngine

ADAPTERS: dict[str, type[OpenAIEngine]] = {
    adapter.kind: adapter
    for adapter in (VllmEngine, SglangEngine, LlamaCppEngine, OllamaEngine, OpenAIEngine)
}
# What engines put in `owned_by`.
OWNERS = {"vllm": "vllm", "vllm-frontend-rs": "vllm", "sglang": "sglang", "llamacpp": "llamacpp"}


def open_engine(spec: EngineSpec) -> Engine:
    """Does no I/O. Raises SetupError for a spec that can never work."""
    if not spec.url.startswith("grpc://"):
        return DetectedEngine(spec)
    if spec.kind not in (None, "sglang"):
        raise SetupError(f"A grpc:// engine is SGLang's scheduler, so its type cannot be {spec.kind}.")
    try:
        from workers.engines.sglang_grpc.engine import GrpcEngine
    except ImportError as error:
        raise SetupError(
            f"A grpc:// engine needs inferq's grpc extra, and {error.name} is missing."
        ) from None
    return GrpcEngine(spec)


def launch_engine(command: str, spec: EngineSpec) -> Engine:
    """Start `command` with `{port}` filled in, and keep it running until `close()`."""
    process, port = start_command(command)
    try:
        return DetectedEngine(replace(spec, url=f"http://127.0.0.1:{port}"), process)
    except SetupError:
        process.stop()
        raise


def detect(plain: OpenAIEngine) -> str:
    """The kind of engine, from its answers. Raises EngineError while it gives none."""
    owners = [card.get("owned_by") for card in plain.model_cards()]
    # Ollama names the model's publisher as its owner, so it is asked first.
    if (
        "version" in plain.optional("/api/version").object()
        and "models" in plain.optional("/api/tags").object()
    ):
        return "ollama"
    for owner, kind in OWNERS.items():
        if owner in owners:
            return kind
    if not owners and any(
        "model_path" in plain.optional(route).object() for route in ("/model_info", "/get_model_info")
    ):
        return "sglang"
    return "openai"


class DetectedEngine:
    """Hands every call to the adapter for whatever answered the last `discover()`."""

    def __init__(self, spec: EngineSpec, process: EngineProcess | None = None) -> None:
        """`process` is the engine's, if the worker started it."""
        if spec.kind and spec.kind not in ADAPTERS:
            raise SetupError(f"Unknown engine type {spec.kind!r}; choose from {', '.join(ADAPTERS)}.")
        self._spec, self._process = spec, process
        self._adapter = ADAPTERS[spec.kind or "openai"](spec)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter, name)

    def discover(self) -> Discovery:
        if self._process:
            self._process.check()
        adapter = self._adapter
        try:
            kind = self._spec.kind or detect(adapter)
            if kind != adapter.kind:
                adapter = ADAPTERS[kind](self._spec, adapter.http)
            found = adapter.discover()
        except EngineError:
            adapter.forget()
            raise
        self._adapter = adapter
        if self._process:
            self._process.served = True
        return found

    def close(self) -> None:
        self._adapter.close()
        if self._process:
            self._process.stop()
