"""Which device and number type to compute with, and how much memory the KV cache may take."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

import torch

from tasks.runtime.errors import SetupError

_MOST_HOST_KV = 4 << 30


def cores() -> int:
    """torch counts physical cores, which may be more than this process is allowed."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, int(torch.get_num_threads()))


def choose_device(name: str) -> torch.device:
    gpus, mps = torch.cuda.device_count(), torch.backends.mps.is_available()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    if not (match := re.fullmatch(r"cpu|mps|cuda(?::(\d+))?", name)):
        raise SetupError(f"--device must be auto, cpu, mps, cuda or cuda:N, not {name!r}.")
    if (name == "mps" and not mps) or (name.startswith("cuda") and int(match[1] or 0) >= gpus):
        raise SetupError(f"torch {torch.__version__} finds no device {name} on this machine.")
    return torch.device(name)


def choose_dtype(name: str, device: torch.device, config: Any) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cpu":
        return torch.float32
    if config.dtype == torch.float16:
        return torch.float16
    if device.type == "mps" or torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float32 if config.model_type.startswith("gemma") else torch.float16  # Gemma overflows it


def kv_memory(device: torch.device) -> int:
    """The default budget, taken once the weights are loaded. The rest is left for activations."""
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0] * 0.7)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            memory = min(memory, int(Path(limit).read_text()))
    return min(memory // 8, _MOST_HOST_KV)
