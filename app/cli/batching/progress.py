"""Follows a batch to its end: a bar on a terminal, and elsewhere a line now and then."""

import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from app.cli.client import printable
from tasks.engine import Json

ENDS = ("completed", "failed", "expired", "cancelled")
_POLL_SECONDS = 0.4
_LINE_SECONDS = 10.0
_RATE_SECONDS = 30.0


class RateMeter:
    """The rate is of the last half minute, and never counts what was done before this command began."""

    def __init__(self) -> None:
        self._readings: deque[tuple[float, int]] = deque()

    def describe(self, batch: Json, now: float) -> str:
        counts = batch["request_counts"]
        done, total = counts["completed"] + counts["failed"], counts["total"]
        self._readings.append((now, done))
        # Slow lines may leave half a minute without news, so the last change is kept.
        while (
            len(self._readings) > 2
            and self._readings[1][0] < now - _RATE_SECONDS
            and self._readings[1][1] < done
        ):
            self._readings.popleft()
        since, before = self._readings[0]
        parts = [f"{done:,}/{total:,}"] if total else []
        if counts["failed"]:
            parts.append(f"{counts['failed']:,} failed")
        if batch["status"] != "in_progress":
            parts.append(batch["status"])
        elif done > before:
            rate = (done - before) / (now - since)
            speed = f"{rate:,.1f}/s" if rate >= 1 else f"{rate * 60:.1f}/min"
            parts += [speed, f"{timedelta(seconds=round((total - done) / rate))} left"]
        return printable(", ".join(parts))


def follow(batch: Json, refresh: Callable[[], Json]) -> Json:
    console, meter = (
        Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True),
        RateMeter(),
    )
    columns = (BarColumn(), TextColumn("{task.description}", markup=False))
    told: set[str] = set()
    line_at = time.monotonic() + _LINE_SECONDS
    with Progress(*columns, console=console, auto_refresh=False, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None)
        while True:
            counts, text = batch["request_counts"], meter.describe(batch, time.monotonic())
            done, total = counts["completed"] + counts["failed"], counts["total"] or None
            bar.update(task, description=text, completed=done, total=total, refresh=True)
            if batch["status"] in ENDS:
                return batch
            if (reason := batch.get("waiting")) and reason not in told:
                told.add(reason)
                console.print(f"Waiting: {printable(reason)}")
            if not console.is_terminal and time.monotonic() >= line_at:
                console.print(text)
                line_at += _LINE_SECONDS
            time.sleep(_POLL_SECONDS)
            batch = refresh()
