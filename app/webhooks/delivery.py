"""The chores that deliver webhooks. The event's record decides, so a chore may come twice, late or never."""

import hashlib
import random
import time
from datetime import UTC, datetime

import msgspec
from standardwebhooks import Webhook

from app.batches.storage import get_batch
from app.batches.views import batch_view
from app.intake.callers import ADMIN
from app.webhooks.sending import ForbiddenDestination, Undelivered, post
from app.webhooks.settings import ChoreSettings, DestinationSettings, WebhookSettings
from app.webhooks.storage import Event, EventStatus, secret_of
from tasks.engine import Json
from tasks.queue.jobs import get_job
from tasks.redis.store import Store, ms
from tasks.runtime.errors import Refusal
from tasks.runtime.logs import get_logger

log = get_logger(__name__)

_LONGEST_WAIT = 6 * 3600
_GONE = 410


def backoff(settings: WebhookSettings, tries: int) -> float:
    return min(_LONGEST_WAIT, settings.webhook_backoff * 3.0 ** (tries - 1)) * random.uniform(0.9, 1.1)


class Deliverer:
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

    def deliver_job_webhook(self, job_id: str) -> None:
        job = get_job(self._store, job_id)
        if not (job and job.webhook_url and job.ended):
            return
        data = {
            "id": job.id,
            "status": job.status,
            "model": job.model,
            "error": job.error and {"code": job.error.code, "message": job.error.message},
            "metadata": msgspec.json.decode(job.metadata or "null"),
        }
        self._deliver(job.id, _event("job", data, job.ended, job.owner, job.webhook_url, job.keep))

    def deliver_batch_webhook(self, batch_id: str) -> None:
        try:
            batch = get_batch(self._store, ADMIN, batch_id)
        except Refusal:
            return
        if batch.webhook_url and batch.ended:
            event = _event(
                "batch", batch_view(batch), batch.ended, batch.owner, batch.webhook_url, batch.keep
            )
            self._deliver(batch.id, event)

    def redeliver_webhook(self, subject: str) -> None:
        self._deliver(subject, None)

    def _deliver(self, subject: str, fresh: Event | None) -> None:
        store, settings = self._store, self._settings
        event: Event | None = store.run(
            "claim_webhook",
            Event | None,
            subject=subject,
            event=fresh,
            patience=self._patience,
            threads=self._threads,
        )
        if event is None:
            return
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
        store.run(
            "settle_webhook",
            subject=subject,
            tries=event.tries,
            status=status,
            wait=ms(backoff(settings, event.tries)),
            took=ms(time.monotonic() - began),
            status_code=code,
            error=error,
        )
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
