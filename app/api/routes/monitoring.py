"""/admin/api: what the dashboard shows, as JSON."""

from flask import Blueprint, Response, request

from app.api.job_view import job_summary
from app.api.routes.jobs import visible_job
from app.gateway.errors import json_response
from app.gateway.inputs import query_int
from app.gateway.state import gateway
from app.intake.bodies import invalid
from app.monitoring.rollups import SPANS, ChartSpan, read_series
from app.monitoring.search import LISTS, Query, find_jobs
from app.monitoring.slowness import explain
from app.monitoring.status import read_status
from app.monitoring.timeline import timeline
from tasks.queue.fleet import fleet_events

blueprint = Blueprint("monitoring", __name__, url_prefix="/admin/api")


@blueprint.get("/status")
def status() -> Response:
    """Show the slots, the queue, the nodes and the warnings, as `inferq status --json` does."""
    return json_response(read_status(gateway().store).report())


@blueprint.get("/series")
def series() -> Response:
    """Get the figures of the overview's charts."""
    return json_response(read_series(gateway().store, chosen_span("5m"), request.args.get("model", "")))


@blueprint.get("/slow")
def slow() -> Response:
    """Split the time of recent jobs into queue, prefill and decode."""
    return json_response(
        explain(gateway().store, chosen_span("1h").seconds, request.args.get("model") or None)
    )


@blueprint.get("/events")
def events() -> Response:
    """List fleet events, newest first."""
    return json_response({"data": fleet_events(gateway().store, query_int("limit", 100, 1000, least=1))})


@blueprint.get("/jobs")
def jobs() -> Response:
    """Find jobs of every key."""
    found, after = find_jobs(gateway().store, chosen_jobs(), query_int("limit", 50, 200, least=1))
    return json_response({"data": [job_summary(job) | {"key": job.owner} for job in found], "after": after})


@blueprint.get("/jobs/<job_id>/timeline")
def job_timeline(job_id: str) -> Response:
    """Show a job's waits and attempts."""
    return json_response({"data": timeline(visible_job(job_id), gateway().store.now())})


def chosen_span(default: str) -> ChartSpan:
    if span := SPANS.get(request.args.get("span") or default):
        return span
    raise invalid("span", f"`span` must be one of {', '.join(SPANS)}.")


def chosen_jobs() -> Query:
    show = request.args.get("show") or "all"
    if show not in LISTS:
        raise invalid("show", f"`show` must be one of {', '.join(LISTS)}.")
    model, key, node = (request.args.get(name) or None for name in ("model", "key", "node"))
    return Query(show, model, key, node, query_int("after", 0, 10**15))
