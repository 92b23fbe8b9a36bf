"""Runs duties on APScheduler while this clock leads.

Redis decides who leads, by a lease. A leader stops starting duties before its lease can have ended.
"""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime

import redis
from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.schedulers.background import BackgroundScheduler

from app.clock.duty import Duty
from app.clock.settings import ClockSettings
from tasks.redis.lease import CLOCK_LEASE, Lease
from tasks.redis.store import OUTAGES, Store
from tasks.runtime.errors import SetupError
from tasks.runtime.logs import get_logger

log = get_logger(__name__)


class Clock:
    def __init__(self, store: Store, settings: ClockSettings, duties: Sequence[Duty]) -> None:
        self._lease = Lease(store, CLOCK_LEASE, settings.clock_lease, f"{socket.gethostname()}-{os.getpid()}")
        self._leading = False
        self._lead = Duty("lead", settings.clock_lease / 6, self._renew)
        self._duties = duties
        self._stop = threading.Event()
        self._fatal: SetupError | None = None

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            # From a thread, because the interrupted code may hold the event's lock.
            signal.signal(number, lambda *_: threading.Thread(target=self._stop.set).start())
        # A pass that is still running when the next is due is ordinary, and no cause for a warning.
        logging.getLogger("apscheduler").setLevel(logging.ERROR)
        threads = ThreadPoolExecutor(1 + len(self._duties))
        scheduler = BackgroundScheduler(executors={"default": threads}, timezone=UTC)
        for duty in (self._lead, *self._duties):
            scheduler.add_job(
                self._guarded(duty, led=duty in self._duties),
                "interval",
                seconds=duty.interval,
                next_run_time=datetime.now(UTC),
                coalesce=True,
                misfire_grace_time=None,
            )
        scheduler.start()
        log.info("clock.started")
        self._stop.wait()
        scheduler.shutdown()
        if self._fatal:
            raise self._fatal
        with suppress(redis.RedisError):
            self._lease.release()

    def _renew(self) -> None:
        try:
            leading = self._lease.renew()
        except SetupError as error:  # a newer inferq has changed the layout
            self._fatal = error
            self._stop.set()
            return
        if leading != self._leading:
            log.info("clock.leading" if leading else "clock.following")
        self._leading = leading

    def _guarded(self, duty: Duty, *, led: bool) -> Callable[[], None]:
        def run() -> None:
            try:
                if self._lease.held or not led:
                    duty.run()
            except (*OUTAGES, redis.OutOfMemoryError) as error:
                log.debug("duty.skipped", duty=duty.name, error=str(error))
            except Exception:
                log.exception("duty.failed", duty=duty.name)

        return run
