"""The life of one engine in a worker: discovery, watching its health and load, and draining its nodes."""

import dataclasses
import time
from collections.abc import Callable
from typing import TypeVar

import gevent
import msgspec
from gevent.event import Event

from tasks.engine import Discovery, Engine, EngineError, Json, Unreachable
from tasks.errors import SetupError
from tasks.logs import get_logger
from workers.describe import Placement, describe
from workers.node import LocalNode
from workers.settings import WorkerSettings

T = TypeVar("T")
log = get_logger(__name__)

ENGINE_TIMEOUT = 30.0
_RETRY = 0.25
# Engines gain and lose models, such as LoRA adapters, while they run.
_REDISCOVER = 30.0
_WARN_EVERY = 10.0


def within(seconds: float, action: Callable[[], T]) -> T:
    with gevent.Timeout(seconds, EngineError(f"the engine gave no answer in {seconds:g} s")):
        return action()


class HostedEngine:
    def __init__(
        self, engine: Engine, placement: Placement, settings: WorkerSettings, changed: Callable[[], None]
    ) -> None:
        self.engine, self.placement = engine, placement
        self.nodes: list[LocalNode] = []
        self.retired: list[LocalNode] = []  # ranks that the engine no longer has
        self.up = False
        self.note: str | None = "starting"
        self.revivals = 0
        self.fatal: SetupError | None = None
        self.draining = False
        self._settings, self._changed = settings, changed
        self._found: Discovery | None = None
        self._doubt = Event()
        self._warned_at = -_WARN_EVERY
        self._describe()
        self._watcher = gevent.spawn(self._watch)

    def suspect(self) -> None:
        """A connection to the engine failed. It gets no jobs until it has answered again."""
        self.up = False
        self._doubt.set()

    def reconfigure(self, changes: Json) -> None:
        entry = self.placement.entry
        entry = msgspec.structs.replace(
            entry, **changes | {"labels": entry.labels | changes.get("labels", {})}
        )
        self.placement = dataclasses.replace(self.placement, entry=entry)
        self._describe()

    def drain(self, timeout: float, announced: Callable[[], None]) -> None:
        """Take nothing new, let running jobs finish for `timeout` seconds, and hand the rest back."""
        deadline = time.monotonic() + timeout
        self.draining = True
        for node in self.nodes:
            node.draining = True
        announced()
        self._wait_until_idle(deadline)
        for node in self.nodes:
            for attempt in list(node.attempts.values()):
                attempt.hand_back()
        self._wait_until_idle(time.monotonic() + self._settings.node_silence)

    def close(self) -> None:
        self._watcher.kill()
        self.engine.close()

    def _wait_until_idle(self, deadline: float) -> None:
        while any(node.attempts for node in self.nodes) and time.monotonic() < deadline:
            gevent.sleep(0.02)

    def _watch(self) -> None:
        while True:
            self._bring_up()
            fresh_until = time.monotonic() + _REDISCOVER
            while not self._doubt.wait(self._settings.load_interval):
                self._read_load()
                if time.monotonic() > fresh_until:
                    fresh_until = time.monotonic() + _REDISCOVER
                    self._refresh()
            # A dying engine may answer for a moment yet.
            gevent.sleep(0.05)

    def _bring_up(self) -> None:
        while True:
            self._doubt.clear()
            try:
                # Afresh each time: what came back may have other weights.
                self._found = within(ENGINE_TIMEOUT, self.engine.discover)
                self._describe()
                within(ENGINE_TIMEOUT, self.engine.health)
                break
            except SetupError as error:
                self.fatal = error
                self._set_down(error)
                gevent.sleep(_WARN_EVERY)
            except Exception as error:
                self._set_down(error)
                gevent.sleep(_RETRY)
        if self.note:
            self.revivals += 1
            log.info(
                "engine.ready",
                node=self.placement.name,
                kind=self._found.kind,
                models=self.nodes[0].spec.models,
            )
        self.up, self.note, self.fatal = True, None, None
        self._changed()

    def _set_down(self, error: Exception) -> None:
        expected = isinstance(error, EngineError | SetupError)
        note = str(error)[:300] if expected else f"its answers could not be read ({type(error).__name__})"
        if not self.fatal and time.monotonic() - self._warned_at > _WARN_EVERY:
            self._warned_at = time.monotonic()
            # An engine that this worker has just started is meant to take a while.
            starting = isinstance(error, Unreachable) and not (self.revivals or self.placement.entry.url)
            say = log.info if starting else log.warning
            say("engine.not_ready", node=self.placement.name, reason=note, exc_info=not expected)
        if note != self.note:
            self.note = note or "it does not answer"
            self._changed()

    def _refresh(self) -> None:
        try:
            self._found = within(ENGINE_TIMEOUT, self.engine.discover)
            self._describe()
        except Exception as error:
            log.warning("engine.discovery_failed", node=self.placement.name, reason=str(error))

    def _read_load(self) -> None:
        for node in self.nodes:
            try:
                node.note_load(within(ENGINE_TIMEOUT, lambda: self.engine.load(node.rank)))  # noqa: B023
            except Unreachable:
                self.suspect()
            except Exception:
                node.note_load(None)

    def _describe(self) -> None:
        descriptions = describe(self.placement, self._settings, self._found)
        while len(self.nodes) < len(descriptions):
            self.nodes.append(LocalNode(self.engine, self.suspect))
        self.retired += self.nodes[len(descriptions) :]
        del self.nodes[len(descriptions) :]
        for node, description in zip(self.nodes, descriptions, strict=True):
            node.describe(*description)
            node.draining = self.draining
        if not all(node.registered for node in self.nodes):
            self._changed()
