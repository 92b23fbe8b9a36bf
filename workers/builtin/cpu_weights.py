"""Faster float32 on an x86 CPU, with the same weights.

Decoding is bound by reading the weights, and most were saved in 16 bits. FBGEMM, a part of torch, keeps
a matrix in float16 and multiplies in float32. A layer is packed only if that changes none of its weights.
"""

import math
from typing import Any

import torch

_FLOAT16_EXPONENT = 15


class _PackedLinear(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, scale: float) -> None:
        super().__init__()
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight, None if bias is None else bias * scale)
        self._multiply = torch.ops.quantized.linear_dynamic_fp16.default
        self._unscale = torch.tensor(1 / scale)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return self._multiply(states, self._packed).mul_(self._unscale)


def pack_linears(network: Any) -> int:
    """Returns how many layers were packed."""
    if not (
        (network.device.type, network.dtype) == ("cpu", torch.float32)
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and torch.backends.quantized.engine in ("x86", "fbgemm")
        and hasattr(torch.ops.quantized, "linear_dynamic_fp16")
    ):
        return 0
    packed = 0
    for name in [name for name, module in network.named_modules() if type(module) is torch.nn.Linear]:
        layer = network.get_submodule(name)
        weight, bias = layer.weight.detach(), None if layer.bias is None else layer.bias.detach()
        # A power of two rounds nothing, and lifts bfloat16's smallest values into float16's range.
        scale = 2.0 ** (_FLOAT16_EXPONENT - math.frexp(max(map(abs, weight.aminmax())))[1])
        weight = weight * scale
        if torch.equal(weight.half().float(), weight):
            network.set_submodule(name, _PackedLinear(weight, bias, scale))
            packed += 1
    return packed
