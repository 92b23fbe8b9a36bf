"""Reading JSON from an engine or a client, in which anything may be missing or of another shape."""

from typing import Any

import msgspec

from tasks.engine import Json, Pace

# Of an engine for GPUs, and of one that is often run on a CPU.
GPU_PACE, CPU_PACE = Pace(prefill=200.0), Pace(prefill=10.0, decode=1.0)
REASONING_FIELDS = ("reasoning_content", "reasoning")


def text_labels(**found: Any) -> dict[str, str]:
    """Labels are text, and what the engine left empty is left out."""
    return {
        key: value if isinstance(value, str) else msgspec.json.encode(value).decode()
        for key, value in found.items()
        if value not in (None, "", {}, [])
    }


def positive(value: Any) -> int | None:
    """A count. Protobuf's Struct gives every number as a float."""
    return int(value) if type(value) in (int, float) and 1 <= value < 2**63 else None


def objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def nested(data: Json, key: str) -> Json:
    value = data.get(key)
    return value if isinstance(value, dict) else {}


def numbers(rows: list[Json], key: str) -> list[float]:
    return [row[key] for row in rows if type(row.get(key)) in (int, float)]


def each_prompt(given: Any) -> list[Any]:
    """Of a field that holds a text, token ids, or a list of either."""
    return given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]


def stop_strings(stop: Any) -> list[str]:
    """Of a field that holds one, or a list of them."""
    return [each for each in (stop if isinstance(stop, list) else [stop]) if each and isinstance(each, str)]


def without(body: Json, *names: str) -> Json:
    return {name: value for name, value in body.items() if name not in names}
