"""Sentence embeddings, pooled and normalised as the model's sentence-transformers files say."""

import json
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tasks.engine import EMBEDDINGS, Json
from tasks.runtime.errors import Refusal, SetupError
from workers.builtin.architectures import labels
from workers.builtin.params import MOST_INPUTS, Embedding, invalid, parse
from workers.builtin.prompts import Prompter
from workers.builtin.server import EngineRequest
from workers.builtin.settings import BuiltinSettings
from workers.engines import chunks

# By their names in a pooling file's flags, in the order in which sentence-transformers joins them.
_POOLINGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_BATCH_TOKENS = 4096


@dataclass(frozen=True)
class Pooling:
    poolings: list[str]
    normalize: bool
    lower_case: bool
    context: int | None


def read_recipe(model: str, folder: Path) -> Pooling:
    def read(name: str) -> Any:
        return json.loads((folder / name).read_bytes()) if (folder / name).is_file() else {}

    modules = read("modules.json")
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise SetupError(
            f"{model} is made of {', '.join(kinds)}, and the built-in engine runs only Transformer, Pooling"
            " and Normalize: serve it with --engine."
        )
    if read("config_sentence_transformers.json").get("default_prompt_name"):
        raise SetupError(
            f"{model} needs a default prompt, which the built-in engine does not add: use --engine."
        )
    pooling = read(f"{modules[1]['path']}/config.json")
    named = pooling.get("pooling_mode") or [
        name for flag, name in _POOLINGS.items() if pooling.get(f"pooling_mode_{flag}")
    ]
    poolings = [named] if isinstance(named, str) else named
    if not poolings or not set(poolings) <= set(_POOLINGS.values()):
        raise SetupError(f"{model} names no kind of pooling that the built-in engine knows.")
    limits = read("sentence_bert_config.json")
    return Pooling(poolings, len(kinds) == 3, bool(limits.get("do_lower_case")), limits.get("max_seq_length"))


class EmbeddingService:
    def __init__(
        self,
        model: str,
        weights: str,
        network: Any,
        tokenizer: Any,
        recipe: Pooling,
        settings: BuiltinSettings,
        slots: int,
    ) -> None:
        self._model, self._weights, self._network = model, weights, network
        self._recipe, self._slots = recipe, slots
        positions = getattr(network.config, "max_position_embeddings", None)
        limits = (recipe.context or tokenizer.model_max_length, positions, settings.max_context)
        self._context = min(limit for limit in limits if limit)
        self._prompter = Prompter(tokenizer, network.config.vocab_size, self._context)
        self._padding = tokenizer.pad_token_id or 0
        self._dimensions = network.config.hidden_size * len(recipe.poolings)
        self._batch_tokens = settings.batch_tokens or _BATCH_TOKENS
        self._computing = threading.Lock()
        self._requests: set[int] = set()
        self._steps = 0
        self._broken = threading.Event()

    def describe(self) -> Json:
        own = {"is_generation": "false", "max_context_length": str(self._context)}
        return {
            "endpoints": [EMBEDDINGS],
            "slots": self._slots,
            "weights": self._weights,
            "labels": labels(self._model, self._network) | own,
        }

    def work(self) -> None:
        """Requests compute in their own threads, so this only waits for a fault."""
        self._broken.wait()

    def load(self) -> Json:
        return {"running": len(self._requests), "waiting": 0, "steps": self._steps}

    def flush(self) -> None:
        """There is no prefix cache to empty."""

    def answer(self, request: EngineRequest) -> Json:
        if request.path != EMBEDDINGS:
            raise Refusal(
                404, "not_found", f"{self._model} is an embedding model, and serves only {EMBEDDINGS}."
            )
        params = parse(Embedding, request.body)
        if params.dimensions not in (None, self._dimensions):
            raise invalid("dimensions", f"must be {self._dimensions} for this model", "unsupported_parameter")
        given: list[Any] = [params.input] if isinstance(params.input, str) else params.input
        if "" in given:
            raise invalid("input", "has an empty text")
        if self._recipe.lower_case:
            given = [item.lower() if isinstance(item, str) else item for item in given]
        cut_to = self._context if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens
        if cut_to is not None and cut_to <= (least := self._prompter.special_tokens):
            raise invalid("truncate_prompt_tokens", f"must be -1, or more than {least} for this model")
        inputs = self._prompter.texts("input", given, MOST_INPUTS, cut_to)

        data: list[Json] = [{}] * len(inputs)
        self._requests.add(id(request))
        try:
            for batch in self._batches(inputs):
                with self._computing:
                    request.check_client()
                    vectors = self._embed([inputs[index] for index in batch])
                    self._steps += 1
                for index, vector in zip(batch, vectors, strict=True):
                    data[index] = chunks.embedding(index, vector.tolist(), request.body, many=False)
        except RuntimeError:  # torch's; the device may be unusable from here on
            self._broken.set()
            raise
        finally:
            self._requests.remove(id(request))
        return chunks.embeddings(self._model, data, sum(map(len, inputs)))

    def _batches(self, inputs: list[list[int]]) -> Iterator[list[int]]:
        """Longest first, so that a batch has little padding."""
        order = sorted(range(len(inputs)), key=lambda index: -len(inputs[index]))
        while order:
            count = max(1, self._batch_tokens // len(inputs[order[0]]))
            yield order[:count]
            order = order[count:]

    def _embed(self, inputs: list[list[int]]) -> torch.Tensor:
        device, longest = self._network.device, len(inputs[0])
        tokens = torch.tensor(
            [each + [self._padding] * (longest - len(each)) for each in inputs], device=device
        )
        lengths = torch.tensor([len(each) for each in inputs], device=device)
        mask = (torch.arange(longest, device=device) < lengths[:, None]).long()
        with torch.inference_mode():
            states = self._network(input_ids=tokens, attention_mask=mask).last_hidden_state.float()
            vectors = torch.cat(
                [_pool(name, states, mask[:, :, None]) for name in self._recipe.poolings], dim=1
            )
            return (torch.nn.functional.normalize(vectors) if self._recipe.normalize else vectors).cpu()


def _pool(name: str, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """`states` is (text, token, width) and `mask` is (text, token, 1), with the padding on the right."""
    if name == "cls":
        return states[:, 0]
    if name == "lasttoken":
        return states[torch.arange(len(states)), mask.sum((1, 2)) - 1]
    if name == "max":
        return states.masked_fill(mask == 0, -torch.inf).amax(1)
    weights = mask.cumsum(1) * mask if name == "weightedmean" else mask
    total = weights.sum(1)
    return (states * weights).sum(1) / (total.sqrt() if name == "mean_sqrt_len_tokens" else total)
