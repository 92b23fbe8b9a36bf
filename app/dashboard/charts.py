"""The overview's charts, as paths in a 100 by 100 box that the page stretches."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from app.monitoring.formats import count, duration, figure, percent
from app.monitoring.rollups import Series

Format = Callable[[float | None], str]

# Round lengths of time whose halves are round too.
_DURATIONS = (
    0.01,
    0.02,
    0.05,
    0.1,
    0.2,
    0.5,
    1,
    2,
    4,
    10,
    20,
    40,
    60,
    120,
    240,
    600,
    1200,
    3600,
    7200,
    21600,
)


@dataclass(frozen=True)
class ChartLine:
    label: str
    path: str
    area: str
    dots: str
    values: list[str]


@dataclass(frozen=True)
class Chart:
    title: str
    figures: list[tuple[str, str]]  # of the whole span, one for each line
    ticks: tuple[str, str, str]  # from the top
    lines: list[ChartLine]
    tone: str


@dataclass(frozen=True)
class _Kind:
    title: str
    fields: dict[str, str]  # a Point's field -> its label
    show: Format
    least: float  # the axis reaches at least this
    tone: str = ""


_KINDS = (
    _Kind("Requests a second", {"requests": "mean"}, figure, 0.1),
    _Kind("Tokens a second", {"completion_tokens": "out", "prompt_tokens": "in"}, figure, 1),
    _Kind("First token", {"first_token_p50": "p50", "first_token_p99": "p99"}, duration, 0.1),
    _Kind("Errors a second", {"errors": "mean"}, figure, 0.1, "bad"),
    _Kind("Queue depth", {"waiting": "at most"}, count, 2, "queue"),
    _Kind("Oldest wait", {"oldest_wait": "at most"}, duration, 1, "queue"),
    _Kind("Slot use", {"slot_use": "mean"}, percent, 1),
    _Kind("Cache hits", {"cache_hits": "of prompt tokens"}, percent, 1),
)


def draw(series: Series) -> list[Chart]:
    return [_chart(kind, series) for kind in _KINDS]


def _chart(kind: _Kind, series: Series) -> Chart:
    columns = {name: [getattr(point, name) for point in series.points] for name in kind.fields}
    highest = max([kind.least, *(value for column in columns.values() for value in column if value)])
    top = _round_up(highest, kind.show)
    lines = [
        ChartLine(label, *_paths(columns[name], top), [kind.show(value) for value in columns[name]])
        for name, label in kind.fields.items()
    ]
    figures = [(kind.show(getattr(series.overall, name)), label) for name, label in kind.fields.items()]
    tick = figure if kind.show is count else kind.show
    return Chart(kind.title, figures, (tick(top), tick(top / 2), "0"), lines, kind.tone)


def _round_up(value: float, show: Format) -> float:
    if show is duration:
        return next((each for each in _DURATIONS if each >= value), math.ceil(value / 43200) * 43200)
    scale = 10.0 ** math.floor(math.log10(value))
    return next(step * scale for step in (1, 2, 4, 6, 8, 10, 20) if step * scale >= value)


def _paths(values: list[float | None], top: float) -> tuple[str, str, str]:
    """The line and the area under it, both broken where nothing was measured, and its lone points."""
    runs: list[list[tuple[float, float]]] = [[]]
    for place, value in enumerate(values):
        if value is None:
            runs.append([])
        else:
            runs[-1].append((100 * place / (len(values) - 1), 100 - 100 * value / top))
    line = area = dots = ""
    for run in filter(None, runs):
        points = " ".join(f"{x:.2f},{y:.2f}" for x, y in run)
        line += f"M{points}"
        dots += f"M{points}h0.01" if len(run) == 1 else ""
        area += f"M{run[0][0]:.2f},100 {points}V100z"
    return line, area, dots
