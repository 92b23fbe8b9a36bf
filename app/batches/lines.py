"""The lines of a batch's input: what one must hold, and the check of a whole file."""

import hashlib
from typing import NamedTuple

from app.batches.records import Problem
from app.batches.settings import MOST_REQUESTS
from app.batches.text import BadInput
from app.intake.bodies import check_body, parse_object
from tasks.engine import Json
from tasks.runtime.errors import Refusal

LONGEST_CUSTOM_ID = 512
MOST_PROBLEMS = 100


class BatchLine(NamedTuple):
    custom_id: str
    body: Json


def parse_line(number: int, raw: bytes) -> Json:
    try:
        return parse_object(raw)
    except Refusal as error:
        raise BadInput(number, "invalid_json_line", error.message.replace("The body", "It", 1)) from None


def check_request(number: int, line: Json, endpoint: str) -> BatchLine:
    custom_id, body = line.get("custom_id"), line.get("body")
    if not isinstance(custom_id, str) or not 0 < len(custom_id) <= LONGEST_CUSTOM_ID:
        text = f"`custom_id` must be a string of 1 to {LONGEST_CUSTOM_ID} characters."
        raise BadInput(number, "invalid_custom_id", text, "custom_id")
    if str(line.get("method")).upper() != "POST":
        raise BadInput(number, "invalid_method", "`method` must be POST.", "method")
    if line.get("url") != endpoint:
        raise BadInput(number, "mismatched_url", f"`url` must be the batch's endpoint, {endpoint}.", "url")
    if not isinstance(body, dict):
        raise BadInput(number, "invalid_body", "`body` must be a JSON object.", "body")
    if body.get("stream") is True:
        raise BadInput(
            number, "streaming_unsupported", "A batch cannot stream: remove `stream`.", "body.stream"
        )
    try:
        check_body(endpoint, body)
    except Refusal as error:
        raise BadInput(number, error.code, error.message, f"body.{error.param}") from None
    return BatchLine(custom_id, body)


def as_problem(error: BadInput) -> Problem:
    return Problem(code=error.code, message=error.message, param=error.param, line=error.line)


class RequestsSeen:
    """The rules that hold between the requests of one file."""

    def __init__(self) -> None:
        self.model: str | None = None
        self._line_of: dict[bytes, int] = {}

    @property
    def total(self) -> int:
        return len(self._line_of)

    def add(self, number: int, request: BatchLine) -> None:
        if self.total == MOST_REQUESTS:
            raise BadInput(number, "too_many_requests", f"A batch may have {MOST_REQUESTS} requests at most.")
        digest = hashlib.blake2b(request.custom_id.encode(), digest_size=16).digest()
        if (first := self._line_of.setdefault(digest, number)) != number:
            text = f"The custom_id {request.custom_id[:100]!r} is also on line {first}."
            raise BadInput(number, "duplicate_custom_id", text, "custom_id")
        self.model = self.model or request.body["model"]
        if request.body["model"] != self.model:
            text = f"A batch has one model, and earlier lines use {self.model!r}."
            raise BadInput(number, "mismatched_model", text, "body.model")
