"""Picking a few gauges out of an engine's Prometheus page, without parsing the rest of it."""

import math
import re

LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


def samples(page: str, name: str) -> list[tuple[dict[str, str], float]]:
    """The labels and the value of each sample of one metric."""
    found = []
    for labels, text in re.findall(rf"\n{re.escape(name)}(\{{.*\}})? (\S+)", f"\n{page}"):
        try:
            value = float(text)
        except ValueError:
            continue
        if math.isfinite(value):
            found.append((dict(LABEL.findall(labels)), value))
    return found


def total(values: list[float]) -> int | None:
    return int(sum(values)) if values else None


def mean(values: list[float]) -> float | None:
    return sum(values) / len(values) if values else None
