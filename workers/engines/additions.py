"""Fields that inferq adds to a request. One that an engine refuses is left out, and fails no job."""

import re
from collections.abc import Callable
from contextlib import closing

from tasks.engine import Call, Died, EngineError, Fault, Json, Output, Outputs, Rejected
from tasks.runtime.logs import get_logger

# The answer is the same without any of these.
OPTIONAL = (
    *("stream", "stream_options", "logprobs", "return_token_ids", "return_progress", "timings_per_token"),
    *("rid", "request_id", "cache_prompt", "cache_salt"),
)
# A client's own value never takes the place of these.
_OURS_ALONE = ("rid", "request_id", "cache_salt")
# Left out last, and one at a time: a stream can be watched and continued, and the others keep keys apart.
_DEAREST = ("stream", "cache_prompt", "cache_salt")
_ABOUT_A_FIELD = re.compile(
    r"unknown|unrecogni|unexpected|unsupported|unprocessable|invalid|validation|extra|additional"
    r"|not (allowed|permitted|supported)|bad request|^HTTP 4",
    re.IGNORECASE,
)
_MOST_KINDS = 1024

Kind = tuple[str, str, bool]

log = get_logger(__name__)


class Additions:
    """What one run of an engine has taken and refused, for each route and model, with tools and without."""

    def __init__(self, engine: str, *, strict: bool) -> None:
        """A `strict` engine may refuse a field without naming it."""
        self._engine, self._strict = engine, strict
        self._taken: dict[Kind, set[str]] = {}
        self._refused: dict[Kind, set[str]] = {}

    def refused(self, call: Call) -> set[str]:
        return self._refused.get(_kind(call), set())

    def forget(self) -> None:
        self._taken.clear()
        self._refused.clear()

    def send(self, call: Call, body: Json, exchange: Callable[[Json], Outputs]) -> Outputs:
        """`exchange(body)`, again with fewer of the added fields for as long as they may be the cause."""
        asked, kind = call.body if call.asked is None else call.asked, _kind(call)
        added = {name for name in OPTIONAL if name in body and body[name] != asked.get(name)}
        added -= set() if body.get("stream") else {"stream"}
        left_out = added & self.refused(call)
        suspects: set[str] = set()
        while True:
            if "stream" in left_out:
                left_out |= added & {"stream_options"}
                yield Output({}, sign="whole")
            with closing(exchange(_without(body, left_out, asked))) as outputs:
                try:
                    first = next(outputs, None)
                except (Rejected, Fault) as error:
                    if not (suspects := self._suspects(kind, error, body, added - left_out)):
                        raise
                    left_out |= suspects
                    continue
                if first is not None:
                    self._learn(kind, added - left_out, suspects)
                    yield first
                    del first
                    yield from outputs
                return

    def _suspects(self, kind: Kind, error: EngineError, body: Json, added: set[str]) -> set[str]:
        rejected = isinstance(error, Rejected)
        if isinstance(error, Died) or (isinstance(error, Rejected) and error.status not in (400, 422)):
            return set()
        taken = self._taken.get(kind, set())
        # An error may quote the request, so a client could have any field named.
        added = added - (taken & {"cache_salt", "cache_prompt"})
        text = f"{error} {error.error}" if isinstance(error, Rejected) else str(error)
        words = set(re.findall(r"\w+", text.lower().replace("streaming", "stream")))
        named = {name for name in added if words & {name, *_parts(body[name])}}
        if not rejected:
            named -= {"stream"}  # too common a word in an engine's own failures
        elif self._strict and not named and _ABOUT_A_FIELD.search(str(error)) and not words & body.keys():
            named = added - taken
        return named.difference(_DEAREST) or next(({name} for name in _DEAREST if name in named), set())

    def _learn(self, kind: Kind, sent: set[str], left_out: set[str]) -> None:
        """`left_out` are the fields that made the difference: those of the last try alone."""
        if len(self._taken) > _MOST_KINDS:
            self.forget()
        taken = self._taken.setdefault(kind, set())
        taken |= sent
        # What the engine has taken before was refused for this request alone.
        if new := left_out - taken - self._refused.get(kind, set()):
            self._refused.setdefault(kind, set()).update(new)
            log.warning("engine.fields_refused", engine=self._engine, route=kind[0], fields=sorted(new))


def _kind(call: Call) -> Kind:
    return call.endpoint, str(call.body.get("model")), bool(call.body.get("tools"))


def _parts(value: object) -> list[str]:
    return list(value) if isinstance(value, dict) else []


def _without(body: Json, names: set[str], asked: Json) -> Json:
    if not names:
        return body
    own = {name: asked[name] for name in names if name in asked and name not in _OURS_ALONE}
    return {name: value for name, value in body.items() if name not in names} | own
