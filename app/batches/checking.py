"""Validates a batch's input, a little at a time, so that other batches run meanwhile."""

from app.batches.files import read_file
from app.batches.lines import MOST_PROBLEMS, BatchLine, RequestsSeen, as_problem, check_request, parse_line
from app.batches.records import Batch, Problem
from app.batches.text import BadInput, numbered_lines
from app.batches.time_slice import TimeSlice
from app.intake.intake import Intake
from app.intake.steering import without_steering
from tasks.queue.jobs import unknown_model
from tasks.queue.models import model_names
from tasks.runtime.errors import Refusal


class InputCheck:
    def __init__(self, intake: Intake, batch: Batch) -> None:
        self._store, self._batch = intake.store, batch
        self._lines = numbered_lines(read_file(intake.store, batch.input), intake.settings.max_body)
        self.seen = RequestsSeen()
        self.problems: list[Problem] = []

    def advance(self) -> bool:
        """Reads on for a turn. Returns whether the check is over."""
        turn = TimeSlice()
        try:
            for number, raw in self._lines:
                if raw.strip() and not self._check(number, raw):
                    return True
                if turn.over:
                    return False
        except BadInput as error:
            self.problems.append(as_problem(error))
        if not self.seen.total and not self.problems:
            self.problems.append(Problem(code="empty_file", message="The file holds no request."))
        return True

    def _check(self, number: int, raw: bytes) -> bool:
        """Whether it is worth reading on."""
        try:
            request = check_request(number, parse_line(number, raw), self._batch.endpoint)
            self.seen.add(number, request)
            if self.seen.total == 1:
                self._check_model(number, str(self.seen.model))
            self._check_fields(number, request)
        except BadInput as error:
            self.problems.append(as_problem(error))
            return len(self.problems) < MOST_PROBLEMS and error.code != "too_many_requests"
        return True

    def _check_fields(self, number: int, request: BatchLine) -> None:
        try:
            without_steering(request.body, self._batch.caller)
        except Refusal as error:
            raise BadInput(number, error.code, error.message, f"body.{error.param}") from None

    def _check_model(self, number: int, model: str) -> None:
        may_use = self._batch.caller.may_use
        if not may_use(model):
            raise BadInput(number, "model_not_allowed", f"This key may not use {model!r}.", "body.model")
        if model not in model_names(self._store):
            refusal = unknown_model(self._store, model, may_use)
            raise BadInput(number, refusal.code, refusal.message, "body.model")
