"""The Dramatiq actors that deliver webhooks. The event's record decides, so a message may come twice.

An event's message lives until the event is delivered or given up. Whenever it has to wait, its actor raises
`Retry`, and Dramatiq's `Retries` middleware brings it back.
"""

import hashlib
import random
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial, wraps

import dramatiq
import msgspec
from dramatiq import Retry
from standardwebhooks import Webhook

from app.batches.storage import get_batch
from app.batches.views import batch_json
from app.intake.callers import ADMIN
from app.webhooks.sending import ForbiddenDestination, Undelivered, post
from app.webhooks.settings import ChoreSettings, DestinationSettings, WebhookSettings
from app.webhooks.storage import Event, EventStatus, secret_of
from tasks.broker import CHORE_QUEUE
from tasks.engine import Json
from tasks.queue.jobs import get_job
from tasks.redis.store import OUTAGES, Store, ms
from tasks.runtime.errors import Refusal
from tasks.runtime.logs import get_logger

log = get_logger(__name__)

_LONGEST_WAIT = 6 * 3600
_GONE = 410
_AFTER_OUTAGE_MS = 500


def backoff(settings: WebhookSettings, tries: int) -> float:
    """Not Dramatiq's own, whose result the actor never learns: clients are shown the time of the next try."""
    return min(_LONGEST_WAIT, settings.webhook_backoff * 3.0 ** (tries - 1)) * random.uniform(0.9, 1.1)


class WebhookActors:
    def __init__(
        self,
        store: Store,
        settings: WebhookSettings,
        destinations: DestinationSettings,
        chores: ChoreSettings,
    ) -> None:
        self._store, self._settings, self._allowed = store, settings, destinations.networks()
        # A delivery that has not reported by then is made again.
        self._patience = ms(chores.chore_timeout + settings.webhook_timeout)
        self._threads = chores.chore_threads

    def declare(self, broker: dramatiq.Broker) -> None:
        # The event counts its deliveries. Dramatiq's count would include the waits for a free thread.
        actor = partial(
            dramatiq.actor,
            broker=broker,
            queue_name=CHORE_QUEUE,
            max_retries=None,
            max_backoff=ms(_LONGEST_WAIT),
        )
        actor(_retried_after_outage(self.deliver_job_webhook))
        actor(_retried_after_outage(self.deliver_batch_webhook))
        actor(_retried_after_outage(self.redeliver_webhook))
        actor(self.call_up_webhook)

    def deliver_job_webhook(self, job_id: str) -> None:
        job, event = get_job(self._store, job_id), None
        if job and job.webhook_url and job.ended:
            data = {
                "id": job.id,
                "status": job.status,
                "model": job.model,
                "error": job.error and {"code": job.error.code, "message": job.error.message},
                "metadata": msgspec.json.decode(job.metadata or "null"),
            }
            event = _event("job", data, job.ended, job.owner, job.webhook_url, job.keep)
        self._deliver(job_id, event)

    def deliver_batch_webhook(self, batch_id: str) -> None:
        event = None
        with suppress(Refusal):
            batch = get_batch(self._store, ADMIN, batch_id)
            if (url := batch.webhook_url) and batch.ended:
                event = _event("batch", batch_json(batch), batch.ended, batch.owner, url, batch.keep)
        self._deliver(batch_id, event)

    def redeliver_webhook(self, subject: str) -> None:
        """For an event that inferq 0.1.0 left pending."""
        self._deliver(subject)

    def call_up_webhook(self, subject: str) -> None:
        """A thread has come free for an event that waits. Its own message sees to any further try."""
        with suppress(Retry, *OUTAGES):
            self._deliver(subject)

    def _deliver(self, subject: str, fresh: Event | None = None) -> None:
        """The first try records `fresh`, so later ones need neither the job nor the batch."""
        store, settings = self._store, self._settings
        event: Event | int | None = store.run(
            "claim_webhook",
            Event | int | None,
            subject=subject,
            event=fresh,
            patience=self._patience,
            threads=self._threads,
        )
        if event is None:
            return
        if isinstance(event, int):
            raise Retry(delay=event)
        headers, began = self._headers(event), time.monotonic()
        code, error, final = None, None, event.tries >= settings.webhook_tries
        try:
            code = post(event.url, event.body.encode(), headers, self._allowed, settings.webhook_timeout)
        except Undelivered as failure:
            error, final = str(failure), final or isinstance(failure, ForbiddenDestination)
        if code and not 200 <= code < 300:
            error = f"The receiver answered {code}" + (
                "; redirects are not followed." if code // 100 == 3 else "."
            )
        status: EventStatus = "delivered" if not error else "failed" if final or code == _GONE else "pending"
        wait = ms(backoff(settings, event.tries))
        store.run(
            "settle_webhook",
            subject=subject,
            tries=event.tries,
            status=status,
            wait=wait,
            took=ms(time.monotonic() - began),
            status_code=code,
            error=error,
        )
        if status == "pending":
            raise Retry(delay=wait)
        if status == "failed":
            log.warning("webhook.failed", subject=subject, tries=event.tries, error=error)

    def _headers(self, event: Event) -> dict[str, str]:
        now = datetime.now(UTC)
        return {
            "Content-Type": "application/json",
            "User-Agent": "inferq",
            "webhook-id": event.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": Webhook(secret_of(self._store, event.owner)).sign(event.id, now, event.body),
        }


def _retried_after_outage(actor: Callable[[str], None]) -> Callable[..., None]:
    """Dramatiq would log any other exception as a crash, and back off for longer."""

    @wraps(actor)
    def run(**arguments: str) -> None:
        try:
            actor(*arguments.values())
        except OUTAGES:
            raise Retry(delay=_AFTER_OUTAGE_MS) from None

    return run


def _event(kind: str, data: Json, ended: int, owner: str, url: str, keep: int) -> Event:
    """It has the fields of both OpenAI's events and Standard Webhooks'."""
    event_id = "evt_" + hashlib.sha256(data["id"].encode()).hexdigest()[:24]
    body = {
        "id": event_id,
        "object": "event",
        "type": f"{kind}.{data['status']}",
        "created_at": ended // 1000,
        "timestamp": datetime.fromtimestamp(ended / 1000, UTC),
        "data": data,
    }
    return Event(id=event_id, owner=owner, url=url, body=msgspec.json.encode(body).decode(), keep=keep)
