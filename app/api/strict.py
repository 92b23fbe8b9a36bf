"""On inferq's own routes, what is not understood is refused: ignoring a filter would give a wrong answer.

Other APIs' routes stay tolerant, since their clients send what newer versions of those APIs know.
"""

from flask import request

from app.api.routes.openapi import route_name
from app.api.spec.operations import GROUPS
from app.gateway.inputs import read_object, refuse_others

_OWN_PATHS = ("/v1/jobs", "/v1/webhooks/", "/v1/files/room", "/v1/batches/import", "/admin/api/")
_OWN = {
    route: operation
    for group in GROUPS.values()
    for route, operation in group.items()
    if route.split()[1].startswith(_OWN_PATHS)
}


def refuse_the_unknown() -> None:
    """A view that takes a body checks that itself."""
    if not request.url_rule or not request.path.startswith(_OWN_PATHS):
        return
    method = "GET" if request.method == "HEAD" else request.method
    if not (operation := _OWN.get(route_name(method, request.url_rule))):
        return
    refuse_others("query parameter", [name for name, _ in request.args.items(multi=True)], operation.query)
    if not (operation.body or operation.upload):
        refuse_others("field", list(read_object(optional=True)), ())
