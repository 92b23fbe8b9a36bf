"""The GPUs that this process may use, as NVML reports them."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any


@cache
def _nvml() -> Any:
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:  # no package, no driver or no permission: all mean no figures
        return None
    return pynvml


def read_gpus() -> list[dict[str, Any]]:
    """`index`, `name`, `memory_total` and `memory_used` in bytes, and `utilization` in percent.

    A figure that the card does not give is None. Without NVML the list is empty.
    """
    nvml = _nvml()
    if nvml is None:
        return []

    def ask(query: Callable[..., Any], *args: Any) -> Any:
        try:
            return query(*args)
        except nvml.NVMLError:
            return None

    cards = [
        ask(nvml.nvmlDeviceGetHandleByIndex, index) for index in range(ask(nvml.nvmlDeviceGetCount) or 0)
    ]
    uuids = [ask(nvml.nvmlDeviceGetUUID, card) or "" if card is not None else "" for card in cards]
    return [
        {
            "index": index,
            "name": ask(nvml.nvmlDeviceGetName, card) or "GPU",
            "memory_total": getattr(memory := ask(nvml.nvmlDeviceGetMemoryInfo, card), "total", None),
            "memory_used": getattr(memory, "used", None),
            "utilization": getattr(ask(nvml.nvmlDeviceGetUtilizationRates, card), "gpu", None),
        }
        for index in visible(os.environ.get("CUDA_VISIBLE_DEVICES"), uuids)
        if (card := cards[index]) is not None
    ]


def visible(setting: str | None, uuids: list[str]) -> list[int]:
    """As CUDA reads CUDA_VISIBLE_DEVICES: indexes or UUID prefixes, up to the first that names no card."""
    if setting is None:
        return list(range(len(uuids)))
    chosen: list[int] = []
    for entry in (part.strip() for part in setting.split(",")):
        found = [
            i
            for i, uuid in enumerate(uuids)
            if entry == str(i) or (entry[:4] == "GPU-" and uuid.startswith(entry))
        ]
        if len(found) != 1 or found[0] in chosen:
            break
        chosen += found
    return chosen
