"""A job as clients see it. Times are Unix seconds."""

from contextlib import suppress

import msgspec
from flask import Response

from app.gateway.errors import json_response
from app.gateway.streaming.results import open_result
from app.webhooks.storage import webhook_view
from tasks.engine import Json
from tasks.queue.failures import JobFailed, openai_error
from tasks.queue.jobs import waiting_place
from tasks.queue.log_pages import TextGone
from tasks.queue.records import Attempt, Job
from tasks.redis.store import Store


def job_summary(job: Job) -> Json:
    """All that the record itself holds, so `result` is null."""
    attempts = job.all_attempts
    usage = job.usage and msgspec.structs.asdict(job.usage)
    return {
        "id": job.id,
        "object": "job",
        "status": job.status,
        "endpoint": job.endpoint,
        "model": job.model,
        "priority": job.priority,
        "created_at": _seconds(job.created),
        "started_at": _seconds(attempts[0].started) if attempts else None,
        "first_token_at": _seconds(job.first_token),
        "ended_at": _seconds(job.ended),
        "expires_at": _seconds(job.text_until or (None if job.no_deadline and attempts else job.deadline)),
        "waited": job.waited / 1000,
        "result": None,
        "error": job.error and openai_error(JobFailed(job.error)) | {"status": job.error.status},
        "usage": usage and usage | {"total_tokens": usage["prompt_tokens"] + usage["completion_tokens"]},
        "attempts": [_attempt(each) for each in attempts],
        "metadata": msgspec.json.decode(job.metadata or "null"),
        "retry_of": job.retry_of,
        "webhook_url": job.webhook_url,
    }


def job_response(store: Store, job: Job, status: int = 200) -> Response:
    """The summary with the result, the deliveries, and a queued job's place."""
    view = job_summary(job)
    view["waiting"] = waiting_place(store, job) if job.status == "queued" else None
    view["webhook"] = webhook_view(store, job.id) if job.webhook_url else None
    if job.status == "completed":
        with suppress(TextGone):
            result = open_result(store, job)
            del view["result"]
            return result.between(msgspec.json.encode(view)[:-1] + b',"result":', b"}").response(status)
    return json_response(view, status)


def _attempt(attempt: Attempt) -> Json:
    view: Json = {
        "number": attempt.number,
        "node": attempt.node_name,
        "node_id": attempt.node,
        "reason": attempt.reason,
        "started_at": _seconds(attempt.started),
        "first_token_at": _seconds(attempt.first_token),
        "ended_at": _seconds(attempt.ended),
        "outcome": attempt.outcome,
        "cause": attempt.detail,
        "restarted": attempt.restarted,
    }
    if attempt.prefill:
        view["prefill"] = {
            "node": attempt.prefill_name,
            "node_id": attempt.prefill,
            "protocol": attempt.protocol,
            "handed_off_at": _seconds(attempt.handed_off),
            "at_fault": attempt.culprit is not None,
        }
    return view


def _seconds(milliseconds: int | None) -> float | None:
    return milliseconds / 1000 if milliseconds else None
