"""Computed prompts as a safetensors file: `kv.N` and `logits.N` for the choice with index N."""

import hashlib
import json
from typing import IO

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from workers.builtin.sequence import Prefilled
from workers.builtin.transfer import failure

FORMAT = "1"


def pack(weights: str, prompts: dict[int, list[int]], results: list[Prefilled]) -> bytes:
    tensors = {f"kv.{result.index}": result.kv for result in results}
    tensors |= {f"logits.{result.index}": result.logits for result in results}
    metadata = {"format": FORMAT, "weights": weights, "prompts": _digest(prompts)}
    metadata |= {f"cached.{result.index}": str(result.cached) for result in results}
    return bytes(save(tensors, metadata))


def unpack(
    file: IO[bytes], weights: str, prompts: dict[int, list[int]], cache: torch.Tensor, vocabulary_size: int
) -> list[Prefilled]:
    """The tensors are mapped, not copied, and keep the file's memory alive until they are dropped."""
    try:
        with safe_open(f"/dev/fd/{file.fileno()}", framework="pt") as tensors:
            metadata = tensors.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise failure(
                    f"it has format {metadata.get('format')}, and this engine reads format {FORMAT}"
                )
            if metadata["weights"] != weights:
                raise failure(f"it was computed with {metadata['weights']}, and this engine has {weights}")
            if metadata["prompts"] != _digest(prompts):
                raise failure("it was computed for another prompt")
            results = [
                Prefilled(
                    index,
                    tensors.get_tensor(f"kv.{index}"),
                    tensors.get_tensor(f"logits.{index}"),
                    int(metadata[f"cached.{index}"]),
                )
                for index in prompts
            ]
    except (SafetensorError, KeyError, ValueError) as error:
        raise failure(f"it is damaged ({error})") from None
    for result in results:
        shape = (len(cache), len(prompts[result.index]), *cache.shape[2:])
        if (result.kv.shape, result.kv.dtype, result.logits.shape) != (
            shape,
            cache.dtype,
            (vocabulary_size,),
        ):
            raise failure("its tensors do not fit this model")
    return results


def _digest(prompts: dict[int, list[int]]) -> str:
    return hashlib.sha256(json.dumps(prompts).encode()).hexdigest()
