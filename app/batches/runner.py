"""Runs every unfinished batch, in turns. One chores process does so at a time, by a lease.

The lease only saves work. What keeps two runners from writing a result twice is the batch's step number.
"""

import os
import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import redis

from app.batches.checking import InputCheck
from app.batches.feeder import Feeder
from app.batches.records import Batch, Problem
from app.batches.result_writer import ResultWriter, Superseded
from app.batches.settings import RunnerSettings
from app.intake.intake import Intake
from tasks.queue.models import list_models
from tasks.redis.lease import Lease
from tasks.redis.store import OUTAGES
from tasks.runtime.errors import Refusal
from tasks.runtime.logs import get_logger

log = get_logger(__name__)

LEASE = "batches"
_SURVEY_SECONDS = 0.25  # how soon a new or a cancelled batch is noticed
_REST_SECONDS = 0.03
_RETRY_SECONDS = 5.0
_MOST_CHECKS = 2  # each holds a digest of every custom_id
_MOST_COLLECTED = 256
_INPUT_GONE = Problem(code="input_file_missing", message="The input file is no longer in Redis.")


@dataclass
class _OpenBatch:
    writer: ResultWriter
    check: InputCheck | None = None
    run: Feeder | None = None

    @property
    def lane(self) -> tuple[str, str]:
        batch = self.writer.batch
        return batch.owner, self.run.model if self.run else batch.model or ""


class BatchRunner:
    def __init__(self, intake: Intake, settings: RunnerSettings) -> None:
        self._intake, self._store, self._settings = intake, intake.store, settings
        self._lease = Lease(self._store, LEASE, settings.batch_lease, f"{socket.gethostname()}-{os.getpid()}")
        self._held: dict[str, _OpenBatch] = {}
        self._slots: dict[str, int] = {}
        self._retry_at: dict[str, float] = {}
        self._survey_at, self._now = 0.0, 0

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                if not self.turn():
                    stop.wait(_REST_SECONDS if self._held else _SURVEY_SECONDS)
            except Exception as error:
                if not isinstance(error, OUTAGES):
                    log.exception("batches.failed")
                self._held.clear()
                stop.wait(_SURVEY_SECONDS if isinstance(error, OUTAGES) else _RETRY_SECONDS)
        with suppress(redis.RedisError):
            self._lease.release()

    def turn(self) -> bool:
        """One step of each batch. Returns whether there is more to do at once."""
        if time.monotonic() >= self._survey_at:
            self._survey()
            self._survey_at = time.monotonic() + min(_SURVEY_SECONDS, self._settings.batch_lease / 4)
        if not self._held:
            return False
        # Who goes first rotates, since a key's batches share its allowance.
        first = next(iter(self._held))
        self._held[first] = self._held.pop(first)
        batches = list(self._held.items())
        pops = (("LPOP", self._store.key("done", name), _MOST_COLLECTED) for name, _ in batches)
        sharing = Counter(held.lane for _, held in batches)
        busy = False
        for (name, held), popped in zip(batches, self._store.execute(*pops), strict=True):
            window = max(self._settings.batch_window, 2 * self._slots.get(held.lane[1], 0))
            window = -(-window // max(1, sharing[held.lane]))
            ended = [each.decode() for each in popped or ()]
            busy |= self._guarded_step(name, held, ended, window) or len(ended) == _MOST_COLLECTED
        return busy

    def _survey(self) -> None:
        store = self._store
        names = sorted(each.decode() for each in store.execute(("SMEMBERS", store.key("unfinished")))[0])
        if not names or not self._lease.renew():
            self._held.clear()
            return
        (texts,) = store.execute(("MGET", *(store.key("batch", name) for name in names)))
        self._now = store.now()
        self._slots = {
            model.id: model.slots.get("mixed", 0) + model.slots.get("decode", 0)
            for model in list_models(store)
        }
        self._retry_at = {name: at for name, at in self._retry_at.items() if at > time.monotonic()}
        for name in self._held.keys() - set(names):
            self._held.pop(name)
        for name, text in zip(names, texts, strict=True):
            if text is None:
                store.execute(("SREM", store.key("unfinished"), name))
            elif name not in self._retry_at:
                self._notice(msgspec.json.decode(text, type=Batch))

    def _notice(self, batch: Batch) -> None:
        held = self._held.get(batch.id)
        if held and held.writer.batch.step == batch.step:
            held.writer.batch = batch
        else:
            self._held[batch.id] = _OpenBatch(ResultWriter(self._store, batch))

    def _guarded_step(self, name: str, held: _OpenBatch, ended: list[str], window: int) -> bool:
        """One batch's trouble stops no other."""
        try:
            busy = self._step(held, ended, window)
        except OUTAGES:
            raise
        except Superseded:
            self._held.pop(name)
            return False
        except Exception:
            log.exception("batch.stalled", batch=name)
            self._retry_at[name] = time.monotonic() + _RETRY_SECONDS
            self._held.pop(name)
            return False
        if (batch := held.writer.batch).ended:
            log.info(
                "batch.ended", batch=name, status=batch.status, completed=batch.completed, failed=batch.failed
            )
            self._held.pop(name)
        return busy

    def _step(self, held: _OpenBatch, ended: list[str], window: int) -> bool:
        batch = held.writer.batch
        try:
            if not batch.total:
                return self._validate(held)
            if batch.finalizing:
                held.writer.end("completed")
                return False
            if not held.run:
                held.run = Feeder(self._intake, held.writer)
            return held.run.step(ended, window, self._now)
        except Refusal as refusal:
            if refusal.code != "file_not_found":
                raise
            held.writer.end("failed", [_INPUT_GONE])
            return False

    def _validate(self, held: _OpenBatch) -> bool:
        writer = held.writer
        if writer.batch.cancelling:
            writer.end("cancelled")
            return False
        if not held.check and sum(bool(each.check) for each in self._held.values()) < _MOST_CHECKS:
            held.check = InputCheck(self._intake, writer.batch)
        if (check := held.check) and check.advance():
            held.check = None
            if check.problems:
                writer.end("failed", check.problems)
            else:
                writer.write(total=check.seen.total, model=check.seen.model)
        return True
