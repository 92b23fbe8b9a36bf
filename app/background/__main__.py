"""Started by a clock, which holds its standard input open. It exits when that closes."""

import functools
import os
import select
import signal
import threading
import time
from collections.abc import Callable

import dramatiq

from app.batches.runner import BatchRunner
from app.batches.settings import RunnerSettings
from app.intake.intake import Intake
from app.intake.settings import QueueSettings
from app.webhooks.delivery import Deliverer
from app.webhooks.settings import ChoreSettings, DestinationSettings, WebhookSettings
from tasks.broker import CHORE_QUEUE, chore_broker
from tasks.redis.store import OUTAGES, Store
from tasks.runtime.logs import configure_logs, get_logger
from tasks.runtime.settings import LogSettings, RedisSettings, load

log = get_logger(__name__)

_LAST_SECONDS = 2.0  # whatever is unfinished by then is recovered like any lost chore
_POLL_MS = 250
_OUTAGE_SECONDS = 0.5


def main() -> None:
    stop = threading.Event()
    # By a pipe: a handler that set the event could interrupt this thread while it holds the event's lock.
    signalled, doorbell = os.pipe()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os.write(doorbell, b"."))
    threading.Thread(target=_await_end, args=(stop, signalled), daemon=True).start()
    configure_logs(load(LogSettings))
    store, chores = Store(load(RedisSettings)), load(ChoreSettings)

    # The clock rescues lost chores (lua/verbs/resend_chores.lua), so Dramatiq's maintenance is off.
    broker = chore_broker(store, maintenance_chance=0)
    courier = Deliverer(store, load(WebhookSettings), load(DestinationSettings), chores)
    for chore in (courier.deliver_job_webhook, courier.deliver_batch_webhook, courier.redeliver_webhook):
        dramatiq.actor(broker=broker, queue_name=CHORE_QUEUE, max_retries=0)(_patient(chore))
    worker = dramatiq.Worker(broker, worker_threads=chores.chore_threads, worker_timeout=_POLL_MS)
    worker.start()
    log.info("chores.started", pid=os.getpid())

    BatchRunner(Intake(store, load(QueueSettings)), load(RunnerSettings)).run(stop)
    worker.stop()


def _patient(chore: Callable[[str], None]) -> Callable[..., None]:
    """Waits an outage out. Dramatiq's retry is a write to the same Redis, which would fail too."""

    @functools.wraps(chore)
    def run(**arguments: str) -> None:
        while True:
            try:
                return chore(*arguments.values())
            except OUTAGES:
                time.sleep(_OUTAGE_SECONDS)
            except Exception:
                log.exception("chore.failed", chore=chore.__name__, **arguments)
                return None

    return run


def _await_end(stop: threading.Event, signalled: int) -> None:
    select.select([0, signalled], [], [])
    stop.set()
    time.sleep(_LAST_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    main()
