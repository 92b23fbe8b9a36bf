"""/v1/jobs: jobs that outlive their client, and a way back to any job."""

from contextlib import suppress
from dataclasses import replace

from flask import Blueprint, Response, request

from app.api.job_view import job_response, job_summary
from app.api.routes.webhooks import check_webhook
from app.gateway.accepting import accept
from app.gateway.access import caller
from app.gateway.errors import json_response
from app.gateway.inputs import (
    client_socket,
    engine_headers,
    idempotency_key,
    number,
    query_int,
    read_body,
)
from app.gateway.state import gateway
from app.gateway.streaming.log_reader import ClientGone, LogReader
from app.gateway.streaming.responses import event_stream
from app.intake.bodies import invalid
from app.intake.envelope import open_envelope
from app.intake.orders import Order
from tasks.queue import jobs
from tasks.queue.records import STATUSES, Job
from tasks.runtime.errors import Refusal

blueprint = Blueprint("jobs", __name__, url_prefix="/v1/jobs")

LONGEST_POLL = 600
# A filtered listing looks at no more jobs than this for one page.
_MOST_SCANNED = 2000


@blueprint.post("")
def create() -> Response:
    state = gateway()
    fields, raw = state.intake.offload.run(caller().owner, open_envelope, read_body())
    check_webhook(fields["webhook_url"])
    order = Order(
        kind="job",
        raw=raw,
        caller=caller(),
        headers=engine_headers(),
        idempotency_key=idempotency_key(),
        **fields,
    )
    return _accepted(accept(state, order).job)


@blueprint.get("")
def index() -> Response:
    store, limit = gateway().store, query_int("limit", 20, 100, least=1)
    status, model, after = (request.args.get(name) for name in ("status", "model", "after"))
    if status and status not in STATUSES:
        raise invalid("status", f"`status` must be one of {', '.join(STATUSES)}.")
    caller().check_known()
    owner = None if caller().admin else caller().owner
    before = visible_job(after).seq if after else None
    found: list[Job] = []
    scanned: list[Job] = []
    while len(found) <= limit and len(scanned) < _MOST_SCANNED:
        page = jobs.list_jobs(store, owner, 200 if status or model else limit + 1, before)
        if not page:
            break
        found += (
            job for job in page if (status or job.status, model or job.model) == (job.status, job.model)
        )
        scanned += page
        before = page[-1].seq
    shown, cut_short = found[:limit], len(found) <= limit and len(scanned) >= _MOST_SCANNED
    last = scanned if cut_short else shown
    return json_response(
        {
            "object": "list",
            "data": [job_summary(job) for job in shown],
            "first_id": shown[0].id if shown else None,
            "last_id": last[-1].id if last else None,
            "has_more": len(found) > limit or cut_short,
        }
    )


@blueprint.get("/<job_id>")
def show(job_id: str) -> Response:
    wait = number("wait", request.args.get("wait"), 0, LONGEST_POLL)
    job = visible_job(job_id)
    if wait and not job.ended:
        wait_for_end(job, min(wait, gateway().settings.padding() or wait))
        job = visible_job(job_id)
    return job_response(gateway().store, job)


@blueprint.get("/<job_id>/events")
def events(job_id: str) -> Response:
    # A browser that reconnects keeps its URL and adds the header, so the header wins.
    after = number("Last-Event-ID", request.headers.get("Last-Event-ID"), query_int("after", 0, 10**9), 10**9)
    job, state = visible_job(job_id), gateway()
    reader = LogReader(
        state.subscription, job.id, client_socket(), live=True, after=int(after), owns_job=False
    )
    try:
        reader.begin(job, read=True)
        return event_stream(reader, reader.wait(0), state.settings.keepalive, numbered=True)
    except ClientGone:
        reader.close()
        return Response(status=499)
    except BaseException:
        reader.close()
        raise


@blueprint.post("/<job_id>/cancel")
def cancel(job_id: str) -> Response:
    job, store = visible_job(job_id), gateway().store
    return job_response(store, jobs.cancel(store, job.id) or job)


@blueprint.post("/<job_id>/retry")
def retry(job_id: str) -> Response:
    return _accepted(run_again(visible_job(job_id)))


def run_again(job: Job) -> Job:
    state = gateway()
    order = state.intake.order_again(job, caller())
    return accept(state, replace(order, headers=engine_headers(), idempotency_key=idempotency_key())).job


def visible_job(job_id: str) -> Job:
    job = jobs.get_job(gateway().store, job_id)
    if job is None or not caller().may_see(job.owner):
        raise Refusal(404, "job_not_found", f"There is no job {job_id[:100]!r}, or it is no longer kept.")
    return job


def wait_for_end(job: Job, seconds: float) -> None:
    reader = LogReader(gateway().subscription, job.id, client_socket(), live=False, owns_job=False)
    try:
        reader.begin(job, read=True)
        with suppress(ClientGone, Refusal):
            reader.wait(seconds)
    finally:
        reader.close()


def _accepted(job: Job) -> Response:
    response = job_response(gateway().store, job, 202)
    response.headers.update({"x-request-id": job.id, "Location": f"/v1/jobs/{job.id}"})
    return response
